"""Decorators, inputs, outputs and what a materialization shows."""

from collections.abc import Iterator
from datetime import timedelta

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dagster_lake import (
    Changes,
    InputError,
    LakeIOManager,
    LakeResource,
    SchemaError,
    Snapshot,
    TableNotFoundError,
    lake_asset,
    lake_view,
)
from tests.checks import assert_others_agree, assert_rows, untouched
from tests.orchestration.harness import QUIET

ROWS = pl.DataFrame({"id": [1, 2], "v": ["a", None]})


class Sized(dg.Config):
    rows: int = 2


def plain():
    return ROWS


def with_context(context: dg.AssetExecutionContext) -> pl.LazyFrame:
    return ROWS.lazy().head(len(context.asset_key.path) + 1)


def with_config_and_resource(config: Sized, lake: LakeResource) -> pa.Table:
    assert lake.root
    return ROWS.head(config.rows).to_arrow()


async def asynchronous() -> pd.DataFrame:
    return ROWS.to_pandas()


def generator() -> Iterator[dg.Output]:
    yield dg.Output(ROWS, metadata={"own": 1})


async def asynchronous_generator():
    yield dg.Output(ROWS)


def result() -> dg.MaterializeResult[pl.DataFrame]:
    return dg.MaterializeResult(value=ROWS)


@pytest.mark.parametrize(
    "function",
    [plain, with_context, with_config_and_resource, asynchronous, generator, asynchronous_generator, result],
)
def test_every_function_form_is_stored(pipeline, function):
    asset = lake_asset(name="out", key_prefix="shop", mode="append")(function)
    assert pipeline.run(asset)["shop/out"]["rows_inserted"] == 2
    assert_rows(pipeline.lake.table("shop/out").scan(), ROWS)
    assert pipeline.lake.table(asset).uri == f"{pipeline.lake.root}/shop/out"


def test_a_plain_asset_takes_the_options_as_metadata(pipeline):
    @dg.asset(metadata={"mode": "merge", "primary_key": ["id"]})
    def out():
        return ROWS

    assert [pipeline.run(out)["out"]["rows_updated"] for _ in range(2)] == [0, 2]


@pytest.mark.parametrize(
    "form", [pl.LazyFrame, pl.DataFrame, pa.Table, pa.RecordBatchReader, pd.DataFrame, Snapshot]
)
def test_an_annotation_picks_the_form(pipeline, form):
    pipeline.source("source", ROWS)

    @lake_asset
    def out(source: form):
        assert isinstance(source, form)
        return source.scan() if form is Snapshot else source

    assert pipeline.run(out)["out"]["rows_read"] == 2
    assert pipeline.rows("out") == ROWS.rows()


def test_an_input_can_be_narrowed_and_pinned(pipeline):
    source = pipeline.source("source", ROWS)
    pin = {"version": source.version, "columns": ["id"], "where": "v IS NULL"}
    source.overwrite(ROWS.clear())

    @lake_asset(ins={"source": dg.AssetIn(metadata=pin)})
    def out(source):
        return source

    assert pipeline.run(out)["out"]["versions_read"] == f"source={pin['version']}"
    assert pipeline.rows("out") == [(2,)]
    assert source.expire(timedelta(0), force=True).oldest_version == pin["version"]


def test_run_tags_pin_inputs(pipeline):
    source = pipeline.source("source", ROWS)
    first = source.history()[0]
    source.append(ROWS)

    @lake_asset
    def out(source):
        return source

    assert pipeline.run(out, versions=f"source={first.version}")["out"]["row_count"] == 2
    assert pipeline.run(out)["out"]["row_count"] == 4
    assert pipeline.run(out, as_of=first.timestamp.isoformat())["out"]["row_count"] == 2
    for tags in ({"versions": "source"}, {"full_refresh": "yes"}, {"fullrefresh": "true"}, {"as_of": "noon"}):
        with pytest.raises(InputError):
            pipeline.run(out, **tags)


def test_an_input_reads_what_its_upstream_committed_in_this_run(pipeline):
    @lake_asset(mode="append")
    def upstream():
        return ROWS

    @dg.asset(deps=[upstream])
    def interloper(lake: LakeResource) -> None:
        lake.table("upstream").append(ROWS)

    @lake_asset(deps=[interloper])
    def downstream(upstream):
        return upstream

    told = pipeline.run(upstream, interloper, downstream)
    assert told["downstream"]["versions_read"] == f"upstream={told['upstream']['version']}"
    assert (len(pipeline.rows("upstream")), len(pipeline.rows("downstream"))) == (4, 2)


def test_a_materialization_describes_the_table(pipeline):
    name = "a_b" if pipeline.lake.format == "hudi" else "a|b"
    rows = pl.DataFrame({"id": [1], name: ["![x](http://127.0.0.1/) `q` | <b>\n"], "tags": [["t"]]})
    asset = lake_asset(name="out", primary_key="id", format=pipeline.lake.format)(lambda: rows)
    told, table = pipeline.run(asset)["out"], pipeline.lake.table("out")
    assert (told["version"], told["uri"], told["table_name"]) == (str(table.version), table.uri, "out")
    assert (told["refresh"], told["row_count"], told["rows_inserted"]) == ("full", 1, 1)
    assert [(c.name, c.type) for c in told["column_schema"].columns] == [
        ("id", "int64"),
        (name, "string"),
        ("tags", "list<string>"),
    ]
    assert (
        told["preview"].splitlines()[2]
        == r'| ` 1 ` | `` ![x](http://127.0.0.1/) `q` \| <b>  `` | ` ["t"] ` |'
    )
    assert told["storage_kind"] in asset.get_asset_spec().kinds
    pipeline.resources["io_manager"] = LakeIOManager(lake=pipeline.lake, preview_rows=0)
    assert "preview" not in pipeline.run(asset)["out"]


