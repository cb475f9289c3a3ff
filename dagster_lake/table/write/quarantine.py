"""Get quarantined rows into a table of their own, exactly once.

Two tables cannot commit together. So a batch of rows is first a state file of the commit that left them out.
It is delivered from there, and the file is deleted. Whoever writes next delivers what is still due.

Each batch has a later time than the one before. The table marks the time of its last batch, and the
quarantine keeps a receipt for the last one that it took. A receipt that is ahead of the mark shows a restore.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

import polars as pl

from dagster_lake.model.commit import Operation, Records
from dagster_lake.model.errors import GapError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import columns
from dagster_lake.model.state_paths import state_path, state_paths
from dagster_lake.storage.best_effort import warn
from dagster_lake.table.frames.multiset import without
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import Scope, for_each
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.scan.scan import has_rows, scan_state
from dagster_lake.table.state.kinds import OUTBOX
from dagster_lake.table.state.state import State
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.transaction.progress import ProgressMovedError, commit_with_progress
from dagster_lake.table.write.expectations import VIOLATIONS
from dagster_lake.table.write.lenient_append import LenientAppend, fitted

QUARANTINE_SUFFIX, QUARANTINED_AT = "_quarantine", "_quarantined_at"
_MARK = "quarantined"
"""In microseconds. The table has one, and so has each partition."""
_MARKS = "_lake_marks"
"""In a batch's first row, the marks that it set."""
_EPOCH = datetime.fromtimestamp(0, UTC)


class _Batch(NamedTuple):
    time: int
    slot: str
    rows: pl.DataFrame
    marks: Sequence[str]


