"""Read chosen rows of large files: from the cache, or else from just the pages that have them."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.storage.bitmaps import as_numbers
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_writer import ROW_GROUP_ROWS
from dagster_lake.storage.plain_reader import POSITION, can_pick, is_sparse, picked_rows
from dagster_lake.table.scan.cached_columns import CachedFile
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.reader import Selection, in_batches, read_selections

_BATCH_BYTES = 8 * 2**20


def selected_rows(
    selections: Iterable[Selection],
    schema: pa.Schema,
    *,
    with_positions: bool = False,
    meter: ReadMeter | None = None,
) -> Iterator[pl.DataFrame]:
    """As `read_selections`, but faster for large files."""

    def begun(selection: Selection) -> Iterator[pl.DataFrame]:
        """The first frame, which is mostly the only one, is read on the caller's thread."""
        frames = (
            (frame if with_positions else frame.drop(POSITION)).with_columns(**selection.labels)
            for frame in _picked(selection, schema, meter or ReadMeter())
        )
        return chain(list(islice(frames, 1)), frames)

    def frames() -> Iterator[pl.DataFrame]:
        for may_pick, run in groupby((each for each in selections if each.positions != BitMap()), _may_pick):
            if may_pick:
                yield from chain.from_iterable(ordered_map(begun, run))
            else:
                yield from read_selections(run, schema, with_positions=with_positions, meter=meter)

    return meter.timed(frames()) if meter else frames()


def _may_pick(selection: Selection) -> bool:
    is_local = selection.positions is not None and can_pick(selection.slice)
    return is_local or _cached_file(selection) is not None


def _cached_file(selection: Selection) -> CachedFile | None:
    """A local file is decoded faster than many of its rows are taken from the cache."""
    file_slice = selection.slice
    is_faster = file_slice.io_concurrency or is_sparse(file_slice, selection.row_count)
    return CachedFile.of(file_slice) if is_faster else None


def _picked(selection: Selection, schema: pa.Schema, meter: ReadMeter) -> Iterator[pl.DataFrame]:
    """What one way cannot give is left to the next. A scan takes what the cache has, and adds nothing."""
    file_slice, positions, file = selection.slice, selection.positions, _cached_file(selection)
    if file and (columns := file.columns(schema, fills=positions is not None)):
        positions = file_slice.live_positions() if positions is None else positions
        while len(part := as_numbers(positions[:ROW_GROUP_ROWS] & BitMap(range(columns.rows)))):
            if (rows := columns.take(part.astype("i8"))) is None:
                break
            meter.add(len(part), rows.nbytes, [file_slice.path], is_cached=True)
            positions = positions - BitMap(range(part[-1] + 1))
            yield pl.DataFrame(rows).with_columns(pl.Series(POSITION, part))
    if positions and (found := picked_rows(file_slice, schema, positions)):
        meter.add(0, found[1], [file_slice.path])
        for frame in in_batches(found[0], _BATCH_BYTES):
            meter.add(frame.height)
            yield frame.rechunk()
    else:
        yield from read_selections(
            [Selection(file_slice, positions)], schema, with_positions=True, meter=meter
        )
