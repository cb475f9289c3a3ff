"""Write a new snapshot's manifests: new files added, removed ones marked, and small manifests merged."""

import json
import math
import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Sequence

import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.iceberg.metadata.avro import optional, write_avro
from dagster_lake.formats.iceberg.metadata.manifest_schemas import (
    ADDED,
    DATA,
    DELETED,
    EXISTING,
    avro_type,
    decimal_size,
    entry_schema,
    list_schema,
)
from dagster_lake.formats.iceberg.metadata.manifests import Entry, Manifests
from dagster_lake.formats.iceberg.metadata.schemas import Json, filed_type
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata, PartitionField, fields_by_id
from dagster_lake.formats.iceberg.metadata.values import Raw, encode_bound
from dagster_lake.formats.iceberg.write.places import Places

_FAN_IN = 8
"""So many manifests of about one size become one, which rewrites each entry only a few times in its life."""
_FULL_MANIFEST_BYTES = 2**20
_NO_BOUNDS = {"lower_bounds": None, "upper_bounds": None}
"""For a removed file, whose bounds may be the very values that are being erased."""
_STATUSES = {ADDED: "added", EXISTING: "existing", DELETED: "deleted"}


class ManifestWriter:
    def __init__(
        self, reader: Manifests, metadata: IcebergMetadata, snapshot: Json, header: Json | None = None
    ) -> None:
        """`header` goes into that of the manifest list."""
        self._header = header or {}
        self._reader = reader
        self._metadata = metadata
        self._snapshot = snapshot
        self._places = Places.of(reader.files, metadata)
        self.contents: dict[str, bytes] = {}

    def write(
        self, inherited: Sequence[Json], added: Sequence[Entry], removed: Collection[Entry], *, forgets: bool
    ) -> Json:
        """Returns what the snapshot must say about the manifest list.

        With `forgets`, the entries of files that earlier snapshots removed are left out.
        """
        inherited = [each for each in inherited if _live_files(each) != 0]
        stale = self._stale(inherited, removed, forgets)
        gone = {entry.id for entry in removed}
        groups: dict[tuple[bool, int], list[tuple[int, Entry]]] = defaultdict(list)
        for entries in self._reader.entries(stale[::-1], self._metadata):
            for entry in entries:
                groups[entry.content != DATA, entry.spec_id].append(
                    (DELETED if entry.id in gone else EXISTING, entry)
                )
        assert gone <= {entry.id for entries in groups.values() for _, entry in entries}
        for entry in added:
            groups[entry.content != DATA, entry.spec_id].append((ADDED, entry))
        rewritten = {each["manifest_path"] for each in stale}
        manifests = [self._manifest(*key, entries) for key, entries in groups.items()]
        manifests += [
            {"content": 0, "sequence_number": 0, "min_sequence_number": 0, **each}
            for each in inherited
            if each["manifest_path"] not in rewritten
        ]
        told = self._list(manifests)
        self._reader.files.store.put_new(self.contents)
        return told

    def _stale(self, manifests: list[Json], removed: Collection[Entry], forgets: bool) -> list[Json]:
        tiers = defaultdict(list)
        for each in manifests:
            if (files := _live_files(each)) and each["manifest_length"] < _FULL_MANIFEST_BYTES:
                tiers[
                    each.get("content", 0), each["partition_spec_id"], int(math.log(files + 0.5, _FAN_IN))
                ].append(each)
        paths = {
            each["manifest_path"] for tier in tiers.values() if len(tier) >= _FAN_IN - 1 for each in tier
        }
        paths |= {entry.manifest for entry in removed}
        paths |= {each["manifest_path"] for each in manifests if forgets and each.get("deleted_files_count")}
        # Version 1 could leave out the counts that a newer list must have.
        return [
            each
            for each in manifests
            if each["manifest_path"] in paths or each.get("added_rows_count") is None
        ]

    def _manifest(self, holds_deletes: bool, spec_id: int, entries: list[tuple[int, Entry]]) -> Json:
        spec, version = self._metadata.specs[spec_id], self._metadata.format_version
        snapshot_id, sequence = self._snapshot["snapshot-id"], self._snapshot["sequence-number"]
        dtypes = {each: self._result_type(each) for each in spec}
        names = {each: _avro_name(each) for each in spec}
        partition = [
            optional(each.id, names[each], avro_type(dtypes[each], f"fixed_{each.id}")) for each in spec
        ]
        records = (
            {
                "status": status,
                "snapshot_id": entry.snapshot_id if status == EXISTING else snapshot_id,
                "sequence_number": None if status == ADDED else entry.sequence,
                "file_sequence_number": None if status == ADDED else entry.file_sequence,
                "data_file": {
                    **entry.with_metrics(),
                    **(_NO_BOUNDS if status == DELETED and not entry.only_for else {}),
                    "content": entry.content,
                    "partition": {
                        names[each]: _as_avro(entry.partition.get(each.id), dtypes[each]) for each in spec
                    },
                },
            }
            for status, entry in entries
        )
        header = {
            "schema": json.dumps(self._schema_for(spec)),
            "schema-id": self._schema_for(spec)["schema-id"],
            "partition-spec": json.dumps(
                [
                    {
                        "name": f.name,
                        "transform": str(f.transform),
                        "source-id": f.source_id,
                        "field-id": f.id,
                    }
                    for f in spec
                ]
            ),
            "partition-spec-id": spec_id,
            "format-version": version,
            "content": "deletes" if holds_deletes else "data",
        }
        content = write_avro(entry_schema(version, partition), records, header)
        described = {
            "manifest_path": self._add(f"{_lettered_uuid()}-m{len(self.contents)}.avro", content),
            "manifest_length": len(content),
            "partition_spec_id": spec_id,
            "content": int(holds_deletes),
            "sequence_number": sequence,
            "min_sequence_number": min(
                (e.sequence for status, e in entries if status != DELETED), default=sequence
            ),
            "added_snapshot_id": snapshot_id,
            "partitions": [
                _summary([e.partition.get(each.id) for _, e in entries], dtypes[each]) for each in spec
            ],
        }
        for status, name in _STATUSES.items():
            rows = [entry.file["record_count"] for own, entry in entries if own == status]
            described |= {f"{name}_files_count": len(rows), f"{name}_rows_count": sum(rows)}
        return described

    def _list(self, manifests: list[Json]) -> Json:
        snapshot, version, told = self._snapshot, self._metadata.format_version, {}
        header = {
            key: snapshot.get(key, "null") for key in ("snapshot-id", "parent-snapshot-id", "sequence-number")
        }
        if version >= 3:
            first = next_id = header["first-row-id"] = self._metadata.json["next-row-id"]
            for each in manifests:
                if not each["content"] and each.get("first_row_id") is None:
                    each["first_row_id"] = next_id
                    next_id += each["added_rows_count"] + each["existing_rows_count"]
            told = {"first-row-id": first, "added-rows": next_id - first}
        content = write_avro(
            list_schema(version), manifests, {**header, "format-version": version, **self._header}
        )
        return {
            **told,
            "manifest-list": self._add(f"snap-{snapshot['snapshot-id']}-1-{uuid.uuid4()}.avro", content),
        }

    def _add(self, name: str, content: bytes) -> str:
        self.contents[path := self._places.metadata_path(name)] = content
        return self._reader.files.recorded(path)

    def _result_type(self, field: PartitionField) -> pa.DataType:
        if field.transform.name not in {"identity", "truncate"}:
            return field.transform.result_type(pa.null())
        return filed_type(self._metadata.find_field(field.source_id)[2])

    def _schema_for(self, spec: list[PartitionField]) -> Json:
        """The current schema, unless it has dropped a column of this spec."""
        metadata = self._metadata
        current = metadata.schema_json(metadata.json["current-schema-id"]) or {}
        sources = {each.source_id for each in spec}
        schemas = [current, *reversed(metadata.json["schemas"])]
        return next(
            (each for each in schemas if sources <= fields_by_id(metadata.schema(each["schema-id"])).keys()),
            current,
        )


def _lettered_uuid() -> str:
    """It is listed after a catalog's numbered files, so that looking for those takes one request."""
    return f"a{str(uuid.uuid4())[1:]}"


def _live_files(manifest: Json) -> int | None:
    added, existing = manifest.get("added_files_count"), manifest.get("existing_files_count")
    return None if added is None or existing is None else added + existing


def _avro_name(field: PartitionField) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", lambda odd: f"_x{ord(odd[0]):X}", field.name)
    return f"_{name}" if name[0].isdigit() else name


def _as_avro(value: Raw, dtype: pa.DataType) -> Raw:
    return (
        value.to_bytes(decimal_size(dtype), signed=True)
        if value is not None and types.is_decimal(dtype)
        else value
    )


def _summary(values: list[Raw], dtype: pa.DataType) -> Json:
    ordered = [value for value in values if value is not None and value == value]
    return {
        "contains_null": None in values,
        "contains_nan": any(value != value for value in values),
        "lower_bound": encode_bound(min(ordered), dtype, is_upper=False) if ordered else None,
        "upper_bound": encode_bound(max(ordered), dtype, is_upper=True) if ordered else None,
    }
