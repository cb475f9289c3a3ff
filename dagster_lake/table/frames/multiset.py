"""Compare rows by value, where null equals null and equal rows count one by one."""

from collections.abc import Sequence
from typing import Literal, TypeVar

import numpy as np
import polars as pl

from dagster_lake.model.schema import columns

WEIGHT = "_lake_weight"
"""How many times a row is there. In a change, a negative weight takes the row away.

Columns whose names start so are further amounts, which add up as it does.
"""

_COPY = "_lake_copy"

_Frame = TypeVar("_Frame", pl.DataFrame, pl.LazyFrame)


def weighted(rows: pl.LazyFrame, weight: int = 1) -> pl.LazyFrame:
    return rows.with_columns(pl.lit(weight, pl.Int64).alias(WEIGHT))


def negated(rows: _Frame) -> _Frame:
    return rows.with_columns(-pl.col(WEIGHT))


def consolidated(*parts: pl.DataFrame | pl.LazyFrame) -> pl.DataFrame:
    """Each row once, with the sums of its weights, unless those are zero."""
    names = parts[0].collect_schema().names()
    rows = pl.concat(part.lazy().select(columns(names)) for part in parts)
    weights = columns(name for name in names if name.startswith(WEIGHT))
    values, sums = (
        columns(name for name in names if not name.startswith(WEIGHT)),
        [each.sum() for each in weights],
    )
    summed = rows.group_by(values).agg(sums) if values else rows.select(sums)
    return summed.filter(pl.any_horizontal(each != 0 for each in weights)).select(columns(names)).collect()


def repeated(rows: pl.DataFrame) -> pl.DataFrame:
    """Each row as often as its weight says, which becomes 1. Those that are taken away are left out."""
    if (rows[WEIGHT] == 1).all():
        return rows
    copies = np.repeat(np.arange(rows.height), rows[WEIGHT].clip(0).to_numpy())
    return rows[copies].with_columns(pl.lit(1, pl.Int64).alias(WEIGHT))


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
