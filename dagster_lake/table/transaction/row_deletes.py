"""Take rows out of the table: by a mask, or by rewriting their file without them."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Edit, NewFile
from dagster_lake.model.format import Layout
from dagster_lake.model.schema import CHANGE_TYPE, identity
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_reader import parquet_blocks
from dagster_lake.storage.store import Store
from dagster_lake.table.scan.lookup import Places, selections_of
from dagster_lake.table.scan.reader import Selection, read_selections, shares_of
from dagster_lake.table.transaction.commit import Attempt

SMALL_FILE_ROWS = 100
"""A file with fewer rows costs less to rewrite than its mask would cost each reader."""


def remove_rows(attempt: Attempt, edit: Edit, doomed: Places) -> None:
    survivors = []
    masks = ordered_map(lambda piece: piece.dead_positions() | doomed[piece], doomed, attempt.store.lanes)
    for piece, dead in zip(doomed, masks, strict=True):
        rows = piece.row_count()
        if attempt.layout.definition.merge_on_read and rows >= SMALL_FILE_ROWS and len(dead) * 2 <= rows:
            edit.masked.append((piece, dead))
        elif attempt.layout.features.places_rows:
            edit.placement.rewritten.append((piece, dead))
        else:
            edit.removed.append(piece)
            if len(dead) < rows:
                survivors.append(Selection(piece, dead.flip(0, rows)))
    schema = with_lineage(attempt.layout)
    edit.added += attempt.stage_each(
        lambda share: read_selections(share, schema), shares_of(attempt.workers, survivors)
    )


def with_lineage(layout: Layout) -> pa.Schema:
    """All that must be read of a row in order to write it elsewhere."""
    return pa.schema([*layout.definition.schema, *layout.lineage])


def feed_stored_rows(attempt: Attempt, edit: Edit, kind: str, places: Places) -> None:
    """Write change files, if the table wants them."""
    if attempt.layout.features.wants_feed:
        schema, shares = attempt.layout.definition.schema, shares_of(attempt.workers, selections_of(places))
        edit.feed += attempt.stage_each(
            lambda share: as_changes(kind, read_selections(share, schema)), shares, feed=True
        )


def feed_new_rows(attempt: Attempt, edit: Edit, kind: str, files: Sequence[NewFile]) -> None:
    if attempt.layout.features.wants_feed:
        store, schema = attempt.store, attempt.layout.definition.schema
        shares = attempt.workers.shares(files, lambda file: file.size)
        edit.feed += attempt.stage_each(
            lambda share: as_changes(kind, read_back(store, share, schema)), shares, feed=True
        )


def as_changes(kind: str, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    return (frame.with_columns(pl.lit(kind).alias(CHANGE_TYPE)) for frame in frames)


def read_back(store: Store, files: Iterable[NewFile], schema: pa.Schema) -> Iterator[pl.DataFrame]:
    for file in files:
        constants = {
            identity(field): file.partition[field.name] for field in schema if field.name in file.partition
        }
        for block in parquet_blocks(store, file.path, schema, constants, size=file.size):
            yield pl.DataFrame(block.read())
