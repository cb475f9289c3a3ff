"""Order events by several columns, of which the first counts most."""

from collections.abc import Sequence

import polars as pl

from dagster_lake.model.schema import column, columns


def numbered(name: str, count: int) -> list[str]:
    return [f"{name}_{at}" if at else name for at in range(count)]


def is_earlier(own: Sequence[str], other: Sequence[str]) -> pl.Expr:
    """Never null."""
    earlier = pl.lit(False)
    for left, right in reversed(list(zip(columns(own), columns(other), strict=True))):
        earlier = (left < right).fill_null(False) | ((left == right).fill_null(False) & earlier)
    return earlier


def latest(rows: pl.DataFrame, key: Sequence[str], sequence: Sequence[str]) -> pl.DataFrame:
    """Each key, with its greatest sequence."""
    if len(sequence) < 2:
        return rows.group_by(columns(key)).agg(column(name).max() for name in sequence)
    ordered = rows.select(columns([*key, *sequence])).sort(columns(sequence))
    return ordered.unique(columns(key), keep="last")
