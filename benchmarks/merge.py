"""Merge 10,000 rows into 10 million: dagster-lake against deltalake, in turns, on copies of one table."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from deltalake import DeltaTable

from dagster_lake import create_table, open_table

FILES, ROWS_A_FILE, UPDATES, INSERTS, ROUNDS = 10, 1_000_000, 8_000, 2_000, 5

random = np.random.default_rng(0)


def rows_for(ids: np.ndarray) -> pl.DataFrame:
    count = len(ids)
    return pl.DataFrame(
        {
            "id": ids,
            "customer": random.integers(0, 1_000_000, count),
            "quantity": random.integers(1, 50, count, dtype=np.int32),
            "price": random.random(count) * 100,
            "discount": random.random(count),
            "region": random.integers(0, 25, count),
            "status": random.integers(0, 5, count),
            "updated_at": random.integers(1_700_000_000, 1_730_000_000, count) * 1_000_000,
        }
    ).with_columns(
        pl.format("region-{}", "region").alias("region"),
        pl.format("status-{}", "status").alias("status"),
        pl.col("updated_at").cast(pl.Datetime("us", "UTC")),
    )


def ours(path: Path, batch: pl.DataFrame) -> None:
    open_table(path).merge(batch)


def deltalake(path: Path, batch: pl.DataFrame) -> None:
    merge = DeltaTable(path).merge(
        batch, "t.id = s.id", source_alias="s", target_alias="t", streamed_exec=False
    )
    merge.when_matched_update_all().when_not_matched_insert_all().execute()


def digest(path: Path) -> tuple[int, int]:
    return open_table(path).scan().select(pl.len(), pl.struct(pl.all()).hash().sum()).collect().row(0)


def main() -> None:
    total = FILES * ROWS_A_FILE
    ids = np.concatenate([random.choice(total, UPDATES, replace=False), np.arange(total, total + INSERTS)])
    batch = rows_for(ids)
    with tempfile.TemporaryDirectory() as folder:
        delta, hudi = (
            create_table(Path(folder, each), batch.schema, each, "id") for each in ("delta", "hudi")
        )
        copy = Path(folder, "copy")
        for start in range(0, total, ROWS_A_FILE):
            rows = rows_for(np.arange(start, start + ROWS_A_FILE))
            for table in (delta, hudi):
                table.append(rows)
        contenders = {"ours": (ours, delta), "ours on Hudi": (ours, hudi), "deltalake": (deltalake, delta)}
        seconds, results = {name: [] for name in contenders}, set()
        for _ in range(ROUNDS):
            for name, (merge, table) in contenders.items():
                shutil.copytree(table.uri, copy, copy_function=os.link)
                started = time.perf_counter()
                merge(copy, batch)
                seconds[name].append(time.perf_counter() - started)
                results.add(digest(copy))
                shutil.rmtree(copy)
    if len(results) != 1:
        raise SystemExit(f"The results differ: {results}")
    for name, times in seconds.items():
        print(f"{name:12} median {statistics.median(times):.3f} s, from {min(times):.3f} to {max(times):.3f}")
    print(
        f"{statistics.median(seconds['deltalake']) / statistics.median(seconds['ours']):.1f} times faster, "
        "same rows"
    )


if __name__ == "__main__":
    main()
