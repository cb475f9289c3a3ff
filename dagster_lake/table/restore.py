"""Bring back an earlier version's rows, schema and cursors, as a new commit."""

from dataclasses import replace

from dagster_lake.model.commit import Edit, Operation
from dagster_lake.model.definition import Definition
from dagster_lake.model.errors import MissingFileError
from dagster_lake.model.format import TableState
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.table.access import Access
from dagster_lake.table.commit_loop import Attempt, Write, WriteResult, commit
from dagster_lake.table.holds import holding
from dagster_lake.table.locating import selections_of
from dagster_lake.table.movement import moved_rows
from dagster_lake.table.provenance import drift_of
from dagster_lake.table.reading import read_selections
from dagster_lake.table.removal import remove_rows, with_lineage


def restore(access: Access, wanted: TableState) -> WriteResult:
    with holding(access, "restore", wanted):
        return commit(access, _Restore(access, wanted))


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
        now = {(piece.path, piece.mask_id): piece for piece in attempt.base.slices()}
        then = {(piece.path, piece.mask_id): piece for piece in self._wanted.slices()}
        revived = [piece for key, piece in then.items() if key not in now]
        removed = [piece for key, piece in now.items() if key not in then]
        paths = [piece.path for piece in revived]
        for path, exists in zip(
            paths, ordered_map(attempt.store.exists, paths, attempt.store.lanes), strict=True
        ):
            if not exists:
                raise MissingFileError(
                    f"version {self._wanted.version} needs {path}, which was vacuumed. "
                    "Restore a newer version."
                )
        born, died = moved_rows(revived, removed)
        edit = Edit(
            Operation.RESTORE,
            records={**dict.fromkeys(attempt.base.records), **self._wanted.records},
            inserted=sum(map(len, born.values())),
            deleted=sum(map(len, died.values())),
            drift=self._drift,
        )
        if attempt.layout.revives_files:
            edit.removed, edit.revived = removed, revived
        else:
            edit.added = attempt.stage(read_selections(selections_of(born), with_lineage(attempt.layout)))
            remove_rows(attempt, edit, died)
        return edit
