"""Polars' own reader, for local files that need no conversion.

It is about twice as fast as Arrow's, skips row groups, and checks no page's checksum. So rewrites avoid it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
from polars.exceptions import PanicException, PolarsError
from pyroaring import BitMap

from dagster_lake.model.errors import DamagedTableError, MissingFileError
from dagster_lake.model.schema import polars_schema
from dagster_lake.model.slice import PlainFile, Slice

POSITION = "_lake_position"
FEWEST_ROWS = 100_000
"""For fewer, starting Polars' reader takes longer than it saves."""

_SPARSE = 20


def scan_plain(files: Sequence[PlainFile], schema: pa.Schema, *, numbered: bool) -> pl.LazyFrame:
    """The files have the same names and constants. POSITION counts across them."""
    kinds, first = polars_schema(schema), files[0]
    rows = pl.scan_parquet(
        [file.path for file in files],
        schema={stored: kinds[name] for name, stored in first.stored_names.items()},
        extra_columns="ignore",
        glob=False,
        hive_partitioning=False,
        row_index_name=POSITION if numbered else None,
    )
    constants = {
        name: pl.lit(pl.Series(pa.repeat(value, 1))).first() for name, value in first.constants.items()
    }
    wanted = (constants.get(name, pl.col(first.stored_names.get(name, name))).alias(name) for name in kinds)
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


def few_rows(piece: Slice, schema: pa.Schema, positions: BitMap) -> pl.DataFrame | None:
    """Only the rows at these, with their POSITION. None unless they are few, of a large and plain file."""
    if not positions or (piece.rows or 0) < max(FEWEST_ROWS, _SPARSE * len(positions)):
        return None
    file = None if piece.has_logs else piece.plain_file(schema)  # Logged rows need no look at the file.
    if file is None or file.rows != piece.rows or positions.max() >= file.rows:
        return None
    at, position = pl.Series(np.frombuffer(positions.to_array(), np.uint32)), pl.col(POSITION)
    rows = scan_plain([file], schema, numbered=True)
    rows = rows.filter(position.is_between(at[0], at[-1]), position.is_in(at.implode()))
    return pl.concat(batches(rows, file.path), rechunk=True)
