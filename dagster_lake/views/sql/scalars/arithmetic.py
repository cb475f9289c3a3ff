"""The operators on numbers. Polars wraps around and rounds down where DuckDB fails and cuts off."""

import operator
from collections.abc import Callable

import polars as pl

from dagster_lake.views.plan.steadiness import as_column
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.types import (
    BIGINT,
    DIGITS_IN_64_BITS,
    DOUBLE,
    FLOAT,
    HUGEINT,
    MOST_DIGITS,
    TEXT,
    bits,
    common_type,
    digits_and_scale,
    held_type,
    type_name,
)
from dagster_lake.views.sql.scalars.values import Value, checked, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError

_Operation = Callable[[pl.Expr, pl.Expr], pl.Expr]


def number_type(*values: Value) -> pl.DataType:
    for each in values:
        if not (each.dtype.is_numeric() or each.dtype == pl.Null or (each.is_literal and each.dtype == TEXT)):
            raise MistakeError(f"here is a {type_name(each.dtype)} where a number is needed. Cast it.")
    dtype = common_type(values, keeps_scale=True)
    if dtype == TEXT:
        raise MistakeError("here is a text where a number is needed. Cast it.")
    return held_type(dtype)


def added(left: Value, right: Value, operation: _Operation = operator.add) -> Value:
    dtype = number_type(left, right)
    if not isinstance(dtype, pl.Decimal):
        return _of_one_type(operation, left, right, dtype)
    widest = max(digits_and_scale(_exact(each, dtype).dtype)[0] for each in (left, right))
    needed = digits_and_scale(dtype)[0] + 1
    digits = min(needed, DIGITS_IN_64_BITS if widest <= DIGITS_IN_64_BITS else MOST_DIGITS)
    wide = pl.Decimal(MOST_DIGITS, dtype.scale)
    result = operation(*(cast(each, wide).expr for each in (left, right)))
    return _narrowed(result, digits, dtype.scale, needed)


def subtracted(left: Value, right: Value) -> Value:
    return added(left, right, operator.sub)


def multiplied(left: Value, right: Value) -> Value:
    dtype = number_type(left, right)
    if not dtype.is_decimal():
        return _of_one_type(operator.mul, left, right, dtype)
    left, right = _exact(left, dtype), _exact(right, dtype)
    digits, scales = zip(*(digits_and_scale(each.dtype) for each in (left, right)), strict=True)
    if (scale := sum(scales)) > MOST_DIGITS:
        raise MistakeError(f"this product has over {MOST_DIGITS} decimals. Cast a factor to DOUBLE.")
    is_narrow = max(digits) <= DIGITS_IN_64_BITS and scale < DIGITS_IN_64_BITS
    # Polars gives a product the larger scale of its factors.
    product = (
        cast(left, pl.Decimal(MOST_DIGITS, scale)).expr * cast(right, pl.Decimal(MOST_DIGITS, scales[1])).expr
    )
    return _narrowed(
        product, min(sum(digits), DIGITS_IN_64_BITS if is_narrow else MOST_DIGITS), scale, sum(digits)
    )


def negated(value: Value) -> Value:
    dtype = number_type(value)
    if dtype.is_integer():
        return subtracted(constant(0, dtype), value)
    return Value(-cast(value, dtype).expr, dtype)


def divided(left: Value, right: Value) -> Value:
    dtype = FLOAT if number_type(left, right) == FLOAT else DOUBLE
    return Value(quotient(cast(left, dtype).expr, cast(right, dtype).expr, dtype), dtype)


def quotient(left: pl.Expr, right: pl.Expr, dtype: pl.DataType = DOUBLE) -> pl.Expr:
    """Of floats. Polars would multiply by the reciprocal of a constant, which rounds otherwise."""
    return left / as_column(right, dtype, left)


def whole_quotient(left: Value, right: Value) -> Value:
    dtype = number_type(left, right)
    if not dtype.is_integer():
        return divided(left, right).only(cast(right, dtype).expr != 0)
    wide = BIGINT if bits(dtype) < 64 else HUGEINT
    return Value(cut_off(cast(left, wide).expr, cast(right, wide).expr).cast(dtype), dtype)


def cut_off(left: pl.Expr, right: pl.Expr) -> pl.Expr:
    """The quotient of whole numbers, rounded towards zero."""
    return left.abs() // right.abs() * left.sign() * right.sign()


def remainder(left: Value, right: Value) -> Value:
    dtype = number_type(left, right)
    if isinstance(dtype, pl.Decimal):
        shapes = [digits_and_scale(_exact(each, dtype).dtype) for each in (left, right)]
        dtype = (
            DOUBLE if max(digits - scale for digits, scale in shapes) + dtype.scale > MOST_DIGITS else dtype
        )
    if dtype.is_float():
        x, y = (cast(cast(each, dtype), DOUBLE).expr for each in (left, right))
        return Value(_float_remainder(x, y).cast(dtype, strict=False), dtype)
    x, y = cast(left, dtype).expr, cast(right, dtype).expr
    y = pl.when(y != 0).then(y)
    floored = x % y
    rest = pl.when((floored != 0) & ((x < 0) != (y < 0))).then(floored - y).otherwise(floored)
    return Value(rest.cast(dtype, strict=False), dtype)


def _float_remainder(x: pl.Expr, y: pl.Expr) -> pl.Expr:
    """Exact while the quotient has at most 53 bits, since the product's rounding error is taken off too."""
    size, step = x.abs(), y.abs()
    times = quotient(size, step).floor()
    is_vast = (times > 2.0**53) & x.is_finite() & y.is_finite() & (y != 0)
    (a, b), (c, d), product = _halves(times), _halves(step), times * step
    rest = size - product - (a * c - product + a * d + b * c + b * d)
    rest += step * (rest < 0).cast(DOUBLE, strict=False)
    rest = (
        pl.when((size < step) & y.is_not_nan())
        .then(x)
        .otherwise(rest * pl.when(x < 0).then(-1.0).otherwise(1.0))
    )
    return checked(rest, is_vast, "a float is too large for an exact remainder. Cast it to HUGEINT")


def _halves(x: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _exact(value: Value, otherwise: pl.DataType) -> Value:
    return value if value.dtype.is_numeric() else cast(value, otherwise)


def _narrowed(result: pl.Expr, digits: int, scale: int, needed: int) -> Value:
    dtype = pl.Decimal(digits, scale)
    return Value(result.cast(dtype, strict=digits < needed), dtype)


def _of_one_type(operation: _Operation, left: Value, right: Value, dtype: pl.DataType) -> Value:
    left, right = cast(left, dtype), cast(right, dtype)
    if dtype.is_float():
        return Value(operation(left.expr, right.expr), dtype)
    wide = pl.Decimal(MOST_DIGITS, 0) if bits(dtype) > 64 else HUGEINT if bits(dtype) > 32 else BIGINT
    return Value(operation(cast(left, wide).expr, cast(right, wide).expr).cast(dtype), dtype)
