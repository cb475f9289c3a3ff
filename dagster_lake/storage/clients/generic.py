"""Any fsspec file system whose puts are atomic, as an object store's are."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from dagster_lake.storage.parallel import ordered_map

_UPLOAD_PART_BYTES = 8 * 2**20
"""Each open file buffers one part."""


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    modified: datetime
    tag: str | None = None
    """Tells apart a bucket's files of one name and size, whose times are in whole seconds."""

    def is_same(self, other: "Entry | None") -> bool:
        """A bucket can tell one file's time in two ways."""
        return other is not None and (self.tag == other.tag if self.tag else self == other)


class Names(NamedTuple):
    """Which of a folder's files to list."""

    prefix: str = ""
    after: str = ""
    before: str | None = None
    enough: int | None = None
    """A listing with just so many may have ended early. They are then the first by name."""

    def has(self, name: str) -> bool:
        return name.startswith(self.prefix) and self.after < name and (not self.before or name < self.before)


class Client:
    io_concurrency = 32
    """How many requests to have under way at once."""
    is_local = False

    def __init__(self, fs: Any) -> None:
        self._fs = fs

    @property
    def fs(self) -> Any:
        return self._fs

    @property
    def identity(self) -> Hashable:
        """Clients that share it may see the same files."""
        return self.fs

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        return self.fs.cat_file(path, start=start, end=end)

    def entry(self, path: str) -> Entry:
        # Not `fs.exists`, which answers False when the request fails.
        self.fs.invalidate_cache(path)
        if (info := self.fs.info(path))["type"] != "file":
            raise FileNotFoundError(path)
        return _entry(info)

    def listing(self, folder: str, wanted: Names) -> tuple[list[Entry], list[str]]:
        """The files, and the folders."""
        self.fs.invalidate_cache(folder)
        # Object stores may list a marker for the folder itself.
        found = [info for info in self.fs.ls(folder, detail=True) if info["name"].rstrip("/") != folder]
        files = (_entry(info) for info in found if info["type"] == "file")
        return (
            [each for each in files if wanted.has(each.name)],
            [info["name"].rstrip("/").rpartition("/")[2] for info in found if info["type"] == "directory"],
        )

    def lists_in_order(self, path: str) -> bool:
        return not self.is_local

    def create(self, path: str) -> Any:
        return self.fs.open(path, "wb", block_size=_UPLOAD_PART_BYTES)

    def finish(self, file: Any, path: str) -> None:
        file.close()

    def put_new(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Small files that nobody reads until all are durable."""
        list(ordered_map(lambda file: self.put(*file), files, self.io_concurrency))

    def put(self, path: str, data: bytes) -> str | None:
        """Gives the file's tag, if the reply has it."""
        self.fs.pipe_file(path, data)
        return None

    def put_if_absent(self, path: str, data: bytes) -> str | None:
        """Raises FileExistsError."""
        self.fs.pipe_file(path, data, mode="create")
        return None

    def delete(self, paths: Sequence[str]) -> None:
        """In any order. Some may not exist."""
        list(ordered_map(self._delete_one, paths, self.io_concurrency))

    def _delete_one(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(path)

    def delete_folder(self, path: str) -> None:
        self.fs.invalidate_cache(path)
        self.delete(self.fs.find(path))

    def drop_empty_folder(self, path: str) -> bool:
        return False

    def is_link(self, path: str) -> bool:
        return False

    def check_bucket(self, path: str) -> None:
        """Raises FileNotFoundError. Listing a missing bucket looks like listing an empty folder."""
        if bucket := path.partition("/")[0]:
            with suppress(PermissionError):  # A key may be limited to one prefix.
                self.fs.info(bucket)


def _entry(info: Mapping[str, Any]) -> Entry:
    modified = next(info[key] for key in ("mtime", "last_modified", "created") if info.get(key))
    if not isinstance(modified, datetime):
        modified = datetime.fromtimestamp(modified, UTC)
    return Entry(info["name"].rpartition("/")[2], info["size"], modified, info.get("etag"))