def test_the_data_version_moves_with_rows_alone(pipeline):
    batches = [ROWS, ROWS, ROWS.clear(), None, ROWS.clear(), ROWS]
    asset = lake_asset(name="out", mode="append")(lambda: batches.pop(0))
    first, second = (pipeline.run(asset)["out"]["data_version"] for _ in range(2))
    assert pipeline.lake.table("out").compact().committed
    pipeline.lake.table("out").expire(timedelta(0), force=True)
    idle = [pipeline.run(asset)["out"] for _ in range(3)]
    assert {(told["refresh"], told["data_version"]) for told in idle} == {("unchanged", second)}
    assert len({first, second, pipeline.run(asset)["out"]["data_version"]}) == 3


def test_none_writes_nothing_and_an_empty_frame_makes_a_table(pipeline):
    results = [None, ROWS.clear()]
    asset = lake_asset(name="out")(lambda: results.pop(0))
    pipeline.run(asset)
    with pytest.raises(TableNotFoundError, match="Materialize the asset out"):
        pipeline.run(asset, reader := lake_asset(name="reader")(lambda out: out), select=[reader])
    pipeline.run(asset)
    assert pipeline.lake.table("out").scan().collect().equals(ROWS.clear())


@pytest.mark.parametrize(
    ("rows", "message"),
    [(ROWS.rename({"v": "w"}), "has 'w'"), (ROWS.cast({"id": pl.String}), "'id' is int64")],
)
def test_a_wrong_frame_fails_the_step_and_leaves_the_table(pipeline, rows, message):
    pipeline.run(lake_asset(name="out")(lambda: ROWS))
    with untouched(pipeline.lake.table("out")), pytest.raises(SchemaError, match=message):
        pipeline.run(lake_asset(name="out")(lambda: rows))


def test_a_table_with_a_uri_is_found_by_its_key(pipeline, tmp_path):
    elsewhere = lake_asset(name="out", uri=tmp_path / "elsewhere", partition_by="id")(lambda: ROWS)
    pipeline.run(elsewhere, lake_asset(name="reader")(lambda out: out))
    assert pipeline.lake.table("out").uri == str(tmp_path / "elsewhere")
    assert pipeline.rows("reader") == ROWS.rows()
    assert_others_agree(pipeline.lake.table("out"))
    pipeline.run(lake_asset(name="out")(lambda: ROWS))
    assert pipeline.lake.table("out").uri == f"{pipeline.lake.root}/out"


def test_declared_options_are_held_against_the_table(pipeline):
    pipeline.run(lake_asset(name="out", mode="append", primary_key="id")(lambda: ROWS))
    pipeline.run(lake_asset(name="out", mode="append", table_properties={"owner": "us"})(lambda: ROWS))
    assert pipeline.lake.table("out").properties == {"owner": "us"}
    with pytest.raises(InputError, match="primary_key is"):
        pipeline.run(lake_asset(name="out", mode="append", primary_key="v")(lambda: ROWS))


def takes_changes(source: Changes):
    return source.upserts


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: lake_asset(mode="upsert")(plain), "mode is 'upsert'"),
        (lambda: lake_asset(mode="merge")(plain), "primary_key"),
        (lambda: lake_asset(primary_keys=["id"])(plain), "Did you mean 'primary_key'"),
        (lambda: lake_asset(sequence_by="id")(plain), 'mode="merge"'),
        (lambda: lake_asset(format="csv")(plain), "no format 'csv'"),
        (lambda: lake_asset(metadata={"write_mode": "append"})(plain), "called `mode`"),
        (lambda: lake_asset(takes_changes), "would lose the other rows"),
        (lambda: lake_view(mode="append")(plain), "takes no `mode`"),
    ],
)
def test_mistakes_are_caught_when_definitions_load(define, message):
    with pytest.raises(InputError, match=message):
        define()


def test_checks_multi_assets_and_load_asset_value_read_tables(pipeline):
    @dg.multi_asset(outs={"one": dg.AssetOut(), "two": dg.AssetOut(metadata={"mode": "append"})})
    def both():
        return ROWS, ROWS

    @dg.asset_check(asset="two")
    def has_rows(two: pl.DataFrame):
        return dg.AssetCheckResult(passed=two.height == 2)

    result = dg.materialize([both, has_rows], resources=pipeline.resources, run_config=QUIET)
    assert [check.passed for check in result.get_asset_check_evaluations()] == [True]
    defs = dg.Definitions(assets=[both], resources=pipeline.resources)
    assert_rows(defs.load_asset_value("one", python_type=pl.DataFrame), ROWS)


def test_the_root_can_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_LAKE_ROOT", str(tmp_path))
    lake = LakeResource(root=dg.EnvVar("TEST_LAKE_ROOT"))
    asset = lake_asset(name="out")(lambda: ROWS)
    dg.materialize([asset], resources={"io_manager": LakeIOManager(lake=lake)}, run_config=QUIET)
    assert lake.table("out").uri == str(tmp_path / "out")
