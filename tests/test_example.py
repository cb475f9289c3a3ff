import os
import subprocess
import sys
from pathlib import Path

import dagster as dg
import polars as pl
import pytest

from dagster_lake import open_table
from example_project.screenshot import browser_page, demo_environment, demo_web_server, open_asset_graph
from tests.checks import assert_others_agree, assert_rows
from tests.safety.effort import IS_STRESS

PROJECT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


@pytest.fixture
def environment(tmp_path):
    return demo_environment(tmp_path)


def test_the_example_loads_without_a_warning(environment):
    loaded = subprocess.run(
        [sys.executable, "-m", "example_project.definitions"],
        env=environment,
        cwd=PROJECT,
        capture_output=True,
    )
    assert (loaded.returncode, loaded.stderr) == (0, b"")


def run(environment, *command):
    return subprocess.run(
        command, env=environment, cwd=PROJECT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.mark.part("stores")
@pytest.mark.parametrize(
    "format", ["hudi", *["delta", "iceberg"] * IS_STRESS]
)  # The browser test runs it on Delta.
def test_the_demo_on_s3_and_then_a_tick_in_separate_processes(environment, format, place):
    environment |= {
        "LAKE_FORMAT": format,
        "LAKE_ROOT": str(place("s3")),
        "FSSPEC_S3": os.environ["FSSPEC_S3"],
    }
    report = [
        line.split() for line in run(environment, sys.executable, "-m", "example_project.demo").splitlines()
    ]
    assert [line[1] for line in report if line[0] == "revenue"] == ["full", *["incremental"] * 3, "unchanged"]

    run(environment, sys.executable, "-m", "example_project.shop")
    module = "example_project.definitions"
    run(environment, BIN / "dagster", "asset", "materialize", "-m", module, "--select", "*revenue")
    with dg.DagsterInstance.from_config(environment["DAGSTER_HOME"]) as instance:
        events = [
            instance.get_latest_materialization_event(dg.AssetKey(name)) for name in ("orders", "revenue")
        ]
    assert len({event.dagster_event.pid for event in events}) == 2
    assert {event.asset_materialization.metadata["lake/refresh"].value for event in events} == {"incremental"}

    events, orders, revenue = (
        open_table(f"{environment['LAKE_ROOT']}/{n}") for n in ("order_events", "orders", "revenue")
    )
    latest = (
        events.scan()
        .filter((pl.col("amount") < 499.9) | (pl.col("op") == "D"))
        .sort("updated_at", "event_id")
        .unique("order_id", keep="last")
        .filter(pl.col("op") != "D")
    )
    totals = latest.group_by(pl.col("region").str.to_uppercase()).agg(pl.sum("amount"), orders=pl.len())
    assert_rows(revenue.scan(), totals)
    assert orders.format == format
    implausible = events.scan().filter(pl.col("amount") >= 499.9, pl.col("op") != "D")
    assert_rows(
        open_table(f"{orders.uri}_quarantine").scan().select("event_id"), implausible.select("event_id")
    )
    assert_others_agree(orders)


@pytest.fixture
def web_server(environment):
    with demo_web_server(environment) as url:
        yield url


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


@pytest.mark.part("browser")
@pytest.mark.smoke
def test_the_ui_shows_lineage_and_metadata(page, web_server, tmp_path):
    open_asset_graph(page, web_server)
    page.get_by_text("lake_maintenance").last.wait_for()
    for name in (
        "order_events",
        "orders",
        "revenue",
        "orders_compaction",
        "revenue_expiry",
        "refunds",
        "daily_refunds",
    ):
        page.get_by_text(name, exact=True).first.wait_for()
    page.get_by_text("Delta Lake").first.wait_for()
    page.screenshot(path=tmp_path / "lineage.png")

    page.goto(f"{web_server}/assets/orders?view=events")
    page.get_by_text("lake/rows_read").first.wait_for()
    page.screenshot(path=tmp_path / "metadata.png")
    text = page.inner_text("body")
    for key in ("version", "versions_read", "refresh", "rows_updated", "preview"):
        assert f"lake/{key}" in text
    assert "lake/orders" in text

    page.goto(f"{web_server}/assets/orders?view=checks")
    page.get_by_text("plausible_amount").first.wait_for()
    page.goto(f"{web_server}/assets/revenue?view=events")
    page.get_by_text("orders.amount").first.wait_for()

    page.goto(f"{web_server}/assets/largest_orders")
    page.get_by_text("The three largest orders of each region.").first.wait_for()
    page.get_by_text("QUALIFY").first.wait_for()

    page.goto(f"{web_server}/assets/daily_refunds?view=partitions&partition=2025-01-02")
    page.get_by_text("lake/versions_read").first.wait_for()
    assert "refunds=" in page.inner_text("body")
    page.goto(f"{web_server}/assets/refunds?view=events")
    page.get_by_text("lake/version").first.wait_for()
