"""What a write does to some keys, as rows and then as files. Any worker can go from one to the other."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

import polars as pl
from pyroaring import BitMap

from dagster_lake.model.commit import FileChanges, NewFile, Operation, RowPlacement
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import WriteContext
from dagster_lake.model.state_paths import state_path
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.multiset import without
from dagster_lake.table.metadata.state_store import write_state
from dagster_lake.table.scan.lookup import POSITION_COLUMNS, RowPositions, positions_of
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.constraints import completed
from dagster_lake.table.transaction.file_writer import discard, stage
from dagster_lake.table.transaction.row_deletes import as_changes, remove_rows, stage_change_files_of_stored

PositionsByPath = dict[str, BitMap]
"""By the slice's path."""


@dataclass
class RowChanges:
    inserts: pl.DataFrame
    updates: pl.DataFrame
    deleted: RowPositions
    replaced: RowPositions
    """One for each update."""
    named: RowPositions = field(default_factory=dict)
    """The stored rows whose keys the source has."""
    state_updates: pl.DataFrame | None = None
    """For the write's state."""
    swaps: int = 0
    """How many of the inserts and deletes share a key, and so count as updates."""
    seen: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    """As in a `RowPlacement`."""

    @classmethod
    def swapping(
        cls, context: WriteContext, slices: Sequence[FileSlice], to_delete: pl.DataFrame, new: pl.DataFrame
    ) -> Self:
        """`to_delete` has whole rows with their positions."""
        key, [new] = context.metadata.primary_key, completed([new], context)
        swaps = new.height - without(new, to_delete.drop(*POSITION_COLUMNS), key).height if key else 0
        return cls(new, new.clear(), positions_of(to_delete, slices), {}, swaps=swaps)


@dataclass
class WrittenChanges:
    added: list[NewFile] = field(default_factory=list)
    change_files: list[NewFile] = field(default_factory=list)
    deleted: PositionsByPath = field(default_factory=dict)
    replaced: PositionsByPath = field(default_factory=dict)
    named: PositionsByPath = field(default_factory=dict)
    slices: dict[str, FileSlice] = field(default_factory=dict)
    inserts: int = 0
    updates: int = 0
    swaps: int = 0
    states: list[int] = field(default_factory=list)
    """The files that hold the `state_updates`."""
    seen: Mapping[str, pl.DataFrame] = field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        return [*(file.path for file in (*self.added, *self.change_files)), *map(state_path, self.states)]


def write_changes(
    store: Store,
    context: WriteContext,
    changes: Iterable[RowChanges],
    *,
    always_write_change_files: bool = False,
) -> WrittenChanges:
    """A commit of inserts alone needs no change files, unless other parts of it may do more."""
    written = WrittenChanges()

    def new_rows() -> Iterator[pl.DataFrame]:
        for part in changes:
            written.inserts += part.inserts.height
            written.updates += part.updates.height
            written.swaps += part.swaps
            for name in ("deleted", "replaced", "named"):
                positions: RowPositions = getattr(part, name)
                written.slices |= {each.path: each for each in positions}
                _add(
                    getattr(written, name), {file_slice.path: each for file_slice, each in positions.items()}
                )
            if part.state_updates is not None and part.state_updates.height:
                written.states.append(write_state(store, part.state_updates))
            if context.features.wants_change_files and (
                always_write_change_files or part.deleted or part.replaced
            ):
                rows = chain(
                    as_changes("update_postimage", [part.updates]), as_changes("insert", [part.inserts])
                )
                written.change_files += stage(store, context, rows, is_change_file=True)
            yield pl.concat([part.updates, part.inserts], how="diagonal")

    try:
        written.added = stage(store, context, new_rows())
    except BaseException:
        discard(store, written.paths)
        raise
    return written


def as_file_changes(
    attempt: Attempt, parts: Sequence[WrittenChanges], cleared: RowPositions | None = None
) -> FileChanges:
    """`cleared` are more rows to delete. The parts' files must be the attempt's already."""
    slices = {each.path: each for each in cleared or {}} | {
        k: v for part in parts for k, v in part.slices.items()
    }
    deleted = joined_positions(
        [*(part.deleted for part in parts), {k.path: v for k, v in (cleared or {}).items()}]
    )
    replaced, swaps = joined_positions(part.replaced for part in parts), sum(part.swaps for part in parts)
    changes = FileChanges(
        Operation.MERGE,
        added=[file for part in parts for file in part.added],
        change_files=[file for part in parts for file in part.change_files],
        inserted=sum(part.inserts for part in parts) - swaps,
        updated=sum(part.updates for part in parts) + swaps,
        deleted=sum(map(len, deleted.values())) - swaps,
        placement=RowPlacement(seen={path: rows for part in parts for path, rows in part.seen.items()}),
    )
    remove_rows(
        attempt, changes, {slices[path]: each for path, each in joined_positions([deleted, replaced]).items()}
    )
    for change_type, positions in (("delete", deleted), ("update_preimage", replaced)):
        stage_change_files_of_stored(
            attempt, changes, change_type, {slices[path]: each for path, each in positions.items()}
        )
    return changes


def joined_positions(parts: Iterable[PositionsByPath]) -> PositionsByPath:
    joined: PositionsByPath = {}
    for part in parts:
        _add(joined, part)
    return joined


def _add(positions: PositionsByPath, more: PositionsByPath) -> None:
    for path, each in more.items():
        positions.setdefault(path, BitMap()).update(each)
