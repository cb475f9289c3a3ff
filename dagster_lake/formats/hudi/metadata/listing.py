"""Data files as storage lists them, and as cleans have deleted them."""

from collections.abc import Iterable

from dagster_lake.formats.hudi.metadata.config import META
from dagster_lake.formats.hudi.metadata.file_groups import FileName, parse_name
from dagster_lake.formats.hudi.metadata.instants import Instant
from dagster_lake.storage.store import Folder, Store

PARTITION_MARKER = ".hoodie_partition_metadata"


def list_files(store: Store) -> dict[FileName, int]:
    """With their sizes. A table inside the folder is left out."""

    def is_own(folder: Folder) -> bool:
        return not folder.path or META not in folder.folders

    files: dict[FileName, int] = {}
    for folder in store.walk(
        lambda parent, name: is_own(parent) and parent.child(name) not in (META, "_lake")
    ):
        if is_own(folder) and any(entry.name.startswith(PARTITION_MARKER) for entry in folder.files):
            named = ((parse_name(folder.child(entry.name)), entry.size) for entry in folder.files)
            files |= {name: size for name, size in named if name}
    return files


def cleaned_files(cleans: Iterable[Instant]) -> set[str]:
    paths = set()
    for clean in cleans:
        metadata = clean.metadata()
        done = {
            key: each["deletePathPatterns"] for key, each in (metadata.get("partitionMetadata") or {}).items()
        }
        planned = metadata.get("filePathsToBeDeletedPerPartition") or {}
        for partition, files in {
            **done,
            **{k: [f["filePath"] for f in v] for k, v in planned.items()},
        }.items():
            paths |= {in_partition(partition, file.rpartition("/")[2]) for file in files}
    return paths


def in_partition(partition: str, name: str) -> str:
    return f"{partition}/{name}" if partition else name
