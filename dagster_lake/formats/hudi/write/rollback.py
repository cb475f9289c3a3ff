"""Roll back the instants of dead writers."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from dagster_lake.formats.hudi.metadata.avro import encode_metadata
from dagster_lake.formats.hudi.metadata.config import delete_with_checksums
from dagster_lake.formats.hudi.metadata.file_groups import FileName
from dagster_lake.formats.hudi.metadata.instants import CLEAN, ROLLBACK, WRITES, Instant
from dagster_lake.formats.hudi.metadata.listing import list_files
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot.history import History
from dagster_lake.formats.hudi.write import lock
from dagster_lake.formats.hudi.write.transitions import (
    HEARTBEATS,
    OUR_HEARTBEAT,
    announced,
    complete_table_service,
    forget,
)
from dagster_lake.storage.store import Entry, Store

_FOREIGN_LEASE = timedelta(minutes=2)
"""Hudi beats once a minute, and forgives two misses."""


def our_heartbeats(store: Store) -> dict[str, datetime]:
    return _ours(store.list(HEARTBEATS))


def overtaken(timeline: Timeline) -> list[Instant]:
    """Our instants that show no life, and that can never land, since a commit has followed them."""
    if not timeline.pending or timeline.head is None:
        return []
    beats, lapsed = our_heartbeats(timeline.store), datetime.now(UTC) - timedelta(seconds=lock.LEASE_SECONDS)
    earlier = (each for each in timeline.pending if each.time < timeline.head.completion)
    return [each for each in earlier if each.time in beats and beats[each.time] < lapsed]


def abandoned(timeline: Timeline, before: datetime) -> list[Instant]:
    """Any writer's instants with no life since then. Another engine's plans wait for it, however old."""
    now, entries = datetime.now(UTC), timeline.store.list(HEARTBEATS)
    beats, ours = {entry.name: entry.modified for entry in entries}, _ours(entries)

    def is_dead(instant: Instant) -> bool:
        lease = timedelta(seconds=lock.LEASE_SECONDS) if instant.time in ours else _FOREIGN_LEASE
        if instant.time in beats:
            return beats[instant.time] < min(before, now - lease)
        newest = timeline.store.entry(instant.files[-1])
        return newest is not None and newest.modified < before

    return [
        each for each in timeline.pending if (each.time in ours or each.action in WRITES) and is_dead(each)
    ]


def roll_back_under_lock(history: History, instants: Sequence[Instant]) -> None:
    files = list(list_files(history.store)) if instants else []
    for instant in instants:
        if instant.action not in (CLEAN, ROLLBACK):  # What those left undone is simply found again.
            _roll_back(history.timeline(), instant, [each for each in files if each.time == instant.time])
        delete_with_checksums(history.store, instant.files)
        forget(history.store, instant.time)


def _ours(heartbeats: Sequence[Entry]) -> dict[str, datetime]:
    return {entry.name: entry.modified for entry in heartbeats if entry.size == len(OUR_HEARTBEAT)}


def _roll_back(timeline: Timeline, instant: Instant, files: Sequence[FileName]) -> None:
    store, by_partition = timeline.store, defaultdict(list)
    for file in files:
        by_partition[file.partition].append(f"{store.url}/{file.path}")
    target = {"commitTime": instant.time, "action": instant.action}
    requests = [
        {
            "partitionPath": partition,
            "fileId": "",
            "latestBaseInstant": "",
            "filesToBeDeleted": paths,
            "logBlocksToBeDeleted": {},
        }
        for partition, paths in by_partition.items()
    ]
    plan = encode_metadata(
        "HoodieRollbackPlan", {"instantToRollback": target, "RollbackRequests": requests, "version": 1}
    )
    with announced(timeline, ROLLBACK, plan, b"") as pending:
        # Without its inflight marker, a writer that was only stalled can no longer commit.
        delete_with_checksums(store, instant.files[1:])
        delete_with_checksums(store, [file.path for file in files])
        outcome = {
            "startRollbackTime": pending.time,
            "timeTakenInMillis": 0,
            "totalFilesDeleted": len(files),
            "commitsRollback": [instant.time],
            "instantsRollback": [target],
            "partitionMetadata": {
                partition: {
                    "partitionPath": partition,
                    "successDeleteFiles": paths,
                    "failedDeleteFiles": [],
                    "rollbackLogFiles": {},
                    "logFilesFromFailedCommit": {},
                }
                for partition, paths in by_partition.items()
            },
            "version": 1,
        }
        complete_table_service(timeline, pending, encode_metadata("HoodieRollbackMetadata", outcome))
