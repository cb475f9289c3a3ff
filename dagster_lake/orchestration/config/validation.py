"""Check the names and values of options, and suggest what a misspelt one meant."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from enum import Enum
from functools import cache
from typing import Any, TypeVar, cast

import dagster as dg
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from dagster_lake.model.errors import InputError
from dagster_lake.model.keyword_options import options_of

_Options = TypeVar("_Options")


def validated(declared: type[_Options], values: Mapping[str, Any], *, strict: bool = False) -> _Options:
    """Every option of the TypedDict `declared`, given or by default. Other values are left out."""
    try:
        return cast(_Options, dict(_model_of(cast(type, declared)).model_validate(values, strict=strict)))
    except ValidationError as error:
        raise invalid_option(error) from None


@cache
def _model_of(declared: type) -> type[BaseModel]:
    fields: dict[str, Any] = {
        name: (each.annotation, each.default) for name, each in options_of(declared).items()
    }
    return create_model(declared.__name__, __config__=ConfigDict(arbitrary_types_allowed=True), **fields)


def plain_values(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    values = {
        k: v.value if isinstance(v, dg.MetadataValue | Enum) else v for k, v in (metadata or {}).items()
    }
    return {key: value for key, value in values.items() if value is not None}


def suggestion(given: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    close = get_close_matches(str(given).lower(), list(known), 1, cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_names(given: Iterable[str], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"there is no {what} {name!r}.{suggestion(name, known)}")


def invalid_option(error: ValidationError) -> InputError:
    first = error.errors()[0]
    choices = re.findall(r"'(\w+)'", first.get("ctx", {}).get("expected", ""))
    return InputError(
        f"the option {first['loc'][0]} is {first['input']!r}. "
        f"{first['msg']}.{suggestion(first['input'], choices)}"
    )


def refuse_options(arguments: Mapping[str, Any], names: Iterable[str], asset: str) -> None:
    if given := arguments.keys() & set(names):
        raise InputError(f"{asset} takes no `{min(given)}`. Leave it out.")
