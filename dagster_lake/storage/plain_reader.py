"""Polars' own reader, for local files that need no conversion.

It is about twice as fast as Arrow's, skips row groups, and checks no page's checksum. So rewrites avoid it.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import polars as pl
import pyarrow as pa
from polars.exceptions import PanicException, PolarsError
from pyroaring import BitMap

from dagster_lake.model.errors import DamagedTableError, MissingFileError
from dagster_lake.model.file_slice import FileSlice, PlainFile
from dagster_lake.model.schema import polars_schema
from dagster_lake.storage.bitmaps import as_numbers

POSITION = "_lake_position"
FEWEST_ROWS = 100_000
"""For fewer, starting Polars' reader takes longer than it saves."""

_SPARSE = 20
_GAP_ROWS = 250_000
"""Decoding so many in vain takes about as long as starting the reader again."""


def scan_plain(files: Sequence[PlainFile], schema: pa.Schema, *, numbered: bool) -> pl.LazyFrame:
    """The files have the same names and constants. POSITION counts across them."""
    dtypes, first = polars_schema(schema), files[0]
    rows = pl.scan_parquet(
        [file.path for file in files],
        schema={stored: dtypes[name] for name, stored in first.stored_names.items()},
        extra_columns="ignore",
        glob=False,
        hive_partitioning=False,
        row_index_name=POSITION if numbered else None,
    )
    constants = {
        name: pl.lit(pl.Series(pa.repeat(value, 1))).first() for name, value in first.constants.items()
    }
    wanted = (constants.get(name, pl.col(first.stored_names.get(name, name))).alias(name) for name in dtypes)
    return rows.select(*wanted, *[POSITION] * numbered)


def batches(rows: pl.LazyFrame, path: str) -> Iterator[pl.DataFrame]:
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


def is_sparse(file_slice: FileSlice, count: int) -> bool:
    """Whether so many of its rows are worth picking one by one."""
    return count * _SPARSE <= (file_slice.rows or 0)


def can_pick(file_slice: FileSlice) -> bool:
    """As far as can be told without opening it. Logged rows need no look at the file."""
    return (file_slice.rows or 0) >= FEWEST_ROWS and not file_slice.has_logs and not file_slice.io_concurrency


def picked_rows(
    file_slice: FileSlice, schema: pa.Schema, positions: BitMap
) -> tuple[Iterator[pl.DataFrame], int] | None:
    """The rows with their POSITION, and the stored bytes that have them. None if Polars cannot read them."""
    if not positions or not can_pick(file_slice):
        return None
    if (
        (file := file_slice.plain_file(schema)) is None
        or file.rows != file_slice.rows
        or positions.max() >= file.rows
    ):
        return None
    rows, at = scan_plain([file], schema, numbered=False), as_numbers(positions)
    runs = np.split(at, np.flatnonzero(np.diff(at) > _GAP_ROWS) + 1)

    def frames() -> Iterator[pl.DataFrame]:
        # A slice decodes only its own pages, and picking from them beats a filter on the row's number.
        for run in runs:
            start = int(run[0])
            for frame in batches(rows.slice(start, int(run[-1]) + 1 - start), file.path):
                own = run[slice(*run.searchsorted([start, start + frame.height]))]
                yield (frame if len(own) == frame.height else frame[own - start]).hstack(
                    [pl.Series(POSITION, own)]
                )
                start += frame.height

    return frames(), sum(bytes_between(file, int(run[0]), int(run[-1]) + 1) for run in runs)


def bytes_between(file: PlainFile, start: int, end: int) -> int:
    """Those of the row groups that have these rows."""
    edges = pairwise(accumulate((rows for rows, _ in file.groups), initial=0))
    return sum(
        size
        for (first, last), (_, size) in zip(edges, file.groups, strict=True)
        if first < end and start < last
    )
