"""How many of 100 files a point filter skips once 10 million rows are Z-ordered on two columns."""

import tempfile

import polars as pl

from benchmarks.data import SCHEMA, digest, parts
from dagster_lake import create_table
from dagster_lake.model.filters.pruning import matching_slices

COLUMNS = ["customer", "price"]


def zorder(_):
    for format in ("delta", "iceberg", "hudi"):
        with tempfile.TemporaryDirectory() as folder:
            table = create_table(folder, SCHEMA, format, "id")
            for rows in parts(10_000_000):
                table.append(rows)
            before = digest(table.scan())
            table.compact(table.snapshot().files()["size"].sum() // 100, zorder_by=COLUMNS)
            assert digest(table.scan()) == before
            state = table._handle.head()
            files = len(state.slices())
            for name in COLUMNS:
                read = pl.Series(len(matching_slices(state, pl.col(name) == v)) for v in rows[name].head(200))
                mean, least = (1 - each / files for each in (read.mean(), read.max()))
                print(f"{format:8} {name:9} of {files} files skips {mean:.0%}, and at least {least:.0%}")


CASES = [zorder]
