"""Reads, lists, writes and deletes a table's files. All IO goes through here."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import numpy as np

from dagster_lake.model.errors import (
    MissingFileError,
    NoListingError,
    StorageError,
    UnsupportedError,
)
from dagster_lake.model.format import STAGING_FOLDER
from dagster_lake.storage.cache.folder import Cache
from dagster_lake.storage.cache.memory import MEMORY, Piece
from dagster_lake.storage.clients.generic import Client
from dagster_lake.storage.clients.generic import Entry as Entry
from dagster_lake.storage.clients.generic import Names as Names
from dagster_lake.storage.clients.local import LocalClient
from dagster_lake.storage.clients.paths import is_absolute
from dagster_lake.storage.location import Location, TableLocation
from dagster_lake.storage.open_files import WHOLE_BYTES, Reader, Upload
from dagster_lake.storage.parallel import ordered_map

CACHE_OPTION = "_lake_cache"
"""Under this name a cache travels with the storage options, to each store that is made with them."""
READ_ONLY_OPTION = "_lake_read_only"

NAMED_ONCE = "named once"
"""The content id of a file whose name no other is ever given."""

_UNIQUE_NAME = re.compile(r"([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*|^_lake/(state|keys)/[^/]+)$")
_PROBE = "_lake/probe"
_UNSENT_BYTES = 8 * 2**20
_LISTED_A_FILE = 20
"""Listing so many files costs about as much as asking for one."""

_Result = TypeVar("_Result")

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


class Store(TableLocation):
    def __init__(
        self, uri: Location, storage_options: Mapping[str, Any] | None = None, client: Client | None = None
    ) -> None:
        storage_options = dict(storage_options or {})
        self.cache: Cache | None = storage_options.pop(CACHE_OPTION, None)
        super().__init__(
            uri, storage_options, client, is_read_only=storage_options.pop(READ_ONLY_OPTION, False)
        )
        self._tags: dict[str, str | None] = {}
        """Of the remote files that it has listed or written."""
        self._unsent: dict[str, bytes] = {}
        """Small staged files, which only their writer reads."""
        self._unsent_room = _UNSENT_BYTES
        self._sizes: dict[str, int] = {}
        """Of the files that it has put in `_lake`."""

    def __getstate__(self) -> dict[str, Any]:
        """What a worker stages, another process reads."""
        return vars(self) | {"_tags": {}, "_unsent": dict(self._unsent), "_unsent_room": 0}

    @property
    def lists_in_order(self) -> bool:
        return self.client.lists_in_order(self.root)

    @property
    def io_concurrency(self) -> int:
        return self.client.io_concurrency

    def together(self, *requests: Callable[[], _Result]) -> Sequence[_Result]:
        """Make requests that do not depend on each other. All have ended by the time that one raises."""
        return list(ordered_map(lambda request: request(), requests, self.io_concurrency))

    def hint(self, name: str) -> Any:
        """What this process last noted about the folder, if it is remote. It may be out of date."""
        return MEMORY.hint((self.client.identity, self.root, name))

    def set_hint(self, name: str, value: Any) -> None:
        if not self.is_local:
            MEMORY.set_hint((self.client.identity, self.root, name), value)

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self.attempt("read", path):
            return self.client.read(self.resolve(path), start, end)

    def read_immutable(
        self, path: str, start: int | None = None, end: int | None = None, *, content_id: str | None = None
    ) -> bytes:
        """For a file that never changes, or that was just listed. Memory or the cache may have it."""
        if (unsent := self._unsent.get(path)) is not None:
            return unsent[start:end]
        if self.is_local or (content_id := content_id or self._known_id(path)) is None:
            return self.read(path, start, end)
        piece = Piece(content_id, start, end)
        return MEMORY.read(self._file(path), piece, partial(self._read_through_cache, path, piece))

    def _read_through_cache(self, path: str, piece: Piece) -> bytes:
        if not self.cache:
            return self.read(path, piece.start, piece.end)
        url, name = self.url_of(path), f"bytes {piece.content_id} {piece.start} {piece.end}"
        if (content := self.cache.get_bytes(url, name)) is None:
            content = self.read(path, piece.start, piece.end)
            self.cache.put(url, name, [np.frombuffer(content, np.int8)])
        return content

    def _read_columns(self, path: str, start: int, end: int) -> bytes:
        """The cache keeps columns decoded, and large ones would push all else out of memory."""
        if end - start > WHOLE_BYTES or (content_id := self._known_id(path)) is None:
            return self.read(path, start, end)
        return MEMORY.read(
            self._file(path), Piece(content_id, start, end), partial(self.read, path, start, end)
        )

    def content_id(self, path: str) -> str:
        """It differs between the files that have had this path."""
        if self.is_local or (known := self._known_id(path)) is None:
            with self.attempt("read", path):
                return repr(self.client.entry(self.resolve(path)))
        return known

    def _known_id(self, path: str) -> str | None:
        """Without a request."""
        return self._tags.get(path, NAMED_ONCE if _UNIQUE_NAME.search(path) else None)

    def _file(self, path: str) -> tuple[Any, str]:
        """With the client, so that what one key has read is not shown to another."""
        return self.client.identity, self.resolve(path)

    def read_if_any(self, path: str) -> bytes | None:
        with suppress(MissingFileError):
            return self.read(path)
        return None

    def reader(self, path: str, size: int | None = None) -> Reader:
        """For a file that never changes. Its `size`, if known, saves a request."""
        return Reader(self, path, size, partial(self.read_immutable, path), partial(self._read_columns, path))

    def exists(self, path: str) -> bool:
        return path in self._unsent or self.entry(path) is not None

    def existing(self, paths: Iterable[str]) -> Sequence[str]:
        """Those that exist now. A remote folder that has several of them is listed."""
        paths, folders = list(paths), defaultdict[str, list[str]](list)
        for path in () if self.is_local else paths:
            if path not in self._unsent and not is_absolute(path):
                folders[path.rpartition("/")[0]].append(path)

        def listed(folder: str) -> dict[str, bool]:
            names = {path.rpartition("/")[2]: path for path in folders[folder]}
            enough = _LISTED_A_FILE * len(names)
            try:
                found = self.list(
                    folder, Names(after=min(names)[:-1], before=f"{max(names)} ", enough=enough)
                )
            except NoListingError:
                return {}
            there, last = (
                {each.name for each in found},
                found[-1].name if len(found) == enough else max(names),
            )
            return {path: name in there for name, path in names.items() if name <= last}

        crowded = [folder for folder, own in folders.items() if len(own) > 2]
        known = dict(
            pair for each in ordered_map(listed, crowded, self.io_concurrency) for pair in each.items()
        )
        rest = [path for path in paths if path not in known]
        known |= zip(rest, ordered_map(self.exists, rest, self.io_concurrency), strict=True)
        return [path for path in paths if known[path]]

    def entry(self, path: str) -> Entry | None:
        with suppress(MissingFileError), self.attempt("look for", path):
            return self.client.entry(self.resolve(path))
        return None

    def sizes(self, paths: Iterable[str]) -> dict[str, int]:
        """Of those that exist."""

        def size(path: str) -> int | None:
            return self._sizes.get(path) or (entry.size if (entry := self.entry(path)) else None)

        found = zip(paths := list(paths), ordered_map(size, paths, self.io_concurrency), strict=True)
        return {path: each for path, each in found if each is not None}

    def entry_of_written(self, path: str, size: int) -> Entry | None:
        """Of a file that it has just put. If the reply told enough, it makes no request."""
        if tag := self._tags.get(path):
            return Entry(path.rpartition("/")[2], size, datetime.now(UTC), tag)
        return self.entry(path)

    def has_folder(self) -> bool:
        """Whether its own folder exists. In a bucket it does while it holds anything."""
        return os.path.isdir(self.root) if self.is_local else bool(self.names(""))

    def walk(self, enters: Callable[[Folder, str], bool]) -> Iterator[Folder]:
        """Every folder that `enters` lets in by its parent and name. Unlike fsspec's, it hides no failure."""
        level = [""]
        while level:
            found = list(ordered_map(self._folder, level, self.io_concurrency))
            yield from found
            level = [each.child(name) for each in found for name in each.folders if enters(each, name)]

    def list(self, folder: str, wanted: Names | None = None) -> list[Entry]:
        """The files directly in a folder, now, by name. A folder that does not exist has none."""
        return sorted(self._folder(folder, wanted).files, key=lambda entry: entry.name)

    def names(self, folder: str, wanted: Names | None = None) -> Sequence[str]:
        """Of files, and unless only some are wanted, of folders. On a disk it is cheaper than `list`."""
        names: Sequence[str] = []
        if isinstance(self.client, LocalClient) and self.is_local:
            with suppress(MissingFileError), self.attempt("list", folder):
                names = self.client.names(self.resolve(folder), wanted.prefix if wanted else "")
        else:
            found = self._folder(folder, wanted)
            names = [*(each.name for each in found.files), *(() if wanted else found.folders)]
        return [name for name in names if wanted.has(name)] if wanted else names

    def names_if_listable(self, folder: str, wanted: Names | None = None) -> Sequence[str]:
        """For files that we keep only where they can be listed."""
        with suppress(NoListingError):
            return self.names(folder, wanted)
        return []

    def can_list(self) -> bool:
        """It costs a request."""
        with suppress(NoListingError):
            self._folder("_lake", Names(enough=1))
            return True
        return False

    def create(self, path: str) -> Upload:
        """Start a file under a name that nobody else uses."""
        return Upload(self, path, self._put_new)

    def put_new(self, files: Mapping[str, bytes]) -> None:
        """As `create`, for many small files."""
        self._put_new(files)
        self.bytes_written += sum(map(len, files.values()))

    def _put_new(self, files: Mapping[str, bytes]) -> None:
        is_staged = not self.is_local and all(path.startswith(STAGING_FOLDER) for path in files)
        if is_staged and sum(map(len, [*files.values(), *self._unsent.values()])) <= self._unsent_room:
            self._unsent.update(files)
            return
        with self.attempt("write", f"{next(iter(files))}{', or a file beside it' * (len(files) > 1)}"):
            self.client.put_new((self.own(path), data) for path, data in files.items())
        for path, data in files.items():
            self._wrote(path, data, None)

    def put(self, path: str, data: bytes, *, content_id: str | None = None) -> None:
        """Write or replace a file. Readers see all of it or none."""
        with self.attempt("write", path):
            tag = self.client.put(self.own(path), data)
        self._wrote(path, data, content_id or tag)
        if path.startswith("_lake/"):
            self._sizes[path] = len(data)

    def _wrote(self, path: str, data: bytes, tag: str | None) -> None:
        if not self.is_local:
            self._forget(path)
            if tag and not _UNIQUE_NAME.search(path):
                self._tags[path] = tag
            if content_id := self._known_id(path):
                MEMORY.keep(self._file(path), Piece(content_id), data)

    def _forget(self, path: str) -> None:
        self._tags.pop(path, None)
        MEMORY.forget(self._file(path))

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
        bucket = self.client.identity, self.root.partition("/")[0]
        if self.client.is_local or bucket in _exclusive_buckets:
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
            with self.attempt("find", "its bucket"):
                self.client.check_bucket(self.root)
        except MissingFileError:
            name = self.root.partition("/")[0]
            raise StorageError(
                f"there is no bucket {name!r}. Check the name, or create it.", self.uri
            ) from None

    def delete(self, paths: Iterable[str]) -> None:
        """A bucket deletes them in any order, many in one request. A table bucket does so later, unasked."""
        stored = [path for path in paths if self._unsent.pop(path, None) is None]
        for path in stored:
            self.own(path)
            self._forget(path)
            self._sizes.pop(path, None)
            if self.cache:
                self.cache.forget(self.url_of(path))
        if stored:
            with (
                suppress(MissingFileError, NoListingError),
                self.attempt("delete", f"{stored[0]}{', or a file with it' * (len(stored) > 1)}"),
            ):
                self.client.delete(list(map(self.resolve, stored)))

    def delete_folder(self, path: str) -> None:
        with suppress(MissingFileError, NoListingError), self.attempt("delete", path):
            self.client.delete_folder(self.own(path))

    def purge(self, paths: Sequence[str], *, dry_run: bool = False) -> Sequence[str]:
        """Delete those of the files that exist, and name them."""
        present = self.existing(paths)
        if not dry_run:
            self.delete(present)
        return present

    def drop_emptied_folders(self, deleted: Iterable[str]) -> None:
        for folder in {os.path.dirname(path) for path in deleted if not is_absolute(path)}:
            while (
                folder and not folder.startswith("_lake") and self.client.drop_empty_folder(self.own(folder))
            ):
                folder = os.path.dirname(folder)

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        with self.attempt("write", path), suppress(FileExistsError):
            self._wrote(path, data, self.client.put_if_absent(self.own(path), data))
            return True
        return False

    def _folder(self, path: str, wanted: Names | None = None) -> Folder:
        place, files, folders = self.resolve(path).rstrip("/"), list[Entry](), list[str]()
        with suppress(MissingFileError), self.attempt("list", path or "its folder"):
            files, folders = self.client.listing(place, wanted or Names())
        found = Folder(path, files, folders, bool(path) and self.client.is_link(place))
        if not self.is_local:
            self._tags.update({found.child(each.name): each.tag for each in files})
        return found
