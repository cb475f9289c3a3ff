"""Rows that are read once and used several times. They wait in memory, and beyond a limit on disk."""

from collections.abc import Iterable, Iterator, Mapping
from threading import Lock

import polars as pl

from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.scan.reader import in_batches, lazy_frame

_MEMORY_BYTES = 256 * 2**20


class Spool:
    def __init__(self, frames: Iterable[pl.DataFrame]) -> None:
        self.height, size = 0, 0
        self._held: list[pl.DataFrame] = []
        self._file, self._pages, self._lock = SpillFile(), list[int](), Lock()
        for frame in in_batches(frames):
            self.height, size = self.height + frame.height, size + int(frame.estimated_size())
            if size <= _MEMORY_BYTES:
                self._held.append(frame)
            else:
                self._pages.append(self._file.write(frame))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        yield from self._held
        for page in self._pages:
            with self._lock:
                frame = self._file.read(page)
            yield frame

    def lazy(self, schema: Mapping[str, pl.DataType]) -> pl.LazyFrame:
        if self._pages:
            return lazy_frame("", schema, lambda *_: iter(self))
        return pl.concat([pl.DataFrame(schema=dict(schema)), *self._held]).lazy()


def spooled(rows: pl.LazyFrame) -> pl.LazyFrame:
    return Spool(rows.collect_batches()).lazy(rows.collect_schema())
