"""Find the files that no commit names."""

import re
from collections.abc import Sequence

from dagster_lake.formats.iceberg.maintenance.expire import reached_files
from dagster_lake.formats.iceberg.metadata.manifests import Manifests
from dagster_lake.formats.iceberg.metadata.pointers import METADATA_FILE
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.formats.iceberg.write.places import Places
from dagster_lake.model.errors import UnsupportedError
from dagster_lake.storage.store import Store

_TABLE_FILE = re.compile(r"(.*/)?[^._/][^/]*\.(parquet|orc|avro|puffin)")


def check_folder_is_unshared(store: Store, current: IcebergMetadata) -> None:
    """A catalog lets two tables have one location, as when a name is used again after a rename."""
    own = (store.inside(current.path) or current.path).rpartition("/")[0]
    for folder in {"metadata", own}:
        for name in filter(METADATA_FILE.fullmatch, store.names(folder)):
            if not (content := store.read_if_any(path := f"{folder}/{name}")):
                continue
            other = IcebergMetadata.parse(content, name)
            is_here = folder == "metadata" or other.json["location"] == current.json["location"]
            if is_here and not current.is_same_table(other):
                raise UnsupportedError(
                    f"its folder also holds the files of another table, by {path}, and they would look like "
                    "orphans. Give each table a folder of its own."
                )


def unreached_files(reader: Manifests, metadata: IcebergMetadata, paths: Sequence[str]) -> list[str]:
    """By name alone, since metadata can spell one file's path in several ways."""
    snapshots = list(metadata.snapshots.values())
    names = {
        path.rpartition("/")[2]
        for part in reached_files(reader, metadata, snapshots, anywhere=True)
        for path in part
    }
    places = Places.of(reader.files, metadata)
    folders = tuple(f"{each}/" for each in ("data", "metadata", places.data, places.metadata))
    return [
        path
        for path in paths
        if path.startswith(folders) and _TABLE_FILE.fullmatch(path) and path.rpartition("/")[2] not in names
    ]
