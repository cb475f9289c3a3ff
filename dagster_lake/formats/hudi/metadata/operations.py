"""Hudi's operations in the shared terms."""

from dagster_lake.formats.hudi.metadata.config import PARTITION_FIELDS
from dagster_lake.formats.hudi.metadata.facts import facts_of
from dagster_lake.formats.hudi.metadata.instants import COMPLETES_AS, Instant, Json
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.model.commit import Commit, Operation, Unfinished

_OPERATIONS = {
    "INSERT": Operation.APPEND,
    "BULK_INSERT": Operation.APPEND,
    "UPSERT": Operation.MERGE,
    "DELETE": Operation.DELETE,
    "DELETE_PARTITION": Operation.DELETE,
    "INSERT_OVERWRITE": Operation.REPLACE_WHERE,
    "INSERT_OVERWRITE_TABLE": Operation.OVERWRITE,
    "COMPACT": Operation.COMPACT,
    "LOG_COMPACT": Operation.COMPACT,
    "CLUSTER": Operation.COMPACT,
    "ALTER_SCHEMA": Operation.ALTER,
}


def commit_of(timeline: Timeline, instant: Instant) -> Commit:
    head = instant.version, instant.order, timeline.moment(instant.completion)
    if facts := facts_of(instant):
        records = {name: value for name, value in facts.records.items() if value is not None}
        return Commit(*head, facts.operation, facts.changes_rows, facts.is_first, records, facts.info)
    metadata = instant.metadata()
    operation = _operation(metadata)
    if operation is Operation.REPLACE_WHERE and not timeline.config.names(PARTITION_FIELDS):
        operation = Operation.OVERWRITE
    has_files = bool(write_stats(metadata)) or any((metadata.get("partitionToReplaceFileIds") or {}).values())
    is_first = timeline.is_first(instant)
    return Commit(*head, operation, has_files and operation is not Operation.COMPACT, is_first, {}, None)


def unfinished_of(timeline: Timeline, instant: Instant) -> Unfinished:
    operation = Operation.COMPACT if instant.action in COMPLETES_AS else Operation.OTHER
    return Unfinished(instant.version, timeline.moment(instant.time), operation, instant.state)


def is_table_service(metadata: Json) -> bool:
    return _operation(metadata) is Operation.COMPACT


def write_stats(metadata: Json) -> list[Json]:
    partitions = (metadata.get("partitionToWriteStats") or {}).values()
    return [stat for stats in partitions for stat in stats if stat.get("path")]


def _operation(metadata: Json) -> Operation:
    name = (metadata.get("operationType") or "").removesuffix("_PREPPED")
    return _OPERATIONS.get(name, Operation.COMPACT if metadata.get("compacted") else Operation.OTHER)
