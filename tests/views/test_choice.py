"""A view refreshes by the way that is estimated to cost less, and tells what it read."""

import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from dagster_lake import build_sql_view, explain_view, lake_view
from dagster_lake.table.scan import search
from dagster_lake.views import cost

pytestmark = pytest.mark.below_dagster

ROWS = 400_000
id, shop, amount = map(pl.col, ("id", "shop", "amount"))


def orders(start, end):
    return pl.select(id=pl.int_range(start, end)).with_columns(
        shop=id % 10, amount=(id.hash() % 10**9).cast(pl.Int64)
    )


def by_region(orders, shops):
    return orders.join(shops, on="shop").group_by("region").agg(amount.sum())


view = lake_view(name="view")(by_region)


@pytest.fixture
def tables(pipeline, monkeypatch):
    monkeypatch.setattr(cost, "_FEW_CHANGED", 100)
    monkeypatch.setattr(cost, "_FEW_AFFECTED", 10_000)
    shops = pl.select(shop=pl.int_range(10)).with_columns(region=shop % 2)
    tables = [
        pipeline.source(name, rows, primary_key=rows.columns[0], row_updates="merge_on_read")
        for name, rows in (("orders", orders(0, ROWS)), ("shops", shops))
    ]
    pipeline.run(view)
    return tables


CHANGES = {
    "new rows": ("incremental", lambda table, shops: table.append(orders(ROWS, ROWS + 2000))),
    "neighbours": ("incremental", lambda table, shops: table.delete(id < 2000)),
    "half of the rows": ("full", lambda table, shops: table.delete(id % 2 == 0)),
    "few rows with many partners": ("full", lambda table, shops: shops.update({"region": 5}, shop < 5)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_reason_gives_both_estimates_and_the_lower_wins(pipeline, tables, change):
    kind, apply = CHANGES[change]
    apply(*tables)
    explained, told = explain_view(view, pipeline.lake), pipeline.run(view)["view"]
    from_changes, in_full = map(float, re.findall(r"([\d.]+) MiB", told["refresh_reason"]))
    assert (told["refresh"], from_changes < in_full) == (kind, kind == "incremental")
    assert f"{kind}: {told['refresh_reason']}".startswith(explained.splitlines()[0])
    expected = by_region(*(each.scan() for each in tables))
    assert_frame_equal(pipeline.lake.table("view").scan(), expected, check_row_order=False)


def test_a_small_input_stays_incremental_however_much_of_it_changes(pipeline):
    source = pipeline.source("source", orders(0, 1000))
    small = lake_view(name="small")(lambda source: source.group_by("shop").agg(amount.sum()))
    pipeline.run(small)
    source.overwrite(orders(5000, 6000))
    assert pipeline.run(small)["small"]["refresh"] == "incremental"


def test_a_lookup_reads_only_the_row_groups_that_can_match(pipeline):
    source = pipeline.source("source", orders(0, ROWS), row_updates="merge_on_read", primary_key="id")
    source.append(orders(ROWS, ROWS + 10))
    source.delete(id == 200_001)
    returns = pipeline.source("returns", pl.DataFrame({"id": [0]}))
    returned = lake_view(name="returned")(lambda source, returns: returns.join(source, on="id"))
    first = pipeline.run(returned)["returned"]
    returns.append(pl.DataFrame({"id": [200_000, 200_001, 200_002]}))
    told = pipeline.run(returned)["returned"]
    assert pipeline.rows("returned") == sorted(
        orders(0, ROWS).filter(id.is_in([0, 200_000, 200_002])).rows(), key=repr
    )

    whole, part = first["inputs"]["source"], told["inputs"]["source"]
    assert (whole["rows_read"], whole["files_skipped"]) == (ROWS + 9, 0)
    assert 100_000 < part["rows_read"] < ROWS / 2
    assert (part["files_read"], part["files_skipped"]) == (1, whole["files_read"] - 1)
    assert 4 * part["rows_read"] < part["bytes_read"] < whole["bytes_read"] / 2
    for key in ("rows_read", "bytes_read", "files_read", "files_skipped"):
        assert told[key] == part[key] + told["inputs"]["returns"][key]
    assert all(told[f"{phase}_seconds"] > 0 for phase in ("planning", "reading", "committing"))


@pytest.mark.parametrize("format", ["delta", "iceberg"])
@pytest.mark.parametrize("key", ["^k$", "*"])
def test_a_key_named_like_a_pattern_is_estimated_and_searched(pipeline, key, monkeypatch):
    monkeypatch.setattr(cost, "_FEW_CHANGED", 0)
    monkeypatch.setattr(search, "ROW_GROUP_ROWS", 0)
    pipeline.source("left", pl.DataFrame({key: range(5000), "a": 1}))
    right = pipeline.source("right", pl.DataFrame({key: [1]}))
    both = lake_view(name="both")(
        lambda left, right: left.join(right, on=pl.selectors.by_name(key).as_expr())
    )
    pipeline.run(both)
    right.append(pl.DataFrame({key: [2]}))
    assert "estimated cost" in pipeline.run(both)["both"]["refresh_reason"]
    assert pipeline.rows("both") == [(1, 1), (2, 1)]


def test_few_groups_below_a_filter_are_not_taken_to_have_all_changed(pipeline, monkeypatch):
    monkeypatch.setattr(cost, "_FEW_CHANGED", 100)
    sales = pipeline.source("sales", orders(0, ROWS).with_columns(item=id % 20_000))
    pipeline.source("items", pl.select(item=pl.int_range(20_000)).with_columns(kind=pl.col("item") % 100))
    above = build_sql_view(
        "above",
        "SELECT count(*) AS n FROM sales, items WHERE sales.item = items.item AND kind = 7 "
        "AND amount > (SELECT avg(amount) FROM sales AS other WHERE other.item = items.item)",
    )
    pipeline.run(above)
    sales.append(orders(ROWS, ROWS + 500).with_columns(item=id % 20_000))
    assert pipeline.run(above)["above"]["refresh"] == "incremental"
    own = sales.scan().filter(pl.col("item") % 100 == 7)
    assert pipeline.rows("above") == own.select((amount > amount.mean().over("item")).sum()).collect().rows()
