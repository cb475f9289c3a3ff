"""What snapshots say about their commits, and the records that ours carry."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from dagster_lake.formats.iceberg.metadata.manifests import Manifests
from dagster_lake.formats.iceberg.metadata.records import all_records, last_records, records_set_by
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.table import RECORDS, IcebergMetadata
from dagster_lake.model.commit import Commit, CommitInfo, Operation, Records

INFO, OPERATION = "lake.commit", "lake.operation"

_EPOCH = datetime.fromtimestamp(0, UTC)
_FILE_COUNTS = ("added-data-files", "deleted-data-files", "added-delete-files", "removed-delete-files")


def order_of(metadata: IcebergMetadata, snapshot: Json | None) -> int:
    if snapshot is None:
        return -(2**63)
    # Version 1 has no sequence numbers, and its snapshots come before any that have.
    return snapshot.get("sequence-number") or metadata.times[snapshot["snapshot-id"]] - 2**62


def moment(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


def is_first(snapshot: Json) -> bool:
    # PyIceberg's expiry erases the parent's id, so the sequence number must agree.
    return snapshot.get("parent-snapshot-id") is None and snapshot.get("sequence-number", 0) <= 1


def commit_of(reader: Manifests, metadata: IcebergMetadata, snapshot: Json) -> Commit:
    summary, place = snapshot.get("summary") or {}, f"snapshot {snapshot['snapshot-id']}"
    # Each count is optional, so only our own summaries prove that nothing moved.
    moves_files = INFO not in summary or any(name in summary for name in _FILE_COUNTS)
    return Commit(
        version=snapshot["snapshot-id"],
        order=order_of(metadata, snapshot),
        timestamp=moment(metadata.times[snapshot["snapshot-id"]]),
        operation=Operation(summary[OPERATION]) if OPERATION in summary else _foreign_operation(summary),
        changes_rows=moves_files and summary.get("operation") != "replace",
        is_first=is_first(snapshot),
        records=records_set_by(reader.files, snapshot),
        info=CommitInfo.parse(summary[INFO], place) if INFO in summary else None,
        is_operation_guessed=OPERATION not in summary,
    )


def records_at(
    reader: Manifests, metadata: IcebergMetadata, snapshot: Json | None, rows_at: Callable[[Json], int]
) -> Records:
    """Those of the nearest ancestor of ours, so that a rollback takes the cursors back with the rows."""
    oldest = None
    for oldest in metadata.ancestry(snapshot):
        if INFO in (oldest.get("summary") or {}):
            return all_records(reader.files, metadata, oldest)
    if oldest is None or RECORDS not in metadata.properties:
        return {}
    last = last_records(metadata)
    parent = oldest.get("parent-snapshot-id")
    if parent == last.snapshot_id:
        return last.records
    # The line to our commit has expired. Maintenance keeps the number of rows, and a rollback seldom does.
    distance = order_of(metadata, oldest) - last.sequence_number
    is_abandoned = (
        last.snapshot_id in metadata.snapshots or distance < 1 or (distance == 1 and parent is not None)
    )
    return {} if is_abandoned or rows_at(oldest) != last.rows else last.records


def _foreign_operation(summary: Json) -> Operation:
    operation = summary.get("operation")
    keeps_no_file = summary.get("total-data-files") == summary.get("added-data-files", "0")
    # A summary cannot tell an overwrite from another change that rewrote every file.
    if operation != "replace" and keeps_no_file and summary.get("deleted-data-files", "0") != "0":
        return Operation.OVERWRITE
    known = {"append": Operation.APPEND, "replace": Operation.COMPACT, "delete": Operation.DELETE}
    return known.get(str(operation), Operation.OTHER)
