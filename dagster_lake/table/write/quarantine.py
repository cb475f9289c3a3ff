"""Get quarantined rows into a table of their own, exactly once.

Two tables cannot commit together. So the rows are first a state file of the commit that left them out. They
are delivered from there, with a receipt. Whoever writes next delivers what is still due.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count

import polars as pl

from dagster_lake.model.commit import Records
from dagster_lake.model.errors import error_context
from dagster_lake.model.format import TableState
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.metadata.state_store import STATE, read_state
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.transaction.progress import ProgressMovedError, commit_with_progress
from dagster_lake.table.write.append import Append

QUARANTINED_AT = "_quarantined_at"

_OUTBOX = f"{STATE}quarantine/"


@dataclass(frozen=True)
class Quarantine:
    source: TableHandle
    table: TableHandle

    def records(self, attempt: Attempt, frames: Sequence[pl.DataFrame]) -> Mapping[str, int | None]:
        """For the source's commit. Slots are used again, since some formats never forget a record's name."""
        due = self._due(attempt.base)
        records: dict[str, int | None] = {**dict.fromkeys(_outbox(attempt.base)), **due}
        if frames:
            rows = pl.concat(frames).with_columns(pl.lit(datetime.now(UTC)).alias(QUARANTINED_AT))
            slot = next(name for number in count() if (name := f"{_OUTBOX}{number}") not in due)
            records[slot] = attempt.write_state(rows.drop(pl.selectors.by_dtype(pl.Null)))
        return records

    def deliver(self) -> None:
        if source := self.source.format.latest():
            for slot, number in self._due(source).items():
                self._deliver(source, slot, number)

    def _deliver(self, source: TableState, slot: str, number: int) -> None:
        receipt = _receipt(source, slot)

        def records(attempt: Attempt) -> Mapping[str, int]:
            # In this order: a slot is used again only once its receipt is there.
            if (
                attempt.base and attempt.base.records.get(receipt) == number
            ) or self.source.head().records.get(slot) != number:
                raise ProgressMovedError(covers_ours=True)
            return {receipt: number}

        rows = Rows.of(read_state(self.source.store, number))
        with error_context(self.table.name):
            commit_with_progress(self.table, Append(rows, "merge"), CommitOptions(TableSpec(), records))

    def _due(self, source: TableState | None) -> Records:
        if source is None or not (outbox := _outbox(source)):
            return {}
        state = self.table.format.latest()
        receipts = state.records if state else {}
        return {
            slot: number for slot, number in outbox.items() if receipts.get(_receipt(source, slot)) != number
        }


def _outbox(state: TableState | None) -> Records:
    return (
        {name: number for name, number in state.records.items() if name.startswith(_OUTBOX)} if state else {}
    )


def _receipt(source: TableState, slot: str) -> str:
    return f"delivered/{source.table_id}/{slot.removeprefix(_OUTBOX)}"
