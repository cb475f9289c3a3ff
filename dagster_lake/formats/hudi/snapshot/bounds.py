"""Statistics for pruning: from our commits, or for other engines' files from the Parquet footer."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.hudi.metadata.config import Config
from dagster_lake.formats.hudi.metadata.facts import UNKNOWN, Measures
from dagster_lake.formats.hudi.metadata.file_groups import FileGroup
from dagster_lake.formats.hudi.metadata.partitions import partition_values
from dagster_lake.model.schema import FieldPath, fields_along, polars_schema
from dagster_lake.model.statistics import Bounds, statistic
from dagster_lake.model.types import storable
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_footer import read_footer
from dagster_lake.storage.store import Store

_LONGEST_TEXT, _KEPT_FOOTERS = 64, 10_000
_PARTS = {"min": pl.String, "max": pl.String, "null": pl.Boolean, "present": pl.Boolean, "nan": pl.Boolean}


def measures_of(statistics: pl.DataFrame, schema: pa.Schema, paths: Sequence[FieldPath]) -> Measures:
    """Of a file that we wrote."""
    ends = pl.selectors.starts_with("min ", "max ") - pl.selectors.binary()
    row = statistics.with_columns((ends & pl.selectors.temporal()).to_physical()).row(0, named=True)
    measures = {}
    for path in paths:
        low, high, nulls, nans = (row.get(statistic(each, path)) for each in ("min", "max", "nulls", "nans"))
        measures[_name(path, fields_along(schema, path)[-1].type)] = (
            *_spelled(low, high),
            nulls != 0,
            nulls != row["len"],
            bool(nans),
        )
    return measures


class Footers:
    """They never change, so each is read once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.measures = lru_cache(_KEPT_FOOTERS)(self._read)

    def __reduce__(self) -> tuple[type, tuple[Store]]:
        return Footers, (self._store,)

    def _read(self, path: str) -> Measures:
        """Not of times, whose unit some of Hudi's releases label wrongly."""
        return {
            _name((name,), each.dtype): (*_spelled(each.low, each.high), each.nulls > 0, True, False)
            for name, each in read_footer(self._store, path).extents.items()
            if not types.is_timestamp(each.dtype)
        }


def group_bounds(
    config: Config,
    schema: pa.Schema,
    groups: Sequence[FileGroup],
    paths: Sequence[FieldPath],
    footer: Callable[[str], Measures],
) -> Bounds:
    values = partition_values(config, schema, [group.partition for group in groups])
    constants = {path: pl.Series(values[path[0]]) for path in paths if path[0] in values}

    def files_of(group: FileGroup) -> list[Measures]:
        if any(log.measures is None for log in group.logs):
            return [{}]
        base = group.base and (group.base.facts.measures if group.base.facts else footer(group.base.path))
        return [base or {}, *(log.measures for log in group.logs if log.measures)]

    spread = map if all(group.is_ours for group in groups) else ordered_map
    files = list(spread(files_of, groups)) if len(constants) < len(paths) else []
    frame = pl.DataFrame(height=len(groups))
    for path in paths:
        if path in constants:
            value = constants[path]
            # Another engine files empty text with the nulls.
            is_exact = (
                value.dtype != pl.String or not value.has_nulls() or all(each.is_ours for each in groups)
            )
            found = {
                "min": value,
                "max": value,
                "may_be_null": value.is_null(),
                "may_be_nan": value.is_null() & False,
            }
            found |= {"may_be_present": value.is_not_null() | (not is_exact)} | (
                {"value": value} if is_exact else {}
            )
        else:
            found = _joined(files, path, fields_along(schema, path)[-1])
        frame = frame.with_columns(each.alias(statistic(name, path)) for name, each in found.items())
    return Bounds(frame)


def _joined(files: Sequence[Sequence[Measures]], path: FieldPath, field: pa.Field) -> dict[str, pl.Series]:
    name, dtype = _name(path, field.type), polars_schema(pa.schema([field]))[field.name]
    rows = [(number, *(each.get(name, UNKNOWN))) for number, own in enumerate(files) for each in own]

    def typed(end: str) -> pl.Expr:
        text = pl.col(end)
        if dtype == pl.Boolean:
            return text == "True"
        return (text.cast(pl.Int64, strict=False) if dtype.is_temporal() else text).cast(dtype, strict=False)

    def known(end: str, joined: pl.Expr) -> pl.Expr:
        return pl.when(~(pl.col(end).is_null() & pl.col("present")).any()).then(joined)

    parts = pl.DataFrame(rows, {"group": pl.Int64, **_PARTS}, orient="row").with_columns(
        typed("min"), typed("max")
    )
    return (
        parts.group_by("group", maintain_order=True)
        .agg(
            min=known("min", pl.col("min").min()),
            max=known("max", pl.col("max").max()),
            **{f"may_be_{flag}": pl.col(flag).any() for flag in ("null", "present", "nan")},
        )
        .drop("group")
        .to_dict()
    )


def _name(path: FieldPath, dtype: pa.DataType) -> str:
    """With the type, so that bounds are not used after a change of type that alters their meaning."""
    return f"{'.'.join(path)} {'integer' if types.is_integer(dtype) else storable(dtype)}"


def _spelled(low: Any, high: Any) -> tuple[str | None, str | None]:
    if low is None or isinstance(low, bytes):
        return None, None
    if not isinstance(low, str):
        return tuple(format(end, "f") if isinstance(end, Decimal) else str(end) for end in (low, high))  # type: ignore[return-value]
    widened = high[:_LONGEST_TEXT] + "\U0010ffff"
    return low[:_LONGEST_TEXT], high if len(high) <= _LONGEST_TEXT else widened if widened > high else None
