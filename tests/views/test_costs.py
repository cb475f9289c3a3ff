"""A refresh reads and writes what changed, and says so where it cannot."""

from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from dagster_lake import lake_view, union
from dagster_lake.table.scan import key_index, lookup
from tests.checks import assert_others_agree

pytestmark = pytest.mark.below_dagster

ROWS = 4000
id, shop, at, amount = map(pl.col, ("id", "shop", "at", "amount"))


def orders(start, count):
    return pl.select(id=pl.int_range(start, start + count)).with_columns(
        shop=id % 7, at=datetime(2025, 1, 1) + pl.duration(minutes=id * 30), amount=(id * 7919 % 10_007) / 100
    )


@pytest.fixture
def source(pipeline):
    table = pipeline.source("source", orders(0, ROWS // 8), primary_key="id")
    for part in orders(0, ROWS).slice(ROWS // 8).iter_slices(ROWS // 8):
        table.append(part)
    return table


def refreshed(pipeline, query):
    told = pipeline.run(lake_view(name="view")(lambda source: query(source)))["view"]
    actual, expected = pipeline.lake.table("view").scan(), query(pipeline.lake.table("source").scan())
    assert_frame_equal(actual, expected, check_row_order=False, check_dtypes=False)
    return told


def state_files(pipeline):
    return {
        each: each.stat().st_size for each in Path(pipeline.lake.table("view").uri, "_lake/state").iterdir()
    }


FROM_CHANGES = {
    "ratio": lambda rows: rows.group_by("shop").agg((amount.filter(id > 5).sum() / amount.std()).round(4)),
    "extremes": lambda rows: rows.group_by("shop").agg(at.max(), amount.min(), id.n_unique()),
    "top": lambda rows: rows.top_k(5, by=[amount, id]),
    "latest": lambda rows: rows.sort("at").unique("shop", keep="last"),
    "running": lambda rows: rows.sort("at").with_columns(amount.cum_sum().over("shop")),
    "share": lambda rows: rows.group_by("shop").agg(amount.sum()).with_columns(amount / amount.sum()),
    "dynamic": lambda rows: rows.sort("at").group_by_dynamic("at", every="1w").agg(amount.mean()),
}


@pytest.mark.parametrize("name", FROM_CHANGES)
def test_only_the_changed_rows_are_read(pipeline, source, name):
    refreshed(pipeline, FROM_CHANGES[name])
    source.append(orders(ROWS, 10))
    told = refreshed(pipeline, FROM_CHANGES[name])
    assert (told["refresh"], told["rows_read"]) == ("incremental", 10)


@pytest.mark.parametrize("key", [at.dt.date(), at.dt.truncate("1d"), at.dt.strftime("%Y-%m-%d"), id // 100])
def test_a_key_that_comes_from_a_sorted_column_skips_files(pipeline, source, key):
    query = lambda rows: rows.group_by(key=key).agg(amount.median())  # noqa: E731
    refreshed(pipeline, query)
    source.append(orders(ROWS - 3, 1).with_columns(id=ROWS))
    assert refreshed(pipeline, query)["rows_read"] <= 1 + ROWS // 8


def test_no_row_is_read_twice_and_a_dear_step_is_named(pipeline, source):
    def query(rows):
        medians = rows.group_by("shop").agg(middle=amount.median())
        return rows.join(medians, on="shop").filter(amount > pl.col("middle"))

    assert refreshed(pipeline, query)["rows_read"] == ROWS
    source.append(orders(ROWS, 10))
    told = refreshed(pipeline, query)
    assert (told["refresh"], told["rows_read"]) == ("incremental", ROWS + 10)
    assert "`group_by` read most of the input `source`" in told["refresh_reason"]
    assert "cluster or partition `source`" in told["refresh_reason"]


def test_a_join_finds_scattered_partners_by_the_key_index(pipeline, monkeypatch):
    monkeypatch.setattr(key_index, "FEWEST_ROWS", 1000)
    source = pipeline.source("source", orders(0, ROWS), primary_key="id", key_index=True)
    returns = pipeline.source("returns", pl.DataFrame({"id": [1]}))
    query = lambda source, returns: returns.join(source, on="id", how="left")  # noqa: E731
    view = lake_view(name="view")(query)
    source.delete("id = 700")
    source.merge(orders(900, 1).with_columns(amount=0.5))
    pipeline.run(view)
    returns.append(pl.DataFrame({"id": [2, 700, 900, 3999, None]}))
    assert pipeline.run(view)["view"]["rows_read"] <= 5 + 4
    actual, expected = pipeline.lake.table("view").scan(), query(source.scan(), returns.scan())
    assert_frame_equal(actual, expected, check_row_order=False)


def test_a_frame_that_is_used_twice_is_stored_once(pipeline, source):
    def query(rows):
        for _ in range(8):
            rows = rows.group_by("shop").agg(amount.sum())
            rows = union(rows, rows.filter(shop > 2))
        return rows

    assert refreshed(pipeline, query)["rows_read"] == ROWS
    assert len(state_files(pipeline)) == 8


def test_one_row_among_many_groups_writes_little_and_does_not_scan_the_view(pipeline, monkeypatch):
    monkeypatch.setattr(key_index, "FEWEST_ROWS", 10_000)
    source = pipeline.source("source", orders(0, 100_000).with_columns(shop=id * 7919 % 100_003))
    query = lambda rows: rows.group_by("shop").agg(amount.sum())  # noqa: E731
    refreshed(pipeline, query)
    before, searched, find = state_files(pipeline), [], lookup.candidates

    def candidates(*arguments):
        searched.extend(found := find(*arguments))
        return found

    monkeypatch.setattr(lookup, "candidates", candidates)
    source.append(orders(0, 1).with_columns(shop=pl.lit(50_000, pl.Int64), amount=1.0))
    assert refreshed(pipeline, query)["rows_updated"] == 1
    assert sum(size for path, size in state_files(pipeline).items() if path not in before) < 4096
    assert [len(each.positions) for each in searched] == [1]


def test_a_full_refresh_commits_only_the_rows_that_differ(pipeline, source):
    inner = lake_view(name="view")(lambda source: pl.concat([source, source.filter(shop == 0)]))
    outer = lake_view(name="outer")(lambda view: view.group_by("shop").len())
    pipeline.run(inner, outer)
    source.delete("id = 7")
    source.append(orders(ROWS + 1, 1))
    told = pipeline.run(inner, outer)
    assert told["view"]["rows_read"] == ROWS
    assert [told["view"][key] for key in ("refresh", "rows_inserted", "rows_deleted")] == ["full", 1, 2]
    assert (told["outer"]["refresh"], told["outer"]["rows_read"]) == ("incremental", 3)
    assert dict(pipeline.rows("outer"))[0] == 2 * source.scan().filter(shop == 0).collect().height
    assert_others_agree(pipeline.lake.table("view"))
