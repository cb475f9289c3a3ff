"""Rewrite files as a compaction's plan says, without changing a row."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

from dagster_lake.model.commit import Edit, NewFile, Operation
from dagster_lake.model.format import Layout
from dagster_lake.model.table_metadata import Definition
from dagster_lake.model.workers import Workers
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.external_sort import sorted_frames
from dagster_lake.table.maintenance.clustering import Cube
from dagster_lake.table.maintenance.compaction_plan import CompactionPlan, CompactionRule, Group, size_of
from dagster_lake.table.maintenance.purge import purged_state
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.scan.reader import Selection, in_lumps, read_selections
from dagster_lake.table.transaction.commit import Attempt, Write, commit
from dagster_lake.table.transaction.file_writer import stage
from dagster_lake.table.transaction.row_deletes import with_lineage

_TRIES = 3


@dataclass(frozen=True)
class CompactionResult:
    version: int
    committed: bool
    files_removed: int
    files_added: int
    bytes_removed: int
    bytes_added: int
    masks_folded: int = 0
    """How many files had their delete files folded into one."""
    files_left: int = 0
    """Those that are due, and that `max_bytes` or another writer left for the next run."""


def compact(access: Access, rule: CompactionRule, workers: Workers) -> CompactionResult:
    for _ in range(_TRIES):
        write = _Compaction(access, rule, workers)
        result = commit(access, write)
        tried = [piece for group, _ in write.packed for piece in group.slices]
        if write.last.removed or not tried:
            break
        # Writers got to every group first. Less work leaves them less time to.
        budget = max(size_of(tried) // 4, 2 * max(piece.size for piece in tried))
        rule = replace(rule, max_bytes=min(budget, rule.max_bytes or budget))
    edit = write.last
    return CompactionResult(
        result.version,
        result.committed,
        len(edit.removed),
        len(edit.added),
        size_of(edit.removed),
        sum(file.size for file in edit.added),
        len(edit.masked),
        write.files_due - len(edit.removed),
    )


class _Compaction(Write):
    def __init__(self, access: Access, rule: CompactionRule, workers: Workers) -> None:
        self.workers = workers
        self._access = access
        self._rule = rule
        self._plan: CompactionPlan | None = None
        self._definition: Definition | None = None
        self.packed: list[tuple[Group, list[NewFile]]] = []
        self.files_due = 0
        self.last = Edit(Operation.COMPACT)

    def edit(self, attempt: Attempt) -> Edit:
        assert attempt.base is not None
        if (plan := self._plan) is None:
            self._plan = plan = CompactionPlan(attempt.base, attempt.layout, self._rule)
            self._definition, self.files_due = attempt.layout.definition, plan.files_due
            pack = partial(_pack, attempt.store, attempt.layout, plan.target_size)
            if self.workers.is_remote:
                groups = [part for group in plan.groups for part in plan.for_tasks(group)]
                self.packed = list(zip(groups, self.workers.map(pack, groups), strict=True))
            else:
                # A sort has all the memory to itself.
                is_light = not (plan.order or attempt.layout.sort_keys)
                for pair in zip(
                    plan.groups, (ordered_map if is_light else map)(pack, plan.groups), strict=True
                ):
                    self.packed.append(pair)
        # A group that another writer has touched since is dropped. The next run picks it up.
        current = {(piece.path, piece.mask_id): piece for piece in attempt.base.slices()}
        self.last = edit = Edit(Operation.COMPACT)
        for group, files in self.packed if self._definition == attempt.layout.definition else ():
            if all((piece.path, piece.mask_id) in current for piece in group.slices):
                # As this version lists them, which may be elsewhere in its metadata.
                slices = [current[piece.path, piece.mask_id] for piece in group.slices]
                edit.removed += slices
                edit.added += files
                edit.placement.repacked.append((slices, files))
                edit.placement.reorders |= group.order is not None
        untouched = (current.get((piece.path, piece.mask_id)) for piece in plan.remasked)
        edit.masked = [(piece, piece.dead_positions()) for piece in untouched if piece]
        edit.records = purged_state(self._access, attempt) if self._rule.purge else {}
        return edit

    def lasting_files(self) -> Iterable[str]:
        return [file.path for _, files in self.packed for file in files]


def _pack(store: Store, layout: Layout, target_size: int, group: Group) -> list[NewFile]:
    order = group.order
    frames = in_lumps(read_selections(map(Selection, group.slices), with_lineage(layout)), 8 * 2**20)
    if keys := order.keys(group.slices) if order else layout.sort_keys:
        frames = sorted_frames(frames, keys)
    cube = order.new_cube() if order else Cube.of(group.slices[0]) if group.keeps_place else None
    tuning = replace(
        layout.tuning,
        target_size=sys.maxsize if group.keeps_place else target_size,
        measured=list(dict.fromkeys([*layout.tuning.measured, *(order.paths if order else ())])),
    )
    layout = replace(layout, tuning=tuning, sort_keys=())
    return stage(store, layout, frames, new_name=cube.new_name if cube else uuid4)
