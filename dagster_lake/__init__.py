"""Lakehouse tables as Dagster assets.

`__init__.pyi` lists the exports. Each is imported on first use, so that tables work without loading Dagster.
"""

import ast
from importlib import import_module, resources

_MODULES = {
    alias.name: node.module
    for node in ast.parse(resources.files(__name__).joinpath("__init__.pyi").read_text()).body
    for alias in node.names
}
__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    """`dg` finds components by it."""
    return __all__


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
