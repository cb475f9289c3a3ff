"""Which positions of which slices a range of commits added and removed. No data file is read."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from pyroaring import BitMap

from dagster_lake.model.commit import CommitFiles
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.table.scan.lookup import RowPositions
from dagster_lake.table.scan.reader import Selection, fetch_masks


@dataclass
class MovedRows:
    slice: FileSlice
    positions: BitMap
    commit_index: int
    """Which commit of the range moved them."""
    first_index: int | None = None
    """For rows that came and went, the commit that brought them."""


@dataclass
class PositionDelta:
    """Rows that a rewrite only copied are among both the added and the removed."""

    added: list[MovedRows] = field(default_factory=list)
    removed: list[MovedRows] = field(default_factory=list)
    transient: list[MovedRows] = field(default_factory=list)
    """Added and removed within the range. Each has the commit that removed it."""
    repacked: set[str] = field(default_factory=set)
    """The paths that compactions made. Their rows may have been added, to other files, within the range."""

    def divided(self) -> tuple[list[Selection], Callable[[Mapping[int, Selection]], "PositionDelta"]]:
        """Its rows, and how to make a delta of some of them."""
        moves = [(side, moved) for side in ("added", "removed", "transient") for moved in getattr(self, side)]
        commits, repacked = (
            [(side, moved.commit_index, moved.first_index) for side, moved in moves],
            self.repacked,
        )

        def part(chosen: Mapping[int, Selection]) -> PositionDelta:
            position_delta = PositionDelta(repacked=repacked)
            for number, each in sorted(chosen.items()):
                side, commit_index, first_index = commits[number]
                getattr(position_delta, side).append(
                    MovedRows(each.slice, each.positions or BitMap(), commit_index, first_index)
                )
            return position_delta

        return [Selection(moved.slice, moved.positions) for _, moved in moves], part


def moved_rows(added: Sequence[FileSlice], removed: Sequence[FileSlice]) -> tuple[RowPositions, RowPositions]:
    """The rows that one commit added, and those that it removed."""
    fetch_masks(slices := [*added, *removed])
    live = dict(zip(slices, ordered_map(lambda each: each.live_positions(), slices), strict=True))

    def beyond(own: Sequence[FileSlice], others: Sequence[FileSlice]) -> RowPositions:
        same_file = {each.path: live[each] for each in others}
        differences = {each: live[each] - same_file.get(each.path, BitMap()) for each in own}
        return {each: positions for each, positions in differences.items() if positions}

    return beyond(added, removed), beyond(removed, added)


def fold(commits: Sequence[CommitFiles], first_index: int = 0) -> PositionDelta:
    fetch_masks(
        each for files in commits if files.commit.changes_rows for each in (*files.added, *files.removed)
    )
    position_delta = PositionDelta()
    added_in: dict[str, list[MovedRows]] = defaultdict(list)
    removed_in: dict[str, list[MovedRows]] = defaultdict(list)
    for commit_index, files in enumerate(commits, start=first_index):
        if not files.commit.changes_rows:
            position_delta.repacked |= {each.path for each in files.added} - {
                each.path for each in files.removed
            }
            continue
        added, removed = moved_rows(files.added, files.removed)
        for file_slice, positions in removed.items():
            position_delta.transient += [
                MovedRows(file_slice, positions & earlier.positions, commit_index, earlier.commit_index)
                for earlier in added_in[file_slice.path]
            ]
            left = _cancel(positions, added_in[file_slice.path])
            position_delta.removed.append(MovedRows(file_slice, left, commit_index))
            removed_in[file_slice.path].append(position_delta.removed[-1])
        for file_slice, positions in added.items():
            position_delta.added.append(
                MovedRows(file_slice, _cancel(positions, removed_in[file_slice.path]), commit_index)
            )
            added_in[file_slice.path].append(position_delta.added[-1])
    for moves in (position_delta.added, position_delta.removed, position_delta.transient):
        moves[:] = [moved for moved in moves if moved.positions]
    return position_delta


def _cancel(positions: BitMap, opposites: list[MovedRows]) -> BitMap:
    """Take the shared positions out of both sides, and return what is left of `positions`."""
    for opposite in opposites:
        shared = positions & opposite.positions
        positions, opposite.positions = positions - shared, opposite.positions - shared
    return positions
