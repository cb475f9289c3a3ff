"""Tables that others write, the sensor that watches them, and automation."""

import errno
from datetime import UTC, date, datetime, timedelta
from unittest.mock import patch

import dagster as dg
import polars as pl
import pytest

from dagster_lake import (
    Changes,
    LakeIOManager,
    LakeResource,
    build_lake_sensor,
    build_maintenance_defs,
    create_table,
    lake_asset,
    lake_source,
    lake_view,
    on_new_data,
)
from dagster_lake.storage.clients.local import LocalClient
from tests.checks import data_files_read, files_of
from tests.orchestration.harness import QUIET

DAYS = dg.DailyPartitionsDefinition("2024-01-01")


def events(*days):
    return pl.DataFrame({"at": [datetime(2024, 1, day, 12, tzinfo=UTC) for day in days], "id": days})


@pytest.fixture
def outside(tmp_path, format):
    table = create_table(tmp_path / "outside", events(1).schema, format)
    table.append(events(1))
    return table


class Watch:
    """Evaluates a sensor as the daemon would, and runs what it asks for."""

    def __init__(self, pipeline, assets, sensor):
        self.pipeline, self.assets, self.sensor, self.cursor = pipeline, assets, sensor, None
        definitions = dg.Definitions(assets, sensors=[sensor], resources=pipeline.resources)
        self.definitions = dg.Definitions.merge(definitions, build_maintenance_defs(assets[1:]))

    def settle(self):
        for _ in range(9):
            if not self.tick():
                return
        raise AssertionError("The sensor does not come to rest.")

    def tick(self, *, runs=True):
        context = dg.build_sensor_context(
            self.pipeline.instance,
            self.cursor,
            definitions=self.definitions,
            resources={"lake": self.pipeline.lake},
        )
        with dg.partition_loading_context(dynamic_partitions_store=self.pipeline.instance):
            result = self.sensor.evaluate_tick(context)
        self.cursor, self.observed = result.cursor, result.asset_events
        for event in result.asset_events:
            self.pipeline.instance.report_runless_asset_event(event)
        for request in result.run_requests if runs else ():
            self.pipeline.run(*self.assets, select=request.asset_selection, partition=request.partition_key)
        return sorted(
            (" ".join(key.path[0] for key in each.asset_selection), each.partition_key)
            for each in result.run_requests
        )


def test_a_table_with_a_uri_is_found_by_its_key_from_another_code_location(pipeline, tmp_path):
    moved = lake_asset(name="orders", uri=tmp_path / "moved", mode="append")(lambda: events(2))
    pipeline.run(moved)

    @lake_asset
    def copy(orders):
        return orders

    watch = Watch(pipeline, [dg.AssetSpec("orders"), copy], build_lake_sensor(["orders"]))
    watch.settle()
    assert pipeline.rows("copy", "id") == pipeline.rows("orders", "id") == [(2,)]
    pipeline.run(moved)
    assert watch.tick() == [("copy", None)]
    assert pipeline.rows("copy", "id") == [(2,), (2,)]


def test_a_source_under_the_root_is_not_confused_with_where_its_key_once_pointed(pipeline, tmp_path):
    pipeline.run(lake_asset(name="orders", uri=tmp_path / "former")(lambda: events(1)))
    create_table(f"{pipeline.lake.root}/orders", events(2).schema).append(events(2))

    @lake_asset
    def copy(orders):
        return orders

    pipeline.run(lake_source("orders"), copy, select=[copy])
    assert pipeline.rows("copy", "id") == [(2,)]


def test_a_read_only_table_is_observed_and_followed(pipeline, outside):
    source = lake_source("events", uri=outside.uri)

    @lake_asset(mode="append")
    def copy(events: Changes):
        return events.upserts

    counts = lake_view(name="counts")(lambda events: events.group_by("id").len())
    real = LocalClient.create

    def create(client, path):
        if path.startswith(outside.uri):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(client, path)

    def run():
        before = files_of(outside)
        with patch.object(LocalClient, "create", create):
            told = pipeline.run(source, copy, counts)
        assert files_of(outside) == before
        [seen] = pipeline.instance.fetch_observations(source.key, limit=1).records
        return {each["refresh"] for each in told.values()}, seen.asset_observation.data_version

    _, first = run()
    outside.append(events(2))
    kinds, second = run()
    assert outside.compact().committed
    assert (kinds, first != second, run()) == ({"incremental"}, True, ({"unchanged"}, second))
    assert pipeline.rows("copy", "id") == [(1,), (2,)]


