"""Read a landed Parquet file, whose values have their types already."""

from collections.abc import Collection
from pathlib import Path

import polars as pl
from polars.exceptions import PanicException, PolarsError

from dagster_lake.ingest.parsed import LINE, Chunk, Chunks, column_names
from dagster_lake.ingest.settings import BadFileError, ReadSettings

_MAGIC = b"PAR1"


def read_parquet(path: Path, settings: ReadSettings, known: Collection[str]) -> Chunks:
    try:
        rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        held, promised = rows.collect_schema().names(), rows.select(pl.len()).collect().item()
        rows = rows.rename(dict(zip(held, column_names(held, known, None), strict=True)))
        rows = rows.with_columns(pl.lit(None, pl.Int64).alias(LINE))
        yield Chunk(rows.clear().collect(), {})
        count = 0
        for frame in rows.collect_batches():
            count += frame.height
            yield Chunk(frame, {})
    except (PolarsError, PanicException) as error:
        cause = str(error).partition("\n")[0]
        way_out = "Its end is missing: send it again."
        if _is_whole(path):
            way_out = "If other programs read it, write it with plain types and no encryption."
        raise BadFileError(f"it cannot be read as Parquet ({cause}). {way_out}") from error
    if count != promised:
        raise BadFileError(
            f"only {count:,} of the {promised:,} rows in its footer can be read. "
            "Write it anew with another program."
        )


def _is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_MAGIC)))
        return file.read() in (_MAGIC, b"PARE")
