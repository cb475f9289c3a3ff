"""Stands in for a shop that exports its events. `python -m example_project.shop` lands the next file."""

import re
from datetime import UTC, datetime

import fsspec
import numpy as np
import polars as pl

from example_project.definitions import LANDING

OPENED = datetime(2025, 1, 1, tzinfo=UTC)
REGIONS = ["africa", "americas", "asia", "europe", "oceania"]


def fetch_events(after: int, limit: int) -> pl.DataFrame:
    """Events that insert (I), update (U) or delete (D) an order. One in twenty comes hours late."""
    random = np.random.default_rng(after)
    event_id = np.arange(after + 1, after + 1 + limit)
    op = random.choice(["I", "U", "D"], limit, p=[0.7, 0.25, 0.05])
    delay = np.where(random.random(limit) < 0.05, random.integers(3_600, 86_400, limit), 0)
    return pl.DataFrame(
        {
            "event_id": event_id,
            "op": pl.Series(op, dtype=pl.String),
            "order_id": np.where(op == "I", event_id, (event_id * random.random(limit)).astype(int)),
            "region": pl.Series(random.choice(REGIONS, limit), dtype=pl.String),
            "amount": random.integers(500, 50_000, limit) / 100,
            "updated_at": event_id - delay,
        }
    ).with_columns(
        pl.col("amount").cast(pl.Decimal(12, 2)),
        updated_at=pl.lit(OPENED) + pl.duration(seconds="updated_at"),
    )


def export_events(count: int) -> None:
    """A large export is Parquet, and a small one CSV. Its name has its last event's number."""
    files, folder = fsspec.url_to_fs(LANDING, use_listings_cache=False)
    files.makedirs(folder, exist_ok=True)
    last = max(map(int, re.findall(r"/events-(\d+)\.", " ".join(files.find(folder)))), default=0)
    events, is_large = fetch_events(last, count), count > 100_000
    with files.open(f"{folder}/events-{last + count}.{'parquet' if is_large else 'csv'}", "wb") as file:
        (events.write_parquet if is_large else events.write_csv)(file)


if __name__ == "__main__":
    export_events(10_000)
