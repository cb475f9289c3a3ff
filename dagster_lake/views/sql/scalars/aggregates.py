"""Aggregates, as plain ones of Polars and an expression over those. GROUP BY and OVER share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from dagster_lake.views.plan.nodes import SortKey
from dagster_lake.views.plan.trees import col
from dagster_lake.views.sql.scalars.arithmetic import number_type, quotient
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.comparisons import check_sortable, in_order
from dagster_lake.views.sql.scalars.reading import scaled_to
from dagster_lake.views.sql.scalars.signatures import fixed, implicit
from dagster_lake.views.sql.scalars.types import (
    BIGINT,
    BOOLEAN,
    DIGITS_IN_64_BITS,
    DOUBLE,
    HUGEINT,
    INTEGER,
    MOST_DIGITS,
    TEXT,
    bits,
    type_name,
)
from dagster_lake.views.sql.scalars.values import TRUE, Value, checked, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError, refused


@dataclass(frozen=True)
class Gathering:
    """The rows that one call of an aggregate sees."""

    store: Callable[[Value], str]
    """Gives a column for a value."""
    take: Callable[[pl.Expr], pl.Expr]
    """Gives the result of an aggregate over such columns. It may be null where there are no rows."""
    among: Value | None = None
    order: Sequence[SortKey] = ()
    is_distinct: bool = False

    def column(self, value: Value) -> pl.Expr:
        """Null in the rows that FILTER leaves out."""
        value = check_sortable(cast(value, INTEGER) if value.dtype == pl.Null else value)
        return col(self.store(value if self.among is None else value.only(self.among.expr)))

    def counted(self, value: Value) -> pl.Expr:
        column = self.column(value)
        count = column.drop_nulls().n_unique() if self.is_distinct else column.count()
        return self.take(count).cast(BIGINT, strict=False).fill_null(0)

    def bag(self, value: Value) -> pl.Expr:
        """For an aggregate that skips nulls and sees no order."""
        return self.column(value).unique() if self.is_distinct else self.column(value)

    def in_order(self, value: Value, *before: SortKey) -> pl.Expr:
        column, keys = self.column(value), [*before, *self.order]
        if not keys:
            return column
        names, descending, nulls_last = zip(*keys, strict=True)
        return column.sort_by(map(col, names), descending=descending, nulls_last=nulls_last)

    def where(self, test: pl.Expr) -> "Gathering":
        return replace(self, among=Value(test if self.among is None else self.among.expr & test, BOOLEAN))


def _count(rows: Gathering, value: Value | None = None) -> Value:
    if value is None and rows.among is None:
        return Value(rows.take(pl.len()).cast(BIGINT, strict=False).fill_null(0), BIGINT)
    return Value(rows.counted(value or TRUE), BIGINT)


def _total(rows: Gathering, value: Value) -> Value:
    """Zero for no rows."""
    own = value.dtype if value.dtype == BOOLEAN else number_type(value)
    if isinstance(own, pl.Decimal):
        dtype: pl.DataType = pl.Decimal(MOST_DIGITS, own.scale)
        return Value(rows.take(rows.bag(value).sum()).cast(dtype, strict=False), dtype)
    dtype = DOUBLE if own.is_float() else HUGEINT
    held = BIGINT if dtype == HUGEINT and bits(own) < 64 else dtype
    return Value(rows.take(rows.bag(cast(value, held)).sum()).cast(dtype, strict=False), dtype)


def _sum(rows: Gathering, value: Value) -> Value:
    return _total(rows, value).only(replace(rows, is_distinct=False).counted(value) > 0)


def _mean(rows: Gathering, value: Value) -> Value:
    total, count = cast(_total(rows, value), DOUBLE), rows.counted(value)
    return Value(quotient(total.expr, count.cast(DOUBLE, strict=False)), DOUBLE).only(count > 0)


def _extreme(rows: Gathering, value: Value, *, is_max: bool) -> Value:
    if value.dtype.is_nested():
        return _at_extreme(replace(rows, is_distinct=False), value, value, is_max=is_max)
    column = rows.column(value)
    best = rows.take(column.max() if is_max else column.min())
    if is_max and value.dtype.is_float():  # Polars skips NaN, which is the greatest in DuckDB.
        has_nan = replace(rows, is_distinct=False).where(value.expr.is_nan()).counted(TRUE) > 0
        best = pl.when(has_nan).then(constant(float("nan"), value.dtype).expr).otherwise(best)
    return Value(best, value.dtype)


def _truth(rows: Gathering, value: Value, *, decisive: bool) -> Value:
    value, rows = implicit(value, BOOLEAN), replace(rows, is_distinct=False)
    found = rows.where(value.expr == decisive).counted(TRUE) > 0
    return Value(found if decisive else ~found, BOOLEAN).only(rows.counted(value) > 0)


def _first(rows: Gathering, value: Value, *before: SortKey, is_last: bool = False) -> Value:
    if rows.among is not None:
        is_kept = rows.store(Value(rows.among.expr.fill_null(False), BOOLEAN))
        before = (SortKey(is_kept, descending=not is_last), *before)
    if rows.is_distinct:
        raise refused("DISTINCT in this aggregate", None, "Leave it out")
    values = rows.in_order(value, *before)
    return Value(rows.take(values.last() if is_last else values.first()), value.dtype)


def _at_extreme(rows: Gathering, value: Value, by: Value, *, is_max: bool) -> Value:
    rows = rows.where(value.expr.is_not_null() & by.expr.is_not_null())
    return _first(rows, value, SortKey(rows.store(in_order(by)), is_max, nulls_last=True))


def _members(rows: Gathering, value: Value) -> tuple[pl.Expr, pl.Expr]:
    """The values that FILTER keeps, in order, and whether there are any."""
    values = rows.in_order(value)
    if rows.among is not None:
        values = values.filter(rows.in_order(TRUE).is_not_null())
    if rows.is_distinct:
        values = values.unique(maintain_order=True)
    return values, _count(replace(rows, is_distinct=False)).expr > 0


def _list(rows: Gathering, value: Value) -> Value:
    value = cast(value, INTEGER) if value.dtype == pl.Null else value
    values, has_rows = _members(rows, value)
    return Value(rows.take(values.implode()), pl.List(value.dtype)).only(has_rows)


def _text(rows: Gathering, value: Value, separator: Value | None = None) -> Value:
    between = "," if separator is None else fixed(separator, TEXT)
    if between is None:
        return constant(None, TEXT)
    value = cast(value, TEXT)
    values, has_rows = _members(rows.where(value.expr.is_not_null()), value)
    return Value(rows.take(values.str.join(between)), TEXT).only(has_rows)


def _spread(*, of_sample: bool, is_root: bool) -> Callable[[Gathering, Value], Value]:
    def aggregate(rows: Gathering, value: Value) -> Value:
        variance = rows.take(rows.bag(implicit(value, DOUBLE)).var(ddof=int(of_sample)))
        variance = checked(
            variance, ~variance.is_finite(), "NaN and infinity have no variance. Leave them out"
        )
        return Value(variance.sqrt() if is_root else variance, DOUBLE)

    return aggregate


def _together(rows: Gathering, one: Value, other: Value, *, ddof: int, is_relative: bool = False) -> Value:
    if rows.is_distinct:
        raise refused("DISTINCT in this aggregate", None, "Leave it out")
    rows = rows.where(one.expr.is_not_null() & other.expr.is_not_null())
    x, y = (rows.column(implicit(each, DOUBLE)) for each in (one, other))
    count = rows.counted(TRUE)
    result = quotient(
        rows.take(((x - x.mean()) * (y - y.mean())).sum()), (count - ddof).cast(DOUBLE, strict=False)
    )
    if is_relative:
        result = quotient(result, rows.take(x.std(ddof=0)) * rows.take(y.std(ddof=0)))
    return Value(result, DOUBLE).only(count > ddof)


def _check_plain(rows: Gathering, value: Value) -> None:
    if rows.order or value.dtype.is_nested():
        raise refused(
            f"a quantile or a mode {'with ORDER BY' if rows.order else f'of {type_name(value.dtype)}'}"
        )


def _mode(rows: Gathering, value: Value) -> Value:
    _check_plain(rows, value)
    return Value(rows.take(rows.bag(value).drop_nulls().mode().min()), value.dtype)


def _quantile(rows: Gathering, value: Value, share: Value, *, interpolates: bool) -> Value:
    _check_plain(rows, value)
    part: Any = fixed(share, DOUBLE)
    if part is None or not 0 <= part <= 1:
        raise MistakeError("a quantile is a constant between 0 and 1.")
    if interpolates:
        value = cast(value, DOUBLE) if number_type(value).is_integer() else value
    values = rows.bag(value).drop_nulls().sort()
    count = values.len().cast(DOUBLE, strict=False)

    def at(position: pl.Expr) -> pl.Expr:
        return rows.take(
            values.get(position.cast(BIGINT, strict=False).clip(lower_bound=0), null_on_oob=True)
        )

    if not interpolates:
        below = (
            (count * part).round(9).ceil()
            if share.dtype.is_decimal()
            else count - (count - count * part).floor()
        )
        return Value(at(below - 1), value.dtype)
    low, high = at(((count - 1) * part).floor()), at(((count - 1) * part).ceil())
    position = (rows.counted(value) - 1) * part
    fraction, dtype = position - position.floor(), value.dtype
    if isinstance(dtype, pl.Decimal):
        step = (high - low).to_physical().cast(DOUBLE, strict=False) * fraction
        # DuckDB rounds a narrow decimal down, and a wide one towards zero.
        is_up = (low.to_physical() + step < 0) & ((dtype.precision or 0) > DIGITS_IN_64_BITS)
        step = pl.when(is_up).then(step.ceil()).otherwise(step.floor()).cast(HUGEINT, strict=False)
        return Value(scaled_to(low.to_physical() + step, dtype, is_strict=False), dtype)
    between = (low * (1 - fraction) + high * fraction).cast(dtype, strict=False)
    return Value(pl.when(fraction == 0).then(low).otherwise(between), dtype)


def _median(rows: Gathering, value: Value) -> Value:
    return _quantile(rows, value, constant(0.5, DOUBLE), interpolates=value.dtype not in (TEXT, BOOLEAN))


def _named(names: str, aggregate: Callable[..., Value]) -> dict[str, Callable[..., Value]]:
    return dict.fromkeys(names.split(), aggregate)


AGGREGATES: dict[str, Callable[..., Value]] = {
    **_named("count count_star", _count),
    **_named("count_if countif", lambda rows, test: _sum(rows, implicit(test, BOOLEAN))),
    "sum": _sum,
    **_named("avg mean", _mean),
    "min": lambda rows, value: _extreme(rows, value, is_max=False),
    "max": lambda rows, value: _extreme(rows, value, is_max=True),
    "bool_or": lambda rows, value: _truth(rows, value, decisive=True),
    "bool_and": lambda rows, value: _truth(rows, value, decisive=False),
    **_named("first arbitrary", lambda rows, value: _first(rows, value)),
    "last": lambda rows, value: _first(rows, value, is_last=True),
    "any_value": lambda rows, value: _first(rows.where(value.expr.is_not_null()), value),
    **_named("arg_min argmin min_by", lambda rows, value, by: _at_extreme(rows, value, by, is_max=False)),
    **_named("arg_max argmax max_by", lambda rows, value, by: _at_extreme(rows, value, by, is_max=True)),
    **_named("list array_agg", _list),
    **_named("string_agg group_concat listagg", _text),
    **_named("variance var_samp", _spread(of_sample=True, is_root=False)),
    "var_pop": _spread(of_sample=False, is_root=False),
    **_named("stddev stddev_samp", _spread(of_sample=True, is_root=True)),
    "stddev_pop": _spread(of_sample=False, is_root=True),
    "covar_samp": lambda rows, y, x: _together(rows, y, x, ddof=1),
    "covar_pop": lambda rows, y, x: _together(rows, y, x, ddof=0),
    "corr": lambda rows, y, x: _together(rows, y, x, ddof=0, is_relative=True),
    "median": _median,
    "quantile_cont": lambda rows, value, share: _quantile(rows, value, share, interpolates=True),
    **_named(
        "quantile quantile_disc", lambda rows, value, share: _quantile(rows, value, share, interpolates=False)
    ),
    "mode": _mode,
}
SEE_ORDER = {
    "first",
    "arbitrary",
    "last",
    "any_value",
    "list",
    "array_agg",
    "string_agg",
    "group_concat",
    "listagg",
}
