"""Sums that are kept as exact integers, so that a row that is taken back leaves no trace.

The state has a row for each group, whose weight counts its rows, with one more weight for each summed column.
A float is a whole number times a power of two, and goes in the bucket of its magnitude, so with floats a
group has a row for each bucket. NaN and the infinities are counted in buckets of their own.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dagster_lake.table.frames.multiset import WEIGHT, consolidated
from dagster_lake.views.plan.trees import col

BUCKET, GROUP = "_lake_bucket", "_lake_group"

_NAN, _INFINITY, _MINUS_INFINITY = -1, -2, -3
_BUCKET_BITS = 32
_BUCKET_SHIFT = 12
"""Puts the magnitudes from 0.001 to a million in one bucket."""
_USUAL_BUCKET = 32
"""That one. Its row has the count and the sums of whole numbers."""
_EXPONENT_BIAS = 1075

Floats = NDArray[np.float64]
Wide = tuple[Floats, Floats]
"""A number with twice the digits of a float, as the sum of two."""


def amounts_of(terms: Mapping[str, pl.DataType]) -> dict[str, str]:
    """For each summed column, the state's."""
    return {name: f"{WEIGHT}_{at}" for at, name in enumerate(terms)}


def own_columns(terms: Mapping[str, pl.DataType]) -> dict[str, pl.DataType]:
    buckets = {BUCKET: pl.Int32()} if any(dtype.is_float() for dtype in terms.values()) else {}
    sums = {
        own: pl.Int64() if terms[name] == pl.Boolean else pl.Int128()
        for name, own in amounts_of(terms).items()
    }
    return {**buckets, **sums, WEIGHT: pl.Int64()}


def accumulated(
    rows: pl.LazyFrame, keys: Sequence[str], terms: Mapping[str, pl.DataType], *, is_weighted: bool
) -> pl.DataFrame:
    """The state of these rows alone, from one pass over them."""
    dtypes, buckets, amounts = own_columns(terms), dict[str, pl.Expr](), dict[str, pl.Expr]()
    for name, own in amounts_of(terms).items():
        if terms[name].is_float():
            buckets[f"{BUCKET}{own}"], amounts[own] = _float_parts(col(name))
        else:
            amounts[own] = col(name).to_physical().cast(dtypes[own])
    if is_weighted:
        amounts = {own: amount * pl.col(WEIGHT) for own, amount in amounts.items()}
    values, by = rows.select(*map(col, keys), WEIGHT, **buckets, **amounts), [*map(col, keys), *buckets]
    totals = [*(pl.col(own).sum() for own in amounts), pl.col(WEIGHT).sum()]
    sums = values.group_by(by).agg(totals) if by else values.select(totals)
    if not buckets:
        return sums.filter(pl.any_horizontal(pl.col(own) != 0 for own in dtypes)).collect()

    def part(bucket: pl.Expr, kept: Sequence[str]) -> pl.DataFrame:
        own = {name: pl.col(name) if name in kept else pl.lit(0) for name in dtypes} | {BUCKET: bucket}
        return found.with_columns(each.cast(dtypes[name]).alias(name) for name, each in own.items()).select(
            *map(col, keys), *dtypes
        )

    found, floats = sums.collect(), [own for own in amounts if f"{BUCKET}{own}" in buckets]
    whole = part(pl.lit(_USUAL_BUCKET), [own for own in dtypes if own not in floats])
    return consolidated(whole, *(part(pl.col(f"{BUCKET}{own}"), [own]) for own in floats))


def float_sums(state: pl.DataFrame, name: str, groups: int) -> Wide:
    """`state` has the number of each row's group. The same state always gives the same bits."""
    amount = pl.col(name)
    own = state.filter(amount != 0).select(
        GROUP,
        BUCKET,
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
