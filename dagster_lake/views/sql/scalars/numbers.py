"""The functions of numbers."""

import math
import operator
from collections.abc import Callable

import polars as pl

from dagster_lake.views.plan.steadiness import as_column
from dagster_lake.views.sql.scalars.arithmetic import (
    cut_off,
    negated,
    number_type,
    quotient,
    remainder,
)
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.signatures import Function, fixed, typed
from dagster_lake.views.sql.scalars.types import BIGINT, BOOLEAN, DOUBLE, HUGEINT, MOST_DIGITS, TINYINT
from dagster_lake.views.sql.scalars.values import Value, checked, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError, refused

_MOST_PLACES = 18


def _absolute(value: Value) -> Value:
    value = cast(value, dtype := number_type(value))
    if dtype.is_integer():
        return Value(pl.when(value.expr < 0).then(negated(value).expr).otherwise(value.expr), dtype)
    return Value(value.expr.abs(), dtype)


def _sign(value: Value) -> Value:
    x = cast(value, DOUBLE if number_type(value).is_float() else number_type(value)).expr
    is_positive = (x > 0) & x.is_not_nan() if value.dtype.is_float() else x > 0
    return Value(is_positive.cast(TINYINT, strict=False) - (x < 0).cast(TINYINT, strict=False), TINYINT)


def _to_whole(value: Value, how: Callable[[pl.Expr], pl.Expr]) -> Value:
    dtype = DOUBLE if number_type(value).is_integer() else number_type(value)
    result = pl.Decimal(dtype.precision, 0) if isinstance(dtype, pl.Decimal) else dtype
    return Value(how(cast(value, dtype).expr).cast(result, strict=False), result)


def _rounded(value: Value, places: Value | None, *, cuts_off: bool) -> Value:
    dtype, count = number_type(value), 0 if places is None else fixed(places, BIGINT)
    x = cast(value, dtype).expr
    if count is None:
        return constant(None, dtype)
    if abs(count) > _MOST_PLACES:
        raise refused(f"rounding to over {_MOST_PLACES} places")
    if dtype.is_float():
        wide, step = cast(value, DOUBLE).expr, pl.lit(10.0 ** abs(count), DOUBLE)
        whole = wide * step if count >= 0 else quotient(wide, step)
        whole = whole.truncate(0) if cuts_off else whole.round(mode="half_away_from_zero")
        result = (whole if not count else quotient(whole, step) if count > 0 else whole * step).cast(
            dtype, strict=False
        )
        instead = x if count > 0 or cuts_off else x.is_null().cast(dtype, strict=False)
        return Value(
            result if not count else pl.when(~result.is_finite()).then(instead).otherwise(result), dtype
        )
    if count >= getattr(dtype, "scale", 0):
        return Value(x, dtype)
    result_type = pl.Decimal(dtype.precision, max(count, 0)) if isinstance(dtype, pl.Decimal) else dtype
    if count >= 0:
        result = x.truncate(count) if cuts_off else x.round(count, mode="half_away_from_zero")
        return Value(result.cast(result_type, strict=False), result_type)
    whole = (x.truncate(0).cast(pl.Decimal(MOST_DIGITS, 0), strict=False) if dtype.is_decimal() else x).cast(
        HUGEINT, strict=False
    )
    step = pl.lit(10**-count, HUGEINT)
    return Value(
        (cut_off(whole if cuts_off else whole + whole.sign() * (step // 2), step) * step).cast(result_type),
        result_type,
    )


def _logarithm(x: pl.Expr) -> pl.Expr:
    return checked(x, x <= 0, "there is no logarithm of zero or less. Leave such rows out with CASE")


def _log(first: pl.Expr, second: pl.Expr | None = None) -> pl.Expr:
    if second is None:
        return _log_to(10.0, first)
    base = checked(_log_to(10.0, first), first == 1, "there is no logarithm to the base 1")
    return quotient(_log_to(10.0, second), base)


def _log_to(base: float, x: pl.Expr) -> pl.Expr:
    """A power of the base gives a whole number, where Polars can be just short of one."""
    result = _logarithm(x).log(base)
    return pl.when(pl.lit(base).pow(result.round()) == x).then(result.round()).otherwise(result)


def _bitwise(operation: Callable[[pl.Expr, pl.Expr], pl.Expr]) -> Function:
    def function(left: Value, right: Value) -> Value:
        if not (dtype := number_type(left, right)).is_integer():
            raise MistakeError("only whole numbers have bits. Cast these.")
        return Value(operation(cast(left, dtype).expr, cast(right, dtype).expr), dtype)

    return function


def _real(compute: Callable[[pl.Expr], pl.Expr]) -> Function:
    return typed(DOUBLE, [DOUBLE], lambda x: compute(x))


def _angle(compute: Callable[[pl.Expr], pl.Expr]) -> Function:
    return _real(lambda x: checked(compute(x), x.is_infinite(), "an angle must be finite"))


def _arc(compute: Callable[[pl.Expr], pl.Expr]) -> Function:
    message = "a sine or a cosine is between -1 and 1"
    return _real(lambda x: checked(compute(x), (x.abs() > 1) & x.is_not_nan(), message))


NUMBERS: dict[str, Function] = {
    "abs": _absolute,
    "sign": _sign,
    **dict.fromkeys(("ceil", "ceiling"), lambda x: _to_whole(x, pl.Expr.ceil)),
    "floor": lambda x: _to_whole(x, pl.Expr.floor),
    "round": lambda x, places=None: _rounded(x, places, cuts_off=False),
    "trunc": lambda x, places=None: _rounded(x, places, cuts_off=True),
    "mod": remainder,
    **dict.fromkeys(
        ("pow", "power"), typed(DOUBLE, [DOUBLE] * 2, lambda x, y: x.pow(as_column(y, DOUBLE, x)))
    ),
    "sqrt": _real(
        lambda x: checked(
            x.sqrt(), x < 0, "a negative number has no square root. Leave such rows out with CASE"
        )
    ),
    "cbrt": _real(pl.Expr.cbrt),
    "exp": _real(pl.Expr.exp),
    "ln": _real(lambda x: _logarithm(x).log()),
    "log": typed(DOUBLE, [DOUBLE] * 2, _log),
    "log10": _real(lambda x: _log_to(10.0, x)),
    "log2": _real(lambda x: _log_to(2.0, x)),
    "pi": lambda: constant(math.pi, DOUBLE),
    "degrees": _real(lambda x: x * (180 / math.pi)),
    "radians": _real(lambda x: x * (math.pi / 180)),
    **{"sin": _angle(pl.Expr.sin), "cos": _angle(pl.Expr.cos), "tan": _angle(pl.Expr.tan)},
    **{"asin": _arc(pl.Expr.arcsin), "acos": _arc(pl.Expr.arccos), "atan": _real(pl.Expr.arctan)},
    "atan2": typed(DOUBLE, [DOUBLE] * 2, lambda y, x: pl.arctan2(y, x)),
    "isnan": typed(BOOLEAN, [DOUBLE], lambda x: x.is_nan()),
    "isinf": typed(BOOLEAN, [DOUBLE], lambda x: x.is_infinite()),
    "isfinite": typed(BOOLEAN, [DOUBLE], lambda x: x.is_finite()),
    **{"&": _bitwise(operator.and_), "|": _bitwise(operator.or_), "xor": _bitwise(operator.xor)},
}
