"""Sums that are kept as exact integers, so that a row that is taken back leaves no trace.

The state has a row for each group, term and bucket, whose weight is the amount. Term 0 counts the group's
rows, and each summed column is a term. A float is a whole number times a power of two, and goes in the bucket
of its magnitude. NaN and the infinities are counted in buckets of their own.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dagster_lake.table.frames.multiset import WEIGHT, consolidated
from dagster_lake.views.plan.trees import col

TERM, BUCKET, GROUP = "_lake_term", "_lake_bucket", "_lake_group"
OWN_COLUMNS = {TERM: pl.Int32(), BUCKET: pl.Int32(), WEIGHT: pl.Int128()}

_NAN, _INFINITY, _MINUS_INFINITY = -1, -2, -3
_BUCKET_BITS = 32
_BUCKET_SHIFT = 12
"""Puts the magnitudes from 0.001 to a million in one bucket."""
_EXPONENT_BIAS = 1075

Floats = NDArray[np.float64]
Wide = tuple[Floats, Floats]
"""A number with twice the digits of a float, as the sum of two."""


def accumulated(
    rows: pl.LazyFrame, keys: Sequence[str], terms: Mapping[str, pl.DataType], *, is_weighted: bool
) -> pl.DataFrame:
    """The state of these rows alone, from one pass over them."""
    buckets: dict[str, pl.Expr] = {}
    amounts = {"_lake_amount0": pl.col(WEIGHT).cast(pl.Int64)}
    for term, (name, dtype) in enumerate(terms.items(), start=1):
        if dtype.is_float():
            buckets[f"{BUCKET}{term}"], amount = _float_parts(col(name))
        else:
            amount = col(name).to_physical().cast(pl.Int64 if dtype == pl.Boolean else pl.Int128)
        amounts[f"_lake_amount{term}"] = amount * pl.col(WEIGHT) if is_weighted else amount
    values, by = rows.select(*map(col, keys), **buckets, **amounts), [*map(col, keys), *buckets]
    totals = [pl.col(name).sum() for name in amounts]
    sums = (values.group_by(by).agg(totals) if by else values.select(totals)).collect()
    return consolidated(
        *(
            sums.select(
                *map(col, keys),
                pl.lit(term, pl.Int32).alias(TERM),
                (pl.col(bucket) if bucket in buckets else pl.lit(0)).cast(pl.Int32).alias(BUCKET),
                pl.col(amount).cast(pl.Int128).alias(WEIGHT),
            )
            for term, amount in enumerate(amounts)
            for bucket in [f"{BUCKET}{term}"]
        )
    )


def whole_sums(state: pl.DataFrame, term: int, groups: int) -> pl.Series:
    """`state` has the number of each row's group."""
    own = state.filter(pl.col(TERM) == term)
    positions = np.full(groups, own.height)
    positions[own[GROUP].to_numpy()] = np.arange(own.height)
    return pl.concat([own[WEIGHT], pl.Series([0], dtype=pl.Int128)]).gather(positions)


def float_sums(state: pl.DataFrame, term: int, groups: int) -> Wide:
    """The same state always gives the same bits."""
    amount = pl.col(WEIGHT)
    own = state.filter(pl.col(TERM) == term).with_columns(
        _lake_high=amount.cast(pl.Float64),
        _lake_low=(amount - amount.cast(pl.Float64).cast(pl.Int128)).cast(pl.Float64),
    )
    high, low, special = np.zeros(groups), np.zeros(groups), np.zeros(groups)
    with np.errstate(all="ignore"):
        for (number,), part in sorted(own.partition_by(BUCKET, as_dict=True).items()):
            at = part[GROUP].to_numpy()
            if number < 0:
                special[at] += {_NAN: np.nan, _INFINITY: np.inf, _MINUS_INFINITY: -np.inf}[number]
                continue
            power = number * _BUCKET_BITS - _BUCKET_SHIFT - _EXPONENT_BIAS
            value = (
                np.ldexp(part["_lake_high"].to_numpy(), power),
                np.ldexp(part["_lake_low"].to_numpy(), power),
            )
            high[at], low[at] = _plus((high[at], low[at]), value)
    return np.where(special == 0, high, special), low


def spread(count: Floats, total: Wide, squares: Wide, errors: Wide) -> Floats:
    """The sum of the squared distances from the mean. Its two parts nearly cancel, hence the digits."""
    with np.errstate(all="ignore"):
        squares = _plus(squares, errors)
        high, low = _times(total, total)
        excess, _ = _plus(_times(squares, (count, np.zeros_like(count))), (-high, -low))
        is_noise = excess < squares[0] * count * 2.0**-100
        return np.where(np.isfinite(total[0]), np.where(is_noise, 0, excess / count), np.nan)


def _two_sum(one: Floats, other: Floats) -> Wide:
    total = one + other
    part = total - one
    return total, np.where(np.isfinite(total), (one - (total - part)) + (other - part), 0)


def _plus(one: Wide, other: Wide) -> Wide:
    high, low = _two_sum(one[0], other[0])
    return _two_sum(high, low + one[1] + other[1])


def _times(one: Wide, other: Wide) -> Wide:
    def halves(value: Floats) -> Wide:
        scaled = value * (2.0**27 + 1)
        return (high := scaled - (scaled - value)), value - high

    (a, b), (c, d), product = halves(one[0]), halves(other[0]), one[0] * other[0]
    error = a * c - product + a * d + b * c + b * d
    return _two_sum(product, error + one[0] * other[1] + one[1] * other[0])


def _float_parts(value: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
    number = value.cast(pl.Float64).fill_null(0.0)
    bits = number.abs().reinterpret(dtype=pl.Int64)
    exponent, fraction = bits // 2**52, bits % 2**52
    place = exponent.clip(lower_bound=1) + _BUCKET_SHIFT
    whole = (fraction + (exponent > 0).cast(pl.Int64) * 2**52) * pl.when(number < 0).then(-1).otherwise(1)
    amount = whole.cast(pl.Int128) * pl.lit(2, pl.Int64).pow(place % _BUCKET_BITS).cast(pl.Int128)
    special = pl.when(number.is_nan()).then(_NAN).when(number > 0).then(_INFINITY).otherwise(_MINUS_INFINITY)
    is_finite = number.is_finite()
    bucket = pl.when(is_finite).then(place // _BUCKET_BITS).otherwise(special)
    return bucket, pl.when(is_finite).then(amount).otherwise(1)
