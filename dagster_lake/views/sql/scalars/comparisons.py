"""Comparisons, and the choices between values that rest on them."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress

import polars as pl

from dagster_lake.views.sql.algebra.conditions import any_of
from dagster_lake.views.sql.scalars.casts import alike, cast
from dagster_lake.views.sql.scalars.signatures import Function
from dagster_lake.views.sql.scalars.types import BOOLEAN, MONTHS, TEXT, common_type, inner_type, type_name
from dagster_lake.views.sql.scalars.values import Value, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError, refused

TESTS: dict[str, Callable[[pl.Expr, pl.Expr], pl.Expr]] = {
    **{"=": operator.eq, "<>": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt},
    **{">=": operator.ge, "is": pl.Expr.eq_missing, "is not": pl.Expr.ne_missing},
}
_EQUALITIES = ("=", "<>", "is", "is not")


def comparable(values: Sequence[Value], *, for_equality: bool = True) -> list[Value]:
    """The one column among constants keeps its type if it can, so that files are skipped by it."""
    others = [each for each in values if each.dtype not in (TEXT, pl.Null)]
    dtype = common_type(others if for_equality and others else values, keeps_scale=True)
    if dtype.is_nested():
        raise refused(f"comparing {type_name(dtype)}", None, "Compare its parts, or add it to a date first")
    wide = [cast(each, BOOLEAN if dtype == pl.Null else dtype) for each in values]
    columns = [each for each in values if not each.is_constant]
    if (
        len(columns) == 1
        and not dtype.is_float()
        and (own := columns[0].dtype) not in (dtype, TEXT, BOOLEAN, pl.Null)
    ):
        with suppress(MistakeError):  # A constant does not fit the column's type.
            narrow = [cast(each, own) if each.is_constant else columns[0] for each in wide]
            if all(
                cast(one, dtype).constant == other.constant for one, other in zip(narrow, wide, strict=True)
            ):
                return narrow
    return wide


def compared(test: str, left: Value, right: Value) -> Value:
    left, right = comparable([left, right], for_equality=test in _EQUALITIES)
    return Value(TESTS[test](left.expr, right.expr), BOOLEAN)


def between(value: Value, low: Value, high: Value) -> Value:
    value, low, high = comparable([value, low, high], for_equality=False)
    return Value((value.expr >= low.expr) & (value.expr <= high.expr), BOOLEAN)


def among(value: Value, *members: Value) -> Value:
    value, *others = comparable([value, *members])
    is_listed = [
        each.is_constant and each.constant is not None and not value.dtype.is_float() for each in others
    ]
    tests = [value.expr == each.expr for each, listed in zip(others, is_listed, strict=True) if not listed]
    if constants := [each.constant for each, listed in zip(others, is_listed, strict=True) if listed]:
        series = pl.Series(constants, dtype=None if value.dtype.is_temporal() else value.dtype)
        tests.insert(0, value.expr.is_in(series.cast(value.dtype).implode()))
    return Value(any_of(tests), BOOLEAN)


def chosen(tests: Sequence[Value], results: Sequence[Value]) -> Value:
    """The last result has no test."""
    *earlier, last = alike(results)
    return Value(
        _first_true([each.expr for each in tests], [each.expr for each in earlier], last.expr), last.dtype
    )


def _first_true(tests: Sequence[pl.Expr], results: Sequence[pl.Expr], last: pl.Expr) -> pl.Expr:
    """A long chain would be deeper than an expression can be."""
    if len(tests) > 32:
        half = len(tests) // 2
        early, late = (
            _first_true(tests[:half], results[:half], last),
            _first_true(tests[half:], results[half:], last),
        )
        return pl.when(any_of(tests[:half])).then(early).otherwise(late)
    for test, result in zip(reversed(tests), reversed(results), strict=True):
        last = pl.when(test).then(result).otherwise(last)
    return last


def coalesced(first: Value, *others: Value) -> Value:
    values = alike([first, *others])
    return Value(pl.coalesce(each.expr for each in values), values[0].dtype)


def _extreme(pick: Callable[..., pl.Expr], first: Value, *others: Value) -> Value:
    values = comparable(alike([first, *others]))
    best = pick(each.expr for each in values)
    if pick is pl.max_horizontal and values[0].dtype.is_float():
        has_nan = any_of([each.expr.is_nan() for each in values])
        best = pl.when(has_nan).then(constant(float("nan"), values[0].dtype).expr).otherwise(best)
    return Value(best, values[0].dtype)


def _null_if(value: Value, other: Value) -> Value:
    return value.only(~compared("=", value, other).expr.fill_null(False))


def in_order(value: Value) -> Value:
    """One that Polars sorts as DuckDB sorts this: a null inside of it is the greatest. Only to sort by."""
    check_sortable(value)
    return Value(_nulls_marked(value.expr, value.dtype), value.dtype) if value.dtype.is_nested() else value


def _nulls_marked(x: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    def marked(part: pl.Expr, own: pl.DataType) -> pl.Expr:
        return pl.struct(is_null=part.is_null(), value=_nulls_marked(part, own))

    if isinstance(dtype, pl.Struct):
        fields = enumerate(pl.Schema(dtype.to_schema()).dtypes())
        return pl.when(x.is_not_null()).then(
            pl.struct(marked(x.struct[at], own).alias(str(at)) for at, own in fields)
        )
    return x.list.eval(marked(pl.element(), inner_type(dtype))) if dtype == pl.List else x


def check_sortable(value: Value) -> Value:
    if value.dtype == MONTHS:
        raise refused(
            "keeping an INTERVAL with months", None, "Add it to a date, or keep the number of months"
        )
    return value


CHOICES: dict[str, Function] = {
    "greatest": lambda first, *others: _extreme(pl.max_horizontal, first, *others),
    "least": lambda first, *others: _extreme(pl.min_horizontal, first, *others),
    "nullif": _null_if,
}
