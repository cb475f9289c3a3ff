"""The example's pipeline with silver on Spark, beside the same on Polars."""

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, ConstraintError, Expect, lake_asset, lake_view
from example_project.shop import fetch_events

pytestmark = pytest.mark.part("spark")

ORDERS = {"mode": "merge", "primary_key": "order_id", "sequence_by": "updated_at", "delete_when": "op = 'D'"}
COUNTS = ["refresh", "rows_inserted", "rows_updated", "rows_deleted"]


def events(after):
    return fetch_events(after, 150).unique(["order_id", "updated_at"], keep="last")


@pytest.mark.smoke
def test_spark_and_polars_assets_mix_and_agree(pipeline):
    from pyspark.sql import DataFrame
    from pyspark.sql import functions as sql

    source = pipeline.source("order_events", events(0))
    plausible = [Expect("plausible_amount", "amount < 450", on_violation="quarantine")]

    @lake_asset(expect=plausible, **ORDERS)
    def orders(order_events: Changes) -> DataFrame:
        return order_events.to_spark().upserts.withColumn("region", sql.upper("region"))

    @lake_asset(expect=plausible, **ORDERS)
    def twin(order_events: Changes) -> pl.LazyFrame:
        return order_events.upserts.with_columns(pl.col("region").str.to_uppercase())

    @lake_view()
    def revenue(orders: pl.LazyFrame) -> pl.LazyFrame:
        return orders.group_by("region").agg(pl.col("amount").sum())

    @dg.asset
    def spark_revenue(orders: DataFrame) -> DataFrame:
        return orders.groupBy("region").agg(sql.sum("amount").alias("amount"))

    @lake_asset(mode="merge", primary_key="order_id")
    def copy(orders: Changes) -> DataFrame:
        return orders.to_spark().frame

    for refresh in ("full", "incremental"):
        told = pipeline.run(orders, twin, revenue, spark_revenue, copy)
        assert [told["orders"][name] for name in COUNTS] == [told["twin"][name] for name in COUNTS]
        assert told["orders"]["refresh"] == told["revenue"]["refresh"] == told["copy"]["refresh"] == refresh
        assert pipeline.rows("orders") == pipeline.rows("twin") == pipeline.rows("copy") != []
        assert pipeline.rows("revenue") == pipeline.rows("spark_revenue")
        bad = [pipeline.rows(f"{name}_quarantine", "event_id") for name in ("orders", "twin")]
        assert bad[0] == bad[1] != []
        if refresh == "full":
            source.append(events(150))
    idle = pipeline.run(orders)["orders"]
    assert (idle["refresh"], idle["data_version"]) == ("unchanged", told["orders"]["data_version"])


def test_a_broken_rule_commits_nothing_and_the_next_run_applies_the_rows_once(pipeline):
    source = pipeline.source("source", pl.DataFrame({"id": [1]}))

    def copy(limit):
        @lake_asset(mode="append", expect=[Expect("small", f"id < {limit}", on_violation="fail")])
        def out(source: Changes):
            return source.to_spark().upserts

        return out

    pipeline.run(copy(3))
    source.append(pl.DataFrame({"id": [2, 3]}))
    with pytest.raises(ConstraintError, match="small"):
        pipeline.run(copy(3))
    assert pipeline.rows("out") == [(1,)]
    pipeline.run(copy(4))
    assert pipeline.rows("out") == [(1,), (2,), (3,)]
