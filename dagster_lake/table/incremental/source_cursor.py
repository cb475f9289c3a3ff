"""A position in an outside source, which is committed with the rows."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from dagster_lake.model.errors import GapError, InputError
from dagster_lake.model.format import TableState
from dagster_lake.table.incremental.cursors import holds_rows
from dagster_lake.table.incremental.refresh import Outcome, RefreshKind
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import Scope, for_each
from dagster_lake.table.state.following import state_after_other_engines
from dagster_lake.table.state.kinds import POSITION
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.transaction.progress import ProgressMovedError, commit_with_progress

MOST_BYTES = 2**16


class Cursor:
    """How far an asset has read an outside source. Its value is committed with the rows.

    Annotate a parameter of a `lake_asset` with it.

    Args:
        value: Where it starts, for a unit test.

    Example::

        @lake_asset(mode="append")
        def numbers(cursor: Cursor) -> pl.DataFrame:
            start = cursor.value or 0
            cursor.advance(start + 10)
            return pl.DataFrame({"n": range(start, start + 10)})
    """

    def __init__(self, value: Any = None) -> None:
        self._text = _as_json(value)

    @property
    def value(self) -> Any:
        """What it was last advanced to. None at first, and in a full refresh."""
        return json.loads(self._text)

    def advance(self, value: Any) -> None:
        """Move it. That counts only if the run commits.

        Args:
            value: Any JSON value of up to 64 KiB, except None.

        Example::

            Cursor().advance({"page": 2})
        """
        if value is None:
            raise InputError(
                "a cursor cannot advance to None, since the next run would read everything again. Give it "
                "the position of the last row."
            )
        self._text = _as_json(value)

    def __repr__(self) -> str:
        return f"Cursor({self.value!r})"


def _as_json(value: Any) -> str:
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"a cursor's value must be JSON ({error}). Turn it into text or a number, as with `isoformat()`."
        ) from None
    if len(text) > MOST_BYTES:
        raise InputError(
            f"a cursor's value has {len(text):,} bytes, and may have {MOST_BYTES:,}. Keep less in it."
        )
    return text


class CursorRefresh:
    """Finds the stored value, and commits the new one unless another run has moved it meanwhile."""

    def __init__(
        self,
        target: TableHandle,
        scope: Scope | None,
        start: Cursor | None,
        *,
        force_full: bool,
        rebuild_on_gap: bool,
    ) -> None:
        """`start` takes the place of a value that is missing."""
        self._target, self._scope = target, scope
        self._records = list(for_each({POSITION.record: None}, scope))
        self._found = self._files(base := target.recent())
        self._stored: str | None = None
        self.kind: RefreshKind = "incremental"
        self.reason = "The source was read from the cursor."
        try:
            if force_full:
                self.kind, self.reason = "full", "A full refresh was asked for."
            else:
                self._stored = self._read(base)
        except GapError as gap:
            if start is None and not rebuild_on_gap:
                raise GapError(
                    f"it cannot go on from its cursor: {gap.message} Rebuild it with the tag "
                    "lake/full_refresh=true, or give the cursor's value with the tag lake/start_cursor."
                ) from gap
            if start is None:
                self.kind, self.reason = "full", f"There was a gap: {gap.message}"
        self.cursor = Cursor(json.loads(self._stored or "null"))
        if self._stored is None and start and not force_full:
            self.cursor.advance(start.value)

    def commit(self, write: Write, options: CommitOptions) -> Outcome:
        def check(attempt: Attempt) -> Mapping[str, int]:
            if self._files(attempt.base) != self._found:
                is_covered = self.kind != "full" and self._stored != self.cursor._text == self._read(
                    attempt.base
                )
                raise ProgressMovedError(covers_ours=is_covered)
            return {}

        def store(attempt: Attempt) -> Mapping[str, int]:
            if self.kind == "full" or self.cursor._text != (self._stored or "null"):
                attempt.state.put(pl.DataFrame({"value": [self.cursor._text]}), *self._records)
            return {}

        options = replace(
            options, records=check, late_records=[*options.late_records, store], refresh=self.kind
        )
        if (result := commit_with_progress(self._target, write, options)) is None:
            return Outcome.unchanged(self._target.head(), "Another run read the source up to the same place.")
        if self.kind != "full" and not (result.rows_inserted or result.rows_updated or result.rows_deleted):
            return Outcome(result, "unchanged", "The source had nothing new.")
        return Outcome(result, self.kind, self.reason)

    def _files(self, state: TableState | None) -> list[int | None]:
        files = state_after_other_engines(self._target, state).files if state else {}
        return [files.get(record) for record in self._records]

    def _read(self, state: TableState | None) -> str | None:
        """None at first. Raises GapError."""
        if state is None:
            return None
        stored = state_after_other_engines(self._target, state)
        by_file = {stored.files.get(record): record for record in self._records}
        texts = {
            None if (rows := stored.read(record)) is None else rows.item() for record in by_file.values()
        }
        if len(texts) > 1:
            raise InputError(
                "the run's partitions have different cursors. Run them one by one, or with the tag "
                "lake/full_refresh=true."
            )
        if (text := texts.pop()) not in (None, "null"):
            return text
        if holds_rows(self._target, state, self._scope):
            raise GapError("it has rows, but no cursor.")
        return None
