"""Read a few rows of large files: from the cache, or else from just the pages that have them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.storage import plain_reader
from dagster_lake.storage.bitmaps import as_numbers
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_writer import ROW_GROUP_ROWS
from dagster_lake.storage.plain_reader import POSITION, few_rows, is_sparse
from dagster_lake.table.scan.cached_columns import CachedColumns, CachedFile
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.reader import Selection, read_selections


def selected_rows(
    selections: Iterable[Selection],
    schema: pa.Schema,
    *,
    with_positions: bool = False,
    meter: ReadMeter | None = None,
) -> Iterator[pl.DataFrame]:
    """As `read_selections`, but faster for a few rows of large files."""
    own, read = meter or ReadMeter(), partial(read_selections, with_positions=with_positions, meter=meter)

    def picked(each: Selection) -> tuple[Selection, Iterable[pl.DataFrame] | None]:
        return each, _from_cache(each, schema, own) or _from_pages(each, schema, own)

    def labelled(pairs: Iterable[tuple[Selection, Iterable[pl.DataFrame] | None]]) -> Iterator[pl.DataFrame]:
        for each, parts in pairs:
            for frame in (part if with_positions else part.drop(POSITION) for part in parts or ()):
                yield frame.with_columns(**each.labels) if each.labels else frame

    def frames() -> Iterator[pl.DataFrame]:
        for may_pick, run in groupby((each for each in selections if each.positions != BitMap()), _may_pick):
            pairs = ordered_map(picked, run) if may_pick else ((each, None) for each in run)
            for is_picked, group in groupby(pairs, lambda pair: pair[1] is not None):
                yield from labelled(group) if is_picked else read((each for each, _ in group), schema)  # noqa: B031

    return meter.timed(frames()) if meter else frames()


def _may_pick(selection: Selection) -> bool:
    """A local file is decoded faster than many of its rows are taken from the cache."""
    file_slice, positions = selection.slice, selection.positions
    are_few = positions is not None and is_sparse(file_slice, len(positions))
    if are_few and not file_slice.io_concurrency and (file_slice.rows or 0) >= plain_reader.FEWEST_ROWS:
        return True
    return (are_few or bool(file_slice.io_concurrency)) and CachedFile.of(file_slice) is not None


def _from_pages(selection: Selection, schema: pa.Schema, meter: ReadMeter) -> list[pl.DataFrame] | None:
    if (found := few_rows(selection.slice, schema, selection.positions or BitMap())) is None:
        return None
    rows, size = found
    meter.add(rows.height, size, [selection.slice.path])
    return [rows]


def _from_cache(selection: Selection, schema: pa.Schema, meter: ReadMeter) -> Iterator[pl.DataFrame] | None:
    """A scan takes what is there, and adds nothing."""
    file, positions = CachedFile.of(selection.slice), selection.positions
    if not file or not (columns := file.columns(schema, fills=positions is not None)):
        return None
    wanted = selection.slice.live_positions() if positions is None else positions
    frames = _taken(columns, replace(selection, labels={}), wanted, schema, meter)
    return chain(list(islice(frames, 1)), frames)  # The first, and mostly only, is taken on this thread.


def _taken(
    columns: CachedColumns, selection: Selection, positions: BitMap, schema: pa.Schema, meter: ReadMeter
) -> Iterator[pl.DataFrame]:
    numbers, done = as_numbers(positions), 0
    cached = numbers[: numbers.searchsorted(columns.rows)]
    while (
        len(part := cached[done : done + ROW_GROUP_ROWS])
        and (rows := columns.take(part.astype("i8"))) is not None
    ):
        done += len(part)
        meter.add(len(part), rows.nbytes, [selection.slice.path], is_cached=True)
        yield pl.DataFrame(rows).with_columns(pl.Series(POSITION, part))
    if done < len(numbers):
        rest = replace(selection, positions=positions[done:])
        yield from read_selections([rest], schema, with_positions=True, meter=meter)
