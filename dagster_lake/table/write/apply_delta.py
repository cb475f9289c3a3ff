"""Take rows out of a table by their values and put others in. The table needs no key."""

from collections.abc import Sequence

import polars as pl

from dagster_lake.model.commit import FileChanges
from dagster_lake.model.errors import GapError
from dagster_lake.model.schema import columns
from dagster_lake.table.frames.multiset import WEIGHT, negated, paired, repeated, without
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.scan import spool
from dagster_lake.table.scan.lookup import KeyFinder
from dagster_lake.table.scan.reader import collect
from dagster_lake.table.scan.spool import Spool, by_key
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.constraints import check_rows, typed
from dagster_lake.table.transaction.row_delta import RowChanges, as_file_changes, write_changes

_IS_PAIRED = "_lake_is_paired"


class Patch(Write):
    def __init__(self, retracted: Spool, inserted: Spool, within: Scope | None) -> None:
        self._within = within
        self._finder = KeyFinder()
        self._sides = retracted, inserted

    def file_changes(self, attempt: Attempt) -> FileChanges:
        names, key = list(self._sides[0].schema), attempt.context.metadata.primary_key
        # By the key, so that the two halves of an update meet.
        pieces = by_key(self._sides, [key if key and set(key) <= set(names) else names] * 2)
        changes = (
            self._changes(attempt, piece, self._finder if piece is self._sides else KeyFinder())
            for piece in pieces
        )
        is_whole = sum(each.size for each in self._sides) <= spool.PIECE_BYTES
        written = write_changes(
            attempt.store,
            attempt.context,
            changes,
            always_write_change_files=bool(self._sides[0]) and not is_whole,
        )
        attempt.paths += written.paths
        return as_file_changes(attempt, [written])

    def _changes(self, attempt: Attempt, sides: Sequence[Spool], finder: KeyFinder) -> RowChanges:
        assert attempt.base is not None
        schema = attempt.context.metadata.schema
        # A partition's query may have dropped a column that the table keeps.
        empty = collect([], schema)
        old, new = (
            pl.concat([empty, *typed(Rows.of(side.whole()).batches, schema)], how="diagonal")
            for side in sides
        )
        old, new = without(old, new, schema.names), without(new, old, schema.names)

        if self._within:
            check_rows(new, self._within.rule(schema))
        slices, stored = finder.find(attempt.store, attempt.base, old.unique(columns(schema.names)), schema)
        to_delete = paired(stored, old, schema.names, **{_IS_PAIRED: pl.lit(True)}).filter(_IS_PAIRED)
        if to_delete.height < old.height:
            raise GapError("Rows that the table should have held were missing.")
        return RowChanges.swapping(attempt.context, slices, to_delete.drop(_IS_PAIRED), new)


def sides_of(change: Spool) -> tuple[Spool, Spool]:
    """Of weighted rows, those that go and those that come."""
    schema = {name: dtype for name, dtype in change.schema.items() if name != WEIGHT}
    old, new = Spool(schema), Spool(schema)
    for piece in change.pieces():
        old.add(repeated(negated(piece)))
        new.add(repeated(piece))
    return old, new
