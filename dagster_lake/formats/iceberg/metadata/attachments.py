"""Name our own files in the metadata, since a removal of orphans deletes every file that it does not name.

They are listed as statistics files with no blobs. A snapshot can have only one such file, and takes it along
when it expires, so each of ours has an id of its own that is no snapshot's, and which no engine looks up.
"""

from collections.abc import Collection, Iterable, Mapping

from dagster_lake.formats.iceberg.metadata.manifests import Files
from dagster_lake.formats.iceberg.metadata.records import all_records, last_records, records_set_by
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.snapshots import INFO
from dagster_lake.formats.iceberg.metadata.table import RECORDS, IcebergMetadata
from dagster_lake.model.commit import Records
from dagster_lake.model.digest import digest
from dagster_lake.model.state_paths import FORMER_SUFFIX, STATE, STATE_FOLDER, state_path, state_paths


def is_attachment(statistics: Json) -> bool:
    return not statistics.get("blob-metadata") and "/_lake/" in statistics["statistics-path"]


def attached_paths(metadata: IcebergMetadata) -> set[str]:
    return {_path(each) for each in metadata.json.get("statistics") or () if is_attachment(each)}


def with_attachments(
    files: Files, metadata: Json, added: Mapping[str, int], removed: Collection[str]
) -> Json:
    """`added` are sizes by path."""
    if not added and not removed:
        return metadata
    kept = (
        each
        for each in metadata.get("statistics") or ()
        if not (is_attachment(each) and (_path(each) in removed or _path(each) in added))
    )
    new = (
        {
            "snapshot-id": digest(path),
            "statistics-path": files.recorded(path),
            "file-size-in-bytes": size,
            "file-footer-size-in-bytes": 0,
            "blob-metadata": [],
        }
        for path, size in added.items()
    )
    return metadata | {"statistics": [*kept, *new]}


def unattached_state(files: Files, metadata: IcebergMetadata, records: Records) -> dict[str, int]:
    """The sizes of those state files that the metadata does not name yet."""
    attached = attached_paths(metadata)
    numbers = {
        n for name, n in records.items() if name.startswith(STATE) and not state_paths({name: n}) & attached
    }
    sizes = files.store.sizes(map(state_path, sorted(numbers)))
    return sizes | files.store.sizes(
        state_path(n, FORMER_SUFFIX) for n in numbers if state_path(n) not in sizes
    )


def spent_state(files: Files, metadata: IcebergMetadata) -> set[str]:
    """The attached state files that no snapshot needs."""
    if not (attached := {path for path in attached_paths(metadata) if path.startswith(STATE_FOLDER)}):
        return set()
    return attached - {path for records in _all_records(files, metadata) for path in state_paths(records)}


def _all_records(files: Files, metadata: IcebergMetadata) -> Iterable[Records]:
    """Of a snapshot that follows one of ours, what it set is enough."""
    ours = {
        number: each for number, each in metadata.snapshots.items() if INFO in (each.get("summary") or {})
    }
    for each in ours.values():
        is_later = each.get("parent-snapshot-id") in ours
        yield records_set_by(files, each) if is_later else all_records(files, metadata, each)
    if RECORDS in metadata.properties:
        yield last_records(metadata).records


def _path(statistics: Json) -> str:
    return f"_lake/{statistics['statistics-path'].rpartition('/_lake/')[2]}"
