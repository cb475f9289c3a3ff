"""An asset's definition changes while its table lives on."""

import re

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, InputError, LakeIOManager, LakeResource, lake_asset, lake_view

pytestmark = pytest.mark.below_dagster
SHOPS = {"partitions_def": dg.StaticPartitionsDefinition(["a", "b"]), "partition_expr": "shop"}


def rows(*ids):
    return pl.DataFrame({"id": ids})


def follower(name="out", **options):
    @lake_asset(name=name, mode="append", **options)
    def out(source: Changes):
        return source.upserts

    return out


@pytest.mark.parametrize("way", ["delete", "update"])
@pytest.mark.parametrize("has_column", [False, True])
def test_rows_in_no_partition_are_refused_and_each_way_out_works(pipeline, has_column, way):
    @lake_asset(name="sales", schema_mode="merge", **SHOPS)
    def partitioned(context):
        return rows(1 + (context.partition_key == "b")).with_columns(shop=pl.lit(context.partition_key))

    old = rows(1, 2).with_columns(shop=pl.Series(["a", None])) if has_column else rows(1, 2)
    pipeline.run(lake_asset(name="sales")(lambda: old))
    with pytest.raises(InputError, match="no value in 'shop', which are in no partition") as refusal:
        pipeline.run(partitioned, partition="a", full_refresh="true")
    table = pipeline.lake.table("sales")
    if way == "delete":
        table.delete(re.search(r"delete\('(.*)'\)", refusal.value.message)[1])
    else:
        if not has_column:
            table.add_columns({"shop": pl.String})
        table.update({"shop": pl.col("id").replace_strict({1: "a", 2: "b"})}, "true")
    for key in "ab":
        pipeline.run(partitioned, partition=key)
    assert pipeline.rows("sales") == [(1, "a"), (2, "b")]


def test_so_are_those_of_a_view_and_of_a_time_without_partitions(pipeline):
    source = pipeline.source("source", rows(1).with_columns(shop=pl.lit("a")))
    reading = {"source": dg.AssetIn(metadata={"partition_expr": "shop"})}
    view = lake_view(name="view", ins=reading, **SHOPS)(lambda source: source.select("id", "shop"))
    pipeline.run(view, partition="a")
    source.append(rows(2).with_columns(shop=pl.lit(None, pl.String)))
    pipeline.run(lake_view(name="view")(lambda source: source.select("id", "shop")))
    with pytest.raises(InputError, match="in no partition"):
        pipeline.run(view, partition="a")


@pytest.mark.through_dagster
def test_rows_of_two_code_versions_are_reported_until_a_full_refresh(pipeline):
    source = pipeline.source("source", rows(1))

    def warns(code_version, **tags):
        source.append(rows(1))
        told = pipeline.run(follower(code_version=code_version), **tags)["out"]
        [run] = pipeline.instance.get_runs(limit=1)
        is_logged = any(
            "code_version is" in each.user_message for each in pipeline.instance.all_logs(run.run_id)
        )
        assert is_logged == ("code_version is" in told.get("warnings", ""))
        return is_logged

    assert [warns(each) for each in ("1", "1", "2", "1")] == [False, False, True, True]
    assert [warns("2", full_refresh="true"), warns("2")] == [False, False]


def test_each_partition_has_its_own_code_version(pipeline):
    source = pipeline.source("source", pl.DataFrame({"shop": ["a", "b"], "id": 1}))

    def warns(code_version, partition, **tags):
        source.append(pl.DataFrame({"shop": ["a", "b"], "id": 1}))
        reading = {"source": dg.AssetIn(metadata={"partition_expr": "shop"})}
        out = follower(code_version=code_version, ins=reading, **SHOPS)
        return "warnings" in pipeline.run(out, partition=partition, **tags)["out"]

    assert not warns(None, ("a", "b"))
    assert [warns("2", "a", full_refresh="true"), warns("2", "a"), warns("2", "b")] == [False, False, True]


def test_a_full_refresh_can_name_its_assets(pipeline):
    source = pipeline.source("source", rows(1))
    view = lake_view(name="view", key_prefix="gold", ins={"source": dg.AssetIn("source")})(
        lambda source: source.filter(pl.col("id") > 0)
    )
    assets = follower("one"), follower("other"), view
    pipeline.run(*assets)
    for tag, wanted in (
        ("one, gold/view", {"one", "gold/view"}),
        ("False", set()),
        ("TRUE", {"one", "other", "gold/view"}),
    ):
        source.append(rows(2))
        told = pipeline.run(*assets, full_refresh=tag)
        assert {name for name, each in told.items() if each["refresh"] == "full"} == wanted


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("yes", "'true', 'false', or asset keys"),
        ("ture", "Did you mean 'true'"),
        ("source,outt", "Did you mean 'out'"),
        (" ", "is empty"),
    ],
)
def test_a_full_refresh_that_names_no_asset_is_refused(pipeline, tag, message):
    pipeline.source("source", rows(1))
    with pytest.raises(InputError, match=message):
        pipeline.run(follower(), full_refresh=tag)
    assert pipeline.rows("out") is None


@pytest.mark.parametrize(
    ("asset", "why"),
    [
        (lake_asset(name="out", mode="append")(lambda: rows(1)), "no `Changes` input"),
        (lake_asset(name="out")(lambda: None), "returned None"),
        (follower(allow_full_refresh=False), "allow_full_refresh=False"),
    ],
)
def test_a_full_refresh_without_effect_warns(pipeline, asset, why):
    pipeline.source("source", rows(1))
    assert "warnings" not in pipeline.run(asset)["out"]
    assert why in pipeline.run(asset, full_refresh="true")["out"]["warnings"]


@pytest.mark.through_dagster
def test_so_does_one_of_an_asset_that_the_run_leaves_out(pipeline):
    pipeline.source("source", rows(1))
    one, other = follower("one"), follower("other")
    assert "warnings" not in pipeline.run(one, other, full_refresh="other")["one"]
    told = pipeline.run(one, other, select=[one], full_refresh="other")["one"]
    assert "no effect on 'other'" in told["warnings"]


def test_the_reason_for_an_idle_run_does_not_speak_for_its_lookups(pipeline):
    @lake_asset(mode="append")
    def out(source: Changes, names: pl.LazyFrame):
        return source.upserts.join(names, "id")

    pipeline.source("source", rows(1))
    names = pipeline.source("names", rows(1))
    pipeline.run(out)
    names.append(rows(2))
    assert "The others are lookups" in pipeline.run(out)["out"]["refresh_reason"]


@pytest.mark.parametrize("format", ["iceberg"])
def test_tables_of_one_name_in_two_catalogs_hold_their_source_apart(pipeline, tmp_path, format):
    source, lakes = pipeline.source("source", rows(1)), {}
    for name in ("dev", "prod"):
        catalog = {
            "type": "sql",
            "uri": f"sqlite:///{tmp_path}/{name}.db",
            "warehouse": f"file://{tmp_path}/{name}",
        }
        lakes[name] = other = type(pipeline)(tmp_path, format, pipeline.instance)
        other.lake = LakeResource(catalog=catalog)
        other.resources = {"lake": other.lake, "io_manager": LakeIOManager(lake=other.lake)}
        other._sources = [dg.AssetSpec("source", metadata={"uri": source.uri})]
        other.run(follower())
    first = source.version
    source.append(rows(2))
    lakes["prod"].run(follower())
    assert [hold.version for hold in source.holds()] == [first, source.version]
    assert len({hold.holder for hold in source.holds()}) == 2
