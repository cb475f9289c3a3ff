"""Read the live rows of many slices. Polars' own reader takes the files that need no conversion.

It is about twice as fast as Arrow's, skips row groups, and checks no page's checksum. So rewrites avoid it.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import polars as pl
import pyarrow as pa
from polars.exceptions import PanicException, PolarsError

from dagster_lake.model.errors import DamagedTableError, MissingFileError
from dagster_lake.model.expressions import is_plain_test
from dagster_lake.model.schema import polars_schema
from dagster_lake.model.slice import PlainFile, Slice
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.table.reading import POSITION, RowMeter, Selection, read_blocks, read_selections

SLICE = "_lake_slice"
"""A row's slice, as an index into a list that comes with the rows."""
FEWEST_ROWS = 100_000
"""For fewer, starting Polars' reader takes longer than it saves."""

_RUN_ROWS, _RUN_FILES = 32_000_000, 500

_Planned = tuple[int, Slice, PlainFile | None]


def live_rows(
    slices: Sequence[Slice],
    schema: pa.Schema,
    hint: pl.Expr | None,
    *,
    placed: bool = False,
    meter: RowMeter | None = None,
) -> Iterator[pl.DataFrame]:
    """In order. Rows that fail `hint` may be left out. With `placed`, each has its SLICE and POSITION."""
    is_large = sum(piece.rows or piece.size for piece in slices) >= FEWEST_ROWS

    def plan(number: int) -> _Planned:
        piece = slices[number]
        file = piece.plain_file(schema) if is_large else None
        fits = file and piece.rows in (None, file.rows + sum(block.rows for block in file.rest))
        return number, piece, file if fits else None

    if meter:
        meter.add(0)
    if hint is not None and not (is_large and is_plain_test(hint, polars_schema(schema))):
        hint = None
    planned = (ordered_map if is_large else map)(plan, range(len(slices)))
    for _, group in groupby(
        planned, lambda each: each[2] and (each[2].stored_names, repr(each[2].constants))
    ):
        for run in _runs(group):
            labelled = [
                Selection(piece, None, {SLICE: pl.lit(at, pl.UInt32)} if placed else {})
                for at, piece, _ in run
            ]
            if run[0][2] is None:
                yield from read_selections(labelled, schema, with_positions=placed, meter=meter)
                continue
            yield from _scanned(run, schema, hint, placed, meter)
            rests = [
                (each, file.rest)
                for each, (_, _, file) in zip(labelled, run, strict=True)
                if file and file.rest
            ]
            yield from read_blocks(rests, schema, with_positions=placed, meter=meter)


def _runs(planned: Iterator[_Planned]) -> Iterator[list[_Planned]]:
    run, rows = list[_Planned](), 0
    for each in planned:
        run.append(each)
        if (file := each[2]) and ((rows := rows + file.rows) >= _RUN_ROWS or len(run) >= _RUN_FILES):
            yield run
            run, rows = [], 0
    yield from [run] if run else []


def _scanned(
    run: Sequence[_Planned], schema: pa.Schema, hint: pl.Expr | None, placed: bool, meter: RowMeter | None
) -> Iterator[pl.DataFrame]:
    files = [file for _, _, file in run if file]
    starts, kinds, first = np.cumsum([0, *(file.rows for file in files)]), polars_schema(schema), files[0]
    masks = ordered_map(lambda each: np.frombuffer(each[1].dead_positions().to_array(), np.uint32), run)
    dead = np.concatenate(
        [start + own[own < file.rows] for start, file, own in zip(starts, files, masks, strict=False)]
    )
    is_live = np.ones(starts[-1] if len(dead) else 0, np.bool_)
    is_live[dead] = False
    is_numbered = placed or (hint is not None and bool(len(dead)))

    rows = pl.scan_parquet(
        [file.path for file in files],
        schema={stored: kinds[name] for name, stored in first.stored_names.items()},
        extra_columns="ignore",
        glob=False,
        hive_partitioning=False,
        row_index_name=POSITION if is_numbered else None,
    )
    constants = {
        name: pl.lit(pl.Series(pa.repeat(value, 1))).first() for name, value in first.constants.items()
    }
    wanted = (constants.get(name, pl.col(first.stored_names.get(name, name))).alias(name) for name in kinds)
    rows, done = rows.select(*wanted, *[POSITION] * is_numbered), 0
    if meter and hint is not None:
        meter.add(int(starts[-1]) - len(dead))
    for frame in _batches(rows if hint is None else rows.filter(hint), first.path):
        if len(dead):
            at = frame[POSITION].to_numpy() if is_numbered else slice(done, done := done + frame.height)
            frame = frame.filter(pl.Series(is_live[at]))
        if meter and hint is None:
            meter.add(frame.height)
        if placed:
            owners = starts.searchsorted(numbers := frame[POSITION].to_numpy(), "right") - 1
            places = {
                SLICE: np.array([number for number, _, _ in run])[owners],
                POSITION: numbers - starts[owners],
            }
            frame = frame.with_columns(pl.Series(name, each, pl.UInt32) for name, each in places.items())
        yield frame if placed or not is_numbered else frame.drop(POSITION)


def _batches(rows: pl.LazyFrame, path: str) -> Iterator[pl.DataFrame]:
    try:
        yield from rows.collect_batches()
    except FileNotFoundError as error:
        raise MissingFileError(
            f"a file was expired or deleted while it was read ({error}). Read a newer version."
        ) from error
    except (PolarsError, PanicException, OSError) as error:
        raise DamagedTableError(
            f"{path}, or a file read with it, cannot be read as Parquet ({error}). Restore it from a backup."
        ) from error
