"""Count what a step reads of an input."""

from collections.abc import Iterable, Iterator
from threading import Lock

import polars as pl

from dagster_lake.model.stopwatch import Stopwatch


class ReadMeter:
    def __init__(self, stopwatch: Stopwatch | None = None) -> None:
        self.rows = self.cached_rows = self.bytes = 0
        """The rows and bytes include those that came from the cache."""
        self.paths: set[str] = set()
        self.was_used = False
        self._stopwatch, self._lock = stopwatch or Stopwatch(), Lock()

    def add(self, rows: int, size: int = 0, paths: Iterable[str] = (), *, is_cached: bool = False) -> None:
        with self._lock:
            self.rows += rows
            self.cached_rows += rows * is_cached
            self.bytes += size
            self.paths.update(paths)
            self.was_used = True

    def timed(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """The time that they take to come counts as reading, and not the time that their user takes."""
        self.was_used, remaining = True, iter(frames)
        while True:
            with self._stopwatch.phase("reading"):
                frame = next(remaining, None)
            if frame is None:
                return
            yield frame

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ReadMeter, ()
