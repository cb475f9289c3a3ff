"""Pack small and partly dead files into full ones, without changing a row."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from dagster_lake.model.commit import Edit, NewFile, Operation
from dagster_lake.model.definition import Definition
from dagster_lake.model.errors import InputError
from dagster_lake.model.predicate import Where, condition
from dagster_lake.model.pruning import matching_slices
from dagster_lake.model.schema import polars_schema
from dagster_lake.model.slice import Slice
from dagster_lake.storage.parquet_writer import ROW_GROUP_ROWS
from dagster_lake.table.access import Access
from dagster_lake.table.commit_loop import Attempt, Write, commit
from dagster_lake.table.reading import Selection, read_selections
from dagster_lake.table.removal import with_lineage
from dagster_lake.table.staging import stage

_SMALL_SHARE = 0.75
_DEAD_SHARE = 0.1


@dataclass(frozen=True)
class CompactionResult:
    version: int
    committed: bool
    files_removed: int
    files_added: int
    bytes_removed: int
    bytes_added: int


def compact(access: Access, target_size: int, where: Where | None, purge: bool) -> CompactionResult:
    if target_size < 1:
        raise InputError(f"target_size is {target_size}. Give a file size in bytes.")
    write = _Compaction(target_size, where, purge)
    result = commit(access, write)
    removed, added = write.last.removed, write.last.added
    sizes = sum(piece.size for piece in removed), sum(file.size for file in added)
    return CompactionResult(result.version, result.committed, len(removed), len(added), *sizes)


class _Compaction(Write):
    def __init__(self, target_size: int, where: Where | None, purge: bool) -> None:
        self._target_size = target_size
        self._where = where
        self._purge = purge
        self._definition: Definition | None = None
        self._packed: list[tuple[list[Slice], list[NewFile]]] = []
        self.last = Edit(Operation.COMPACT)

    def edit(self, attempt: Attempt) -> Edit:
        assert attempt.base is not None
        if self._definition is None:
            self._definition = attempt.layout.definition
            for group in self._groups(attempt):
                self._packed.append((group, self._pack(attempt, group)))
        # A group that another writer has touched since is dropped. The next run picks it up.
        current = {(piece.path, piece.mask_id) for piece in attempt.base.slices()}
        self.last = Edit(Operation.COMPACT)
        for group, files in self._packed if self._definition == attempt.layout.definition else ():
            if all((piece.path, piece.mask_id) in current for piece in group):
                self.last.removed += group
                self.last.added += files
                self.last.repacked.append((group, files))
        return self.last

    def lasting_files(self) -> Iterable[str]:
        return [file.path for _, files in self._packed for file in files]

    def _groups(self, attempt: Attempt) -> list[list[Slice]]:
        """One group a partition, so that at most one small file is left and a second run finds no work."""
        assert attempt.base is not None
        schema = polars_schema(attempt.layout.definition.schema)
        groups = defaultdict[Hashable, list[Slice]](list)
        for piece in matching_slices(
            attempt.base, None if self._where is None else condition(self._where, schema)
        ):
            is_small = piece.size < self._target_size * _SMALL_SHARE
            if piece.has_logs and not is_small:
                groups[piece].append(piece)  # Alone, so that its rows stay where other writers look for them.
            elif is_small or self._needs_rewrite(piece):
                groups[piece.partition].append(piece)
        return [group for group in groups.values() if len(group) > 1 or self._needs_rewrite(group[0])]

    def _needs_rewrite(self, piece: Slice) -> bool:
        if piece.has_logs:
            return True
        return piece.dead_rows > 0 and (self._purge or piece.dead_rows >= piece.row_count() * _DEAD_SHARE)

    def _pack(self, attempt: Attempt, group: list[Slice]) -> list[NewFile]:
        # Files end at a row group, so those must be small beside the target.
        rows_a_byte = sum(piece.row_count() for piece in group) / max(1, sum(piece.size for piece in group))
        group_rows = max(100, min(ROW_GROUP_ROWS, int(self._target_size * rows_a_byte / 4)))
        frames = read_selections(map(Selection, group), with_lineage(attempt.layout))
        return stage(
            attempt.store, attempt.layout, frames, target_size=self._target_size, group_rows=group_rows
        )
