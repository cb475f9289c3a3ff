"""Where a table's properties put its new files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self
from uuid import UUID

from dagster_lake.formats.iceberg.metadata.manifests import Files
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.model.errors import InputError
from dagster_lake.storage.clients.paths import is_absolute, scheme_of

_HASH_FOLDERS = (slice(0, 4), slice(4, 8), slice(8, 12), slice(12, 20))


@dataclass(frozen=True)
class Places:
    data: str = "data"
    """Relative to the table's folder, or a URL."""
    metadata: str = "metadata"
    mark: str = ""
    """Shows that a file outside the folder is this table's."""
    is_hashed: bool = False
    """Whether paths begin with random bits, which spreads requests over an object store's partitions."""
    has_partition_folders: bool = True

    @classmethod
    def of(cls, files: Files, metadata: IcebergMetadata) -> Self:
        def folder(kind: str) -> str:
            if not (given := metadata.properties.get(name := f"write.{kind}.path", "").rstrip("/")):
                return kind
            if not is_absolute(given) or not files.store.reaches(given):
                raise InputError(
                    f"its property {name} is {given!r}. Give a full path or URL on the table's own kind of "
                    f"storage, {scheme_of(files.store.url)}, and in its own account."
                )
            return files.store.inside(given) or files.store.url_of(given)

        def is_on(name: str, default: str) -> bool:
            return metadata.properties.get(f"write.object-storage.{name}", default).lower() == "true"

        is_hashed = is_on("enabled", "false")
        has_folders = not is_hashed or is_on("partitioned-paths", "true")
        return cls(folder("data"), folder("metadata"), files.store.mark, is_hashed, has_folders)

    def data_path(self, unique: UUID, name: str, partition: Sequence[str] = ()) -> str:
        bits = f"{unique.int % 2**20:020b}"
        hashed = [bits[each] for each in _HASH_FOLDERS] if self.is_hashed else []
        return self._path(self.data, [*hashed, *(partition if self.has_partition_folders else ())], name)

    def metadata_path(self, name: str) -> str:
        return self._path(self.metadata, [], name)

    def _path(self, root: str, folders: Sequence[str], name: str) -> str:
        stem, _, suffix = name.rpartition(".")
        return "/".join([root, *folders, f"{stem}{self.mark}.{suffix}" if is_absolute(root) else name])
