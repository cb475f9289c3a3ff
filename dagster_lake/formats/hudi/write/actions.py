"""Which of Hudi's actions a commit is, and the metadata of each of its states."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dagster_lake.formats.hudi.metadata.avro import encode_metadata
from dagster_lake.formats.hudi.metadata.config import Config
from dagster_lake.formats.hudi.metadata.file_groups import FileGroup, group_key
from dagster_lake.formats.hudi.metadata.instants import (
    CLUSTERING,
    COMMIT,
    COMPACTION,
    DELTA_COMMIT,
    REPLACE_COMMIT,
    Instant,
    Json,
)
from dagster_lake.formats.hudi.metadata.listing import in_partition
from dagster_lake.formats.hudi.snapshot.slices import hudi_slice
from dagster_lake.formats.hudi.snapshot.state import HudiState
from dagster_lake.model.commit import FileChanges, Operation

_SPARK_STRATEGY = "org.apache.hudi.client.clustering.run.strategy.SparkSortAndSizeExecutionStrategy"
_WRITE_TYPES = {
    Operation.CREATE: "INSERT",
    Operation.APPEND: "INSERT",
    Operation.DELETE: "DELETE",
    Operation.ALTER: "ALTER_SCHEMA",
}


@dataclass(frozen=True)
class Action:
    name: str
    operation: str
    replaced: Sequence[FileGroup] = ()
    plan: bytes = b""

    @property
    def inflight(self) -> bytes:
        is_service = self.name in (COMPACTION, CLUSTERING)
        return b"" if is_service else encode_metadata("HoodieCommitMetadata", self._metadata([], {}))

    def completed(self, stats: Iterable[Json], extra: dict[str, str]) -> bytes:
        metadata = self._metadata(stats, extra)
        if self.name not in (REPLACE_COMMIT, CLUSTERING):
            return encode_metadata("HoodieCommitMetadata", metadata)
        replaced = defaultdict(list)
        for group in self.replaced:
            replaced[group.partition].append(group.file_id)
        return encode_metadata(
            "HoodieReplaceCommitMetadata", metadata | {"partitionToReplaceFileIds": replaced}
        )

    def _metadata(self, stats: Iterable[Json], extra: dict[str, str]) -> Json:
        by_partition = defaultdict(list)
        for stat in stats:
            by_partition[stat["partitionPath"]].append(stat)
        return {
            "partitionToWriteStats": by_partition,
            "compacted": self.name == COMPACTION,
            "extraMetadata": extra,
            "operationType": self.operation,
            "version": 1,
        }


def action_of(base: HudiState | None, config: Config, changes: FileChanges, url: str) -> Action:
    groups = list(base.replay.groups.values()) if base else []
    if changes.placement.repacked:
        return _repacking(changes, [group for group in groups if group.rows == 0], url)
    if changes.operation is Operation.OVERWRITE or (
        changes.operation is Operation.RESTORE and _empties(changes, groups)
    ):
        return _overwriting("INSERT_OVERWRITE_TABLE", groups)
    if changes.operation is Operation.REPLACE_WHERE and changes.placement.rewritten:
        partitions = {each.partition for each, _ in changes.placement.rewritten}
        if _empties(changes, inside := [group for group in groups if group.partition in partitions]):
            return _overwriting("INSERT_OVERWRITE", inside)
    return Action(
        DELTA_COMMIT if config.is_merge_on_read else COMMIT, _WRITE_TYPES.get(changes.operation, "UPSERT")
    )


def planned_groups(instant: Instant) -> set[str]:
    """Those that an unfinished compaction or clustering will rewrite."""
    plan = instant.metadata()
    inputs = (plan.get("clusteringPlan") or {}).get("inputGroups") or ()
    slices = [*(plan.get("operations") or ()), *(each for group in inputs for each in group["slices"])]
    return {group_key(each["partitionPath"], each["fileId"]) for each in slices}


def _empties(changes: FileChanges, groups: Sequence[FileGroup]) -> bool:
    gone = {
        hudi_slice(each).group.key
        for each, dead in changes.placement.rewritten
        if len(dead) == each.row_count()
    }
    return (
        changes.changes_files
        and not changes.masked
        and gone == {group.key for group in groups if group.rows != 0}
    )


def _overwriting(operation: str, groups: Sequence[FileGroup]) -> Action:
    plan = encode_metadata("HoodieRequestedReplaceMetadata", {"operationType": operation, "version": 1})
    return Action(REPLACE_COMMIT, operation, groups, plan)


def _repacking(changes: FileChanges, empty: Sequence[FileGroup], url: str) -> Action:
    """One commit is one action, so logs are folded in place only when no files are joined or split."""
    inputs = [[hudi_slice(each).group for each in slices] for slices, _ in changes.placement.repacked]
    if not changes.placement.reorders and all(
        len(slices) == 1 and slices[0].has_logs and len(files) <= 1
        for slices, files in changes.placement.repacked
    ):
        operations = [
            _slice_info(group, "") | {"baseInstantTime": (group.base or group.logs[0]).time, "metrics": {}}
            for [group] in inputs
        ]
        plan = {"operations": operations, "extraMetadata": {}, "version": 2}
        return Action(COMPACTION, "COMPACT", plan=encode_metadata("HoodieCompactionPlan", plan))
    inputs += [[group] for group in empty]
    outputs = [*(len(files) for _, files in changes.placement.repacked), *(0 for _ in empty)]
    clustering = {
        "inputGroups": [
            {
                "slices": [
                    _slice_info(each, f"{url}/{in_partition(each.partition, '')}") | {"version": 1}
                    for each in groups
                ],
                "metrics": {},
                "numOutputFileGroups": max(1, files),
                "version": 1,
            }
            for groups, files in zip(inputs, outputs, strict=True)
        ],
        # With this, Spark can carry the plan out if we die.
        "strategy": {"strategyClassName": _SPARK_STRATEGY, "strategyParams": {}, "version": 1},
        "extraMetadata": {},
        "preserveHoodieMetadata": True,
        "version": 1,
    }
    plan = {"operationType": "CLUSTER", "clusteringPlan": clustering, "extraMetadata": {}, "version": 1}
    replaced = [group for groups in inputs for group in groups]
    return Action(CLUSTERING, "CLUSTER", replaced, encode_metadata("HoodieRequestedReplaceMetadata", plan))


def _slice_info(group: FileGroup, folder: str) -> Json:
    names = [folder + path.rpartition("/")[2] for path in group.paths]
    return {
        "dataFilePath": names[0] if group.base else None,
        "deltaFilePaths": names[bool(group.base) :],
        "fileId": group.file_id,
        "partitionPath": group.partition,
    }
