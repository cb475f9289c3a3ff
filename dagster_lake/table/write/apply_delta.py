"""Take rows out of a table by their values and put others in. The table needs no key."""

import polars as pl

from dagster_lake.model.commit import FileChanges
from dagster_lake.model.errors import GapError
from dagster_lake.model.schema import columns
from dagster_lake.table.frames.multiset import paired, without
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.scan.lookup import KeyFinder
from dagster_lake.table.scan.reader import collect
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.constraints import check_rows, typed
from dagster_lake.table.transaction.row_delta import RowChanges, as_file_changes, write_changes

_IS_PAIRED = "_lake_is_paired"


class Patch(Write):
    def __init__(self, retracted: pl.DataFrame, inserted: pl.DataFrame, within: Scope | None) -> None:
        self._within = within
        self._finder = KeyFinder()
        self._sides = retracted, inserted

    def file_changes(self, attempt: Attempt) -> FileChanges:
        assert attempt.base is not None
        schema = attempt.context.metadata.schema
        # A partition's query may have dropped a column that the table keeps.
        empty = collect([], schema)
        old, new = (
            pl.concat([empty, *typed(Rows.of(side).batches, schema)], how="diagonal") for side in self._sides
        )
        old, new = without(old, new, schema.names), without(new, old, schema.names)

        if self._within:
            check_rows(new, self._within.rule(schema))
        slices, stored = self._finder.find(
            attempt.store, attempt.base, old.unique(columns(schema.names)), schema
        )
        to_delete = paired(stored, old, schema.names, **{_IS_PAIRED: pl.lit(True)}).filter(_IS_PAIRED)
        if to_delete.height < old.height:
            raise GapError("Rows that the table should have held were missing.")
        changes = RowChanges.swapping(attempt.context, slices, to_delete.drop(_IS_PAIRED), new)
        written = write_changes(attempt.store, attempt.context, [changes])
        attempt.paths += written.paths
        return as_file_changes(attempt, [written])
