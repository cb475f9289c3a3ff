"""Compare rows by value, where null equals null and equal rows count one by one."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from dagster_lake.model.schema import columns

_COPY = "_lake_copy"


def join_on(
    left: pl.DataFrame, right: pl.DataFrame, key: Sequence[str], how: Literal["left", "semi", "anti"]
) -> pl.DataFrame:
    return left.join(right, on=columns(key), how=how, nulls_equal=True, coalesce=True, maintain_order="left")


def without(rows: pl.DataFrame, others: pl.DataFrame, compared: Sequence[str]) -> pl.DataFrame:
    """`rows`, less one for each equal row in `others`. The earliest go first."""
    if rows.is_empty() or others.is_empty():
        return rows
    return join_on(_numbered(rows, compared), _numbered(others, compared), [*compared, _COPY], "anti").drop(
        _COPY
    )


def cancelled(one: pl.DataFrame, other: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each without the rows that both have. Several times faster than `without`, as it keeps no order."""
    if one.is_empty() or other.is_empty():
        return one, other
    weight = pl.col(_COPY)
    signed = (rows.lazy().with_columns(pl.lit(sign).alias(_COPY)) for rows, sign in ((one, 1), (other, -1)))
    net = pl.concat(signed).group_by(columns(one.columns)).agg(weight.sum()).filter(weight != 0).collect()

    def side(sign: int) -> pl.DataFrame:
        rows = net.filter(weight * sign > 0)
        return rows.drop(_COPY)[np.repeat(np.arange(rows.height), rows[_COPY].abs().to_numpy())]

    return side(1), side(-1)


def paired(
    rows: pl.DataFrame, others: pl.DataFrame, compared: Sequence[str], **taken: pl.Expr
) -> pl.DataFrame:
    """`rows`, with the values `taken` from an equal row of `others`, each of which serves once."""
    partners = _numbered(others, compared).select(*columns(compared), _COPY, **taken)
    return join_on(_numbered(rows, compared), partners, [*compared, _COPY], "left").drop(_COPY)


def _numbered(rows: pl.DataFrame, compared: Sequence[str]) -> pl.DataFrame:
    if rows.select(pl.struct(columns(compared)).n_unique()).item() == rows.height:
        return rows.with_columns(pl.lit(0, pl.Int64).alias(_COPY))
    return rows.with_columns(pl.int_range(pl.len()).over(columns(compared)).alias(_COPY))
