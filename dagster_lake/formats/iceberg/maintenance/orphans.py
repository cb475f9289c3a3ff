"""Find the files that no commit names."""

import re
from collections.abc import Sequence

from dagster_lake.formats.iceberg.maintenance.expire import reached_files
from dagster_lake.formats.iceberg.metadata.manifests import Manifests
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.formats.iceberg.write.places import Places

_TABLE_FILE = re.compile(r"(.*/)?[^._/][^/]*\.(parquet|orc|avro|puffin)")


def unreached_files(reader: Manifests, metadata: IcebergMetadata, paths: Sequence[str]) -> list[str]:
    """By name alone, since metadata can spell one file's path in several ways."""
    snapshots = list(metadata.snapshots.values())
    names = {
        path.rpartition("/")[2]
        for part in reached_files(reader, metadata, snapshots, anywhere=True)
        for path in part
    }
    paths = [path for path in paths if not reader.files.store.is_anothers(path)]
    places = Places.of(reader.files, metadata)
    folders = tuple(f"{each}/" for each in ("data", "metadata", places.data, places.metadata))
    return [
        path
        for path in paths
        if path.startswith(folders) and _TABLE_FILE.fullmatch(path) and path.rpartition("/")[2] not in names
    ]
