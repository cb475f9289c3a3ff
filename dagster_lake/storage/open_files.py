"""A file that is open for reading or for writing. In a bucket, a small one takes one request."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from dagster_lake.storage.location import TableLocation
from dagster_lake.storage.ranges import Range, RangeFile

WHOLE_BYTES = 2**20
"""A remote file of up to this size is fetched or sent in one request."""
_WHOLE_LOCAL_BYTES = 2**16


class Reader:
    def __init__(
        self,
        location: TableLocation,
        path: str,
        size: int | None,
        fetch: Callable[..., bytes],
        fetch_wanted: Callable[[int, int], bytes],
    ) -> None:
        """`fetch` gives a range of the file, or with no range all of it."""
        self._location, self._path, self._size = location, path, size
        self._fetch, self._fetch_wanted = fetch, fetch_wanted
        self._content: bytes | None = None

    def open(self, wanted: Iterable[Range] = ()) -> Any:
        """A file to seek in. Only what is read is fetched, and the `wanted` ranges at once."""
        location, path = self._location, self._path
        with location.attempt("read", path):
            if location.is_local and not (self._size and self._size <= _WHOLE_LOCAL_BYTES):
                return pa.OSFile(location.resolve(path))
            self._size = self._size or location.client.entry(location.resolve(path)).size
        if self._size > WHOLE_BYTES:
            return RangeFile(
                self._fetch, self._size, wanted, self._fetch_wanted, location.client.io_concurrency
            )
        self._content = self._content or self._fetch()
        return pa.BufferReader(self._content)


class Upload:
    """A file being written. It is durable once closed. A small one goes to a bucket in one piece."""

    def __init__(
        self, location: TableLocation, path: str, put_new: Callable[[Mapping[str, bytes]], None]
    ) -> None:
        self._location, self._put_new = location, put_new
        self.path = path
        self.size = 0
        self.closed = False
        self._start = bytearray()
        self._file = self._open() if location.is_local else None

    def write(self, data: bytes) -> int:
        self.size += (count := len(data))
        self._location.bytes_written += count
        if self.closed:
            return count
        if self._file is None and len(self._start) + count <= WHOLE_BYTES:
            self._start += data
            return count
        if self._file is None:
            data, self._start = bytes(self._start) + data, bytearray()
            self._file = self._open()
        with self._location.attempt("write", self.path):
            self._file.write(data)
        return count

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._file is None:
            self._put_new({self.path: bytes(self._start)})
            return
        with self._location.attempt("write", self.path):
            self._location.client.finish(self._file, self._location.resolve(self.path))

    def _open(self) -> Any:
        with self._location.attempt("write", self.path):
            return self._location.client.create(self._location.own(self.path))