@dataclass(frozen=True)
class Quarantine:
    source: TableHandle
    table: TableHandle

    def records(self, attempt: Attempt, frames: Sequence[pl.DataFrame], scope: Scope | None) -> Records:
        """For the source's commit. Slots are used again, since some formats never forget a record's name."""
        state, base = attempt.state, attempt.base
        head = self.table.format.latest() if base else None
        marks, receipts = base.records if base else {}, _receipts(base, head)
        batches = _batches(state)
        due = [each.slot for each in batches if base and not self._is_delivered(base, head, each)]
        newest = max([receipts.get(_MARK, 0), *(each.time for each in batches)])
        if marks.get(_MARK, 0) > newest and len(batches) < len(state.records(OUTBOX)):
            warn(f"Some quarantined rows are not in {self.table.name}, and the file that held them is gone.")
        state.drop(slot for slot in state.records(OUTBOX) if slot not in due)

        own = for_each({_MARK: None}, scope)
        undone = {name: receipts[name] for name in own if receipts.get(name, 0) > marks.get(name, 0)}
        rows = pl.concat(frames).drop(pl.selectors.by_dtype(pl.Null)) if frames else pl.DataFrame()
        if rows.height and (unmarked := own.keys() - receipts.keys()) and self._may_repeat(base, receipts):
            undone |= dict.fromkeys(unmarked, _microseconds(datetime.now(UTC)))
        if head and undone and rows.height:
            rows = self._without_undone(rows, head, min(marks.get(name, 0) for name in undone))
        if rows.is_empty():
            return undone
        time = max(_microseconds(datetime.now(UTC)), marks.get(_MARK, 0) + 1, newest + 1)
        slot = next(name for number in count() if (name := f"{OUTBOX.record}{number}") not in due)
        names = list(dict.fromkeys([_MARK, *own]))
        stamps = (
            pl.lit(_moment(time)).alias(QUARANTINED_AT),
            pl.when(pl.int_range(pl.len()) == 0).then(pl.lit(names)).alias(_MARKS),
        )
        state.put(rows.with_columns(stamps), slot)
        return dict.fromkeys(names, time)

    def deliver(self) -> None:
        if source := self.source.recent():
            for batch in _batches(State.of(self.source.store, source)):
                with error_context(self.table.name):
                    self._deliver(source, batch)
                store, number = self.source.store, source.records[batch.slot]
                store.delete(state_paths({batch.slot: number}))
                if not store.can_list():  # Nor has it deleted the file.
                    store.put(state_path(number), b"")

    def _deliver(self, source: TableState, batch: _Batch) -> None:
        def records(attempt: Attempt) -> Records:
            if self._is_delivered(source, attempt.base, batch):
                raise ProgressMovedError(covers_ours=True)
            return {_receipt(source, name): batch.time for name in batch.marks}

        commit_with_progress(
            self.table, LenientAppend(self.table, batch.rows), CommitOptions(TableSpec(), records)
        )

    def _is_delivered(self, source: TableState, head: TableState | None, batch: _Batch) -> bool:
        if head is None:
            return False
        if _MARK in (receipts := _receipts(source, head)):
            return batch.time <= receipts[_MARK]
        # Earlier releases gave a receipt only for the last batch of a slot, and left the files.
        if receipts.get(batch.slot.removeprefix(OUTBOX.record)) == source.records[batch.slot]:
            return True
        return bool(receipts) and has_rows(
            self._since(head, batch.time - 1).filter(pl.col(QUARANTINED_AT) == _moment(batch.time))
        )

    def _may_repeat(self, base: TableState | None, receipts: Mapping[str, int]) -> bool:
        """Whether a restore may have undone the batches of an earlier release, which set no marks."""
        commits = self.source.format.commits(base) if base and any(map(str.isdecimal, receipts)) else ()
        return any(each.operation is Operation.RESTORE for each in commits)

    def _without_undone(self, rows: pl.DataFrame, head: TableState, mark: int) -> pl.DataFrame:
        """A restore makes the asset take batches again, whose rejected rows the quarantine has."""
        with error_context(self.table.name):
            known, given = self._since(head, mark).collect(), fitted(self.table, head, rows)
        compared = [name for name in given.columns if name != VIOLATIONS]
        if known.is_empty() or any(known.schema.get(name) != given.schema[name] for name in compared):
            return rows
        new = without(given.with_row_index("_lake_row"), known.select(columns(compared)), compared)
        return rows[new["_lake_row"]]

    def _since(self, head: TableState, time: int) -> pl.LazyFrame:
        rows = scan_state(self.table.name, head)
        if QUARANTINED_AT not in head.metadata.schema.names:
            return rows.clear().with_columns(pl.lit(_EPOCH).alias(QUARANTINED_AT))
        return rows.filter(pl.col(QUARANTINED_AT) > _moment(time))


def last_quarantined(source: TableState) -> int:
    """The time of its last batch, or 0."""
    return source.records.get(_MARK, 0)


def last_delivered(source: TableState, quarantine: TableState) -> int:
    return _receipts(source, quarantine).get(_MARK, 0)


def has_outbox(source: TableHandle) -> bool:
    return bool(_batches(State.of(source.store, source.recent_head())))


def _batches(state: State) -> list[_Batch]:
    """Those whose files are there, oldest first."""
    batches = []
    slots = {slot: state_paths({slot: state.files[slot]}) for slot in state.records(OUTBOX)}
    there = state.store.existing(path for paths in slots.values() for path in paths)
    for slot in (slot for slot, paths in slots.items() if paths.intersection(there)):
        with suppress(GapError):
            rows = state.read(slot)
            assert rows is not None
            marks = rows[_MARKS][0].to_list() if _MARKS in rows.columns else [_MARK]
            time = _microseconds(rows[QUARANTINED_AT][0])
            batches.append(_Batch(time, slot, rows.drop(_MARKS, strict=False), marks))
    return sorted(batches, key=lambda batch: batch.time)


def _receipts(source: TableState | None, head: TableState | None) -> Mapping[str, int]:
    if source is None or head is None:
        return {}
    prefix = _receipt(source, "")
    return {name.removeprefix(prefix): time for name, time in head.records.items() if name.startswith(prefix)}


def _receipt(source: TableState, name: str) -> str:
    return f"delivered/{source.table_id}/{name}"


def _microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


def _moment(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)
