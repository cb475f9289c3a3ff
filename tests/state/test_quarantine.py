"""The quarantine takes any rows, once."""

from datetime import date, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, Expect, StorageError, lake_asset, open_table
from dagster_lake.table.write.quarantine import Quarantine
from tests.checks import assert_others_agree
from tests.state.machine import NOW
from tests.table.maintenance.test_purge import SECRET, files_with_secret

pytestmark = pytest.mark.below_dagster
PAID = [Expect("paid", "amount > 0", on_violation="quarantine")]


def rejected(*ids):
    return pl.DataFrame({"id": ids, "amount": -1})


def returning(rows):
    return lambda: rows


def follower(**options):
    @lake_asset(mode="append", **{"expect": PAID, **options})
    def out(source: Changes):
        return source.upserts

    return out


@pytest.mark.parametrize(
    ("first", "second", "stored"),
    [
        (pl.Series([1]), pl.Series(["b"]), ["1", "b"]),
        (pl.Series([1]), pl.Series([2.0]), [1, 2]),
        (pl.Series(["a"]), pl.Series([2]), ["a", "2"]),
        (pl.Series([1], dtype=pl.Int16), pl.Series([2**40]), [1, 2**40]),
        (pl.Series([1.5]), pl.Series([{"x": [date(2025, 1, 31)]}]), ["1.5", '{"x":["2025-01-31"]}']),
        (
            pl.Series([{"x": 1}]),
            pl.Series([{"y": b"\xff"}]),
            [{"x": 1, "y": None}, {"x": None, "y": b"\xff"}],
        ),
    ],
)
def test_a_column_may_change_its_type(pipeline, first, second, stored):
    for code in (first, second):
        rows = rejected(1).with_columns(code=code)
        told = pipeline.run(lake_asset(name="out", schema_mode="overwrite", expect=PAID)(returning(rows)))
        assert "warnings" not in told["out"]
    quarantine = pipeline.lake.table("out_quarantine")
    assert quarantine.scan().sort("_quarantined_at").collect()["code"].to_list() == stored
    assert_others_agree(quarantine)


def test_it_takes_columns_that_only_steer_and_that_no_table_could_store(pipeline):
    pipeline.source("out", rejected(0), primary_key="id")
    pipeline._sources.clear()
    odd = {"how long": timedelta(seconds=3), "When": datetime(2025, 1, 31)}
    batches = [rejected(1), rejected(2).with_columns(**odd)]
    for rows in batches:
        is_delete = pl.any_horizontal(
            False, *(pl.col(name).is_null() for name in odd if name in rows.columns)
        )
        out = lake_asset(name="out", mode="merge", primary_key="id", delete_when=is_delete, expect=PAID)
        assert "warnings" not in pipeline.run(out(returning(rows)))["out"]
    [row] = pipeline.lake.table("out_quarantine").scan().filter(id=2).collect().rows()
    assert "PT3S" in row
    assert any(str(value).startswith("2025-01-31") for value in row)


@pytest.mark.parametrize("is_delivered", [True, False])
def test_a_restore_delivers_no_batch_twice(pipeline, is_delivered):
    source = pipeline.source("source", rejected(1))
    first = int(pipeline.run(follower())["out"]["version"])
    source.append(rejected(2, 2))
    with patch.object(Quarantine, "deliver", Quarantine.deliver if is_delivered else lambda _: None):
        pipeline.run(follower())
    for id in (2, 3):
        pipeline.lake.table("out").restore(first)
        source.append(rejected(id))
        pipeline.run(follower())
    source.append(rejected(3))
    pipeline.run(follower())
    assert pipeline.rows("out_quarantine", "id") == [(1,), (2,), (2,), (2,), (3,), (3,)]


def test_each_partition_takes_its_undone_batches_again_without_repeating_them(pipeline):
    source = pipeline.source("source", rejected(1, 2))
    reading = {"source": dg.AssetIn(metadata={"partition_expr": "id"})}
    out = follower(partitions_def=dg.StaticPartitionsDefinition(["1", "2"]), partition_expr="id", ins=reading)
    first = int(pipeline.run(out, partition=("1", "2"))["out"]["version"])
    source.append(rejected(1, 2))
    for _ in range(2):
        pipeline.lake.table("out").restore(first)
        for key in "12":
            pipeline.run(out, partition=key)
    assert pipeline.rows("out_quarantine", "id") == [(1,), (1,), (2,), (2,)]


def test_rows_that_are_erased_from_it_are_nowhere_and_stay_gone(pipeline):
    pipeline.source("source", rejected(1).with_columns(name=pl.lit(SECRET)))
    pipeline.run(follower())
    quarantine = pipeline.lake.table("out_quarantine")
    quarantine.delete("id = 1")
    quarantine.compact(purge=True)
    quarantine.expire(**NOW)
    pipeline.run(follower())
    assert files_with_secret(quarantine) == files_with_secret(pipeline.lake.table("out")) == []


def test_a_failed_delivery_warns_and_is_made_up_even_without_the_rule(pipeline):
    pipeline.source("source", rejected(1))
    with patch.object(Quarantine, "_deliver", side_effect=StorageError("the disk is full.")):
        assert "wait for the next run. Table" in pipeline.run(follower())["out"]["warnings"]
    pipeline.run(follower(expect=[]))
    assert pipeline.rows("out_quarantine", "id") == [(1,)]


def test_a_batch_that_another_engine_cleans_away_is_reported_and_jams_nothing(pipeline):
    source = pipeline.source("source", rejected(1))
    with patch.object(Quarantine, "deliver"):
        pipeline.run(follower())
    [path] = Path(open_table(f"{pipeline.lake.root}/out").uri).glob("_lake/state/*")
    path.unlink()
    source.append(rejected(2))
    assert "the file that held them is gone" in pipeline.run(follower())["out"]["warnings"]
    assert "warnings" not in pipeline.run(follower())["out"]
    assert pipeline.rows("out_quarantine", "id") == [(2,)]
