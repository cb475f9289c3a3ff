"""Every shape of asset has the same pins, and writes once."""

import logging
import time
from dataclasses import replace
from datetime import timedelta

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, InputError, LakeIOManager, LakeResource, UnsupportedError, lake_asset
from dagster_lake.orchestration.execution import progress
from tests.orchestration.harness import QUIET


def row(id):
    return pl.DataFrame({"id": [id]})


def test_all_steps_of_a_run_read_one_version_while_others_write(pipeline):
    source = pipeline.source("source", row(1))
    start = source.version

    @lake_asset
    def first(source: pl.DataFrame, lake: LakeResource):
        time.sleep(0.02)  # File times are coarse.
        lake.table("source").append(row(2))
        return source

    second = lake_asset(name="second", deps=[first])(lambda source: source)

    @dg.asset(deps=[second, "source"])
    def third(lake: LakeResource):
        return lake.store(lake.load("source"))

    told = pipeline.run(first, second, third)
    assert {each["versions_read"] for each in told.values()} == {f"source={start}"}
    pipeline.run(first, second, third, select=[second, third])
    assert pipeline.rows("third") == [(1,), (2,)]
    pipeline.run(first, second, third, select=[second, third], versions=told["third"]["versions_read"])
    assert pipeline.rows("second") == pipeline.rows("third") == [(1,)]
    with pytest.raises(InputError, match=r"names 'sourc'.*Did you mean 'source'"):
        pipeline.run(first, second, select=[second], versions=f"sourc={start}")


def test_an_upstream_that_writes_by_hand_is_seen_in_the_same_run(pipeline):
    table = pipeline.source("manual", row(1))
    pipeline._sources.clear()
    manual = dg.asset(name="manual")(lambda: table.append(row(2)) and dg.MaterializeResult())
    reader = lake_asset(name="reader")(lambda manual: manual)
    pipeline.run(manual, reader)
    assert pipeline.rows("reader") == [(1,), (2,)]


def test_a_table_whose_clock_runs_ahead_is_read_as_dagster_last_knew_it(pipeline, monkeypatch):
    upstream, reader = (
        lake_asset(name="upstream", mode="append")(lambda: row(1)),
        lake_asset(name="reader")(lambda upstream: upstream),
    )
    first = int(pipeline.run(upstream)["upstream"]["version"])
    pipeline.run(upstream)
    kind = type(pipeline.lake.table("upstream")._handle.format)
    real = kind.commits

    def commits(*arguments):
        for commit in real(*arguments):
            yield replace(commit, timestamp=commit.timestamp + timedelta(hours=commit.version != first))

    monkeypatch.setattr(kind, "commits", commits)
    pipeline.run(upstream, reader, select=[reader])
    assert len(pipeline.rows("reader")) == 2


def test_an_asset_check_reads_the_version_just_written(pipeline):
    asset, seen = lake_asset(name="out", mode="append")(lambda: row(1)), []

    def check(name, **arguments):
        @dg.asset_check(asset=asset, name=name, **arguments)
        def counts(out: pl.DataFrame, lake: LakeResource):
            seen.append(out.height)
            lake.table("out").append(row(2))
            return dg.AssetCheckResult(passed=True)

        return counts

    dg.materialize([asset, check("one"), check("two")], resources=pipeline.resources, run_config=QUIET)
    assert seen == [1, 1]


def test_deps_and_the_resource_alone_consume_changes_once(pipeline):
    source, failures = pipeline.source("source", row(1)), []
    del pipeline.resources["io_manager"]

    def asset(name, compute):
        @dg.asset(
            name=name,
            deps=["source"],
            metadata={"mode": "append"},
            retry_policy=dg.RetryPolicy(max_retries=1),
        )
        def copy(context, lake: LakeResource) -> dg.MaterializeResult:
            result = lake.store(compute(lake))
            if context.retry_number == 0:
                failures.append(name)
                raise RuntimeError("after the commit")
            return result

        return copy

    assets = (
        asset("new", lambda lake: lake.load("source", Changes).upserts),
        asset("all", lambda lake: lake.load("source", pl.DataFrame)),
    )
    pipeline.run(*assets)
    source.append(row(2))
    told = pipeline.run(*assets)
    assert (len(failures), told["new"]["rows_inserted"]) == (4, 1)
    assert (pipeline.rows("new"), pipeline.rows("all")) == ([(1,), (2,)], [(1,), (1,), (2,)])


