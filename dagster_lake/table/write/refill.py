"""Replace a view's rows, or those of some partitions. If few differ, only those are committed."""

from collections.abc import Sequence
from math import ceil

import polars as pl

from dagster_lake.model.commit import FileChanges, NewFile
from dagster_lake.model.errors import DamagedTableError, GapError, MissingFileError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import polars_schema
from dagster_lake.model.types import decoded_width
from dagster_lake.storage.parallel import THREADS
from dagster_lake.table.frames.multiset import WEIGHT, consolidated
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.scan import spool
from dagster_lake.table.scan.reader import in_batches
from dagster_lake.table.scan.scan import scan_state
from dagster_lake.table.scan.spool import Spool, by_hash
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.partitions import ROWS
from dagster_lake.table.transaction.row_deletes import read_back
from dagster_lake.table.write.append import Append, ReplaceWhere
from dagster_lake.table.write.apply_delta import Patch, sides_of

_FEW = 0.5
"""The share of the old and new rows that may differ. An update counts on both sides."""
_MOST_ROWS = 1_000_000


def refill(rows: Rows, mode: SchemaMode, scope: Scope | None, *, must_commit: bool) -> Write:
    write: _Refill
    if scope:
        write = _RefillPartitions(rows, scope, "merge" if mode == "overwrite" else mode, within=scope)
    else:
        write = _Refill(rows, mode, replaces_rows=True)
    write.must_commit = must_commit
    return write


class _Refill(Append):
    must_commit = False

    def file_changes(self, attempt: Attempt) -> FileChanges:
        files, base = self._staged(attempt), attempt.base
        if base and not attempt.context.is_changed and self.workers is THREADS:
            try:
                change = self._difference(attempt, base, files)
                if change is not None and (change.height or not self.must_commit):
                    changes = Patch(*sides_of(change), self._within).file_changes(attempt)
                    stale = () if self._within else (name for name in base.records if name.startswith(ROWS))
                    changes.records |= dict.fromkeys(stale)
                    return changes
            except (DamagedTableError, GapError, MissingFileError):
                pass  # Replacing the old rows mends that.
        return super().file_changes(attempt)

    def _difference(self, attempt: Attempt, base: TableState, files: Sequence[NewFile]) -> Spool | None:
        """None if it is not small."""
        schema, new = attempt.context.metadata.schema, sum(file.rows for file in files)
        stored = scan_state("", base)
        stored = stored.filter(self._within.condition(schema)) if self._within else stored
        old = stored.select(pl.len()).collect().item() if self._within else base.row_count()
        if abs(old - new) > (most := min(_FEW * (old + new), _MOST_ROWS)) or not old:
            return None
        frames = (
            frame.with_columns(pl.lit(weight, pl.Int64).alias(WEIGHT))
            for side, weight in ((stored.collect_batches(), -1), (read_back(attempt.store, files, schema), 1))
            for frame in in_batches(side)
        )
        change = Spool(dtypes := {**polars_schema(schema), WEIGHT: pl.Int64()})
        count = ceil((old + new) * decoded_width(schema) / spool.PIECE_BYTES)
        pieces = by_hash(dtypes, frames, schema.names, count, SpillFile())
        while pieces:
            change.add(rows := consolidated(pieces.pop().lazy()))
            if (most := most - int(rows[WEIGHT].abs().sum())) < 0:
                return None
        return change


class _RefillPartitions(_Refill, ReplaceWhere):
    pass
