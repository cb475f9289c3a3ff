"""Fetch the rows that have some keys, in a way that lets scans skip files."""

from collections.abc import Iterable, Sequence

import polars as pl

from dagster_lake.model.expressions import among, can_be_listed


def key_values(frames: Iterable[pl.DataFrame], keys: Sequence[pl.Expr]) -> pl.DataFrame:
    named = [key.alias(name) for key, name in zip(keys, _names(keys), strict=True)]
    return pl.concat(frame.select(named) for frame in frames).unique() if keys else pl.DataFrame()


def with_keys(rows: pl.LazyFrame, keys: Sequence[pl.Expr], wanted: pl.DataFrame) -> pl.LazyFrame:
    """Null equals null. With no keys, all rows."""
    if not keys:
        return rows
    names = _names(keys)
    named = [key.alias(name) for key, name in zip(keys, names, strict=True)]
    wanted = wanted.cast(dict(rows.select(named).collect_schema()), strict=False)  # type: ignore[arg-type]
    # The join decides. The filters only repeat it, in a form that Polars pushes down to the scans.
    for key, values in zip(keys, wanted, strict=True):
        if can_be_listed(values):
            rows = rows.filter(among(key.meta.undo_aliases(), values))
    return rows.with_columns(named).join(wanted.lazy(), names, "semi", nulls_equal=True).drop(names)


def _names(keys: Sequence[pl.Expr]) -> list[str]:
    return [f"_lake_key_{number}" for number in range(len(keys))]
