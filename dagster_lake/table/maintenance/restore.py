"""Bring back an earlier version's rows, schema and cursors, as a new commit."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import polars as pl

from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.errors import ConstraintError, MissingFileError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import NO_VERSION, TableState, WriteContext
from dagster_lake.model.schema import FieldPath
from dagster_lake.model.state_paths import STATE
from dagster_lake.model.statistics import Bounds
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.store import Store
from dagster_lake.table.changes.position_delta import moved_rows
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import external_changes_of, origin_of_rows
from dagster_lake.table.metadata.holds import holding
from dagster_lake.table.scan.lookup import selections_of
from dagster_lake.table.scan.reader import read_selections
from dagster_lake.table.state.following import lost, state_after_other_engines
from dagster_lake.table.state.kinds import kind_of
from dagster_lake.table.transaction.attempt import Attempt, Write, WriteResult
from dagster_lake.table.transaction.commit import checked_write_context, commit
from dagster_lake.table.transaction.row_deletes import remove_rows, with_row_lineage


def restore(handle: TableHandle, wanted: TableState) -> WriteResult:
    with holding(handle, "restore", wanted):
        return commit(handle, Restore(handle, wanted))


def restoration(handle: TableHandle, wanted: TableState) -> WriteResult:
    """What a restore would do."""
    checked_write_context(handle, head := handle.head())
    added, removed = moved_rows(*_differing(handle.store, head, wanted))
    return WriteResult(head.version, False, sum(map(len, added.values())), 0, sum(map(len, removed.values())))


def check_restorable(handle: TableHandle, head: TableState, wanted: TableState) -> None:
    """Raises what the restore would, or the next write."""
    checked_write_context(handle, head)
    context = _context(handle, head, wanted)
    if _differing(handle.store, head, wanted)[1] and context.features.append_only:
        raise ConstraintError("it is append-only, and a restore takes rows away. Lift the rule.")
    if lost(state_after_other_engines(handle, wanted)):
        raise MissingFileError(f"a state file of version {wanted.version} is missing. Choose a later one.")


def is_restored(handle: TableHandle, head: TableState, wanted: TableState, ignored: Collection[str]) -> bool:
    """Whether it has the rows, columns and records of that version already."""
    now, then = (
        {
            name: value
            for name, value in each.records.items()
            if name not in ignored and not kind_of(name).outlives_rows
        }
        for each in (head, wanted)
    )
    return wanted is head or (
        now == then
        and origin_of_rows(handle, head.version) == origin_of_rows(handle, wanted.version)
        and _context(handle, head, wanted).metadata.schema.equals(head.metadata.schema, check_metadata=True)
    )


def _context(handle: TableHandle, head: TableState, wanted: TableState) -> WriteContext:
    metadata = Restore(handle, wanted).updated_metadata(head.metadata)
    return handle.format.write_context(head, metadata, keeps_files=False)


class BeforeFirstCommit(TableState):
    """No rows and no records, with the columns that the table has now."""

    def __init__(self, head: TableState) -> None:
        self.table_id, self.metadata, self._head = head.table_id, head.metadata, head
        self.version, self.order, self.records = NO_VERSION, NO_VERSION, {}

    def row_count(self) -> int:
        return 0

    def slice_index(self) -> pl.DataFrame:
        return self._head.slice_index().clear()

    def bounds(self, paths: Sequence[FieldPath]) -> Bounds:
        return replace(bounds := self._head.bounds(paths), frame=bounds.frame.clear())

    def slices(self, chosen: pl.Series | None = None) -> list[FileSlice]:
        return []


class Restore(Write):
    replaces_rows = True

    def __init__(self, handle: TableHandle, wanted: TableState) -> None:
        self._wanted = wanted
        plain = {name: value for name, value in wanted.records.items() if not name.startswith(STATE)}
        self._records = plain | state_after_other_engines(handle, wanted).files
        self._external_changes = external_changes_of(handle, wanted)

    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        # Properties turn on features, and those cannot all be turned off again.
        return replace(
            self._wanted.metadata, properties=existing.properties, merge_on_read=existing.merge_on_read
        )

    def file_changes(self, attempt: Attempt) -> FileChanges:
        assert attempt.base is not None
        revived, removed = _differing(attempt.store, attempt.base, self._wanted)
        added_rows, removed_rows = moved_rows(revived, removed)
        records = dict.fromkeys([*attempt.base.records, *attempt.state.files]) | self._records
        changes = FileChanges(
            Operation.RESTORE,
            records={name: value for name, value in records.items() if not kind_of(name).outlives_rows},
            inserted=sum(map(len, added_rows.values())),
            deleted=sum(map(len, removed_rows.values())),
            external_changes=self._external_changes,
            restored=self._wanted.version,
        )
        if attempt.context.features.revives_files:
            changes.removed, changes.revived = removed, revived
        else:
            changes.added = attempt.stage(
                read_selections(selections_of(added_rows), with_row_lineage(attempt.context))
            )
            remove_rows(attempt, changes, removed_rows)
        return changes


def _differing(store: Store, base: TableState, wanted: TableState) -> tuple[list[FileSlice], list[FileSlice]]:
    """The slices that return, and those that go."""
    now = {(each.path, each.mask_id): each for each in base.slices()}
    then = {(each.path, each.mask_id): each for each in wanted.slices()}
    revived = [each for key, each in then.items() if key not in now]
    removed = [each for key, each in now.items() if key not in then]
    there = set(store.existing(paths := [each.path for each in revived]))
    for path in paths:
        if path not in there:
            raise MissingFileError(
                f"version {wanted.version} needs {path}, which was vacuumed. Restore a newer version."
            )
    return revived, removed
