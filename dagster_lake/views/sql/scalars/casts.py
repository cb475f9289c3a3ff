"""Casts, which round and fail as DuckDB's do."""

from collections.abc import Sequence
from decimal import Decimal

import polars as pl

from dagster_lake.views.sql.scalars.printing import printed
from dagster_lake.views.sql.scalars.reading import interval_of, read, scaled_to
from dagster_lake.views.sql.scalars.types import (
    BIGINT,
    BOOLEAN,
    DOUBLE,
    FLOAT,
    HUGEINT,
    INTERVAL,
    MONTHS,
    TEXT,
    TIME,
    TIMESTAMP,
    bits,
    common_type,
    digits_and_scale,
    inner_type,
    type_name,
)
from dagster_lake.views.sql.scalars.values import Value, checked, constant, folded
from dagster_lake.views.sql.syntax.mistakes import refused


def cast(value: Value, to: pl.DataType, *, is_strict: bool = True) -> Value:
    if value.dtype == to:
        return constant(value.constant, to) if value.is_literal else value
    if value.dtype == pl.Null:
        return constant(None, to)
    if value.is_constant and isinstance(value.constant, Decimal) and to == DOUBLE:
        return constant(float(value.constant), to)
    if value.is_constant and (value.dtype, to) == (TEXT, INTERVAL) and is_strict:
        return constant(None, to) if value.constant is None else interval_of(value.constant)
    if (result := _converted(value, to, is_strict)) is None:
        raise refused(f"a cast from {type_name(value.dtype)} to {type_name(to)}")
    return folded(Value(result, to)) if value.is_constant else Value(result, to)


def alike(values: Sequence[Value]) -> list[Value]:
    dtype = common_type(values)
    return [cast(each, dtype) for each in values]


def _converted(value: Value, to: pl.DataType, is_strict: bool) -> pl.Expr | None:
    x, own = value.expr, value.dtype
    if to == TEXT:
        return printed(x, own)
    if own == TEXT:
        return read(value, to, is_strict=is_strict)
    if own.is_numeric() or own == BOOLEAN:
        return x != 0 if to == BOOLEAN else _number(x, own, to, is_strict) if to.is_numeric() else None
    if own in (pl.Date, pl.Datetime) and to in (pl.Date, pl.Datetime):
        return x.cast(to, strict=False)
    if own == TIMESTAMP and to == TIME:
        return x.dt.time()
    if own == INTERVAL and to == MONTHS:
        return pl.when(x.is_not_null()).then(pl.struct(_lake_months=pl.lit(0, BIGINT), _lake_rest=x))
    if isinstance(own, pl.Struct) and isinstance(to, pl.Struct):  # Only to the types that tables have.
        return x.cast(to, strict=is_strict)
    if own == pl.List and to == pl.List:
        if inner_type(own) == pl.Null:
            return x.cast(to, strict=False)
        return x.list.eval(
            cast(Value(pl.element(), inner_type(own)), inner_type(to), is_strict=is_strict).expr
        )
    return None


def _number(x: pl.Expr, own: pl.DataType, to: pl.DataType, is_strict: bool) -> pl.Expr:
    if own == BOOLEAN:
        return x.cast(pl.Int8, strict=False).cast(to, strict=is_strict and to.is_decimal())
    if to.is_float():
        result = x.cast(to, strict=False)
        if (own, to) != (DOUBLE, FLOAT):
            return result
        is_beyond = result.is_infinite() & x.is_finite()
        return (
            checked(result, is_beyond, "a number is too large for FLOAT")
            if is_strict
            else pl.when(~is_beyond).then(result)
        )
    if own.is_float():
        if not isinstance(to, pl.Decimal):
            return x.round().cast(to, strict=is_strict)
        whole = (x.cast(DOUBLE, strict=False) * 10.0**to.scale).round(mode="half_away_from_zero")
        return scaled_to(
            whole.cast(own, strict=False).cast(HUGEINT, strict=is_strict), to, is_strict=is_strict
        )
    if own.is_integer() and to.is_integer():
        return x.cast(to, strict=is_strict and bits(to) < bits(own))
    (digits, scale), (new_digits, new_scale) = map(digits_and_scale, (own, to))
    if new_scale < scale:
        x, digits = x.round(new_scale, mode="half_away_from_zero"), digits + 1
    is_safe = digits - scale <= new_digits - new_scale - to.is_integer() and own != HUGEINT
    return x.cast(to, strict=is_strict and not is_safe)
