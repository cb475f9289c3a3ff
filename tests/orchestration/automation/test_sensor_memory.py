"""The sensor loses no work: not for partitions that come later, unreadable tables, or backups."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import dagster as dg
import polars as pl
import pytest

from dagster_lake import InputError, LakeError, build_lake_sensor, create_table, lake_asset, lake_source
from dagster_lake.orchestration.automation import waiting
from tests.orchestration.automation.test_sources import DAYS, Watch

SHOPS = dg.DynamicPartitionsDefinition(name="shops")


def sales(pipeline, *shops, name="sales"):
    table = create_table(f"{pipeline.lake.root}/{name}", {"shop": pl.String}, pipeline.lake.format)
    sell(table, *shops)
    return table


def sell(table, *shops):
    table.append(pl.DataFrame({"shop": shops}))


def watching(pipeline, partitions, source=None, cursor=None, column="shop"):
    source = source or lake_source("sales", partition_expr=column)
    child = lake_asset(name="child", partitions_def=partitions, partition_expr=column)(lambda sales: sales)
    watch = Watch(pipeline, [source, child], build_lake_sensor(["sales"]))
    watch.cursor = cursor
    return watch


def asked(watch, runs=False):
    return "".join(key for _, key in watch.tick(runs=runs))


@pytest.mark.parametrize("has_partitions", [False, True])
def test_more_partitions_wait_than_the_cursor_lists(pipeline, monkeypatch, has_partitions):
    monkeypatch.setattr(waiting, "_MOST_LISTED", 2)
    table, instance = sales(pipeline, *"abcdefgh"), pipeline.instance
    source = dg.AssetSpec("sales", partitions_def=SHOPS, metadata={"partition_expr": "shop"})
    watch = watching(pipeline, SHOPS, source if has_partitions else None)
    assert asked(watch) == ""
    assert '"h"' not in watch.cursor
    for added, due in (("a", "a"), ("hz", "h")):
        instance.add_dynamic_partitions("shops", list(added))
        assert [asked(watch), asked(watch)] == [due, ""]
        instance.report_runless_asset_event(dg.AssetMaterialization("child", partition=due))
    instance.delete_dynamic_partition("shops", "a")
    instance.add_dynamic_partitions("shops", ["b"])
    sell(table, "a")
    assert asked(watch) == "b"
    instance.add_dynamic_partitions("shops", list("acdef"))
    assert asked(watch) == "acdef"
    instance.add_dynamic_partitions("shops", ["g"])
    assert [asked(watch), asked(watch)] == ["g", ""]


def test_a_static_partition_is_run_once_it_is_defined(pipeline):
    sales(pipeline, "a", "b")
    watch = watching(pipeline, dg.StaticPartitionsDefinition(["a"]))
    assert asked(watch) == "a"
    watch = watching(pipeline, dg.StaticPartitionsDefinition(["b", "a", "c"]), cursor=watch.cursor)
    assert [asked(watch), asked(watch)] == ["b", ""]


def test_a_month_is_run_once_it_is_over(pipeline):
    pipeline.source("sales", pl.DataFrame({"at": [datetime(2024, 2, 3, tzinfo=UTC)]}))
    pipeline._sources.clear()
    source, cursor, found = (
        dg.AssetSpec("sales", partitions_def=DAYS, metadata={"partition_expr": "at"}),
        None,
        [],
    )
    for end in ("2024-02-01", "2024-03-01", "2024-04-01"):
        watch = watching(pipeline, dg.MonthlyPartitionsDefinition("2024-01-01", end), source, cursor, "at")
        found.append(asked(watch))
        cursor = watch.cursor
    assert found == ["", "2024-02-01", ""]


def test_a_cursor_without_the_optional_fields_is_understood(pipeline):
    sales(pipeline, "a")
    watch = watching(pipeline, SHOPS)
    watch.tick()
    seen = json.loads(watch.cursor)["tables"]["sales"]
    seen = {
        name: seen[name] for name in ("format_version", "table_id", "version", "data_version", "children")
    }
    watch.cursor = json.dumps({"tables": {"sales": seen}, "waiting": {"child": ["a"]}, "held": {}})
    assert asked(watch) == ""
    pipeline.instance.add_dynamic_partitions("shops", ["a"])
    assert [asked(watch), asked(watch)] == ["a", ""]


def test_an_unreadable_source_stops_only_what_reads_it(pipeline, capfd):
    good, bad = sales(pipeline, "a", name="good"), sales(pipeline, "a", name="bad")
    assets = [
        lake_source("good"),
        lake_source("bad"),
        lake_asset(name="of_good")(lambda good: good),
        lake_asset(name="of_bad")(lambda bad: bad),
        lake_asset(name="of_both")(lambda of_good, bad: bad),
    ]
    watch = Watch(pipeline, assets, build_lake_sensor(["bad", "good"]))
    watch.tick(runs=False)
    for changed, later in (([good], "of_both"), ([good, bad], "of_bad of_both")):
        for table in changed:
            sell(table, "b")
        files = {path: path.read_bytes() for path in Path(bad.uri).rglob("*") if path.is_file()}
        for path in files:
            path.write_bytes(b"{ damaged")
        assert [watch.tick(runs=False), watch.tick(runs=False)] == [[("of_good", None)], []]
        assert "bad cannot be read" in capfd.readouterr().err
        with pytest.raises(LakeError):
            Watch(pipeline, assets, build_lake_sensor(["bad"])).tick()
        for path, content in files.items():
            path.write_bytes(content)
        assert [watch.tick(runs=False), watch.tick(runs=False)] == [[(later, None)], []]


@pytest.mark.parametrize(("compacts", "later"), [(False, "c"), (True, "c"), (False, "cd")])
@pytest.mark.parametrize("format", ["delta"])
def test_a_table_that_is_put_back_from_a_backup_has_changed(pipeline, tmp_path, compacts, later):
    table = sales(pipeline, "a")
    watch = watching(pipeline, dg.StaticPartitionsDefinition(list("abcd")))
    shutil.copytree(table.uri, tmp_path / "backup")
    sell(table, "b")
    assert not compacts or table.compact().committed
    assert asked(watch) == "ab"
    [before] = watch.observed
    pipeline.instance.report_runless_asset_event(dg.AssetMaterialization("child", partition="b"))
    shutil.rmtree(table.uri)
    shutil.move(tmp_path / "backup", table.uri)
    for shop in later:
        sell(pipeline.lake.table("sales"), shop)
    assert asked(watch) == f"ab{later}"
    [after] = watch.observed
    assert (asked(watch), before.data_version != after.data_version) == ("", True)
    pipeline.run(watch.assets[0])
    [again] = pipeline.instance.fetch_observations(after.asset_key, limit=1).records
    assert again.asset_observation.data_version == after.data_version


def test_a_misspelt_run_tag_fails_the_tick_before_a_change_is_used_up(pipeline):
    pipeline.source("orders", pl.DataFrame({"n": [1]}))
    source, copy = lake_source("orders"), lake_asset(name="copy")(lambda orders: orders)
    sensor = build_lake_sensor([source], run_tags={"lake/full_refresh": "coppy"})
    with pytest.raises(InputError, match="Did you mean 'copy'"):
        Watch(pipeline, [source, copy], sensor).tick()