def test_a_table_is_found_by_its_name_in_a_catalog(tmp_path):
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}"}
    create_table("finance.paid", events(1).schema, catalog=catalog).append(events(1))
    lake = LakeResource(root=tmp_path / "lake", catalog=catalog)
    copy = lake_asset(name="copy", catalog_table="marts.copied")(lambda payments: payments)
    assets = [lake_source("payments", catalog_table="finance.paid"), copy]
    dg.materialize(assets, resources={"lake": lake, "io_manager": LakeIOManager(lake=lake)}, run_config=QUIET)
    assert lake.table("copy").scan().collect().equals(events(1))


def test_the_sensor_runs_what_is_downstream_when_rows_change(pipeline, outside):
    source = lake_source("events", uri=outside.uri)
    silver, gold = (
        lake_view(name="silver")(lambda events: events),
        lake_view(name="gold")(lambda silver: silver),
    )
    automated = lake_view(name="automated", automation_condition=on_new_data())(lambda events: events)
    watch = Watch(pipeline, [source, silver, gold, automated], build_lake_sensor([source]))
    assert [watch.tick(), watch.tick()] == [[("gold silver", None)], []]
    outside.append(events(2))
    with data_files_read() as read:
        assert watch.tick(runs=False) == [("gold silver", None)]
    assert (read, len(watch.observed)) == (set(), 1)
    assert outside.compact().committed
    assert (watch.tick(), watch.observed) == ([], [])


def test_late_data_repairs_its_own_day(pipeline, outside):
    source = lake_source("events", uri=outside.uri, partition_expr="at")
    daily = lake_view(name="daily", partitions_def=DAYS, partition_expr="day")(
        lambda events: events.group_by(day=pl.col("at").dt.date()).len()
    )
    months = dg.MonthlyPartitionsDefinition("2024-01-01")
    monthly = lake_asset(name="monthly", partitions_def=months, partition_expr="month")(
        lambda daily: daily.group_by(month=pl.col("day").dt.month_start()).agg(pl.sum("len"))
    )
    watch = Watch(pipeline, [source, daily, monthly], build_lake_sensor([source]))
    outside.append(events(2, 3, 4))
    assert [key for _, key in watch.tick()] == [f"2024-01-0{day}" for day in (1, 2, 3, 4)]
    assert [watch.tick(), watch.tick()] == [[("monthly", "2024-01-01")], []]

    outside.append(events(2, 2))
    with data_files_read() as read:
        assert watch.tick(runs=False) == [("daily", "2024-01-02")]
    assert not read
    pipeline.run(*watch.assets, select=[daily], partition="2024-01-02")
    outside.delete("id = 3")  # This rewrites a file that has other days too.
    assert [watch.tick(), watch.tick()] == [[("daily", "2024-01-03")], [("monthly", "2024-01-01")]]
    assert pipeline.rows("monthly") == [(date(2024, 1, 1), 5)]


def test_a_partition_that_does_not_exist_yet_is_run_once_it_does(pipeline, outside):
    source = lake_source("events", uri=outside.uri, partition_expr="id")
    ids = dg.DynamicPartitionsDefinition(name="ids")
    copy = lake_asset(name="copy", partitions_def=ids, partition_expr="id")(lambda events: events)
    watch = Watch(pipeline, [source, copy], build_lake_sensor([source]))
    assert watch.tick() == []
    pipeline.instance.add_dynamic_partitions("ids", ["1", "2"])
    assert [watch.tick(), watch.tick()] == [[("copy", "1")], []]


def test_after_a_gap_the_sensor_asks_for_every_partition_that_has_or_had_rows(pipeline, outside):
    source = lake_source("events", uri=outside.uri, partition_expr="at")
    copy = lake_asset(name="copy", partitions_def=DAYS, partition_expr="at")(lambda events: events)
    watch = Watch(pipeline, [source, copy], build_lake_sensor([source]))
    watch.tick()
    outside.overwrite(events(5))
    outside.append(events(7))
    outside.expire(timedelta(0), force=True)
    assert [key for _, key in watch.tick(runs=False)] == ["2024-01-01", "2024-01-05", "2024-01-07"]


