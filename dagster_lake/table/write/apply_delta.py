"""Take rows out of a table by their values and put others in. The table needs no key."""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np
import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import FileChanges
from dagster_lake.model.errors import GapError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.pruning import slices_holding
from dagster_lake.model.schema import columns, polars_schema
from dagster_lake.table.frames.multiset import WEIGHT, negated, paired, repeated, without
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.scan import spool
from dagster_lake.table.scan.executor import live_rows_among
from dagster_lake.table.scan.lookup import POSITION_COLUMNS, KeyFinder
from dagster_lake.table.scan.reader import Selection, collect, in_batches
from dagster_lake.table.scan.spool import Spool, by_hash
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.constraints import check_rows, typed
from dagster_lake.table.transaction.row_delta import RowChanges, as_file_changes, write_changes

_IS_PAIRED = "_lake_is_paired"
_MOST_HASHES = 2**27


class Patch(Write):
    def __init__(self, retracted: Spool, inserted: Spool, within: Scope | None) -> None:
        self._within = within
        self._finder = KeyFinder()
        self._sides = retracted, inserted

    def file_changes(self, attempt: Attempt) -> FileChanges:
        count = ceil(sum(each.size for each in self._sides) / spool.PIECE_BYTES)
        changes = self._in_pieces(attempt, count) if count > 1 else self._whole(attempt)
        is_part = count > 1 and bool(self._sides[0])
        written = write_changes(attempt.store, attempt.context, changes, always_write_change_files=is_part)
        attempt.paths += written.paths
        return as_file_changes(attempt, [written])

    def _whole(self, attempt: Attempt) -> Iterator[RowChanges]:
        assert attempt.base is not None
        schema = attempt.context.metadata.schema
        old, new = (_as_stored(side.whole(), schema) for side in self._sides)
        slices, stored = self._finder.find(
            attempt.store, attempt.base, old.unique(columns(schema.names)), schema
        )
        yield self._changes(attempt, old, new, slices, stored)

    def _in_pieces(self, attempt: Attempt, count: int) -> Iterator[RowChanges]:
        """The table is scanned once, and its rows are divided as the changed ones are."""
        assert attempt.base is not None
        table, file = attempt.context.metadata, SpillFile()
        schema, dtypes = table.schema, polars_schema(table.schema)
        key = table.primary_key or schema.names  # So that the two halves of an update meet.
        slices: dict[str, FileSlice] = {}
        is_wanted = np.zeros(min(8 * self._sides[0].height + 1, _MOST_HASHES), np.bool_)

        def hashes(rows: pl.DataFrame) -> pl.Series:
            return rows.select(columns(schema.names)).hash_rows(seed=1) % len(is_wanted)

        def noted(rows: pl.DataFrame) -> pl.DataFrame:
            assert attempt.base is not None
            is_wanted[hashes(rows).to_numpy()] = True
            slices.update({each.path: each for each in slices_holding(attempt.base, rows)})
            return rows

        old, new = ((_as_stored(each, schema) for each in side.pieces()) for side in self._sides)
        sides = [by_hash(dtypes, each, key, count, file) for each in (map(noted, old), new)]
        scanned = in_batches(
            live_rows_among(list(map(Selection, slices.values())), schema, None, with_positions=True)
        )
        found = (each.filter(is_wanted[hashes(each).to_numpy()]) for each in scanned)
        sides.append(by_hash({**dtypes, **POSITION_COLUMNS}, found, key, count, file))
        for _ in range(count):
            retracted, inserted, stored = (each.pop().whole() for each in sides)
            yield self._changes(attempt, retracted, inserted, list(slices.values()), stored)

    def _changes(
        self,
        attempt: Attempt,
        old: pl.DataFrame,
        new: pl.DataFrame,
        slices: Sequence[FileSlice],
        stored: pl.DataFrame,
    ) -> RowChanges:
        schema = attempt.context.metadata.schema
        old, new = without(old, new, schema.names), without(new, old, schema.names)
        if self._within:
            check_rows(new, self._within.rule(schema))
        to_delete = paired(stored, old, schema.names, **{_IS_PAIRED: pl.lit(True)}).filter(_IS_PAIRED)
        if to_delete.height < old.height:
            raise GapError("Rows that the table should have held were missing.")
        return RowChanges.swapping(attempt.context, slices, to_delete.drop(_IS_PAIRED), new)


def _as_stored(rows: pl.DataFrame, schema: pa.Schema) -> pl.DataFrame:
    """A partition's query may have dropped a column that the table keeps."""
    return pl.concat([collect([], schema), *typed(Rows.of(rows).batches, schema)], how="diagonal")


def sides_of(change: Spool) -> tuple[Spool, Spool]:
    """Of weighted rows, those that go and those that come."""
    schema = {name: dtype for name, dtype in change.schema.items() if name != WEIGHT}
    old, new = Spool(schema), Spool(schema)
    for piece in change.pieces():
        old.add(repeated(negated(piece)))
        new.add(repeated(piece))
    return old, new
