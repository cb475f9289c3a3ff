"""Bring back an earlier version's rows, schema and cursors, as a new commit."""

from dataclasses import replace

from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.errors import MissingFileError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import TableState
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.store import Store
from dagster_lake.table.changes.position_delta import moved_rows
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import external_changes_of
from dagster_lake.table.metadata.holds import holding
from dagster_lake.table.metadata.state_store import STATE
from dagster_lake.table.scan.lookup import selections_of
from dagster_lake.table.scan.reader import read_selections
from dagster_lake.table.state.following import state_after_other_engines
from dagster_lake.table.state.kinds import kind_of
from dagster_lake.table.transaction.attempt import Attempt, Write, WriteResult
from dagster_lake.table.transaction.commit import checked_write_context, commit
from dagster_lake.table.transaction.row_deletes import remove_rows, with_row_lineage


def restore(handle: TableHandle, wanted: TableState) -> WriteResult:
    with holding(handle, "restore", wanted):
        return commit(handle, _Restore(handle, wanted))


def restoration(handle: TableHandle, wanted: TableState) -> WriteResult:
    """What a restore would do."""
    checked_write_context(handle, head := handle.head())
    added, removed = moved_rows(*_differing(handle.store, head, wanted))
    return WriteResult(head.version, False, sum(map(len, added.values())), 0, sum(map(len, removed.values())))


class _Restore(Write):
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
