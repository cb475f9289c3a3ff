"""A local disk, where fsspec's writes are neither atomic nor durable."""

import io
import os
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from dagster_lake.storage.clients.generic import Client, Entry, Names
from dagster_lake.storage.parallel import ordered_map

TEMPORARY_FILE = r"\..+\.[0-9a-f]{32}\.tmp"
"""The name of what a killed `put` leaves."""


_SYNC_BYTES, _SYNC_THREADS = 16 * 2**20, 8


class _DurableFile(io.BufferedWriter):
    """Syncs on a thread while more is encoded, so that the last sync has little left to wait for."""

    def __init__(self, path: str) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self._unsynced = 0
        self._syncing: Future[None] | None = None

    def write(self, data: Any) -> int:
        self._unsynced += (count := super().write(data))
        if self._unsynced >= _SYNC_BYTES and (self._syncing is None or self._syncing.done()):
            self._await_sync()
            pool = ThreadPoolExecutor(1)
            self._unsynced, self._syncing = 0, pool.submit(os.fsync, self.fileno())
            pool.shutdown(wait=False)
        return count

    def sync(self) -> None:
        self._await_sync()
        self.flush()
        os.fsync(self.fileno())

    def _await_sync(self) -> None:
        """The system reports a failed write to one sync only, so none may go unheard."""
        if self._syncing:
            self._syncing.result()


class LocalClient(Client):
    io_concurrency = 0
    is_local = True

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        with open(path, "rb") as file:
            if start is None or end is None:
                return file.read()
            file.seek(start)
            return file.read(max(0, min(end, os.fstat(file.fileno()).st_size) - start))

    def entry(self, path: str) -> Entry:
        try:
            return _entry(os.path.basename(path), os.stat(path))
        except NotADirectoryError as error:
            raise FileNotFoundError(path) from error

    def listing(self, folder: str, wanted: Names) -> tuple[list[Entry], list[str]]:
        files, folders = [], []
        with os.scandir(folder) as found:
            for each in found:
                if each.is_dir():
                    folders.append(each.name)
                elif wanted.has(each.name):
                    with suppress(FileNotFoundError):  # It was deleted meanwhile.
                        files.append(_entry(each.name, each.stat()))
        return files, folders

    def names(self, folder: str, prefix: str) -> list[str]:
        """Far cheaper than a listing."""
        return [name for name in os.listdir(folder) if name.startswith(prefix)]

    def create(self, path: str) -> Any:
        for _ in range(3):  # An expiry may drop the folder while it is empty.
            with suppress(FileNotFoundError):
                return _DurableFile(path)
            with suppress(FileNotFoundError):
                _make_folder(os.path.dirname(path))
        return _DurableFile(path)

    def finish(self, file: Any, path: str) -> None:
        with file:
            file.sync()
        _sync_folder(path)

    def put_new(self, files: Iterable[tuple[str, bytes]]) -> None:
        """All are written before any is synced, so that the disk can take them together."""
        paths = []
        for path, data in files:
            with self.create(path) as file:
                file.write(data)
            paths.append(path)
        stripes = [paths[start::_SYNC_THREADS] for start in range(min(len(paths), _SYNC_THREADS))]
        for sync in (_sync_file, _sync_folder):
            list(ordered_map(list, (map(sync, each) for each in stripes), _SYNC_THREADS))

    def put(self, path: str, data: bytes) -> None:
        self._through_temporary_file(path, data, os.replace)

    def put_if_absent(self, path: str, data: bytes) -> None:
        self._through_temporary_file(path, data, os.link)

    def _delete_one(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(path)

    def delete_folder(self, path: str) -> None:
        self.fs.rm(path, recursive=True)

    def drop_empty_folder(self, path: str) -> bool:
        with suppress(OSError):
            os.rmdir(path)
            return True
        return False

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def check_bucket(self, path: str) -> None:
        return

    def _through_temporary_file(self, path: str, data: bytes, publish: Callable[[str, str], None]) -> None:
        folder, name = os.path.split(path)
        temporary = os.path.join(folder, f".{name[:200]}.{uuid.uuid4().hex}.tmp")
        try:
            with self.create(temporary) as file:
                file.write(data)
                file.sync()
            publish(temporary, path)
        finally:
            with suppress(FileNotFoundError):
                os.remove(temporary)
        _sync_folder(path)


def _make_folder(path: str) -> None:
    """A new folder's own entry must be durable too, or a power cut could lose it with its files."""
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        _sync_folder(path)


def _sync_file(path: str, flags: int = os.O_WRONLY) -> None:
    file = os.open(path, flags)
    try:
        os.fsync(file)
    finally:
        os.close(file)


def _sync_folder(path: str) -> None:
    if os.name == "posix":
        _sync_file(os.path.dirname(path), os.O_RDONLY)


def _entry(name: str, status: os.stat_result) -> Entry:
    return Entry(name, status.st_size, datetime.fromtimestamp(status.st_mtime, UTC))
