"""A file that says where rows with some 32-bit hashes are, by one small read for each.

It has a length and a checksum; a header that names the files; a start and a checksum for each page; then the
entries in order, each a hash above the row's number among all rows of the files.
"""

import struct
import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from dagster_lake.model.errors import DamagedTableError
from dagster_lake.model.stored import StoredRecord
from dagster_lake.storage.store import Store

Numbers = npt.NDArray[np.uint64]

_PREFIX = struct.Struct("<III")
_PAGE_ENTRIES = 512
_LOW = np.uint64(2**32 - 1)


class _Header(StoredRecord):
    rows: dict[str, int]
    """By path, in order."""
    page_bits: int


def write_segment(store: Store, path: str, rows: dict[str, int], hashes: Sequence[Numbers]) -> None:
    """`hashes` are of all those rows, in order. Their upper halves are kept."""
    entries = np.concatenate([np.empty(0, "<u8"), *hashes])
    entries &= ~_LOW
    entries |= np.arange(len(entries), dtype=np.uint32)
    entries.sort()
    bits = max(1, (len(entries) // _PAGE_ENTRIES).bit_length())
    firsts = np.arange(2**bits, dtype=np.uint64) << np.uint64(64 - bits)
    starts = np.append(entries.searchsorted(firsts), len(entries))
    sums = [zlib.crc32(entries[start:end].data) for start, end in pairwise(starts.tolist())]
    header = _Header(rows=rows, page_bits=bits).model_dump_json().encode()
    front = header + np.concatenate([starts, sums]).astype("<u4").tobytes()
    store.put(path, b"".join([_PREFIX.pack(len(front), len(header), zlib.crc32(front)), front, entries.data]))


class Segment:
    def __init__(self, store: Store, path: str, size: int) -> None:
        self.path, self._reader = path, store.reader(path, size)
        with self._reader.open() as file:
            length, header_length, checksum = _PREFIX.unpack(
                file.read(_PREFIX.size).ljust(_PREFIX.size, b"?")
            )
            front = self._checked(file.read(min(length, size)), checksum)
        header = _Header.parse(front[:header_length], path)
        self.rows, self._bits, self._offset = header.rows, header.page_bits, _PREFIX.size + length
        self._starts, self._sums = np.split(np.frombuffer(front[header_length:], "<u4"), [2**self._bits + 1])

    def find(self, hashes: Numbers) -> dict[str, Numbers]:
        """The positions in each file that may have one of them."""
        pages = np.unique(hashes >> np.uint64(64 - self._bits))
        starts, ends = (self._offset + 8 * self._starts[each].astype(np.int64) for each in (pages, pages + 1))
        ranges, content = list(zip(starts.tolist(), ends.tolist(), strict=True)), []
        with self._reader.open(ranges) as file:
            for (start, end), checksum in zip(ranges, self._sums[pages].tolist(), strict=True):
                file.seek(start)
                content.append(self._checked(file.read(end - start), checksum))
        entries = np.frombuffer(b"".join(content), "<u8")
        numbers = np.sort(entries[np.isin(entries & ~_LOW, hashes & ~_LOW)] & _LOW)
        firsts = np.cumsum([0, *self.rows.values()], dtype=np.uint64)
        parts = np.split(numbers, numbers.searchsorted(firsts[1:]))
        return {path: part - first for path, part, first in zip(self.rows, parts, firsts, strict=False)}

    def _checked(self, content: bytes, checksum: int) -> bytes:
        if zlib.crc32(content) != checksum:
            raise DamagedTableError(f"the key index {self.path} is damaged. Delete it.")
        return content
