"""Stands in for a shop's event API."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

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
