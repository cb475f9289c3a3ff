"""Which files a compaction takes, and in which groups. Once it has run, the same plan is empty."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.capabilities import SupportsDeleteFiles
from dagster_lake.model.errors import InputError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.predicate import Where, condition
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.model.format import TableState, WriteContext
from dagster_lake.model.schema import polars_schema
from dagster_lake.table.maintenance.clustering import Cube, RowOrder
from dagster_lake.table.metadata.file_options import FileOptions, checked_size

SMALL_SHARE = 0.75
_DEAD_SHARE = 0.1
_CUBE_FAN_IN = 4
"""So many cubes of about one size become one, so a filter meets few and a row is rewritten seldom."""
_FULL_CUBE_FILES = 800
_TASK_FILES = 8


@dataclass(frozen=True)
class CompactionRule:
    target_size: int | None = None
    where: Where | None = None
    zorder_by: Sequence[str] | None = None
    sort_by: Sequence[str] | None = None
    purge: bool = False
    minor: bool = False
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        for option in ("target_size", "max_bytes"):
            if (size := getattr(self, option)) is not None:
                checked_size(option, size)
        if self.zorder_by and self.sort_by:
            raise InputError("rows can have only one order. Give `zorder_by` or `sort_by`.")
        if self.minor and (self.purge or self.zorder_by or self.sort_by):
            raise InputError("a minor compaction neither purges nor reorders rows. Leave out `minor`.")


@dataclass(frozen=True)
class Group:
    slices: Sequence[FileSlice]
    order: RowOrder | None = None
    keeps_place: bool = False
    """One file, written anew as one: its rows stay in their cube, and where other writers look for them."""


class CompactionPlan:
    def __init__(self, state: TableState, context: WriteContext, rule: CompactionRule) -> None:
        self._rule = rule
        self.target_size = rule.target_size or context.tuning.target_size
        self.order = _order(context, rule)
        schema = polars_schema(context.metadata.schema)
        slices = matching_slices(state, None if rule.where is None else condition(rule.where, schema))
        partitions = defaultdict[Hashable, list[FileSlice]](list)
        for file_slice in slices:
            partitions[file_slice.partition].append(file_slice)
        due = [group for file_slices in partitions.values() for group in self._groups_in(file_slices)]
        self.groups = due if rule.max_bytes is None else list(self._within(rule.max_bytes, due))
        self.files_due = sum(len(group.slices) for group in due)
        taken = {each for group in self.groups for each in group.slices}
        self.remasked = [
            each
            for each in slices
            if each not in taken and isinstance(each, SupportsDeleteFiles) and each.has_scattered_mask
        ]

    def for_tasks(self, group: Group) -> Iterator[Group]:
        """Rows that are put in order must all meet. Others are packed a few files' worth at a time."""
        limit = math.inf if group.order else _TASK_FILES * self.target_size
        for slices in batched_by_size(group.slices, lambda each: each.size, limit):
            yield replace(group, slices=slices)

    def _groups_in(self, slices: list[FileSlice]) -> Iterator[Group]:
        """One group packs all that is small, so that at most one small file is left."""
        if self._rule.minor:
            yield from (Group([each], keeps_place=True) for each in slices if each.has_logs)
            return
        packed = self._misplaced(slices, self.order) if self.order else set(filter(self._is_packed, slices))
        group = Group([each for each in slices if each in packed], self.order)
        if not self._is_worthwhile(group):
            packed = set()
        yield from [group] if packed else []
        for file_slice in slices:
            if file_slice not in packed and self._is_stale(file_slice):
                yield Group([file_slice], keeps_place=True)

    def _is_packed(self, file_slice: FileSlice) -> bool:
        if not self._is_stale(file_slice):
            return self._is_small([file_slice])
        return not file_slice.has_logs or not SMALL_SHARE <= live_size(file_slice) / self.target_size <= 2

    def _misplaced(self, slices: list[FileSlice], order: RowOrder) -> set[FileSlice]:
        is_asked = bool(self._rule.zorder_by or self._rule.sort_by)
        fresh, cubes = set[FileSlice](), defaultdict[Cube, list[FileSlice]](list)
        for file_slice in slices:
            cube = Cube.of(file_slice)
            is_partly_dead = (
                self._is_stale(file_slice) and file_slice.dead_rows >= file_slice.row_count() * _DEAD_SHARE
            )
            if cube is None or is_partly_dead or (is_asked and cube.order != order.id):
                fresh.add(file_slice)
            else:
                cubes[cube].append(file_slice)
        if is_asked and (fresh or len(cubes) > 1) and size_of(slices) <= (self._rule.max_bytes or 2**63):
            return set(slices)
        if not fresh:
            return fresh
        fresh.update(*(files for files in cubes.values() if self._is_small(files)))
        others = [files for cube, files in cubes.items() if cube.order == order.id and files[0] not in fresh]
        while True:
            most = min(2 * size_of(fresh), _FULL_CUBE_FILES * self.target_size)
            if len(peers := [files for files in others if size_of(files) <= most]) < _CUBE_FAN_IN - 1:
                return fresh
            others = [files for files in others if size_of(files) > most]
            fresh.update(*peers)

    def _is_worthwhile(self, group: Group) -> bool:
        if len(group.slices) != 1:
            return bool(group.slices)
        [file_slice] = group.slices
        if self._is_stale(file_slice) or group.order is None:
            return self._is_stale(file_slice)
        is_placed = (cube := Cube.of(file_slice)) is not None and cube.order == group.order.id
        return not is_placed and (
            bool(self._rule.zorder_by or self._rule.sort_by) or not self._is_small([file_slice])
        )

    def _within(self, budget: int, groups: list[Group]) -> Iterator[Group]:
        """First what gets rid of the most files for its bytes."""
        for group in sorted(groups, key=lambda group: size_of(group.slices) / len(group.slices)):
            room, chosen = budget, set()
            for file_slice in sorted(
                group.slices, key=lambda each: (self._is_settled(each, group), each.size)
            ):
                if file_slice.size <= room:
                    room -= file_slice.size
                    chosen.add(file_slice)
            part = replace(group, slices=[each for each in group.slices if each in chosen])
            is_whole = len(chosen) == len(group.slices)
            if is_whole or (self._is_worthwhile(part) and not all(self._is_settled(p, part) for p in chosen)):
                budget = room
                yield part

    def _is_settled(self, file_slice: FileSlice, group: Group) -> bool:
        cube = Cube.of(file_slice)
        return bool(group.order and cube and cube.order == group.order.id) and not self._is_stale(file_slice)

    def _is_small(self, slices: Sequence[FileSlice]) -> bool:
        return size_of(slices) < self.target_size * SMALL_SHARE

    def _is_stale(self, file_slice: FileSlice) -> bool:
        if file_slice.has_logs:
            return True
        return file_slice.dead_rows > 0 and (
            self._rule.purge or file_slice.dead_rows >= file_slice.row_count() * _DEAD_SHARE
        )


def size_of(slices: Iterable[FileSlice]) -> int:
    return sum(each.size for each in slices)


def live_size(file_slice: FileSlice) -> float:
    return file_slice.size * (1 - file_slice.dead_rows / max(1, file_slice.row_count()))


def _order(context: WriteContext, rule: CompactionRule) -> RowOrder | None:
    if rule.sort_by:
        return RowOrder.sort(context, rule.sort_by)
    names = rule.zorder_by or FileOptions.of(context.metadata).cluster_by
    return RowOrder.curve(context, names) if names else None
