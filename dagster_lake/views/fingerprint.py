"""Spell a query out in full, literals included, so that any change to it can be seen."""

import json
from datetime import date, time, timedelta
from decimal import Decimal

import polars as pl
from polars.datatypes import DataTypeClass

from dagster_lake.model.expressions import is_repeatable
from dagster_lake.views.recording import Query, query_of

_SEES_OUTSIDE = {"sql", "inspect", "sample"}


class NotIncrementalError(Exception):
    """The reason, as the end of a sentence, why a query must be computed in full."""


def spell_query(query: Query) -> str:
    """Raises NotIncrementalError if the result depends on more than the inputs and the text."""
    return json.dumps(_spelled_query(query))


def spell_expression(expression: pl.Expr) -> str:
    """Not as JSON, which spells NaN and both infinities alike."""
    if not is_repeatable(expression):
        raise NotIncrementalError(f"`{expression}` calls Python code or draws random values")
    return expression.meta.serialize().hex()


def _spelled_query(query: Query) -> object:
    for step in query.steps:
        if step.method in _SEES_OUTSIDE:
            raise NotIncrementalError(f"it uses `{step.method}`, which cannot be followed")
    return [query.source, [[step.method, _spelled(step.args), _spelled(step.kwargs)] for step in query.steps]]


def _spelled(value: object) -> object:
    if isinstance(value, pl.Expr):
        return {"expression": spell_expression(value)}
    if isinstance(value, pl.DataType | DataTypeClass):
        return _spelled(pl.first().cast(value))
    if (query := query_of(value)) is not None:
        return {"query": _spelled_query(query)}
    if isinstance(value, dict):
        return {"pairs": [[_spelled(key), _spelled(inner)] for key, inner in value.items()]}
    if isinstance(value, list | tuple):
        return [_spelled(inner) for inner in value]
    if value is None or isinstance(value, str | bytes | int | float | Decimal | date | time | timedelta):
        return repr(value)
    raise NotIncrementalError(f"it uses a {type(value).__name__} from outside its inputs")
