import os

import dagster as dg
import polars as pl

from dagster_lake import (
    Changes,
    LakeIOManager,
    LakeResource,
    TableNotFoundError,
    build_lake_sensor,
    build_maintenance_defs,
    lake_asset,
    lake_source,
    lake_view,
)
from example_project.shop import fetch_events

FORMAT = os.environ.get("LAKE_FORMAT", "delta")  # or "iceberg", "hudi"

ROOT = os.environ.get("LAKE_ROOT", "lake")


class Batch(dg.Config):
    events: int = 10_000


@lake_asset(mode="append", format=FORMAT, group_name="bronze", kinds={"bronze"})
def order_events(config: Batch, lake: LakeResource) -> pl.DataFrame:
    """Every event, as it came."""
    try:
        last_seen = lake.table("order_events").scan().select(pl.max("event_id")).collect().item()
    except TableNotFoundError:
        last_seen = None
    return fetch_events(after=last_seen or 0, limit=config.events)


@lake_asset(
    mode="merge",
    primary_key=["order_id"],
    sequence_by="updated_at",
    delete_when="op = 'D'",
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


tables = [order_events, orders, revenue]
lake = LakeResource(root=ROOT)

defs = dg.Definitions.merge(
    dg.Definitions(
        assets=[*tables, refunds, daily_refunds],
        sensors=[build_lake_sensor([refunds])],
        resources={"lake": lake, "io_manager": LakeIOManager(lake=lake)},
    ),
    build_maintenance_defs([*tables, daily_refunds], cron_schedule="0 3 * * *"),
)
