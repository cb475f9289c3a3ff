"""Fetch the rows that have some keys, in a way that lets scans skip files."""

from collections.abc import Iterable, Sequence

import polars as pl

_LONGEST_LIST = 2000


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
        if (hint := _hint(key.meta.undo_aliases(), values)) is not None:
            rows = rows.filter(hint)
    return rows.with_columns(named).join(wanted.lazy(), names, "semi", nulls_equal=True).drop(names)


def _hint(key: pl.Expr, values: pl.Series) -> pl.Expr | None:
    kind, present = values.dtype, values.drop_nulls().unique().sort()
    if not (kind.is_integer() or kind in (pl.String, pl.Date, pl.Datetime)):
        return None
    if present.is_empty():
        return key.is_null()
    if len(present) <= _LONGEST_LIST:
        hint = key.is_in(present.implode())
    else:
        low, high = (pl.lit(present.to_physical()[end]).cast(kind) for end in (0, -1))
        hint = key.is_between(low, high)
    return hint | key.is_null() if values.has_nulls() else hint


def _names(keys: Sequence[pl.Expr]) -> list[str]:
    return [f"_lake_key_{number}" for number in range(len(keys))]
