"""What the footer of another writer's Parquet file says."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from dagster_lake.model.schema import map_fields, polars_schema
from dagster_lake.model.types import shape, storable
from dagster_lake.storage.parquet_reader import open_parquet
from dagster_lake.storage.store import Store

_MICROSECONDS = {"ms": 1000, "us": 1}


class Extent(NamedTuple):
    """Dates are counted in days, and times in microseconds."""

    low: int | str
    high: int | str
    nulls: int
    dtype: pa.DataType


@dataclass(frozen=True)
class Footer:
    rows: int
    schema: pa.Schema
    extents: dict[str, Extent]
    """Only of top-level columns, and of types whose bounds every writer gets right."""


def read_footer(store: Store, path: str) -> Footer:
    with open_parquet(store, path) as file:
        footer, stored = file.metadata, file.schema_arrow
    numbers, extents = count(), {}

    def measured(field: pa.Field) -> pa.Field:
        if shape(field.type) != "leaf":
            return field
        leaf = footer.schema.column(number := next(numbers))
        if leaf.physical_type == "INT96":  # Spark's and Hive's instants, which name no zone.
            return field.with_type(pa.timestamp("us", "UTC"))
        if leaf.path == leaf.name and (extent := _extent(footer, number, field.type)):
            extents[field.name] = extent
        return field

    return Footer(footer.num_rows, pa.schema(map_fields(stored, measured)), extents)


def extent_columns(extents: Sequence[Extent | None], dtype: pa.DataType) -> tuple[pl.Series, ...]:
    """The lows, highs and null counts of several files, for a column that a table has as `dtype`."""
    polars_type = polars_schema(pa.schema({"value": dtype}))["value"]
    # Only a wider integer leaves the meaning of a bound as it is.
    extents = [
        each if each and (storable(each.dtype) == dtype or polars_type.is_integer()) else None
        for each in extents
    ]
    low, high, nulls = (pl.Series([each and each[at] for each in extents]) for at in range(3))
    return low.cast(polars_type), high.cast(polars_type), nulls.cast(pl.Int64)


def _extent(footer: pq.FileMetaData, column: int, dtype: pa.DataType) -> Extent | None:
    is_text = types.is_string(dtype) or types.is_large_string(dtype) or types.is_string_view(dtype)
    is_number = types.is_signed_integer(dtype) or types.is_date32(dtype)
    scale = (
        _MICROSECONDS.get(dtype.unit) if types.is_timestamp(dtype) else 1 if is_text or is_number else None
    )
    parts = [footer.row_group(group).column(column).statistics for group in range(footer.num_row_groups)]
    if not (scale and parts and all(each and each.has_min_max and each.has_null_count for each in parts)):
        return None
    try:
        ends = [(each.min, each.max) if is_text else (each.min_raw, each.max_raw) for each in parts]
    except UnicodeDecodeError:
        return None  # Some writers cut a bound within a character.
    lows, highs = zip(*ends, strict=True)
    return Extent(min(lows) * scale, max(highs) * scale, sum(each.null_count for each in parts), dtype)
