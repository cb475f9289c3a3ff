"""Take rows out of a table by their values and put others in. The table needs no key."""

from collections.abc import Sequence

import polars as pl

from dagster_lake.model.commit import Edit, Operation
from dagster_lake.model.errors import GapError
from dagster_lake.model.schema import columns
from dagster_lake.model.slice import Slice
from dagster_lake.table.commit_loop import Attempt, Write
from dagster_lake.table.conforming import check_rows, completed, typed
from dagster_lake.table.locating import PLACE, KeyFinder, places_of
from dagster_lake.table.multisets import paired, without
from dagster_lake.table.reading import collect
from dagster_lake.table.removal import remove_rows, write_feed
from dagster_lake.table.rows import Rows
from dagster_lake.table.scope import Scope

_IS_PAIRED = "_lake_is_paired"


class Patch(Write):
    def __init__(
        self, uri: str, retracted: pl.DataFrame, inserted: pl.DataFrame, within: Scope | None
    ) -> None:
        self._within = within
        self._finder = KeyFinder(uri)
        self._sides = retracted, inserted

    def edit(self, attempt: Attempt) -> Edit:
        assert attempt.base is not None
        schema = attempt.layout.definition.schema
        # A partition's query may have dropped a column that the table keeps.
        empty = collect([], schema)
        old, new = (
            pl.concat([empty, *typed(Rows.of(side).batches, schema)], how="diagonal") for side in self._sides
        )
        old, new = without(old, new, schema.names), without(new, old, schema.names)

        if self._within:
            check_rows(new, self._within.rule(schema))
        slices, stored = self._finder.find(attempt.base, old.unique(columns(schema.names)), schema)
        doomed = paired(stored, old, schema.names, **{_IS_PAIRED: pl.lit(True)}).filter(_IS_PAIRED)
        if doomed.height < old.height:
            raise GapError("it lacks rows that its query gave before.")
        return patched(attempt, slices, doomed.drop(_IS_PAIRED), new)


def patched(attempt: Attempt, slices: Sequence[Slice], doomed: pl.DataFrame, new: pl.DataFrame) -> Edit:
    """`doomed` has whole rows with their places."""
    key, old = attempt.layout.definition.primary_key, doomed.drop(*PLACE)
    updated = new.height - without(new, old, key).height if key else 0
    edit = Edit(Operation.MERGE, inserted=new.height - updated, updated=updated, deleted=old.height - updated)
    edit.added = attempt.stage(completed([new], attempt.layout))
    remove_rows(attempt, edit, places_of(doomed, slices))
    if old.height:
        write_feed(attempt, edit, delete=[old], insert=[new])
    return edit
