import os
from pathlib import Path

import dagster as dg
import polars as pl

from dagster_lake import (
    Audit,
    Changes,
    Expect,
    LakeIOManager,
    LakeResource,
    build_ingest_asset,
    build_lake_sensor,
    build_maintenance_defs,
    build_sql_views,
    lake_asset,
    lake_source,
    lake_view,
)

FORMAT = os.environ.get("LAKE_FORMAT", "delta")  # or "iceberg", "hudi"

ROOT = os.environ.get("LAKE_ROOT", "lake")
LANDING = f"{ROOT}/landing"

order_events = build_ingest_asset(
    "order_events",
    LANDING,
    schema_overrides={"amount": pl.Decimal(12, 2)},
    time_zone="UTC",
    on_bad_file="set_aside",
    format=FORMAT,
    description="Every event, as it came. `python -m example_project.shop` lands another file.",
    group_name="bronze",
    kinds={"bronze"},
)


@lake_asset(
    mode="merge",
    primary_key=["order_id"],
    key_index=True,
    sequence_by="updated_at",
    delete_when="op = 'D'",
    expect=[Expect("plausible_amount", "amount < 499.90", on_violation="quarantine")],
    audits=[Audit.row_count(max_drop=0.1)],
    format=FORMAT,
    group_name="silver",
    kinds={"silver"},
)
def orders(order_events: Changes) -> pl.LazyFrame:
    """The latest state of each order."""
    return order_events.upserts.with_columns(pl.col("region").str.to_uppercase())


@lake_view(format=FORMAT, group_name="gold", kinds={"gold"})
def revenue(orders: pl.LazyFrame) -> pl.LazyFrame:
    """Orders and their total, by region."""
    return orders.group_by("region").agg(pl.len().alias("orders"), pl.col("amount").sum())


refunds = lake_source(
    "refunds",
    uri=f"{ROOT}/finance/refunds",
    partition_expr="refunded_at",
    description="Written by the finance team, not by Dagster.",
    group_name="bronze",
)


@lake_view(
    partitions_def=dg.DailyPartitionsDefinition("2025-01-01", "2025-02-01"),
    partition_expr="day",
    format=FORMAT,
    group_name="gold",
    kinds={"gold"},
)
def daily_refunds(refunds: pl.LazyFrame) -> pl.LazyFrame:
    """Each day's refunds. One that is booked late has the sensor repair its day."""
    return refunds.group_by(day=pl.col("refunded_at").dt.date()).agg(pl.col("amount").sum())


@lake_asset(
    mode="scd2",
    primary_key=["order_id"],
    sequence_by="updated_at",
    delete_when="op = 'D'",
    track_columns=["amount"],
    format=FORMAT,
    group_name="silver",
    kinds={"silver"},
)
def price_history(order_events: Changes) -> pl.LazyFrame:
    """Each amount that an order has had, and when, for a sample of the orders."""
    return order_events.upserts.filter(pl.col("order_id") % 100 == 0)


@lake_view(format=FORMAT, group_name="gold", kinds={"gold"}, incremental="require")
def repricings(orders: pl.LazyFrame, price_history: pl.LazyFrame) -> pl.LazyFrame:
    """By region, how often standing orders were repriced, and their highest old amount."""
    earlier = price_history.filter(pl.col("valid_to").is_not_null()).select("order_id", "amount")
    return (
        earlier.join(orders.select("order_id", "region"), on="order_id")
        .group_by("region")
        .agg(pl.len(), pl.max("amount"))
    )


models = build_sql_views(Path(__file__).parent / "models", format=FORMAT, group_name="gold", kinds={"gold"})

tables = [order_events, orders, revenue, price_history, repricings, *models]
lake = LakeResource(root=ROOT)

defs = dg.Definitions.merge(
    dg.Definitions(
        assets=[*tables, refunds, daily_refunds],
        sensors=[build_lake_sensor([refunds])],
        resources={"lake": lake, "io_manager": LakeIOManager(lake=lake)},
    ),
    build_maintenance_defs([*tables, daily_refunds], cron_schedule="0 3 * * *"),
)
