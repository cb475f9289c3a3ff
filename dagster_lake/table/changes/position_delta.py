"""Which positions of which slices a run of commits brought to life and killed. No data file is read."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from pyroaring import BitMap

from dagster_lake.model.commit import CommitFiles
from dagster_lake.model.file_slice import Slice
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.table.scan.lookup import Places
from dagster_lake.table.scan.reader import Selection


@dataclass
class Moved:
    slice: Slice
    positions: BitMap
    step: int
    """Which commit of the run moved them."""
    first_step: int | None = None
    """For rows that came and went, the commit that brought them."""


@dataclass
class Movement:
    """Rows that a rewrite only copied are among both the born and the dead."""

    born: list[Moved] = field(default_factory=list)
    died: list[Moved] = field(default_factory=list)
    passing: list[Moved] = field(default_factory=list)
    """Born and killed within the run, at the step of their death."""
    repacked: set[str] = field(default_factory=set)
    """The paths that compactions made. Their rows may have been born, elsewhere, within the run."""

    def divided(self) -> tuple[list[Selection], Callable[[Mapping[int, Selection]], "Movement"]]:
        """Its rows, and how to make a movement of some of them."""
        moves = [(side, moved) for side in ("born", "died", "passing") for moved in getattr(self, side)]
        steps, repacked = [(side, moved.step, moved.first_step) for side, moved in moves], self.repacked

        def part(chosen: Mapping[int, Selection]) -> Movement:
            movement = Movement(repacked=repacked)
            for number, each in sorted(chosen.items()):
                side, step, first_step = steps[number]
                getattr(movement, side).append(
                    Moved(each.slice, each.positions or BitMap(), step, first_step)
                )
            return movement

        return [Selection(moved.slice, moved.positions) for _, moved in moves], part


def moved_rows(added: Sequence[Slice], removed: Sequence[Slice]) -> tuple[Places, Places]:
    """The rows that one commit brought to life, and those it killed."""
    slices = [*added, *removed]
    live = dict(zip(slices, ordered_map(lambda piece: piece.live_positions(), slices), strict=True))

    def beyond(own: Sequence[Slice], others: Sequence[Slice]) -> Places:
        same_file = {piece.path: live[piece] for piece in others}
        differences = {piece: live[piece] - same_file.get(piece.path, BitMap()) for piece in own}
        return {piece: positions for piece, positions in differences.items() if positions}

    return beyond(added, removed), beyond(removed, added)


def fold(commits: Sequence[CommitFiles], first_step: int = 0) -> Movement:
    movement = Movement()
    born_in: dict[str, list[Moved]] = defaultdict(list)
    died_in: dict[str, list[Moved]] = defaultdict(list)
    for step, files in enumerate(commits, start=first_step):
        if not files.commit.changes_rows:
            movement.repacked |= {piece.path for piece in files.added} - {
                piece.path for piece in files.removed
            }
            continue
        born, died = moved_rows(files.added, files.removed)
        for piece, positions in died.items():
            movement.passing += [
                Moved(piece, positions & earlier.positions, step, earlier.step)
                for earlier in born_in[piece.path]
            ]
            left = _cancel(positions, born_in[piece.path])
            movement.died.append(Moved(piece, left, step))
            died_in[piece.path].append(movement.died[-1])
        for piece, positions in born.items():
            movement.born.append(Moved(piece, _cancel(positions, died_in[piece.path]), step))
            born_in[piece.path].append(movement.born[-1])
    for moves in (movement.born, movement.died, movement.passing):
        moves[:] = [moved for moved in moves if moved.positions]
    return movement


def _cancel(positions: BitMap, opposites: list[Moved]) -> BitMap:
    """Take the shared positions out of both sides, and return what is left of `positions`."""
    for opposite in opposites:
        shared = positions & opposite.positions
        positions, opposite.positions = positions - shared, opposite.positions - shared
    return positions
