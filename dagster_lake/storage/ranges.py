"""Read parts of a remote file, with few requests and several at once."""

import io
from collections.abc import Callable, Iterable

from dagster_lake.storage.parallel import ordered_map

Range = tuple[int, int]
_Fetch = Callable[[int, int], bytes]

_GAP_BYTES = 2**20
"""Fetching this much in vain takes about as long as another request."""
_REQUEST_BYTES = 16 * 2**20


class RangeFile(io.RawIOBase):
    def __init__(
        self, fetch: _Fetch, size: int, wanted: Iterable[Range], fetch_wanted: _Fetch, io_concurrency: int
    ) -> None:
        self._fetch, self._size, self._at = fetch, size, 0
        ranges = _joined(wanted)
        contents = ordered_map(lambda each: fetch_wanted(*each), ranges, io_concurrency)
        self._held = [(start, content) for (start, _), content in zip(ranges, contents, strict=True)]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, end = self._at, self._size if size < 0 else min(self._size, self._at + size)
        self._at = max(start, end)
        for first, content in self._held:
            if first <= start and end <= first + len(content):
                return content[start - first : end - first]
        return self._fetch(start, end) if start < end else b""


def _joined(ranges: Iterable[Range]) -> list[Range]:
    joined: list[Range] = []
    for start, end in sorted(ranges):
        if joined and start - joined[-1][1] <= _GAP_BYTES and end - joined[-1][0] <= _REQUEST_BYTES:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return joined
