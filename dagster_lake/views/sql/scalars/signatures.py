"""What a function takes and gives."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import polars as pl

from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.types import BIGINT, BOOLEAN, DATE, DOUBLE, HUGEINT, TIMESTAMP, type_name
from dagster_lake.views.sql.scalars.values import Value, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError, refused

Function = Callable[..., Value]


@dataclass(frozen=True)
class Fixed:
    """An argument that must be a constant. The function gets it as a Python value."""

    dtype: pl.DataType


def implicit(value: Value, to: pl.DataType) -> Value:
    """As DuckDB casts an argument without being asked. A TIMESTAMP is one in UTC."""
    own = value.dtype
    is_widened = {
        BIGINT: own.is_integer() and own != HUGEINT,
        DOUBLE: own.is_numeric(),
        TIMESTAMP: own in (DATE, pl.Datetime),
        BOOLEAN: own.is_numeric() or own == pl.String,
    }.get(to, False)
    if not (own in (to, pl.Null) or is_widened or (value.is_literal and own == pl.String)):
        raise MistakeError(
            f"this is {type_name(own)}, where {type_name(to)} is needed.{' Cast it.' * (not own.is_nested())}"
        )
    return cast(value, to)


def fixed(value: Value, dtype: pl.DataType) -> Any:
    if not value.is_constant:
        raise refused("a column in place of a constant argument", None, "Use CASE to choose among constants")
    return implicit(value, dtype).constant


def typed(
    result: pl.DataType, takes: Sequence[pl.DataType | Fixed], compute: Callable[..., pl.Expr]
) -> Function:
    """A function of plain types, whose result is null if a fixed argument is."""

    @wraps(compute)
    def function(*values: Value) -> Value:
        arguments = [
            fixed(value, kind.dtype) if isinstance(kind, Fixed) else implicit(value, kind).expr
            for value, kind in zip(values, takes, strict=False)
        ]
        if any(each is None for each in arguments):
            return constant(None, result)
        expr = compute(*arguments)
        return Value(expr.cast(result, strict=False) if result.is_numeric() else expr, result)

    return function


def check_count(name: str, function: Callable[..., Any], count: int, *, besides: int = 0) -> None:
    try:
        inspect.signature(function).bind(*range(besides + count))
    except TypeError:
        raise MistakeError(
            f"`{name}` with {count} argument{'s' * (count != 1)} is not supported. Check the call."
        ) from None
