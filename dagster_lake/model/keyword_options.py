"""Keyword options, each declared once as an item of a TypedDict, with a docstring below it.

Editors and type checkers read the TypedDict through `Unpack`. This module reads it for everything else.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, TypeVar, get_args, get_origin

from typing_extensions import is_typeddict

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Default:
    """In `Annotated`, the value of an option that is left out. Without it, that value is None."""

    value: Any


@dataclass(frozen=True)
class Option:
    annotation: Any
    default: Any
    description: str

    @property
    def type(self) -> Any:
        return get_args(self.annotation)[0] if get_origin(self.annotation) is Annotated else self.annotation


@cache
def options_of(declared: type) -> Mapping[str, Option]:
    """Those of its bases first."""
    bases = filter(is_typeddict, getattr(declared, "__orig_bases__", ()))
    options = {name: option for base in bases for name, option in options_of(base).items()}
    [source] = ast.parse(inspect.getsource(declared)).body
    assert isinstance(source, ast.ClassDef)
    for item, following in pairwise([*source.body, None]):
        if isinstance(item, ast.AnnAssign):
            annotation = declared.__annotations__[name := ast.unparse(item.target)]
            marks = getattr(annotation, "__metadata__", ())
            default = next((mark.value for mark in marks if isinstance(mark, Default)), None)
            text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            options[name] = Option(annotation, default, " ".join(text.split()))
    return options


def showing_options(function: _Function) -> _Function:
    """Spell out its `**options: Unpack[...]` in its signature and docstring, for `help` and for notebooks."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    options = options_of(get_args(rest.annotation)[0])
    keywords = (
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=option.default) for name, option in options.items()
    )
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords])
    lines = (
        textwrap.fill(f"{name}: {option.description}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, option in options.items()
        if option.description
    )
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *lines])
    return function
