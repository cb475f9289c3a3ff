"""Read the live rows of many slices. Polars' own reader takes the files that need no conversion."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.file_slice import FileSlice, PlainFile
from dagster_lake.storage import plain_reader
from dagster_lake.storage.bitmaps import all_but, as_numbers
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.plain_reader import POSITION, batches, few_rows, scan_plain
from dagster_lake.table.scan.reader import RowMeter, Selection, in_batches, read_blocks, read_selections

SLICE = "_lake_slice"
"""A row's slice, as an index into a list that comes with the rows."""

_RUN_ROWS, _RUN_FILES = 32_000_000, 500
_BATCH_BYTES = 2**20

_Planned = tuple[int, FileSlice, PlainFile | None]


def live_rows(
    slices: Sequence[FileSlice],
    schema: pa.Schema,
    hint: pl.Expr | None,
    *,
    with_positions: bool = False,
    meter: RowMeter | None = None,
) -> Iterator[pl.DataFrame]:
    """In order. Rows that fail `hint`, a plain test, may be left out.

    `with_positions` adds the columns SLICE and POSITION.
    """
    is_large = sum(each.rows or each.size for each in slices) >= plain_reader.FEWEST_ROWS

    def plan(number: int) -> _Planned:
        file_slice = slices[number]
        # Arrow reads a small file in less time than it takes to find out whether Polars can.
        is_small = (file_slice.rows or file_slice.size) < plain_reader.FEWEST_ROWS // 10
        file = file_slice.plain_file(schema) if is_large and not is_small else None
        fits = file and file_slice.rows in (None, file.rows + sum(block.rows for block in file.rest))
        return number, file_slice, file if fits else None

    def labelled(run: Iterable[_Planned]) -> list[Selection]:
        return [
            Selection(each, None, {SLICE: pl.lit(at, pl.UInt32)} if with_positions else {})
            for at, each, _ in run
        ]

    if meter:
        meter.add(0)
    planned = map(plan, range(len(slices)))
    for is_plain, group in groupby(
        planned, lambda each: each[2] and (each[2].stored_names, repr(each[2].constants))
    ):
        if not is_plain:
            yield from read_selections(labelled(group), schema, with_positions=with_positions, meter=meter)
            continue
        for run in batched_by_size(group, _plain_rows, _RUN_ROWS, max_items=_RUN_FILES):
            yield from _scanned(run, schema, hint, with_positions, meter)
            rests = [
                (each, file.rest)
                for each, (_, _, file) in zip(labelled(run), run, strict=True)
                if file and file.rest
            ]
            yield from read_blocks(rests, schema, with_positions=with_positions, meter=meter)


def _plain_rows(planned: _Planned) -> int:
    _, _, file = planned
    assert file is not None
    return file.rows


def _scanned(
    run: Sequence[_Planned],
    schema: pa.Schema,
    hint: pl.Expr | None,
    with_positions: bool,
    meter: RowMeter | None,
) -> Iterator[pl.DataFrame]:
    files = [file for _, _, file in run if file]
    starts = np.cumsum([0, *(file.rows for file in files)])
    masks = (as_numbers(each.dead_positions()) for _, each, _ in run)
    dead = np.concatenate(
        [start + own[own < file.rows] for start, file, own in zip(starts, files, masks, strict=False)]
    )
    is_live = all_but(dead, int(starts[-1]) if len(dead) else 0)
    is_numbered = with_positions or (hint is not None and bool(len(dead)))

    rows, done = scan_plain(files, schema, numbered=is_numbered), 0
    if meter and hint is not None:
        meter.add(int(starts[-1]) - len(dead))
    frames = batches(rows if hint is None else rows.filter(hint), files[0].path)
    if with_positions or hint is not None:
        # The first goes at once, for a query that wants no more.
        frames = chain(
            islice(frames := filter(len, frames), not with_positions), in_batches(frames, _BATCH_BYTES)
        )
    for frame in frames:
        if len(dead):
            at = frame[POSITION] if is_numbered else slice(done, done := done + frame.height)
            frame = frame.filter(is_live[at])
        if meter and hint is None:
            meter.add(frame.height)
        if with_positions:
            owners = starts.searchsorted(numbers := frame[POSITION].to_numpy(), "right") - 1
            positions = {
                SLICE: np.array([number for number, _, _ in run])[owners],
                POSITION: numbers - starts[owners],
            }
            frame = frame.with_columns(pl.Series(name, each, pl.UInt32) for name, each in positions.items())
        yield frame if with_positions or not is_numbered else frame.drop(POSITION)


def selected_rows(
    selections: Iterable[Selection],
    schema: pa.Schema,
    *,
    with_positions: bool = False,
    meter: RowMeter | None = None,
) -> Iterator[pl.DataFrame]:
    """As `read_selections`, but faster for a few rows of large files."""

    def fetched(each: Selection) -> tuple[Selection, pl.DataFrame | None]:
        return each, few_rows(each.slice, schema, each.positions or BitMap())

    if meter:
        meter.add(0)
    for is_read, group in groupby(ordered_map(fetched, selections), lambda pair: pair[1] is not None):
        if not is_read:
            yield from read_selections(
                (each for each, _ in group), schema, with_positions=with_positions, meter=meter
            )
            continue
        for each, frame in group:
            assert frame is not None
            if meter:
                meter.add(frame.height)
            frame = frame if with_positions else frame.drop(POSITION)
            yield frame.with_columns(**each.labels) if each.labels else frame
