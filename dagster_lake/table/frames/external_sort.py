"""Sort a stream that may not fit in memory, through a temporary file."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.format import SortKey
from dagster_lake.table.frames.spill import SpillFile, packed_frame, unpacked_frame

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

    with SpillFile() as spill:
        firsts = list[pl.DataFrame]()
        for run, is_last in _runs(frame.with_columns(**named) for frame in frames):
            run = ordered(run)
            if is_last and not firsts:
                yield run.drop(by)
                return
            size = max(1, run.height // _PAGES_A_RUN)
            pages = pl.Series("page", [spill.write(page) for page in run.iter_slices(size)])
            firsts.append(run.select(by).gather_every(size).with_columns(pages))
            del run
        if not firsts:
            return
        # Pages are loaded by their first rows. All that sorts before the newest of those is then at hand.
        held: list[pl.DataFrame] = []
        loaded = 0
        for page, first in ordered(pl.concat(firsts)).select("page", _ARRIVAL).iter_rows():
            held.append(spill.read(page))
            if (loaded := loaded + int(held[-1].estimated_size())) >= MEMORY_BYTES // 2:
                rows = ordered(pl.concat(held))
                done = rows[_ARRIVAL].index_of(first) or 0
                # A copy, which keeps none of its parent's buffers alive.
                held, loaded = [unpacked_frame(packed_frame(rows.slice(done)))], 0
                yield rows.head(done).drop(by)
        yield ordered(pl.concat(held)).drop(by)


def _runs(frames: Iterable[pl.DataFrame]) -> Iterator[tuple[pl.DataFrame, bool]]:
    """Frames that each fill the memory, with whether one is sure to be the last."""

    def numbered() -> Iterator[pl.DataFrame]:
        count = 0
        for frame in filter(len, frames):
            yield frame.with_columns(pl.int_range(count, count := count + frame.height).alias(_ARRIVAL))

    for batch in batched_by_size(numbered(), pl.DataFrame.estimated_size, MEMORY_BYTES):
        yield pl.concat(batch, how="diagonal"), sum(map(pl.DataFrame.estimated_size, batch)) < MEMORY_BYTES
        batch.clear()  # Before the next one is read.
