"""Delete the file slices that only expired versions need, and archive their instants."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from dagster_lake.formats.hudi.metadata.archive import archive_instants
from dagster_lake.formats.hudi.metadata.avro import encode_metadata
from dagster_lake.formats.hudi.metadata.config import Config, delete_with_checksums
from dagster_lake.formats.hudi.metadata.facts import FACTS, facts_of
from dagster_lake.formats.hudi.metadata.file_groups import FileName
from dagster_lake.formats.hudi.metadata.instants import (
    CLEAN,
    COMPLETES_AS,
    REPLACE_COMMIT,
    SAVEPOINT,
    Instant,
)
from dagster_lake.formats.hudi.metadata.listing import list_files
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot.checkpoints import drop_checkpoints
from dagster_lake.formats.hudi.snapshot.history import History
from dagster_lake.formats.hudi.snapshot.replay import replaced_groups
from dagster_lake.formats.hudi.snapshot.state import HudiState
from dagster_lake.formats.hudi.write.actions import planned_groups
from dagster_lake.formats.hudi.write.claims import settled_timeline
from dagster_lake.formats.hudi.write.context import whole_number
from dagster_lake.formats.hudi.write.lock import TableLock
from dagster_lake.formats.hudi.write.transitions import (
    announced,
    complete_table_service,
)
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Store

_POLICY = "KEEP_LATEST_COMMITS"


def superseded_files(history: History, min_retained: HudiState) -> list[FileName]:
    files = list_files(history.store)
    timeline = history.whole_timeline()
    saved = (
        history.replayed(timeline, each) for each in timeline.commits if each.time in timeline.savepoints
    )
    needed = {
        path
        for replay in (min_retained.replay, *saved)
        for group in replay.groups.values()
        for path in group.paths
    }
    later = {each.time for each in timeline.pending} | {
        each.time for each in takewhile(lambda each: each.order > min_retained.order, timeline.newest_first())
    }

    replacing = history.read(
        [each for each in timeline.all_commits if each.action == REPLACE_COMMIT and each.time not in later]
    )
    replaced = {key for each in replacing for key in replaced_groups(each.metadata())}
    known = {each.time for each in (*timeline.instants, *timeline.archived)}
    start = timeline.unbroken[0].time if timeline.unbroken else str(min_retained.version)

    def is_superseded(file: FileName) -> bool:
        """Only on proof. A log file that no commit names may hold the rollback of a failed one."""
        if file.path in needed or file.time in later or int(file.time.ljust(17, "0")) > min_retained.order:
            return False
        group = min_retained.replay.groups.get(file.group)
        # Once archiving has passed it, a file of no instant would count as committed.
        is_stray = file.time not in known and file.time > start
        return (
            is_stray or file.group in replaced or bool(group and group.base and file.time < group.base.time)
        )

    planned = {
        key
        for each in timeline.unfinished_writes
        if each.action in COMPLETES_AS
        for key in planned_groups(each)
    }
    return sorted(
        (file for file in files if is_superseded(file) and file.group not in planned),
        key=lambda file: file.path,
    )


def clean(history: History, min_retained: HudiState, files: Sequence[FileName]) -> None:
    store, names = history.store, defaultdict(list)
    for file in files:
        names[file.partition].append(file.path)
    with TableLock(store, uuid.uuid4().hex) as lock:
        timeline = settled_timeline(history)
        oldest = timeline.find(min_retained.version)
        assert oldest is not None
        shared = {"lastCompletedCommitTimestamp": str(timeline.version), "version": 2}
        plan = shared | {
            "earliestInstantToRetain": {
                "timestamp": oldest.time,
                "action": oldest.action,
                "state": "COMPLETED",
            },
            "policy": _POLICY,
            "filesToBeDeletedPerPartition": {},
            "filePathsToBeDeletedPerPartition": {
                partition: [
                    {"filePath": f"{store.url}/{path}", "isBootstrapBaseFile": False} for path in paths
                ]
                for partition, paths in names.items()
            },
            "partitionsToBeDeleted": [],
        }
        content = encode_metadata("HoodieCleanerPlan", plan)
        with announced(timeline, CLEAN, content, content) as pending:
            lock.release()
            delete_with_checksums(store, [file.path for file in files])
            outcome = shared | {
                "startCleanTime": pending.time,
                "timeTakenInMillis": 0,
                "totalFilesDeleted": len(files),
                "earliestCommitToRetain": oldest.time,
                "partitionMetadata": {
                    partition: _partition_outcome(partition, paths) for partition, paths in names.items()
                },
            }
            lock.acquire()
            complete_table_service(
                settled_timeline(history), pending, encode_metadata("HoodieCleanMetadata", outcome)
            )


def archive(history: History, min_retained: HudiState, options: Config) -> None:
    """After the cleaning, since Hudi takes any file that is older than the timeline for a live one."""
    store = history.store
    history.save(history.seen().whole, min_retained.replay)
    drop_checkpoints(store, before=min_retained.version)
    with TableLock(store, uuid.uuid4().hex):
        timeline = settled_timeline(history, whole=True)
        expired = takewhile(lambda each: each.order < min_retained.order, timeline.commits)
        list(ordered_map(partial(_drop_bounds, store), expired, store.io_concurrency))
        if instants := _archivable(timeline, min_retained, options):
            archive_instants(store, timeline.config, instants, trims=_may_forget(timeline, min_retained))
        # It takes in an instant that completed before the tail, and forgets those that were archived.
        if head := (timeline := history.whole_timeline()).head:
            history.save(timeline, history.replayed(timeline, head))


def _drop_bounds(store: Store, commit: Instant) -> None:
    """They may be erased values. The oldest retained checkpoint has those of the files that are left."""
    if (facts := facts_of(commit)) and (bare := facts.without_bounds()) != facts:
        metadata = commit.metadata()
        extra = metadata["extraMetadata"] | {FACTS: bare.model_dump_json()}
        schema_name = (
            "HoodieReplaceCommitMetadata" if commit.action == REPLACE_COMMIT else "HoodieCommitMetadata"
        )
        store.put(commit.files[-1], encode_metadata(schema_name, metadata | {"extraMetadata": extra}))


def _may_forget(timeline: Timeline, min_retained: HudiState) -> bool:
    """Whether the files' names alone tell which of the old ones are live."""
    began_early = any(
        group.base and log.time < group.base.time for group in min_retained.groups for log in group.logs
    )
    return not (began_early or timeline.savepoints or any(e.action in COMPLETES_AS for e in timeline.pending))


def _archivable(timeline: Timeline, min_retained: HudiState, options: Config) -> list[Instant]:
    fewest = max(1, whole_number(options, "hoodie.keep.min.commits", 20))
    if len(timeline.commits) <= max(fewest, whole_number(options, "hoodie.keep.max.commits", 30)):
        return []
    kept = [
        *timeline.commits[-fewest:],
        *(each for each in timeline.commits if each.order >= min_retained.order),
    ]
    kept += [each for each in timeline.instants if not each.completion or each.action == SAVEPOINT]
    first = min(each.time for each in kept)
    # The newest clean tells readers which versions are left.
    newest_clean = [each for each in timeline.instants if each.action == CLEAN][-1:]
    return [each for each in timeline.instants if each.time < first and each not in newest_clean]


def _partition_outcome(partition: str, paths: Sequence[str]) -> dict[str, object]:
    names = [path.rpartition("/")[2] for path in paths]
    deleted = {"deletePathPatterns": names, "successDeleteFiles": names, "failedDeleteFiles": []}
    return {"partitionPath": partition, "policy": _POLICY, "isPartitionDeleted": False, **deleted}
