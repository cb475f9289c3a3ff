"""Read the live rows of many slices. Polars' own reader takes the files that need no conversion."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.file_slice import PlainFile
from dagster_lake.storage import plain_reader
from dagster_lake.storage.bitmaps import all_but, as_numbers
from dagster_lake.storage.plain_reader import POSITION, batches, bytes_between, scan_plain
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.picking import selected_rows
from dagster_lake.table.scan.reader import Selection, fetch_masks, in_batches, read_blocks

SLICE = "_lake_slice"
"""A row's slice, as an index into a list that comes with the rows."""

_RUN_ROWS, _RUN_FILES = 32_000_000, 500
_BATCH_BYTES = 2**20


class _Span(NamedTuple):
    """Adjacent rows of a plain file."""

    number: int
    selection: Selection
    file: PlainFile
    start: int
    rows: int


def live_rows_among(
    selections: Sequence[Selection],
    schema: pa.Schema,
    hint: pl.Expr | None,
    *,
    with_positions: bool = False,
    meter: ReadMeter | None = None,
) -> Iterator[pl.DataFrame]:
    """In order. Rows that fail `hint`, a plain test, may be left out.

    `with_positions` adds the columns SLICE and POSITION.
    """
    is_large = sum(each.slice.rows or each.slice.size for each in selections) >= plain_reader.FEWEST_ROWS

    def parts() -> Iterator[_Span | Selection]:
        fetch_masks(each.slice for each in selections if each.positions)
        for number, each in enumerate(selections):
            labels, positions = {SLICE: pl.lit(number, pl.UInt32)} if with_positions else {}, each.positions
            if is_large and (spans := _spans(number, Selection(each.slice, None, labels), positions, schema)):
                yield from spans
            else:
                yield Selection(each.slice, positions and positions - each.slice.dead_positions(), labels)

    def alike(part: _Span | Selection) -> object:
        """Only whole files are scanned together."""
        if isinstance(part, Selection):
            return None
        return (
            part.file.stored_names,
            repr(part.file.constants),
            part.rows < part.file.rows and (part.number, part.start),
        )

    def frames() -> Iterator[pl.DataFrame]:
        for is_plain, group in groupby(parts(), alike):
            if not is_plain:
                others = (each for each in group if isinstance(each, Selection))
                yield from selected_rows(others, schema, with_positions=with_positions, meter=meter)
                continue
            spans = (each for each in group if isinstance(each, _Span))
            for run in batched_by_size(spans, lambda each: each.rows, _RUN_ROWS, max_items=_RUN_FILES):
                yield from _scanned(run, schema, hint, with_positions, meter or ReadMeter())
                rests = [(each.selection, each.file.rest) for each in run if each.file.rest]
                yield from read_blocks(rests, schema, with_positions=with_positions, meter=meter)

    return meter.timed(frames()) if meter else frames()


def _spans(number: int, whole: Selection, positions: BitMap | None, schema: pa.Schema) -> list[_Span]:
    """Empty unless Polars can read them, and they are long."""
    file_slice, fewest = whole.slice, plain_reader.FEWEST_ROWS // 10
    edges = BitMap() if positions is None else positions ^ positions.shift(1)
    rows = Selection(file_slice, positions).row_count
    # Arrow reads a few rows in less time than it takes to find out whether Polars can.
    if not rows or rows < fewest * max(1, len(edges) // 2) or (file := file_slice.plain_file(schema)) is None:
        return []
    if file_slice.rows not in (None, file.rows + sum(block.rows for block in file.rest)):
        return []
    if positions is None:
        return [_Span(number, whole, file, 0, file.rows)]
    if file.rest:
        return []
    ends = as_numbers(edges).reshape(-1, 2).tolist()
    return [_Span(number, whole, file, start, end - start) for start, end in ends]


def _scanned(
    run: Sequence[_Span], schema: pa.Schema, hint: pl.Expr | None, with_positions: bool, meter: ReadMeter
) -> Iterator[pl.DataFrame]:
    """Its rows are counted from the start of its first file."""
    first, starts = run[0].start, np.cumsum([0, *(each.start + each.rows for each in run)])
    masks = (as_numbers(each.selection.slice.dead_positions()) for each in run)
    dead = np.concatenate(
        [
            start + own[slice(*own.searchsorted([each.start, each.start + each.rows]))]
            for start, each, own in zip(starts, run, masks, strict=False)
        ]
    )
    is_live = all_but(dead, int(starts[-1]) if len(dead) else 0)
    is_numbered = with_positions or (hint is not None and bool(len(dead)))

    def count(rows: int, spans: Sequence[_Span]) -> None:
        size = sum(bytes_between(each.file, each.start, each.start + each.rows) for each in spans)
        meter.add(rows, size, (each.selection.slice.path for each in spans))

    rows, done, reached = scan_plain([each.file for each in run], schema, numbered=is_numbered), first, 0
    if run[0].rows < run[0].file.rows:
        rows = rows.slice(first, run[0].rows)
    if hint is not None:
        count(int(starts[-1]) - first - len(dead), run)
    frames = batches(rows if hint is None else rows.filter(hint), run[0].file.path)
    if with_positions or hint is not None:
        # The first goes at once, for a query that wants no more.
        frames = chain(
            islice(frames := filter(len, frames), not with_positions), in_batches(frames, _BATCH_BYTES)
        )
    for frame in frames:
        at = slice(done, done := done + frame.height)
        if len(dead):
            frame = frame.filter(is_live[frame[POSITION] if is_numbered else at])
        if hint is None:
            count(frame.height, run[reached : (reached := int(starts.searchsorted(done)))])
        if with_positions:
            owners = starts.searchsorted(numbers := frame[POSITION].to_numpy(), "right") - 1
            positions = {
                SLICE: np.array([each.number for each in run])[owners],
                POSITION: numbers - starts[owners],
            }
            frame = frame.with_columns(pl.Series(name, each, pl.UInt32) for name, each in positions.items())
        yield frame if with_positions or not is_numbered else frame.drop(POSITION)
