"""Grouped sums, counts and means, kept as exact integers so that a retracted row leaves no trace.

The state has a row for each group, term and bucket, with an amount. Term 0 counts the group's rows; each
aggregate has a term for its count and one for its sum. A float is a whole number times a power of two, and
goes in the bucket of its magnitude. NaN and the infinities are counted in buckets of their own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
from polars.exceptions import InvalidOperationError

from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import columns
from dagster_lake.views.recording import Step

_TERM, _BUCKET, _AMOUNT = "_lake_term", "_lake_bucket", "_lake_amount"
WHOLE = "_lake_whole"
"""The constant key of totals over all rows."""
_NAN, _INFINITY, _MINUS_INFINITY = -1, -2, -3
_BUCKET_BITS = 32
_BUCKET_SHIFT = 12
"""Puts the magnitudes from 0.001 to a million in one bucket."""
_EXPONENT_BIAS = 1075


@dataclass(frozen=True, eq=False)
class Aggregate:
    name: str
    function: str
    value: pl.Expr
    value_type: pl.DataType
    result_type: pl.DataType

    @property
    def needs_sum(self) -> bool:
        return self.function in {"sum", "mean"}


@dataclass(frozen=True, eq=False)
class Grouping:
    select_keys: Step
    keys: list[str]
    aggregates: Sequence[Aggregate]

    @property
    def is_whole(self) -> bool:
        return self.keys == [WHOLE]

    def is_possible(self, state: pl.DataFrame) -> bool:
        return state.filter((pl.col(_TERM) == 0) & (pl.col(_AMOUNT) < 0)).is_empty()

    def accumulate(self, rows: pl.LazyFrame, sign: int = 1) -> pl.DataFrame:
        """The state of these rows alone, from one pass over them."""
        buckets: dict[str, pl.Expr] = {}
        amounts: dict[str, pl.Expr] = {}
        for index, aggregate in enumerate(self.aggregates):
            count, total = _terms(index)
            if aggregate.function != "len":
                amounts[f"{_AMOUNT}{count}"] = aggregate.value.is_not_null().cast(pl.Int64)
            if aggregate.needs_sum and aggregate.value_type.is_float():
                buckets[f"{_BUCKET}{total}"], amounts[f"{_AMOUNT}{total}"] = _float_parts(aggregate.value)
            elif aggregate.needs_sum:
                amounts[f"{_AMOUNT}{total}"] = aggregate.value.to_physical().cast(pl.Int128)
        keys = self.select_keys
        rows = rows.with_columns(pl.lit(0).alias(WHOLE)) if self.is_whole else rows
        sums = (
            rows.select(*keys.args, **keys.kwargs, **buckets, **amounts)
            .group_by(*columns(self.keys), *buckets)
            .agg(*(pl.col(name).sum() for name in amounts), pl.len().alias(f"{_AMOUNT}0"))
            .collect()
        )
        terms = [0, *(int(name.removeprefix(_AMOUNT)) for name in amounts)]
        return self.combine(
            sums.select(
                *columns(self.keys),
                pl.lit(term, pl.Int32).alias(_TERM),
                (pl.col(f"{_BUCKET}{term}") if f"{_BUCKET}{term}" in buckets else pl.lit(0))
                .cast(pl.Int32)
                .alias(_BUCKET),
                (pl.col(f"{_AMOUNT}{term}").cast(pl.Int128) * sign).alias(_AMOUNT),
            )
            for term in terms
        )

    def combine(self, states: Iterable[pl.DataFrame]) -> pl.DataFrame:
        summed = pl.concat(states).group_by(*columns(self.keys), _TERM, _BUCKET).agg(pl.col(_AMOUNT).sum())
        return summed.filter(pl.col(_AMOUNT) != 0)

    def results(self, state: pl.DataFrame) -> pl.DataFrame:
        """The rows of `group_by.agg`. The same state always gives the same bits."""
        parts = {f"{_AMOUNT}0": _total(0)}
        for index, aggregate in enumerate(self.aggregates):
            count, total = _terms(index)
            parts[f"{_AMOUNT}{count}"] = _total(0 if aggregate.function == "len" else count)
            if aggregate.needs_sum:
                parts[f"{_AMOUNT}{total}"] = (
                    _float_total(total) if aggregate.value_type.is_float() else _total(total)
                )
        # A total has its one row even over no rows.
        totals = state.select(**parts) if self.is_whole else state.group_by(columns(self.keys)).agg(**parts)
        results = (
            _result(aggregate, totals, *_terms(index)) for index, aggregate in enumerate(self.aggregates)
        )
        return pl.DataFrame([*([] if self.is_whole else totals.select(columns(self.keys))), *results])


def for_storage(state: pl.DataFrame) -> pl.DataFrame:
    """Parquet has no 128-bit integer."""
    return state.with_columns(pl.col(_AMOUNT).cast(pl.Decimal(38, 0)))


def from_storage(state: pl.DataFrame) -> pl.DataFrame:
    return state.with_columns(pl.col(_AMOUNT).to_physical())


def _terms(index: int) -> tuple[int, int]:
    return 2 * index + 1, 2 * index + 2


def _total(term: int) -> pl.Expr:
    return pl.col(_AMOUNT).filter(pl.col(_TERM) == term).sum()


def _float_parts(value: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    number = value.cast(pl.Float64).fill_null(0.0)
    bits = number.abs().reinterpret(dtype=pl.Int64)
    exponent, fraction = bits // 2**52, bits % 2**52
    place = exponent.clip(lower_bound=1) + _BUCKET_SHIFT
    whole = (fraction + (exponent > 0).cast(pl.Int64) * 2**52) * pl.when(number < 0).then(-1).otherwise(1)
    amount = whole.cast(pl.Int128) * pl.lit(2, pl.Int64).pow(place % _BUCKET_BITS).cast(pl.Int128)
    special = pl.when(number.is_nan()).then(_NAN).when(number > 0).then(_INFINITY).otherwise(_MINUS_INFINITY)
    is_finite = number.is_finite()
    return pl.when(is_finite).then(place // _BUCKET_BITS).otherwise(special), pl.when(is_finite).then(
        amount
    ).otherwise(1)


def _float_total(term: int) -> pl.Expr:
    bucket = pl.col(_BUCKET)
    power = bucket * _BUCKET_BITS - _BUCKET_SHIFT - _EXPONENT_BIAS
    # In two halves, since the whole power of two can be beyond a float when the product is not.
    value = (
        pl.col(_AMOUNT).cast(pl.Float64) * pl.lit(2.0).pow(power // 2) * pl.lit(2.0).pow(power - power // 2)
    )
    specials = {_NAN: float("nan"), _INFINITY: float("inf"), _MINUS_INFINITY: float("-inf")}
    value = pl.coalesce(bucket.replace_strict(specials, default=None, return_dtype=pl.Float64), value)
    return value.filter(pl.col(_TERM) == term).sort().implode().list.sum()


def _result(aggregate: Aggregate, totals: pl.DataFrame, count_term: int, total_term: int) -> pl.Series:
    count = totals[f"{_AMOUNT}{count_term}"]
    result = totals[f"{_AMOUNT}{total_term}"] if aggregate.needs_sum else count
    scale = aggregate.value_type.scale if isinstance(aggregate.value_type, pl.Decimal) else 0
    try:
        if aggregate.function == "mean":
            result = result.cast(pl.Float64) / count.replace(0, None).cast(pl.Float64) / 10.0**scale
        elif aggregate.needs_sum and scale:
            result = pl.Series(result.cast(pl.Decimal(38, 0)).to_arrow().view(pa.decimal128(38, scale)))
        return result.cast(aggregate.result_type).alias(aggregate.name)
    except InvalidOperationError as error:
        raise InputError(
            f"the {aggregate.function} {aggregate.name!r} does not fit {aggregate.result_type}, where Polars "
            "would wrap it around. Cast the column to a wider type before summing."
        ) from error
