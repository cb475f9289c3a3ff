"""Take rows out of the table: by a mask, or by rewriting their file without them."""

from collections.abc import Iterable, Iterator

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Edit
from dagster_lake.model.format import Layout
from dagster_lake.model.schema import CHANGE_TYPE
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.table.commit_loop import Attempt
from dagster_lake.table.locating import Places, selections_of
from dagster_lake.table.reading import Selection, read_selections

SMALL_FILE_ROWS = 100
"""A file with fewer rows costs less to rewrite than its mask would cost each reader."""


def remove_rows(attempt: Attempt, edit: Edit, doomed: Places) -> None:
    survivors = []
    masks = ordered_map(lambda piece: piece.dead_positions() | doomed[piece], doomed)
    for piece, dead in zip(doomed, masks, strict=True):
        rows = piece.row_count()
        if attempt.layout.definition.merge_on_read and rows >= SMALL_FILE_ROWS and len(dead) * 2 <= rows:
            edit.masked.append((piece, dead))
        elif attempt.layout.places_rows:
            edit.rewritten.append((piece, dead))
        else:
            edit.removed.append(piece)
            if len(dead) < rows:
                survivors.append(Selection(piece, dead.flip(0, rows)))
    if survivors:
        edit.added += attempt.stage(read_selections(survivors, with_lineage(attempt.layout)))


def with_lineage(layout: Layout) -> pa.Schema:
    """All that must be read of a row in order to write it elsewhere."""
    return pa.schema([*layout.definition.schema, *layout.lineage])


def stored_rows(attempt: Attempt, places: Places) -> Iterator[pl.DataFrame]:
    return read_selections(selections_of(places), attempt.layout.definition.schema)


def write_feed(attempt: Attempt, edit: Edit, **changes: Iterable[pl.DataFrame]) -> None:
    """Write change files, if the table wants them. The keywords are change types."""
    if attempt.layout.wants_feed:
        labelled = (
            frame.with_columns(pl.lit(kind).alias(CHANGE_TYPE))
            for kind, frames in changes.items()
            for frame in frames
        )
        edit.feed += attempt.stage(labelled, feed=True)
