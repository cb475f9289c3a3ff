"""Turn file changes into a snapshot, and the metadata that makes it current."""

import secrets
import time
from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from dagster_lake.formats.iceberg.metadata.attachments import spent_state, unattached_state, with_attachments
from dagster_lake.formats.iceberg.metadata.manifest_schemas import DATA, EQUALITY_DELETES
from dagster_lake.formats.iceberg.metadata.manifests import Entry, Files
from dagster_lake.formats.iceberg.metadata.records import StoredRecords, spelled_records
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.snapshots import INFO, OPERATION
from dagster_lake.formats.iceberg.metadata.table import RECORDS
from dagster_lake.formats.iceberg.metadata.values import to_raw
from dagster_lake.formats.iceberg.snapshot.slices import iceberg_slice
from dagster_lake.formats.iceberg.snapshot.state import IcebergState
from dagster_lake.formats.iceberg.write.context import IcebergWriteContext
from dagster_lake.formats.iceberg.write.delete_writer import write_position_deletes, write_vectors
from dagster_lake.formats.iceberg.write.manifest_writer import ManifestWriter
from dagster_lake.formats.iceberg.write.metrics import file_metrics
from dagster_lake.formats.iceberg.write.summaries import summarize
from dagster_lake.model.commit import CommitInfo, FileChanges, NewFile, Operation
from dagster_lake.model.state_paths import state_paths
from dagster_lake.storage.parallel import ordered_map

_TIDYING_INTERVAL = 16
"""After so many commits, it looks for state that only snapshots needed which another engine has expired."""


def with_snapshot(
    base: IcebergState, context: IcebergWriteContext, changes: FileChanges, info: CommitInfo
) -> tuple[Json, list[str]]:
    """The new metadata, and the files written for it. Even a change of schema gets a snapshot."""
    metadata, files = context.native, base.reader.files
    snapshot: Json = {
        "snapshot-id": secrets.randbits(63),
        "sequence-number": metadata.json["last-sequence-number"] + 1,
        "timestamp-ms": max(
            int(time.time() * 1000),
            metadata.json["last-updated-ms"] + 1,
            metadata.times.get(base.version, 0) + 1,
        ),
        "schema-id": metadata.json["current-schema-id"],
        **({"parent-snapshot-id": base.version} if base.snapshot else {}),
    }
    number, sequence = snapshot["snapshot-id"], snapshot["sequence-number"]
    added = [
        Entry(file, spec_id, number, sequence, sequence, partition)
        for file, spec_id, partition in _data_files(files, changes.added, context)
    ]
    masks = [(entry, file.dead) for entry, file in zip(added, changes.added, strict=True) if file.dead]
    masks += [(iceberg_slice(each).entry, dead) for each, dead in changes.masked if dead]
    if metadata.format_version >= 3:
        delete_files = write_vectors(files, context.places, masks) if masks else []
    else:
        compression = context.tuning.compression
        delete_files = list(
            ordered_map(
                lambda mask: write_position_deletes(files, context.places, *mask, compression),
                masks,
                files.store.io_concurrency or None,
            )
        )
    added += [
        Entry(file, data.spec_id, number, sequence, sequence, data.partition)
        for file, (data, _) in zip(delete_files, masks, strict=True)
    ]
    removed = [iceberg_slice(each).entry for each in changes.removed] + _needless_deletes(base, changes)
    kept = {name: value for name, value in {**base.records, **changes.records}.items() if value is not None}
    rows = base.row_count() + changes.inserted - changes.deleted if kept else 0
    records = spelled_records(
        StoredRecords(snapshot_id=number, sequence_number=sequence, rows=rows, records=kept), changes.records
    )
    writer = ManifestWriter(base.reader, metadata, snapshot, records.in_manifest_list)
    snapshot |= writer.write(base.manifests, added, removed, forgets=changes.operation is Operation.COMPACT)

    parent = (base.snapshot or {}).get("summary") or {}
    summary = summarize(changes.operation, added, removed, parent, lambda: [*base.data, *base.deletes])
    summary |= {INFO: info.model_dump_json(exclude_none=True), OPERATION: changes.operation.value}
    snapshot["summary"] = summary | records.in_summary
    properties = {key: value for key, value in metadata.properties.items() if key != RECORDS}
    main = {**metadata.refs.get("main", {"type": "branch"}), "snapshot-id": number}
    logged = {"timestamp-ms": snapshot["timestamp-ms"], "snapshot-id": number}
    changed = {
        "last-sequence-number": sequence,
        "last-updated-ms": snapshot["timestamp-ms"],
        "current-snapshot-id": number,
        "refs": {**metadata.refs, "main": main},
        "snapshots": [*metadata.snapshots.values(), snapshot],
        "snapshot-log": [*(metadata.json.get("snapshot-log") or ()), logged],
        "properties": properties | records.in_properties,
    }
    if metadata.format_version >= 3:
        changed["next-row-id"] = snapshot["first-row-id"] + snapshot["added-rows"]
    spent = spent_state(files, metadata) if sequence % _TIDYING_INTERVAL == 0 else set()
    new = with_attachments(
        files, metadata.json | changed, unattached_state(files, metadata, kept), spent - state_paths(kept)
    )
    return new, [
        *writer.contents,
        *{files.local(file["file_path"]) for file in delete_files},
    ]


def _data_files(
    files: Files, new: Sequence[NewFile], context: IcebergWriteContext
) -> list[tuple[Json, int, dict[int, object]]]:
    if not new:
        return []
    metadata = context.native
    values = {
        each.id: to_raw(pl.Series(pa.concat_arrays([pa.repeat(file.partition[each.key], 1) for file in new])))
        for each in metadata.default_spec
    }
    return [
        (
            {
                "content": DATA,
                "file_path": files.recorded(file.path),
                "file_format": "PARQUET",
                "record_count": file.rows,
                "file_size_in_bytes": file.size,
                "sort_order_id": metadata.json["default-sort-order-id"],
                **metrics,
            },
            metadata.json["default-spec-id"],
            {number: raw[index] for number, raw in values.items()},
        )
        for index, (file, metrics) in enumerate(
            zip(new, file_metrics(list(new), metadata, context.metadata.schema), strict=True)
        )
    ]


def _needless_deletes(base: IcebergState, changes: FileChanges) -> list[Entry]:
    """Delete files that apply to no file that stays, or that a new mask takes in."""
    if not (changes.removed or changes.masked or changes.operation is Operation.COMPACT) or not base.deletes:
        return []
    gone = {iceberg_slice(each).entry.path for each in changes.removed}
    remasked = {iceberg_slice(each).entry.path for each, _ in changes.masked}
    staying = [data for data in base.data if data.path not in gone]
    if changes.operation is Operation.COMPACT:
        # A mask cannot stand in for an equality delete: a rewrite that Spark has under way counts on it.
        needed = {
            delete.id
            for each in map(iceberg_slice, base.slices_of(staying))
            for is_scattered in [each.has_scattered_mask]
            for delete in each.deletes
            if (
                each.has_logs
                if delete.content == EQUALITY_DELETES
                else each.entry.path not in remasked and (delete.only_for or is_scattered)
            )
        }
    else:
        needed = {
            delete.id
            for data in staying
            for delete in base.delete_index.applying_to(data)
            if data.path not in remasked or delete.content == EQUALITY_DELETES
        }
    return [delete for delete in base.deletes if delete.id not in needed]
