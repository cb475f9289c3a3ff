"""Bring back an earlier version's rows, schema and cursors, as a new commit."""

from dataclasses import replace

from dagster_lake.model.commit import Edit, Operation
from dagster_lake.model.errors import MissingFileError
from dagster_lake.model.file_slice import Slice
from dagster_lake.model.format import TableState
from dagster_lake.model.table_metadata import Definition
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Store
from dagster_lake.table.changes.position_delta import moved_rows
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.metadata.history import drift_of
from dagster_lake.table.metadata.holds import holding
from dagster_lake.table.scan.lookup import selections_of
from dagster_lake.table.scan.reader import read_selections
from dagster_lake.table.transaction.commit import Attempt, Write, WriteResult, commit, writable_layout
from dagster_lake.table.transaction.row_deletes import remove_rows, with_lineage


def restore(access: Access, wanted: TableState) -> WriteResult:
    with holding(access, "restore", wanted):
        return commit(access, _Restore(access, wanted))


def restoration(access: Access, wanted: TableState) -> WriteResult:
    """What a restore would do."""
    writable_layout(access, head := access.head())
    born, died = moved_rows(*_differing(access.store, head, wanted))
    return WriteResult(head.version, False, sum(map(len, born.values())), 0, sum(map(len, died.values())))


class _Restore(Write):
    replaces_rows = True

    def __init__(self, access: Access, wanted: TableState) -> None:
        self._wanted = wanted
        self._drift = drift_of(access, wanted)

    def definition(self, existing: Definition) -> Definition:
        # Properties turn on features, and those cannot all be turned off again.
        return replace(
            self._wanted.definition, properties=existing.properties, merge_on_read=existing.merge_on_read
        )

    def edit(self, attempt: Attempt) -> Edit:
        assert attempt.base is not None
        revived, removed = _differing(attempt.store, attempt.base, self._wanted)
        born, died = moved_rows(revived, removed)
        edit = Edit(
            Operation.RESTORE,
            records={**dict.fromkeys(attempt.base.records), **self._wanted.records},
            inserted=sum(map(len, born.values())),
            deleted=sum(map(len, died.values())),
            drift=self._drift,
        )
        if attempt.layout.features.revives_files:
            edit.removed, edit.revived = removed, revived
        else:
            edit.added = attempt.stage(read_selections(selections_of(born), with_lineage(attempt.layout)))
            remove_rows(attempt, edit, died)
        return edit


def _differing(store: Store, base: TableState, wanted: TableState) -> tuple[list[Slice], list[Slice]]:
    """The slices that return, and those that go."""
    now = {(piece.path, piece.mask_id): piece for piece in base.slices()}
    then = {(piece.path, piece.mask_id): piece for piece in wanted.slices()}
    revived = [piece for key, piece in then.items() if key not in now]
    removed = [piece for key, piece in now.items() if key not in then]
    paths = [piece.path for piece in revived]
    for path, exists in zip(paths, ordered_map(store.exists, paths, store.lanes), strict=True):
        if not exists:
            raise MissingFileError(
                f"version {wanted.version} needs {path}, which was vacuumed. Restore a newer version."
            )
    return revived, removed
