"""What one small append costs at the tenth commit and at the thousandth, through a newly opened table."""

import statistics
import tempfile
import time

import polars as pl

from dagster_lake import create_table, open_table

COMMITS, WINDOW = 1000, 20


def main() -> None:
    rows = pl.DataFrame({"id": range(100), "value": 0.5})
    for format in ("delta", "iceberg", "hudi"):
        with tempfile.TemporaryDirectory() as folder:
            create_table(folder, rows.schema, format)
            seconds = []
            for _ in range(COMMITS):
                started = time.perf_counter()
                open_table(folder).append(rows)
                seconds.append(time.perf_counter() - started)
        early, late = statistics.median(seconds[:WINDOW]), statistics.median(seconds[-WINDOW:])
        print(f"{format:10} {early * 1000:.0f} ms early, {late * 1000:.0f} ms late, {late / early:.1f} times")


if __name__ == "__main__":
    main()
