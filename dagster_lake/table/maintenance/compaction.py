"""Rewrite files as a compaction's plan says, without changing a row."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

from dagster_lake.model.commit import FileChanges, NewFile, Operation
from dagster_lake.model.format import WriteContext
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.workers import Workers
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.external_sort import sorted_frames
from dagster_lake.table.maintenance.clustering import Cube
from dagster_lake.table.maintenance.compaction_plan import CompactionPlan, CompactionRule, Group, size_of
from dagster_lake.table.maintenance.purge import purged_state
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.scan.reader import Selection, in_batches, read_selections
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.commit import commit
from dagster_lake.table.transaction.file_writer import stage
from dagster_lake.table.transaction.row_deletes import with_row_lineage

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


def compact(handle: TableHandle, rule: CompactionRule, workers: Workers) -> CompactionResult:
    for _ in range(_TRIES):
        write = _Compaction(handle, rule, workers)
        result = commit(handle, write)
        tried = [each for group, _ in write.packed for each in group.slices]
        if write.last.removed or not tried:
            break
        # Writers got to every group first. Less work leaves them less time to.
        budget = max(size_of(tried) // 4, 2 * max(each.size for each in tried))
        rule = replace(rule, max_bytes=min(budget, rule.max_bytes or budget))
    changes = write.last
    return CompactionResult(
        result.version,
        result.committed,
        len(changes.removed),
        len(changes.added),
        size_of(changes.removed),
        sum(file.size for file in changes.added),
        len(changes.masked),
        write.files_due - len(changes.removed),
    )


class _Compaction(Write):
    def __init__(self, handle: TableHandle, rule: CompactionRule, workers: Workers) -> None:
        self.workers = workers
        self._handle = handle
        self._rule = rule
        self._plan: CompactionPlan | None = None
        self._metadata: TableMetadata | None = None
        self.packed: list[tuple[Group, list[NewFile]]] = []
        self.files_due = 0
        self.last = FileChanges(Operation.COMPACT)

    def file_changes(self, attempt: Attempt) -> FileChanges:
        assert attempt.base is not None
        if (plan := self._plan) is None:
            self._plan = plan = CompactionPlan(attempt.base, attempt.context, self._rule)
            self._metadata, self.files_due = attempt.context.metadata, plan.files_due
            pack = partial(_pack, attempt.store, attempt.context, plan.target_size)
            if self.workers.is_remote:
                groups = [part for group in plan.groups for part in plan.for_tasks(group)]
                self.packed = list(zip(groups, self.workers.map(pack, groups), strict=True))
            else:
                # A sort has all the memory to itself.
                is_light = not (plan.order or attempt.context.sort_keys)
                for pair in zip(
                    plan.groups, (ordered_map if is_light else map)(pack, plan.groups), strict=True
                ):
                    self.packed.append(pair)
        # A group that another writer has touched since is dropped. The next run picks it up.
        current = {(each.path, each.mask_id): each for each in attempt.base.slices()}
        self.last = changes = FileChanges(Operation.COMPACT)
        for group, files in self.packed if self._metadata == attempt.context.metadata else ():
            if all((each.path, each.mask_id) in current for each in group.slices):
                # As this version lists them, which may be elsewhere in its metadata.
                slices = [current[each.path, each.mask_id] for each in group.slices]
                changes.removed += slices
                changes.added += files
                changes.placement.repacked.append((slices, files))
                changes.placement.reorders |= group.order is not None
        untouched = (current.get((each.path, each.mask_id)) for each in plan.remasked)
        changes.masked = [(each, each.dead_positions()) for each in untouched if each]
        changes.records = purged_state(self._handle, attempt) if self._rule.purge else {}
        return changes

    def lasting_files(self) -> Iterable[str]:
        return [file.path for _, files in self.packed for file in files]


def _pack(store: Store, context: WriteContext, target_size: int, group: Group) -> list[NewFile]:
    order = group.order
    frames = in_batches(read_selections(map(Selection, group.slices), with_row_lineage(context)), 8 * 2**20)
    if keys := order.keys(group.slices) if order else context.sort_keys:
        frames = sorted_frames(frames, keys)
    cube = order.new_cube() if order else Cube.of(group.slices[0]) if group.keeps_place else None
    tuning = replace(
        context.tuning,
        target_size=sys.maxsize if group.keeps_place else target_size,
        measured=list(dict.fromkeys([*context.tuning.measured, *(order.paths if order else ())])),
    )
    context = replace(context, tuning=tuning, sort_keys=())
    return stage(store, context, frames, new_name=cube.new_name if cube else uuid4)
