"""Take rows out of the table: by a mask, or by rewriting their file without them."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import FileChanges, NewFile
from dagster_lake.model.format import WriteContext
from dagster_lake.model.schema import CHANGE_TYPE, identity
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_reader import DataFile
from dagster_lake.storage.store import Store
from dagster_lake.table.scan.lookup import RowPositions, selections_of
from dagster_lake.table.scan.reader import Selection, read_selections, splits_of
from dagster_lake.table.transaction.attempt import Attempt

SMALL_FILE_ROWS = 100
"""A file with fewer rows costs less to rewrite than its mask would cost each reader."""


def remove_rows(attempt: Attempt, changes: FileChanges, to_delete: RowPositions) -> None:
    survivors = []
    masks = ordered_map(
        lambda each: each.dead_positions() | to_delete[each], to_delete, attempt.store.io_concurrency
    )
    for file_slice, dead in zip(to_delete, masks, strict=True):
        rows = file_slice.row_count()
        if attempt.context.metadata.merge_on_read and rows >= SMALL_FILE_ROWS and len(dead) * 2 <= rows:
            changes.masked.append((file_slice, dead))
        elif attempt.context.features.places_rows:
            changes.placement.rewritten.append((file_slice, dead))
        else:
            changes.removed.append(file_slice)
            if len(dead) < rows:
                survivors.append(Selection(file_slice, dead.flip(0, rows)))
    schema = with_row_lineage(attempt.context)
    changes.added += attempt.stage_each(
        lambda split: read_selections(split, schema), splits_of(attempt.workers, survivors)
    )


def with_row_lineage(context: WriteContext) -> pa.Schema:
    """All that must be read of a row in order to write it elsewhere."""
    return pa.schema([*context.metadata.schema, *context.row_lineage])


def stage_change_files_of_stored(
    attempt: Attempt, changes: FileChanges, change_type: str, positions: RowPositions
) -> None:
    """Write change files, if the table wants them."""
    if attempt.context.features.wants_change_files:
        schema, splits = attempt.context.metadata.schema, splits_of(attempt.workers, selections_of(positions))
        changes.change_files += attempt.stage_each(
            lambda split: as_changes(change_type, read_selections(split, schema)), splits, is_change_file=True
        )


def stage_change_files_of_new(
    attempt: Attempt, changes: FileChanges, change_type: str, files: Sequence[NewFile]
) -> None:
    if attempt.context.features.wants_change_files:
        store, schema = attempt.store, attempt.context.metadata.schema
        splits = attempt.workers.splits(files, lambda file: file.size)
        changes.change_files += attempt.stage_each(
            lambda split: as_changes(change_type, read_back(store, split, schema)),
            splits,
            is_change_file=True,
        )


def as_changes(change_type: str, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    return (frame.with_columns(pl.lit(change_type).alias(CHANGE_TYPE)) for frame in frames)


def staged_file(store: Store, file: NewFile, schema: pa.Schema) -> DataFile:
    constants = {
        identity(field): file.partition[field.name] for field in schema if field.name in file.partition
    }
    return DataFile(store, file.path, file.size, constants)


def read_back(store: Store, files: Iterable[NewFile], schema: pa.Schema) -> Iterator[pl.DataFrame]:
    for file in files:
        for block in staged_file(store, file, schema).blocks(schema):
            yield pl.DataFrame(block.read())
