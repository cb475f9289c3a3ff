"""A table's folder. All IO goes through here."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa

from dagster_lake.model.errors import (
    AccessDeniedError,
    DamagedTableError,
    InputError,
    LakeError,
    MissingFileError,
    StorageError,
    UnsupportedError,
)
from dagster_lake.storage.cache.folder import Cache
from dagster_lake.storage.clients.connecting import connect
from dagster_lake.storage.clients.generic import Entry as Entry
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.ranges import Range, RangeFile
from dagster_lake.storage.redaction import redacted

Location = str | os.PathLike[str]

CACHE_OPTION = "_lake_cache"
"""Under this name a cache travels with the storage options, to each store that is made with them."""

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*$")
_PROBE = "_lake/probe"
_WHOLE_BYTES = 2**20
"""A remote file of up to this size is fetched in one request."""
_WHOLE_LOCAL_BYTES = 2**16

_exclusive_buckets: set[tuple[Any, str]] = set()


@dataclass(frozen=True)
class Folder:
    path: str
    """Empty for the table's own."""
    files: Sequence[Entry]
    folders: Sequence[str]
    is_link: bool

    def child(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


class Store:
    """Paths are relative to the folder, or absolute on the same file system. Only the folder is changed."""

    def __init__(
        self, uri: Location, storage_options: Mapping[str, Any] | None = None, filesystem: Any = None
    ) -> None:
        """`filesystem` is one that is set up already, with the credentials that a catalog gave."""
        uri = os.fspath(uri)
        is_url = "://" in uri and not uri.startswith("file://")
        if not uri or (is_url and (urlsplit(uri).password or urlsplit(uri).query)):
            raise InputError(
                "a table's location must be a path or a URL with no password or query. "
                "Pass credentials in `storage_options`."
            )
        self.uri = uri.rstrip("/")
        storage_options = dict(storage_options or {})
        self.cache: Cache | None = storage_options.pop(CACHE_OPTION, None)
        self._tags: dict[str, str | None] = {}
        """Of the remote files that it has listed, if there is a cache."""
        self._settings = {**getattr(filesystem, "storage_options", {}), **storage_options}
        with self._attempt("connect to", "its storage"):
            self._client = connect(uri, storage_options, filesystem)
        self._root: str = self._client.fs._strip_protocol(uri).rstrip("/")
        self.uri = self.uri if is_url else self._root
        self.bytes_written = 0
        """Roughly: only for telling progress."""

    @property
    def url(self) -> str:
        return self.uri if "://" in self.uri else f"file://{self.uri}"

    def url_of(self, path: str) -> str:
        if not _is_absolute(path):
            return f"{self.url}/{path}"
        return f"file://{self._resolve(path)}" if self._client.is_local else path

    @property
    def is_local(self) -> bool:
        return self._client.is_local

    @property
    def io_concurrency(self) -> int:
        return self._client.io_concurrency

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._attempt("read", path):
            return self._client.read(self._resolve(path), start, end)

    def read_immutable(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """For a file that never changes, which the cache may have."""
        if not self.cache or self.is_local or (content_id := self._known_id(path)) is None:
            return self.read(path, start, end)
        url, name = self.url_of(path), f"bytes {content_id} {start} {end}"
        if (content := self.cache.get_bytes(url, name)) is None:
            self.cache.put(url, name, [np.frombuffer(content := self.read(path, start, end), np.int8)])
        return content

    def content_id(self, path: str) -> str:
        """It differs between the files that have had this path."""
        if self.is_local or (known := self._known_id(path)) is None:
            with self._attempt("read", path):
                return repr(self._client.entry(self._resolve(path)))
        return known

    def _known_id(self, path: str) -> str | None:
        """Without a request. A name with a UUID is given to one file only."""
        return self._tags.get(path, "named once" if _UUID.search(path) else None)

    def read_if_any(self, path: str) -> bytes | None:
        with suppress(MissingFileError):
            return self.read(path)
        return None

    def reader(self, path: str, size: int | None = None) -> "Reader":
        """For a file that never changes. Its `size`, if known, saves a request."""
        return Reader(self, path, size)

    def local_path(self, path: str) -> str | None:
        return self._resolve(path) if self._client.is_local else None

    def exists(self, path: str) -> bool:
        return self.entry(path) is not None

    def entry(self, path: str) -> Entry | None:
        with suppress(MissingFileError), self._attempt("look for", path):
            return self._client.entry(self._resolve(path))
        return None

    def has_folder(self) -> bool:
        """Whether its own folder exists. In a bucket it does while it holds anything."""
        return os.path.isdir(self._root) if self.is_local else bool(self.names(""))

    def walk(self, enters: Callable[[Folder, str], bool]) -> Iterator[Folder]:
        """Every folder that `enters` lets in by its parent and name. Unlike fsspec's, it hides no failure."""
        level = [""]
        while level:
            found = list(ordered_map(self._folder, level, self.io_concurrency))
            yield from found
            level = [each.child(name) for each in found for name in each.folders if enters(each, name)]

    def list(self, folder: str, after: str = "") -> list[Entry]:
        """The files directly in a folder, now, by name. A folder that does not exist has none."""
        return sorted(self._folder(folder, after).files, key=lambda entry: entry.name)

    def names(self, folder: str, before: str | None = None) -> Sequence[str]:
        """Of files and folders. Cheaper than `list`."""
        with suppress(MissingFileError), self._attempt("list", folder):
            return self._client.names(self._resolve(folder), before)
        return []

    def create(self, path: str) -> "Upload":
        """Start a file under a name that nobody else uses."""
        with self._attempt("write", path):
            return Upload(self, path, self._client.create(self._own(path)))

    def put_new(self, files: Mapping[str, bytes]) -> None:
        """As `create`, for many small files."""
        with self._attempt("write", f"{next(iter(files))}, or a file beside it"):
            self._client.put_new((self._own(path), data) for path, data in files.items())
        self.bytes_written += sum(map(len, files.values()))

    def put(self, path: str, data: bytes) -> None:
        """Write or replace a file. Readers see all of it or none."""
        with self._attempt("write", path):
            self._client.put(self._own(path), data)

    def put_if_absent(self, path: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several who try at once, at most one gets True.

        A client that retries after a lost reply collides with its own put, so False can be one's own file.
        """
        self.check_exclusive()
        return self._put_if_absent(path, data)

    def claim(self, path: str, data: bytes) -> bytes | None:
        """Put a file unless it exists, and give what it then holds: the winner's bytes, or None if gone."""
        return data if self.put_if_absent(path, data) else self.read_if_any(path)

    def check_exclusive(self) -> None:
        """Some stores take a conditional write for a plain one, and racing commits would be lost there."""
        bucket = self._client.fs, self._root.partition("/")[0]
        if self._client.is_local or bucket in _exclusive_buckets:
            return
        if self._put_if_absent(_PROBE, b"1") and self._put_if_absent(_PROBE, b"1"):
            self.delete([_PROBE])
            raise UnsupportedError(
                "its storage ignores put-if-absent, so writers could overwrite each other's commits. "
                "Upgrade the server, or write Iceberg tables through a catalog.",
                self.uri,
            )
        _exclusive_buckets.add(bucket)

    def check_bucket(self) -> None:
        try:
            with self._attempt("find", "its bucket"):
                self._client.check_bucket(self._root)
        except MissingFileError:
            name = self._root.partition("/")[0]
            raise StorageError(
                f"there is no bucket {name!r}. Check the name, or create it.", self.uri
            ) from None

    def delete(self, paths: Iterable[str]) -> None:
        """One after another."""
        for path in paths:
            if self.cache:
                self.cache.forget(self.url_of(path))
            with suppress(MissingFileError), self._attempt("delete", path):
                self._client.delete(self._own(path))

    def delete_folder(self, path: str) -> None:
        with suppress(MissingFileError), self._attempt("delete", path):
            self._client.delete_folder(self._own(path))

    def purge(self, paths: Sequence[str], *, dry_run: bool = False) -> Sequence[str]:
        """Delete those of the files that exist, side by side, and name them."""
        present = list(compress(paths, ordered_map(self.exists, paths, self.io_concurrency)))
        if not dry_run:
            list(ordered_map(lambda path: self.delete([path]), present, self.io_concurrency))
        return present

    def drop_emptied_folders(self, deleted: Iterable[str]) -> None:
        for folder in {os.path.dirname(path) for path in deleted}:
            while (
                folder
                and not folder.startswith("_lake")
                and self._client.drop_empty_folder(self._own(folder))
            ):
                folder = os.path.dirname(folder)

    def inside(self, path: str) -> str | None:
        """The path relative to the folder, or None if it leads out of it."""
        if _is_absolute(path):
            if not self.reaches(path) or not self._resolve(path).startswith(f"{self._root}/"):
                return None
            path = self._resolve(path).removeprefix(f"{self._root}/")
        return None if ".." in path.split("/") else path

    def reaches(self, path: str) -> bool:
        known = self._client.fs.protocol
        scheme = "file" if path.startswith("/") else path.partition(":")[0].lower()
        return scheme in ([known] if isinstance(known, str) else known)

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        with self._attempt("write", path), suppress(FileExistsError):
            self._client.put_if_absent(self._own(path), data)
            return True
        return False

    def _folder(self, path: str, after: str = "") -> Folder:
        place, files, folders = self._resolve(path).rstrip("/"), list[Entry](), list[str]()
        with suppress(MissingFileError), self._attempt("list", path or "its folder"):
            files, folders = self._client.listing(place, after, None)
        found = Folder(path, files, folders, bool(path) and self._client.is_link(place))
        if self.cache and not self.is_local:
            self._tags |= {found.child(each.name): each.tag and repr(each) for each in files}
        return found

    def _own(self, path: str) -> str:
        if not self.inside(path):
            raise DamagedTableError(
                f"its metadata leads to {path}, outside its folder, which is never changed. Correct it.",
                self.uri,
            )
        return self._resolve(path)

    def _resolve(self, path: str) -> str:
        if not _is_absolute(path):
            return f"{self._root}/{path}"
        if not self.reaches(path):
            raise StorageError(
                f"its file {path} is on another file system. "
                "Copy the file into the table with its own engine.",
                self.uri,
            )
        return self._client.fs._strip_protocol(path)

    @contextmanager
    def _attempt(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except LakeError:
            raise
        except Exception as error:  # Each client has its own family of errors.
            if isinstance(error, FileNotFoundError) and action not in ("write", "connect to"):
                raise MissingFileError(
                    f"the file {path} is missing. It was expired, vacuumed or deleted: "
                    "read a newer version, or restore the file from a backup.",
                    self.uri,
                ) from None
            words, cause = redacted(error, self._settings)
            raise (AccessDeniedError if _is_denial(error) else StorageError)(
                f"could not {action} {path} ({words}). Check the storage and its credentials, and retry.",
                self.uri,
            ) from cause


class Reader:
    def __init__(self, store: Store, path: str, size: int | None) -> None:
        self._store, self._path, self._size = store, path, size
        self._content: bytes | None = None

    def open(self, wanted: Iterable[Range] = ()) -> Any:
        """A file to seek in. Only what is read is fetched, and the `wanted` ranges at once."""
        store, path = self._store, self._path
        with store._attempt("read", path):
            if store._client.is_local and not (self._size and self._size <= _WHOLE_LOCAL_BYTES):
                return pa.OSFile(store._resolve(path))
            self._size = self._size or store._client.entry(store._resolve(path)).size
        if self._size > _WHOLE_BYTES:
            fetch, fetch_wanted = partial(store.read_immutable, path), partial(store.read, path)
            return RangeFile(fetch, self._size, wanted, fetch_wanted, store.io_concurrency)
        self._content = self._content or store.read_immutable(path)
        return pa.BufferReader(self._content)


class Upload:
    """A file being written. It is durable once closed."""

    def __init__(self, store: Store, path: str, file: Any) -> None:
        self._store = store
        self._file = file
        self.path = path
        self.size = 0
        self.closed = False

    def write(self, data: bytes) -> int:
        if not self.closed:
            with self._store._attempt("write", self.path):
                self._file.write(data)
        self.size += len(data)
        self._store.bytes_written += len(data)
        return len(data)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            with self._store._attempt("write", self.path):
                self._store._client.finish(self._file, self._store._resolve(self.path))


def _is_absolute(path: str) -> bool:
    return path.startswith(("/", "file:/")) or "://" in path


def _is_denial(error: Exception) -> bool:
    """As the disk and s3fs, adlfs, and gcsfs say it."""
    is_refused = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS
    return is_refused or getattr(error, "status_code", None) == 403 or str(error).startswith("Forbidden")
