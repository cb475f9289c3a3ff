"""What the footer of a Parquet file says."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count, pairwise
from typing import NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types
from pyroaring import BitMap

from dagster_lake.model.schema import map_fields, polars_schema
from dagster_lake.model.types import shape, storable
from dagster_lake.storage.file_columns import FileColumns
from dagster_lake.storage.parquet_reader import DataFile, open_parquet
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
        if leaf.path == leaf.name and (
            extent := _extent(footer, number, field.type, range(footer.num_row_groups))
        ):
            extents[field.name] = extent
        return field

    return Footer(footer.num_rows, pa.schema(map_fields(stored, measured)), extents)


def row_groups_holding(file: DataFile, field: pa.Field, values: pl.Series) -> tuple[BitMap, int]:
    """The positions of the row groups that may have one of the sorted values. Then how many rows it has."""
    with open_parquet(file.store, file.path, size=file.size) as opened:
        footer, stored = opened.metadata, opened.schema_arrow
    columns, groups = (
        FileColumns(file.path, stored, pa.schema([field]), file.constants),
        range(footer.num_row_groups),
    )
    if len(columns.leaves) != 1 or footer.schema.column(columns.leaves[0]).physical_type == "INT96":
        return BitMap(range(footer.num_rows)), footer.num_rows
    extents = [_extent(footer, columns.leaves[0], stored[columns.wanted[0]].type, [at]) for at in groups]
    (low, high, nulls), present = extent_columns(extents, field.type), values.drop_nulls()
    is_between = present.search_sorted(low, "left") < present.search_sorted(high, "right")
    may_hold = low.is_null() | high.is_null() | is_between | ((nulls > 0) & values.has_nulls())
    positions, edges = BitMap(), accumulate((footer.row_group(at).num_rows for at in groups), initial=0)
    for start, end in compress(pairwise(edges), may_hold):
        positions.add_range(start, end)
    return positions, footer.num_rows


def column_share(file: DataFile, schema: pa.Schema) -> float:
    """How much of the file these columns take."""
    return sum(block.size() for block in file.blocks(schema) if block.size) / file.size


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


def _extent(footer: pq.FileMetaData, column: int, dtype: pa.DataType, groups: Sequence[int]) -> Extent | None:
    is_text = types.is_string(dtype) or types.is_large_string(dtype) or types.is_string_view(dtype)
    is_number = types.is_signed_integer(dtype) or types.is_date32(dtype)
    scale = (
        _MICROSECONDS.get(dtype.unit) if types.is_timestamp(dtype) else 1 if is_text or is_number else None
    )
    parts = [footer.row_group(group).column(column).statistics for group in groups]
    if not (scale and parts and all(each and each.has_min_max and each.has_null_count for each in parts)):
        return None
    try:
        ends = [(each.min, each.max) if is_text else (each.min_raw, each.max_raw) for each in parts]
    except UnicodeDecodeError:
        return None  # Some writers cut a bound within a character.
    lows, highs = zip(*ends, strict=True)
    return Extent(min(lows) * scale, max(highs) * scale, sum(each.null_count for each in parts), dtype)
