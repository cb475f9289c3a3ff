"""Rows that are used several times, or in pieces. They wait in memory, and beyond a limit on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import ceil
from threading import RLock
from typing import Self

import numpy as np
import polars as pl

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.schema import columns
from dagster_lake.table.frames.multiset import WEIGHT, consolidated
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.scan.reader import lazy_frame

MEMORY_BYTES = 256 * 2**20
"""Of all the spools of a process together."""
PIECE_BYTES = 48 * 2**20
"""Working on a piece takes several times as much."""

_PAGE_BYTES = 16 * 2**20
_MOST_HASHES = 24_000_000
_PIECE = "_lake_piece"


class Spool:
    _in_memory, _lock = 0, RLock()

    def __init__(
        self,
        schema: Mapping[str, pl.DataType],
        frames: Iterable[pl.DataFrame] = (),
        file: SpillFile | None = None,
    ) -> None:
        self.schema, self.height, self.size, self._held = dict(schema), 0, 0, 0
        self._parts: list[pl.DataFrame | int] = []
        self._file = file or SpillFile()
        for batch in batched_by_size(filter(len, frames), size_of, _PAGE_BYTES):
            self.add(pl.concat(map(self._own, batch)))

    @classmethod
    def of(cls, rows: pl.LazyFrame) -> Self:
        return cls(rows.collect_schema(), rows.collect_batches())

    def add(self, frame: pl.DataFrame) -> None:
        frame = self._own(frame)
        self.height, self.size = self.height + frame.height, self.size + (size := size_of(frame))
        with Spool._lock:
            if fits := Spool._in_memory + size <= MEMORY_BYTES:
                Spool._in_memory, self._held = Spool._in_memory + size, self._held + size
        if frame.height:
            pages = frame.iter_slices(ceil(frame.height * _PAGE_BYTES / max(size, 1)))
            self._parts += [frame] if fits else map(self._file.write, pages)

    def __del__(self) -> None:
        with self._lock:
            type(self)._in_memory -= self._held

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for part in self._parts[:]:
            yield self._file.read(part) if isinstance(part, int) else part

    def __bool__(self) -> bool:
        return bool(self.height)

    def whole(self) -> pl.DataFrame:
        return pl.concat(self) if self else pl.DataFrame(schema=self.schema)

    def lazy(self) -> pl.LazyFrame:
        return (
            self.whole().lazy() if self._held == self.size else lazy_frame("", self.schema, lambda *_: self)
        )

    def pieces(self) -> Iterator[pl.DataFrame]:
        """In order."""
        rows = ceil(self.height * PIECE_BYTES / max(self.size, 1))
        slices = (each for frame in self for each in frame.iter_slices(rows))
        return map(pl.concat, batched_by_size(slices, len, rows, strict=True))

    def distinct(self, names: Sequence[str]) -> pl.DataFrame:
        return self.lazy().select(columns(names)).unique().collect() if names else pl.DataFrame()

    def by_key(self, keys: Sequence[str]) -> Iterator["Spool"]:
        return (piece for [piece] in by_key([self], [keys]))

    def consolidated(self) -> "Spool":
        """Of weighted rows. If few have an equal, the others are not divided up, and stay in order."""
        names = [name for name in self.schema if not name.startswith(WEIGHT)]
        result, twins = Spool(self.schema), self
        if names and self.size > PIECE_BYTES and (has_twin := self._twin_test(names)):
            twins = Spool(self.schema)
            for frame in self:
                twins.add(frame.filter(found := has_twin(frame)))
                result.add(frame.filter(~found))
        for piece in twins.by_key(names):
            result.add(consolidated(piece.lazy()))
        return result

    def _twin_test(self, names: Sequence[str]) -> Callable[[pl.DataFrame], pl.Series] | None:
        """True at least for the rows that have an equal. None if those are many."""
        if self.height > _MOST_HASHES:
            return None
        hashes = np.concatenate([_hashes(frame, names).to_numpy() for frame in self])
        hashes.sort()
        repeated = hashes[1:][hashes[1:] == hashes[:-1]]
        if len(repeated) > self.height / 8:
            return None
        known = pl.Series(repeated).implode()
        return lambda frame: _hashes(frame, names).is_in(known)

    def net(self) -> "Spool":
        """Without the rows that cancel. It is left in order if none can."""
        signs = {is_added for frame in self for is_added in (frame[WEIGHT] > 0).unique()}
        return self.consolidated() if len(signs) > 1 else self

    def thinned(self) -> "Spool":
        """As `net`, if that is quick and could leave far fewer rows."""
        if self.size > PIECE_BYTES:
            return self
        removed = sum(int((frame[WEIGHT] < 0).sum()) for frame in self)
        return self.consolidated() if self.height < 4 * min(removed, self.height - removed) else self

    def _own(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame if frame.columns == list(self.schema) else frame.select(columns(self.schema))


def summed(
    frames: Iterable[pl.DataFrame],
    schema: Mapping[str, pl.DataType],
    add_up: Callable[[pl.LazyFrame], pl.DataFrame],
) -> Spool:
    """`add_up` gives consolidated rows. Over all the frames at once, Polars would keep most of theirs."""
    sums, batches = Spool(schema), 0
    for batch in batched_by_size(frames, size_of, 4 * PIECE_BYTES):
        sums.add(add_up(pl.concat(batch).lazy()))
        batches += 1
        batch.clear()
    return sums.consolidated() if batches > 1 else sums


def by_key(spools: Sequence[Spool], keys: Sequence[Sequence[str]]) -> Iterator[Sequence[Spool]]:
    """A piece of each spool at a time. Rows whose keys are equal come together, and keep their order."""
    count = ceil(sum(each.size for each in spools) / PIECE_BYTES)
    if count <= 1 or not keys[0]:
        yield from [spools] if any(spools) else []
        return
    file = SpillFile()
    sides = [
        by_hash(each.schema, each.pieces(), names, count, file)
        for each, names in zip(spools, keys, strict=True)
    ]
    for _ in range(count):
        if any(piece := [each.pop() for each in sides]):
            yield piece


def by_hash(
    schema: Mapping[str, pl.DataType],
    frames: Iterable[pl.DataFrame],
    keys: Sequence[str],
    count: int,
    file: SpillFile,
) -> list[Spool]:
    pieces = [Spool(schema, (), file) for _ in range(count)]
    for frame in frames:
        for number, part in split(frame, _hashes(frame, keys) % count) if count > 1 else [(0, frame)]:
            pieces[number].add(part)
    return pieces


def _hashes(rows: pl.DataFrame, keys: Sequence[str]) -> pl.Series:
    return rows.select(each.alias(str(at)) for at, each in enumerate(columns(keys))).hash_rows()


def split(rows: pl.DataFrame, numbers: pl.Series) -> Iterator[tuple[int, pl.DataFrame]]:
    parts = rows.with_columns(numbers.alias(_PIECE)).partition_by(_PIECE, as_dict=True, include_key=False)
    return ((number, part) for (number,), part in parts.items())


def size_of(rows: pl.DataFrame) -> int:
    """Polars leaves out the 16 bytes that point to each text."""
    return int(rows.estimated_size()) + 16 * rows.height * sum(
        each in (pl.String, pl.Binary) for each in rows.dtypes
    )
