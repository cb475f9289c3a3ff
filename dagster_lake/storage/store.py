"""A table's folder. All IO goes through here, and here through fsspec."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import compress
from typing import IO, Any
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dagster_lake.model.errors import InputError, LakeError, MissingFileError, StorageError
from dagster_lake.storage.parallel import ordered_map

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    modified: datetime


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
    """Paths are relative to the folder, or absolute on the same file system."""

    def __init__(
        self, uri: Location, storage_options: Mapping[str, Any] | None = None, filesystem: Any = None
    ) -> None:
        """`filesystem` is one that is set up already, with the credentials that a catalog gave."""
        uri = os.fspath(uri)
        protocol = uri.partition("://")[0] if "://" in uri else "file"
        if not uri or (protocol != "file" and (urlsplit(uri).password or urlsplit(uri).query)):
            raise InputError(
                "a table's location must be a path or a URL with no password or query. "
                "Pass credentials in `storage_options`."
            )
        # Not `url_to_fs`, which takes `::` in a path for a chain of file systems.
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise StorageError(f"{protocol}:// cannot be used: {error}", uri) from error
        self._fs = filesystem or kind(**{**kind._get_kwargs_from_urls(uri), **(storage_options or {})})
        self._root: str = kind._strip_protocol(uri).rstrip("/")
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self.bytes_written = 0
        """Roughly: only for telling progress."""
        self.uri = self._root if protocol == "file" else uri.rstrip("/")

    @property
    def url(self) -> str:
        return self.uri if "://" in self.uri else f"file://{self.uri}"

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._attempt("read", path):
            return self._fs.cat_file(self._resolve(path), start=start, end=end)

    def read_if_any(self, path: str) -> bytes | None:
        with suppress(MissingFileError):
            return self.read(path)
        return None

    @contextmanager
    def reader(self, path: str) -> Iterator[IO[bytes]]:
        """A file to seek in. Only the ranges that are read are fetched."""
        with self._attempt("read", path):
            file = self._fs.open(self._resolve(path), "rb", cache_type="none")
        with file:
            yield file

    def exists(self, path: str) -> bool:
        return self._info(path) is not None

    def entry(self, path: str) -> Entry | None:
        """The file as it is now."""
        self._fs.invalidate_cache(self._resolve(path))
        info = self._info(path)
        return info and _entry(info)

    def walk(self, enters: Callable[[Folder, str], bool]) -> Iterator[Folder]:
        """Every folder that `enters` lets in by its parent and name. Unlike fsspec's, it hides no failure."""
        level = [""]
        while level:
            found = list(ordered_map(self._folder, level))
            yield from found
            level = [each.child(name) for each in found for name in each.folders if enters(each, name)]

    def list(self, folder: str) -> list[Entry]:
        """The files directly in a folder, now. A folder that does not exist has none."""
        return sorted(self._folder(folder).files, key=lambda entry: entry.name)

    def names(self, folder: str) -> Sequence[str]:
        """Like `list`, and cheaper."""
        try:
            with self._attempt("list", folder):
                self._fs.invalidate_cache(self._resolve(folder))
                return [path.rpartition("/")[2] for path in self._fs.ls(self._resolve(folder), detail=False)]
        except MissingFileError:
            return []

    def create(self, path: str) -> "Upload":
        """Start a file under a name that nobody else uses."""
        with self._attempt("write", path):
            if self._is_local:
                self._fs.makedirs(folder := os.path.dirname(self._resolve(path)), exist_ok=True)
                with suppress(FileNotFoundError):  # An expiry may drop the folder while it is empty.
                    return Upload(self, path, self._fs.open(self._resolve(path), "wb"))
                self._fs.makedirs(folder, exist_ok=True)
            return Upload(self, path, self._fs.open(self._resolve(path), "wb"))

    def put(self, path: str, data: bytes) -> None:
        """Write or replace a file. Readers see all of it or none."""
        with self._attempt("write", path):
            if not self._is_local:
                self._fs.pipe_file(self._resolve(path), data)
                return
            with self._draft(path, data) as draft:
                os.replace(draft, self._resolve(path))
            self._sync_folder(path)

    def put_if_absent(self, path: str, data: bytes) -> bool:
        """Write a file unless it exists. Of several who try at once, one gets True."""
        with self._attempt("write", path):
            try:
                if not self._is_local:
                    self._fs.pipe_file(self._resolve(path), data, mode="create")
                    return True
                # fsspec's exclusive create is not atomic on a local disk. A hard link is.
                with self._draft(path, data) as draft:
                    os.link(draft, self._resolve(path))
            except FileExistsError:
                return False
            self._sync_folder(path)
            return True

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(MissingFileError), self._attempt("delete", path):
                self._fs.rm_file(self._resolve(path))

    def delete_folder(self, path: str) -> None:
        with suppress(MissingFileError), self._attempt("delete", path):
            self._fs.rm(self._resolve(path), recursive=True)

    def purge(self, paths: Sequence[str], *, dry_run: bool = False) -> Sequence[str]:
        """Delete those of the files that exist, side by side, and name them."""
        present = list(compress(paths, ordered_map(self.exists, paths)))
        if not dry_run:
            list(ordered_map(lambda path: self.delete([path]), present))
        return present

    def drop_emptied_folders(self, deleted: Iterable[str]) -> None:
        for folder in {os.path.dirname(path) for path in deleted} if self._is_local else ():
            with suppress(OSError):  # It is not empty.
                while folder and not folder.startswith("_lake"):
                    os.rmdir(self._resolve(folder))
                    folder = os.path.dirname(folder)

    def inside(self, path: str) -> str | None:
        """The path relative to the folder, or None if it leads out of it."""
        if _is_absolute(path):
            if not self._is_reachable(path) or not self._resolve(path).startswith(f"{self._root}/"):
                return None
            path = self._resolve(path).removeprefix(f"{self._root}/")
        return None if ".." in path.split("/") else path

    def _info(self, path: str) -> Any:
        # Not `fs.exists`, which answers False when the request fails.
        with suppress(MissingFileError), self._attempt("look for", path):
            return self._fs.info(self._resolve(path))
        return None

    def _folder(self, path: str) -> Folder:
        place, listing = self._resolve(path).rstrip("/"), []
        with suppress(MissingFileError), self._attempt("list", path):
            self._fs.invalidate_cache(place)
            listing = self._fs.ls(place, detail=True)
        # Object stores may list a marker for the folder itself.
        listing = [info for info in listing if info["name"].rstrip("/") != place]
        return Folder(
            path,
            [_entry(info) for info in listing if info["type"] == "file"],
            [info["name"].rstrip("/").rpartition("/")[2] for info in listing if info["type"] == "directory"],
            self._is_local and bool(path) and os.path.islink(place),
        )

    def _resolve(self, path: str) -> str:
        if not _is_absolute(path):
            return f"{self._root}/{path}"
        if not self._is_reachable(path):
            raise StorageError(
                f"its file {path} is on another file system. "
                "Copy the file into the table with its own engine.",
                self.uri,
            )
        return self._fs._strip_protocol(path)

    def _is_reachable(self, path: str) -> bool:
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        return (urlsplit(path).scheme or "file") in protocols

    @contextmanager
    def _draft(self, path: str, data: bytes) -> Iterator[str]:
        folder, name = os.path.split(path)
        draft = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.tmp")
        try:
            upload = self.create(draft)
            upload.write(data)
            upload.close()
            yield self._resolve(draft)
        finally:
            self.delete([draft])

    def _sync_folder(self, path: str) -> None:
        if os.name == "posix":
            folder = os.open(os.path.dirname(self._resolve(path)), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    @contextmanager
    def _attempt(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except LakeError:
            raise
        except Exception as error:  # Each client has its own family of errors.
            if isinstance(error, FileNotFoundError) and action != "write":
                raise MissingFileError(
                    f"the file {path} is missing. It was expired, vacuumed or deleted: "
                    "read a newer version, or restore the file from a backup.",
                    self.uri,
                ) from error
            raise StorageError(
                f"could not {action} {path} ({type(error).__name__}: {error}). "
                "Check the storage and its permissions, then try again.",
                self.uri,
            ) from error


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
        if self.closed:
            return
        self.closed = True
        with self._store._attempt("write", self.path), self._file:
            if self._store._is_local:
                self._file.flush()
                os.fsync(self._file.fileno())
                self._store._sync_folder(self.path)


def _is_absolute(path: str) -> bool:
    return path.startswith(("/", "file:/")) or "://" in path


def _entry(info: Mapping[str, Any]) -> Entry:
    modified = next(
        info[key] for key in ("mtime", "LastModified", "last_modified", "created") if info.get(key)
    )
    if not isinstance(modified, datetime):
        modified = datetime.fromtimestamp(modified, UTC)
    return Entry(info["name"].rpartition("/")[2], info["size"], modified)
