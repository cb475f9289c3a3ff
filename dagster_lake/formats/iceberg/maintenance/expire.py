"""Which snapshots an expiry keeps, and which files only the others reach."""

import time
from collections.abc import Iterable

from dagster_lake.formats.iceberg.metadata.attachments import is_attachment
from dagster_lake.formats.iceberg.metadata.manifests import Manifests
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.snapshots import order_of
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.storage.parallel import ordered_map

_STATISTICS = ("statistics", "partition-statistics")


def without_expired(metadata: IcebergMetadata, min_retained: Json, fewest: int) -> Json:
    """Refs are kept whatever their age, and other branches back to `min_retained` or by their settings."""
    # Another expiry may have gone past it meanwhile.
    is_there = min_retained["snapshot-id"] in metadata.snapshots
    kept = {
        number
        for number, snapshot in metadata.snapshots.items()
        if not is_there or order_of(metadata, snapshot) >= order_of(metadata, min_retained)
    }
    for ref in metadata.refs.values():
        line = list(metadata.ancestry(metadata.snapshots.get(ref["snapshot-id"])))
        line = line if ref["type"] == "branch" else line[:1]
        oldest = time.time() * 1000 - ref.get("max-snapshot-age-ms", 0)
        young = [each for each in line if "max-snapshot-age-ms" in ref and each["timestamp-ms"] > oldest]
        kept |= {
            each["snapshot-id"]
            for each in [*line[: ref.get("min-snapshots-to-keep", max(1, fewest))], *young]
        }
    log = metadata.json.get("snapshot-log") or []
    last_expired = max((at for at, each in enumerate(log) if each["snapshot-id"] not in kept), default=-1)
    trimmed = {
        "snapshots": [snapshot for number, snapshot in metadata.snapshots.items() if number in kept],
        "snapshot-log": log[last_expired + 1 :],
        "metadata-log": [
            each
            for each in metadata.json.get("metadata-log") or ()
            if each["timestamp-ms"] >= min_retained["timestamp-ms"]
        ],
    }
    for key in metadata.json.keys() & set(_STATISTICS):
        trimmed[key] = [
            each for each in metadata.json[key] or () if each["snapshot-id"] in kept or is_attachment(each)
        ]
    return metadata.json | trimmed


def unreachable_files(
    reader: Manifests, before: IcebergMetadata, after: IcebergMetadata
) -> tuple[list[str], list[str]]:
    """The data and delete files, then the metadata files. A read that fails stops it."""
    expired = [snapshot for number, snapshot in before.snapshots.items() if number not in after.snapshots]
    if not expired:
        return [], []
    kept_data, kept_metadata = reached_files(reader, after, after.snapshots.values())
    old_data, old_metadata = reached_files(reader, before, expired)
    return sorted(old_data - kept_data), sorted(old_metadata - kept_metadata)


def reached_files(
    reader: Manifests, metadata: IcebergMetadata, snapshots: Iterable[Json], *, anywhere: bool = False
) -> tuple[set[str], set[str]]:
    snapshots, files = list(snapshots), reader.files
    listed = ordered_map(reader.of, snapshots, files.store.io_concurrency)
    manifests = {each["manifest_path"]: each for own in listed for each in own}
    data = {entry.path for entries in reader.entries(list(manifests.values()), metadata) for entry in entries}
    lists = [snapshot["manifest-list"] for snapshot in snapshots if "manifest-list" in snapshot]
    statistics = [each["statistics-path"] for key in _STATISTICS for each in metadata.json.get(key) or ()]

    def inside(paths: Iterable[str]) -> set[str]:
        if anywhere:
            return set(paths)
        return {
            own
            for path in paths
            if (own := files.store.owned(files.local(path))) and not own.startswith("_lake/")
        }

    return inside(data), inside([*manifests, *lists, *statistics])
