"""Sort a stream that may not fit in memory, through a temporary file."""

import io
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import IO

import polars as pl

from dagster_lake.model.errors import StorageError
from dagster_lake.model.format import SortKey

MEMORY_BYTES = 128 * 2**20
_PAGES_A_RUN = 256
"""The merge holds up to one page of each run."""
_ARRIVAL = "_lake_arrival"


def sorted_frames(frames: Iterable[pl.DataFrame], keys: Sequence[SortKey]) -> Iterator[pl.DataFrame]:
    """Equal rows keep their order."""
    named = {f"_lake_sort_{at}": key.value for at, key in enumerate(keys)}
    by = [*named, _ARRIVAL]

    def ordered(rows: pl.DataFrame) -> pl.DataFrame:
        descending, nulls_last = (
            [*(getattr(key, flag) for key in keys), False] for flag in SortKey._fields[1:]
        )
        return rows.sort(by, descending=descending, nulls_last=nulls_last)

    with ExitStack() as stack:
        spill, firsts = None, []
        for run, is_last in _runs(frame.with_columns(**named) for frame in frames):
            run = ordered(run)
            if is_last and spill is None:
                yield run.drop(by)
                return
            spill = spill or _Spill(stack)
            size = max(1, run.height // _PAGES_A_RUN)
            pages = pl.Series("page", [spill.write(page) for page in run.iter_slices(size)])
            firsts.append(run.select(by).gather_every(size).with_columns(pages))
            del run
        if spill is None:
            return
        # Pages are loaded by their first rows. All that sorts before the newest of those is then at hand.
        held: list[pl.DataFrame] = []
        loaded = 0
        for page, first in ordered(pl.concat(firsts)).select("page", _ARRIVAL).iter_rows():
            held.append(spill.read(page))
            if (loaded := loaded + int(held[-1].estimated_size())) >= MEMORY_BYTES // 2:
                rows = ordered(pl.concat(held))
                done = rows[_ARRIVAL].index_of(first) or 0
                held, loaded = [_detached(rows.slice(done))], 0
                yield rows.head(done).drop(by)
        yield ordered(pl.concat(held)).drop(by)


def _runs(frames: Iterable[pl.DataFrame]) -> Iterator[tuple[pl.DataFrame, bool]]:
    waiting: list[pl.DataFrame] = []
    size = count = 0
    for frame in chain(frames, [None]):
        if waiting and (frame is None or size >= MEMORY_BYTES):
            run, waiting, size = pl.concat(waiting, how="diagonal"), [], 0
            yield run, frame is None
            del run
        if frame is not None and frame.height:
            waiting.append(frame.with_columns(pl.int_range(count, count + frame.height).alias(_ARRIVAL)))
            size, count = size + int(frame.estimated_size()), count + frame.height


def _serialized(rows: pl.DataFrame) -> bytes:
    content = io.BytesIO()
    # The oldest layout, since a slice of string views would take all its parent's text along.
    rows.write_ipc_stream(content, compression="lz4", compat_level=pl.CompatLevel.oldest())
    return content.getvalue()


def _detached(rows: pl.DataFrame) -> pl.DataFrame:
    """A copy that keeps none of its parent's buffers alive."""
    return pl.read_ipc_stream(_serialized(rows))


class _Spill:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._file: IO[bytes] | None = None
        self._ends = [0]

    def write(self, rows: pl.DataFrame) -> int:
        content = _serialized(rows)
        try:
            self._file = self._file or self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"its rows could not be sorted in {tempfile.gettempdir()} ({error}). "
                "Set TMPDIR to a disk with room for them, or give `max_bytes`."
            ) from error
        self._ends.append(self._ends[-1] + len(content))
        return len(self._ends) - 2

    def read(self, page: int) -> pl.DataFrame:
        assert self._file is not None
        self._file.seek(self._ends[page])
        return pl.read_ipc_stream(self._file.read(self._ends[page + 1] - self._ends[page]))
