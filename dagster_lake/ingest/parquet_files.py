"""Read a landed Parquet file, whose values have their types already."""

from collections.abc import Collection
from pathlib import Path

import polars as pl
from polars.exceptions import PanicException, PolarsError

from dagster_lake.ingest.parsed import LINE, Chunk, Chunks, column_names
from dagster_lake.ingest.settings import BadFileError, ReadSettings


def read_parquet(path: Path, settings: ReadSettings, known: Collection[str]) -> Chunks:
    try:
        rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        held = rows.collect_schema().names()
        rows = rows.rename(dict(zip(held, column_names(held, known, None), strict=True)))
        rows = rows.with_columns(pl.lit(None, pl.Int64).alias(LINE))
        yield Chunk(rows.clear().collect(), {})
        yield from (Chunk(frame, {}) for frame in rows.collect_batches())
    except (PolarsError, PanicException) as error:
        cause = str(error).partition("\n")[0]
        raise BadFileError(f"it cannot be read as Parquet ({cause}). Send it again.") from error