def test_the_resource_alone_reads_and_writes_partitions(pipeline):
    options = {
        "partitions_def": dg.StaticPartitionsDefinition(["1", "2"]),
        "metadata": {"partition_expr": "id"},
    }
    upstream = dg.asset(name="upstream", **options)(lambda context: row(int(context.partition_key)))

    @dg.asset(deps=[upstream], **options)
    def copy(lake: LakeResource):
        return lake.store(lake.load(upstream))

    for key in "121":
        assert pipeline.run(upstream, copy, partition=key)["copy"]["rows_inserted"] == 1
    assert pipeline.rows("copy") == [(1,), (2,)]


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda lake: lake.load("source"), "Add it to the asset's `deps`"),
        (lambda lake: lake.store(row(1), "source"), "one of the assets that the running step computes"),
        (lambda lake: [lake.store(row(1)), lake.store(row(2))], "stored this asset already"),
        (lambda lake: lake.load("source", colums=["id"]), "Did you mean 'columns'"),
    ],
)
def test_a_misuse_of_the_resource_is_refused(pipeline, compute, message):
    pipeline.source("source", row(1))

    @dg.asset
    def out(lake: LakeResource):
        return compute(lake)

    with pytest.raises(InputError, match=message):
        pipeline.run(out)


def test_the_assets_of_a_multi_asset_catch_up_after_one_failed(pipeline):
    source, failures = pipeline.source("source", row(1)), []

    @dg.multi_asset(outs={name: dg.AssetOut(metadata={"mode": "append"}) for name in ("left", "right")})
    def both(source: Changes):
        yield dg.Output(source.upserts, "left")
        if failures:
            raise failures.pop()
        yield dg.Output(source.upserts, "right")

    pipeline.run(both)
    source.append(row(2))
    failures.append(RuntimeError("between the two"))
    with pytest.raises(RuntimeError):
        pipeline.run(both)
    source.append(row(3))
    assert [each["rows_inserted"] for each in pipeline.run(both).values()] == [0, 1]
    pipeline.run(both)
    assert pipeline.rows("left") == pipeline.rows("right") == [(1,), (2,), (3,)]


def test_a_graph_asset_works_with_another_manager_between_its_ops(pipeline):
    pipeline.source("source", row(1))
    pipeline.resources["memory"] = dg.InMemoryIOManager()

    def graph(between, form):
        def read(source):
            return source

        read.__annotations__["source"] = form
        first, last = (
            dg.op(out=dg.Out(io_manager_key=between))(read),
            dg.op(name="last")(lambda rows: rows * 2),
        )
        return dg.graph_asset(name="out", metadata={"mode": "append"})(lambda source: last(first(source)))

    for _ in range(2):
        pipeline.run(graph("memory", pl.DataFrame))
    assert pipeline.rows("out") == [(2,), (2,)]
    with pytest.raises(UnsupportedError, match="graph-backed"):
        pipeline.run(graph("io_manager", pl.DataFrame))
    with pytest.raises(InputError, match="a step of one op"):
        pipeline.run(graph("memory", Changes))


def test_a_long_step_logs_its_progress(pipeline, monkeypatch):
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0.05)
    pipeline.source("source", row(1))
    slow = lake_asset(name="slow")(lambda source: source.map_batches(lambda rows: time.sleep(0.3) or rows))
    pipeline.run(slow)
    [run] = pipeline.instance.get_runs()
    messages = [entry.user_message for entry in pipeline.instance.all_logs(run.run_id)]
    assert any(each.startswith("Writing slow:") and "1 rows read" in each for each in messages)
    assert not logging.getLogger("dagster_lake").handlers


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: lake_asset(mode="apend")(row), "Did you mean 'append'"),
        (lambda: lake_asset(tags={"lake/full_refresh": "ture"})(row), "Did you mean 'true'"),
        (lambda: lake_asset(ins={"id": dg.AssetIn(metadata={"verison": 1})})(row), "Did you mean 'version'"),
        (lambda: lake_asset(sort_by={"at": "desc"})(row), "the option sort_by is"),
        (lambda: lake_asset(uri="a", catalog_table="b")(row), "not both"),
        (lambda: LakeResource(root="lake", formt="hudi"), "Did you mean 'format'"),
        (lambda: LakeResource(root="lake", format="parquet"), "no format 'parquet'"),
        (lambda: LakeResource(root="lake", layout="dagster_polars"), "Did you mean 'dagster-polars'"),
        (lambda: LakeIOManager(lake=LakeResource(root="lake"), mode="append"), "Give it to each asset"),
    ],
)
def test_a_mistake_is_caught_when_it_is_defined(define, message):
    with pytest.raises(InputError, match=message):
        define()
