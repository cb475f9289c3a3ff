"""Where a snapshot's records are.

A few are in its summary. Many would swell the metadata file, which has every summary, so they are in the
header of its manifest list, which every engine keeps for just as long as the snapshot.
"""

import base64
import gzip
import json
from collections import UserDict
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from dagster_lake.formats.iceberg.metadata.avro import read_header
from dagster_lake.formats.iceberg.metadata.manifests import Files
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.table import RECORDS, IcebergMetadata, damaged
from dagster_lake.model.commit import Records
from dagster_lake.model.errors import VersionNotFoundError
from dagster_lake.model.stored import StoredRecord
from dagster_lake.storage.limits import unpacked
from dagster_lake.storage.parallel import fetched_property

_SUMMARY_BYTES = 2048
_APART = 2
"""The format version of a summary that does not have them all."""


class StoredRecords(StoredRecord):
    """With each of our snapshots, and again as a property, which outlives another engine's expiry."""

    snapshot_id: int
    sequence_number: int
    rows: int
    records: dict[str, int]


class _Summarized(StoredRecord):
    newest_version: ClassVar[int] = _APART

    records: dict[str, int] | None
    """If they are apart: those that the commit set, or None if even those are many."""


class SpelledRecords(NamedTuple):
    in_properties: Json
    in_summary: Json
    in_manifest_list: Json


def spelled_records(stored: StoredRecords, changed: Mapping[str, int | None]) -> SpelledRecords:
    if not stored.records:
        return SpelledRecords({}, {}, {})
    whole = {RECORDS: (text := stored.model_dump_json())}
    if len(text) <= _SUMMARY_BYTES:
        return SpelledRecords(whole, whole, {})
    own = {name: value for name, value in changed.items() if value is not None}
    told = _Summarized(format_version=_APART, records=own if len(json.dumps(own)) <= _SUMMARY_BYTES else None)
    packed = base64.b64encode(gzip.compress(text.encode(), 4)).decode()
    return SpelledRecords(whole, {RECORDS: told.model_dump_json()}, {RECORDS: packed})


def records_set_by(files: Files, snapshot: Json) -> Records:
    """At least those."""
    told = _summarized(snapshot).records
    return _InManifestList(files, snapshot) if told is None else told


def all_records(files: Files, metadata: IcebergMetadata, snapshot: Json) -> Records:
    if (told := _summarized(snapshot)).format_version < _APART:
        return told.records or {}
    if RECORDS in metadata.properties:
        last = last_records(metadata)
        if last.snapshot_id == snapshot["snapshot-id"]:
            return last.records
    return _InManifestList(files, snapshot).data


def last_records(metadata: IcebergMetadata) -> StoredRecords:
    return StoredRecords.parse(metadata.properties[RECORDS], f"the property {RECORDS}")


def _summarized(snapshot: Json) -> _Summarized:
    text = (snapshot.get("summary") or {}).get(RECORDS)
    return _Summarized.parse(text, f"snapshot {snapshot['snapshot-id']}") if text else _Summarized(records={})


class _InManifestList(UserDict[str, int]):
    """They are read when they are first looked at."""

    def __init__(self, files: Files, snapshot: Json) -> None:
        self._files, self._snapshot = files, snapshot

    @fetched_property
    def data(self) -> dict[str, int]:
        path = self._files.local(self._snapshot["manifest-list"])
        if (packed := read_header(self._files.store.read_immutable(path), path).get(RECORDS)) is None:
            raise VersionNotFoundError(
                f"the cursors of version {self._snapshot['snapshot-id']} were in {path}, which another "
                "engine has written anew. Use a later version, and expire this one with that engine."
            )
        try:
            return StoredRecords.parse(unpacked(base64.b64decode(packed), "gzip"), path).records
        except ValueError as error:
            raise damaged(path, error) from error
