"""A cursor names a commit, and commits follow the log."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from pyiceberg.catalog import load_catalog

from dagster_lake import Changes, GapError, build_mirror_asset, lake_asset, lake_view, open_table
from tests.checks import assert_others_agree
from tests.state.test_earlier_files import set_records

pytestmark = pytest.mark.below_dagster


def rows(*ids):
    return pl.DataFrame({"id": ids})


def copy(**reading):
    @lake_asset(mode="merge", primary_key="id", ins={"source": dg.AssetIn(metadata=reading)})
    def copy(source: Changes):
        return source.frame

    return copy


def put_back_after(pipeline, asset, commits):
    """The asset consumes two commits that the backup lacks, and then the source makes others."""
    source = pipeline.source("source", rows(1))
    shutil.copytree(source.uri, backup := f"{source.uri}.backup")
    for id in (2, 3):
        source.append(rows(id))
    pipeline.run(asset)
    shutil.rmtree(source.uri)
    shutil.move(backup, source.uri)
    source = pipeline.lake.table("source")
    for id in range(commits):
        source.append(rows(10 + id))
    return source


@pytest.mark.parametrize("commits", [1, 2, 3])
@pytest.mark.parametrize("format", ["delta"])
def test_a_source_that_is_put_back_from_a_backup_is_a_gap(pipeline, format, commits):
    source = put_back_after(pipeline, copy(), commits)
    with pytest.raises(GapError):
        pipeline.run(copy())
    pipeline.run(copy(), full_refresh="copy")
    source.append(rows(20))
    assert pipeline.run(copy())["copy"]["refresh"] == "incremental"
    assert pipeline.rows("copy") == pipeline.rows("source")


@pytest.mark.parametrize("format", ["delta"])
def test_a_start_version_names_the_new_commit_of_that_number(pipeline, format):
    source = put_back_after(pipeline, copy(), 2)
    pipeline.run(copy(start_version=source.version))
    source.append(rows(20))
    pipeline.run(copy())
    assert pipeline.rows("copy") == [(1,), (2,), (20,), (3,)]


@pytest.mark.parametrize("commits", [2, 3])
def test_a_view_of_it_rebuilds(pipeline, commits):
    view = lake_view(name="view")(lambda source: source.filter(pl.col("id") > 0))
    put_back_after(pipeline, view, commits)
    assert pipeline.run(view)["view"]["refresh"] == "full"
    assert pipeline.rows("view") == pipeline.rows("source")


@pytest.mark.parametrize("format", ["delta"])
def test_a_mirror_of_it_shows_its_rows(pipeline, format):
    put_back_after(pipeline, mirror := build_mirror_asset("source", "iceberg"), 2)
    pipeline.run(mirror)
    assert pipeline.rows("source_iceberg") == pipeline.rows("source")
    assert_others_agree(pipeline.lake.table("source_iceberg"))


def test_an_old_cursor_and_a_copy_of_the_source_are_no_gap(pipeline):
    source = pipeline.source("source", rows(1))
    pipeline.run(copy())
    set_records(pipeline.lake.table("copy"), {"commit/source": None})
    version = pipeline.lake.table("copy").version
    assert pipeline.run(copy())["copy"]["version"] == str(version)
    for id in (2, 3):
        source.append(rows(id))
        assert pipeline.run(copy())["copy"]["refresh"] == "incremental"
        shutil.move(source.uri, backup := f"{source.uri}.backup{id}")
        shutil.copytree(backup, source.uri, copy_function=shutil.copy)  # With new times.
    assert pipeline.rows("copy") == [(1,), (2,), (3,)]


@pytest.mark.parametrize("format", ["delta"])
def test_nor_is_a_cursor_that_an_earlier_release_has_moved(pipeline, format):
    source = pipeline.source("source", rows(1))
    pipeline.run(copy())
    identity = (table := pipeline.lake.table("copy"))._handle.head().records["commit/source"]
    source.append(rows(2))
    pipeline.run(copy())
    set_records(table, {"commit/source": identity})
    source.append(rows(3))
    assert pipeline.run(copy())["copy"]["rows_inserted"] == 1


def turn_back_the_clocks(table):
    """Each writer's clock was further behind than the one before."""
    path = Path(table.uri, table._handle.head().native.path.removeprefix("file://"))
    metadata = json.loads(path.read_text())
    start = metadata["snapshots"][0]["timestamp-ms"]
    for entries in (metadata["snapshots"], metadata["snapshot-log"]):
        for number, entry in enumerate(entries):
            entry["timestamp-ms"] = start - 1000 * number
    path.write_text(json.dumps(metadata))


@pytest.mark.parametrize("dropped", [[], ["_commit_timestamp"], ["_commit_version"]])
@pytest.mark.parametrize("format", ["iceberg"])
def test_the_last_commit_of_a_key_wins_whatever_the_clocks_say(pipeline, format, dropped):
    @lake_asset(mode="merge", primary_key="id", ins={"source": dg.AssetIn(metadata={"changes": "all"})})
    def latest(source: Changes):
        return source.frame.drop(dropped).sort("n", descending=True)

    @lake_asset(
        mode="scd2",
        primary_key="id",
        sequence_by="_commit_timestamp",
        ins={"source": dg.AssetIn(metadata={"changes": "all"})},
    )
    def history(source: Changes):
        return source.frame

    source = pipeline.source("source", rows(1).with_columns(n=0), primary_key="id")
    pipeline.run(latest, history)
    for n in range(1, 7):
        source.update({"n": n}, "id = 1")
    turn_back_the_clocks(source)
    pipeline.run(latest, history)
    assert pipeline.rows("latest") == [(1, 6)]
    assert pipeline.lake.table("history").scan().sort("valid_from").collect()["n"].to_list() == [*range(7)]
    source = pipeline.lake.table("source")
    assert all(source.snapshot(timestamp=each.timestamp).version == each.version for each in source.history())


def test_expiry_keeps_its_oldest_version_although_no_number_orders_it(tmp_path):
    """Iceberg's format version 1 has no sequence numbers."""
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}"}
    (theirs := load_catalog("lake", **catalog)).create_namespace("shop")
    written = theirs.create_table("shop.t", rows(1).to_arrow().schema, properties={"format-version": "1"})
    for id in range(3):
        written.append(rows(id).to_arrow())
    turn_back_the_clocks(open_table("shop.t", catalog={"name": "lake", **catalog}))
    table = open_table("shop.t", catalog={"name": "lake", **catalog})
    version = table.version
    table.set_properties({"format-version": "2"})
    assert table.expire(timedelta(0), keep_last=2, force=True).oldest_version == version
    assert table.scan(version).collect().height == 3