def test_the_condition_follows_data_versions(pipeline):
    batches = [events(1), events(1).clear(), events(2)]
    upstream = lake_asset(name="upstream", mode="append")(lambda: batches.pop(0))
    child = lake_view(name="child", automation_condition=on_new_data())(lambda upstream: upstream)
    definitions, cursor, requested = dg.Definitions([upstream, child], resources=pipeline.resources), None, []
    for step in range(4):
        if step:
            pipeline.run(upstream)
        result = dg.evaluate_automation_conditions(definitions, pipeline.instance, cursor=cursor)
        cursor = result.cursor
        requested.append(result.total_requested)
    assert requested == [0, 1, 0, 1]


@pytest.mark.parametrize("ticks_between", [0, 1])
def test_the_condition_sees_a_change_that_came_during_its_run(pipeline, ticks_between):
    upstream = lake_asset(name="upstream", mode="append")(lambda: events(1))
    child = lake_view(name="child", automation_condition=on_new_data())(lambda upstream: upstream)
    definitions, cursor = dg.Definitions([upstream, child], resources=pipeline.resources), None

    def tick():
        nonlocal cursor
        result = dg.evaluate_automation_conditions(definitions, pipeline.instance, cursor=cursor)
        cursor = result.cursor
        return result.total_requested

    tick()
    version = pipeline.run(upstream)["upstream"]["version"]
    assert [tick() for _ in range(1 + ticks_between)] == [1, 0][: 1 + ticks_between]
    pipeline.run(upstream)
    pipeline.run(upstream, child, select=[child], versions=f"upstream={version}")
    assert tick() == 1
    pipeline.run(upstream, child, select=[child])
    assert [tick(), tick()] == [0, 0]


BY_DAY = {"partitions_def": DAYS, "partition_expr": "at"}


def test_an_asset_waits_for_an_upstream_that_is_due_in_another_run(pipeline, outside):
    source = lake_source("events", uri=outside.uri, partition_expr="at")
    total = lake_view(name="total")(lambda events: events.select(total=pl.sum("id")))
    shares = lake_asset(name="shares", **BY_DAY)(lambda events, total: events.join(total, how="cross"))
    watch = Watch(pipeline, [source, total, shares], build_lake_sensor([source]))
    assert [watch.tick(), watch.tick()] == [[("total", None)], [("shares", "2024-01-01")]]
    outside.append(events(2))
    watch.settle()
    assert pipeline.rows("shares", "id", "total") == [(1, 1), (2, 3)]


def test_a_key_that_a_merge_moves_leaves_its_old_partition_downstream(pipeline, outside):
    source = lake_source("events", uri=outside.uri, partition_expr="at")
    latest = lake_asset(name="latest", mode="merge", primary_key="id", sequence_by="at", **BY_DAY)(
        lambda events: events
    )
    copy = lake_view(name="copy", **BY_DAY)(lambda latest: latest)
    watch = Watch(pipeline, [source, latest], build_lake_sensor([source]))
    watch.settle()
    cursor, watch = watch.cursor, Watch(pipeline, [source, latest, copy], build_lake_sensor([source]))
    watch.cursor = cursor
    assert watch.tick() == [("copy", "2024-01-01")]
    outside.append(events(2).with_columns(id=pl.lit(1, pl.Int64)))
    watch.settle()
    assert [at.day for (at,) in pipeline.rows("copy", "at")] == [2]


def test_late_data_carries_forward_through_a_running_total(pipeline, outside):
    source = lake_source("events", uri=outside.uri, partition_expr="at")
    before = dg.AssetIn(
        "running", partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
    )
    days = dg.DailyPartitionsDefinition("2024-01-01", "2024-01-04")

    @lake_asset(partitions_def=days, partition_expr="at", ins={"before": before})
    def running(events: pl.DataFrame, before: pl.DataFrame | None):
        return events.select(pl.first("at"), pl.sum("id") + (0 if before is None else before["id"].sum()))

    outside.append(events(2, 3))
    watch = Watch(pipeline, [source, running], build_lake_sensor([source]))
    assert watch.tick() == [("running", "2024-01-01")]
    watch.settle()
    outside.append(events(2))
    watch.settle()
    assert pipeline.rows("running", "id") == [(1,), (5,), (8,)]
