"""Narrow a lookup down within files: by the key index, the cache's sort orders, or row groups' statistics."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.expressions import can_be_listed
from dagster_lake.model.schema import polars_schema, project
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.bitmaps import as_bitmap
from dagster_lake.storage.cache.entry import Integers
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_footer import row_groups_holding
from dagster_lake.storage.parquet_reader import data_file_of
from dagster_lake.storage.parquet_writer import ROW_GROUP_ROWS
from dagster_lake.storage.plain_reader import is_sparse
from dagster_lake.storage.store import Store
from dagster_lake.table.scan.cached_columns import CachedFile, sort_keys
from dagster_lake.table.scan.key_index import indexed_rows
from dagster_lake.table.scan.reader import Selection


def candidates(
    store: Store, table: TableMetadata, slices: Sequence[FileSlice], keys: pl.DataFrame
) -> list[Selection]:
    """For each slice, the rows that may equal a row of `keys`. Some may be dead."""
    selections, dtypes = indexed_rows(store, table, slices, keys), polars_schema(table.schema)
    fewest = 0 if store.cache else ROW_GROUP_ROWS
    if not (
        large := [
            each.slice for each in selections if each.positions is None and (each.slice.rows or 0) > fewest
        ]
    ):
        return selections
    usable = [
        each
        for each in keys
        if each.dtype == dtypes[each.name] and (can_be_listed(each) or each.dtype == pl.Binary)
    ]
    if not usable:
        return selections
    # The column with the most values rules out the most rows.
    # A series takes its own name for a pattern, if it looks like one.
    name, best = max(
        ((each.name, each.rename("").unique().sort()) for each in usable), key=lambda pair: len(pair[1])
    )
    wanted = np.unique(sort_keys(best)) if store.cache else None
    narrow = partial(_narrowed, project(table.schema, [name]).field(0), best, wanted)
    found = dict(
        zip(
            large,
            ordered_map(narrow, large, store.io_concurrency or (None if store.cache else 0)),
            strict=True,
        )
    )
    return [Selection(each.slice, found.get(each.slice, each.positions)) for each in selections]


def _narrowed(
    field: pa.Field, values: pl.Series, keys: Integers | None, file_slice: FileSlice
) -> BitMap | None:
    rows, cached = file_slice.rows or 0, CachedFile.of(file_slice)
    found = cached.positions_of(field, keys) if cached and keys is not None else None
    if found and (file_slice.io_concurrency or is_sparse(file_slice, len(found[0]))):
        positions, known = as_bitmap(pl.Series(found[0])), found[1]
    elif rows > ROW_GROUP_ROWS and (file := data_file_of(file_slice)):
        positions, known = row_groups_holding(file, field, values)
    else:
        return None
    positions.add_range(min(known, rows), rows)  # Rows that are logged beside the file.
    return positions if found or len(positions) < rows else None
