"""A cache entry: up to four arrays of integers, which are used where they lie in a memory-mapped file.

The file is a row of 64-byte lines, and then a checksum for each line. The first line has the arrays' lengths
and widths. A reader checks only the lines that it touches, so that taking a few values costs a few lines.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.signedinteger[Any]]

_LINE, _CHECKSUM = 64, 4
_CHUNK_LINES = 2**14
_FACTORS = np.frombuffer(hashlib.shake_128(b"dagster-lake").digest(8 * 17), "<u8") | np.uint64(1)


class DamagedEntryError(Exception):
    pass


def encoded(arrays: Sequence[Integers], seed: int) -> Iterator[bytes | memoryview]:
    """`seed` stands for the entry's name, so that no entry can pass for another."""
    header = np.zeros(_LINE // 8, np.int64)
    header[: 2 * len(arrays)] = [number for each in arrays for number in (len(each), each.itemsize)]
    checksums, done = [], 0
    for content in (np.ascontiguousarray(each).view(np.uint8) for each in (header, *arrays)):
        for start in range(0, len(content), _CHUNK_LINES * _LINE):
            part = content[start : start + _CHUNK_LINES * _LINE]
            part = np.pad(part, (0, -len(part) % _LINE))
            lines = part.view(np.uint32).reshape(-1, _LINE // 4)
            checksums.append(_checksums(lines, np.arange(done, done := done + len(lines)), seed))
            yield part.data
    yield np.concatenate(checksums).tobytes()


def decoded(content: Any, seed: int) -> list["CheckedArray"]:
    count, rest = divmod(len(content), _LINE + _CHECKSUM)
    if rest or not count:
        raise DamagedEntryError
    lines = _Lines(
        np.frombuffer(content, np.uint32, count * _LINE // 4).reshape(count, -1),
        np.frombuffer(content, np.uint32, count, count * _LINE),
        seed,
    )
    lines.check(np.zeros(1, np.int64))
    arrays, first = [], 1
    for length, width in np.frombuffer(content, np.int64, _LINE // 8).reshape(-1, 2).tolist():
        if width:
            arrays.append(
                CheckedArray(np.frombuffer(content, f"i{width}", length, first * _LINE), lines, first)
            )
            first += -(-length * width // _LINE)
    return arrays


@dataclass(frozen=True)
class _Lines:
    words: NDArray[np.uint32]
    checksums: NDArray[np.uint32]
    seed: int

    def check(self, numbers: Integers) -> None:
        for start in range(0, len(numbers), _CHUNK_LINES):
            part = numbers[start : start + _CHUNK_LINES]
            if (
                _checksums(self.words.take(part, axis=0), part, self.seed) != self.checksums.take(part)
            ).any():
                raise DamagedEntryError


@dataclass(frozen=True)
class CheckedArray:
    """Its methods raise DamagedEntryError."""

    unchecked: Integers
    _lines: _Lines
    _first_line: int

    def __len__(self) -> int:
        return len(self.unchecked)

    def take(self, positions: Integers) -> Integers:
        """Fastest if they are in order."""
        self._check(self._line_of(positions))
        return self.unchecked.take(positions)

    def check_ranges(self, starts: Integers, ends: Integers) -> None:
        is_filled = starts < ends
        self._check(_ranges(self._line_of(starts[is_filled]), self._line_of(ends[is_filled] - 1) + 1))

    def whole(self) -> Integers:
        self.check_ranges(np.zeros(1, np.int64), np.full(1, len(self)))
        return self.unchecked

    def places_of(self, values: Integers) -> Integers:
        """Where a sorted array has one of these, which are sorted too, and of its type."""
        starts, ends = (self.unchecked.searchsorted(values, side) for side in ("left", "right"))
        # A binary search that ends between two sound values is right, whatever it met on its way.
        self.check_ranges(np.maximum(starts - 1, 0), np.minimum(ends + 1, len(self)))
        return _ranges(starts, ends)

    def _line_of(self, positions: Integers) -> Integers:
        return positions.astype(np.int64) // (_LINE // self.unchecked.itemsize) + self._first_line

    def _check(self, lines: Integers) -> None:
        self._lines.check(lines[np.diff(lines, prepend=0) != 0])


def _ranges(starts: Integers, ends: Integers) -> Integers:
    """All numbers from each start up to its end."""
    lengths = np.maximum(ends - starts, 0)
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def _checksums(lines: NDArray[np.uint32], numbers: Integers, seed: int) -> NDArray[np.uint32]:
    """Multilinear hashing, which NumPy can do for many lines at once."""
    sums = lines @ _FACTORS[1:] + (numbers.astype(np.uint64) + np.uint64(seed)) * _FACTORS[0]
    return (sums >> np.uint64(32)).astype(np.uint32)
