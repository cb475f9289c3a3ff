"""Joins, unions, windows and any aggregate."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from dagster_lake import InputError, create_table, lake_view, union
from dagster_lake.table.api.table import Table
from dagster_lake.table.metadata.handle import TableHandle
from tests.checks import assert_rows, data_files_read
from tests.views.grammar import k, n, random_rows, x
from tests.views.histories import refresh

pytestmark = pytest.mark.below_dagster


def test_a_join_with_one_input_behind_its_cursor_still_follows_the_other(make_table, tmp_path):
    left, right = tables = [make_table(pl.DataFrame({"k": [1]})) for _ in range(2)]
    target, old = TableHandle.at(tmp_path / "view", None), left.version
    left.append(pl.DataFrame({"k": [2]}))
    refresh(target, tables, lambda left, right: left.join(right, "k"))
    right.append(pl.DataFrame({"k": [2]}))
    refresh(target, tables, lambda left, right: left.join(right, "k"), (old, None))
    assert sorted(Table(target).scan().collect()["k"]) == [1, 2]


def test_float_aggregates_of_large_groups_stay_incremental(pipeline):
    rows = pl.DataFrame({"k": range(60_000)}).with_columns(g=k % 3, x=k.sqrt())
    source = pipeline.source("source", rows, primary_key="k")
    query = lambda source: source.group_by("g").agg(x.sum(), top=x.max(), spread=x.std())  # noqa: E731
    view = lake_view(name="view")(query)
    pipeline.run(view)
    source.delete("k = 7")
    told = pipeline.run(view)["view"]
    assert (told["refresh"], told["rows_deleted"] + told["rows_updated"]) == ("incremental", 1)
    assert_frame_equal(pipeline.lake.table("view").scan(), query(source.scan()), check_row_order=False)


def test_a_join_reads_only_the_files_and_columns_of_its_partners(pipeline):
    wide = pl.DataFrame({"k": range(300), "n": 1, "unused": 0})
    facts, names = (
        pipeline.source("facts", wide.head(100), primary_key="k"),
        pipeline.source("names", wide.head(100), primary_key="k"),
    )
    for part in wide.slice(100).iter_slices(100):
        names.append(part)
    view = lake_view(name="view")(lambda facts, names: facts.join(names, on="k").select("k", "n_right"))
    pipeline.run(view)
    facts.append(wide.slice(250, 1))
    with data_files_read() as read:
        assert pipeline.run(view)["view"]["rows_read"] == 1 + 100
    assert len(read & set(names.snapshot().files()["path"])) == 1
    names.update({"unused": 1}, "k < 5")
    assert pipeline.run(view)["view"]["rows_inserted"] == 0


def test_the_choice_of_a_full_refresh_goes_by_how_many_rows_changed(pipeline):
    source = pipeline.source(
        "source", pl.DataFrame({"k": range(150_000), "n": 0}), row_updates="copy_on_write"
    )
    view = lake_view(name="view")(lambda source: source.group_by(k % 50_000).agg(n.max()))
    pipeline.run(view)
    source.update({"n": 1}, "k = 0")
    assert pipeline.run(view)["view"]["refresh"] == "incremental"
    source.update({"n": 2}, "k < 60000")
    assert "cheaper" in pipeline.run(view)["view"]["refresh_reason"]


@pytest.mark.through_dagster
def test_column_lineage_follows_the_query(pipeline):
    for name in ("left", "right"):
        pipeline.source(name, random_rows(random.Random(0), 3))

    @lake_view
    def view(left, right):
        joined = left.filter(x > 0).join(right, on="k").rename({"g": "label"})
        return (
            joined.with_columns(both=n * pl.col("n_right"))
            .group_by("label")
            .agg(pl.sum("both"), pl.col("x", "k").max().name.prefix("top_"))
        )

    lineage = pipeline.run(view)["view"]["column_lineage"].deps_by_column
    assert {
        name: [f"{each.asset_key.path[0]}.{each.column_name}" for each in deps]
        for name, deps in lineage.items()
    } == {
        "label": ["left.g"],
        "both": ["left.n", "right.n"],
        "top_x": ["left.x"],
        "top_k": ["left.k"],
    }


@pytest.mark.parametrize("value", [k / 49, k.cast(pl.Float32) / 10, (k / 10) // 0.1, (k * 0.1) % 0.3])
def test_a_row_that_is_divided_alone_gets_the_value_that_it_had_among_others(make_table, tmp_path, value):
    table, target = (
        make_table(pl.DataFrame({"k": [49, 3, 35, 98, 7]})),
        TableHandle.at(tmp_path / "view", None),
    )
    query = lambda rows: rows.group_by(y=value).agg(pl.len(), pl.sum("k")).with_columns(pl.col("k") / 10)  # noqa: E731
    refresh(target, [table], query)
    for write in (
        lambda: table.delete("k = 49"),
        lambda: table.append(pl.DataFrame({"k": [3]})),
        lambda: table.delete("k = 7"),
    ):
        write()
        assert refresh(target, [table], query).kind == "incremental"
        assert_rows(Table(target).scan(), query(table.scan().collect().rechunk()))


def sums(rows):
    return rows.group_by("k").agg(n.sum())


SORTED = {
    "mixed": (lambda rows: rows.sort(n).group_by("g").agg(k.last() - k.sort().first()), True),
    "ties": (lambda rows: rows.sort(n).with_columns(k.cum_sum().over("g", order_by=k % 2)), True),
    "index": (lambda rows: rows.sort(n).group_by("g").agg(k.index_of(4)), True),
    "any": (lambda rows: rows.sort(n).unique("g", maintain_order=True), True),
    "named count": (lambda rows: rows.group_by("g").len(name="rows"), True),
    "quantile": (lambda rows: rows.group_by("g").quantile(0.5, interpolation="lower"), True),
    "own order": (
        lambda rows: rows.group_by("g").agg(k.sort_by(n).last(), some=n.sort().head(2).sum()),
        True,
    ),
    "half sorted": (lambda rows: rows.group_by("g").agg(k.last() - k.sort().first()), False),
    "listed": (lambda rows: rows.group_by("g").agg(k.head(2).sort()), False),
    "joined": (lambda rows: sums(rows).sort(n).join(sums(rows), "k", maintain_order="left").head(3), True),
    "united": (lambda rows: union(sums(rows).sort(n), sums(rows).sort(k)).with_row_index(), True),
}


@pytest.mark.parametrize("name", SORTED)
def test_an_order_is_kept_or_the_query_is_not_incremental(tmp_path, name):
    query, is_incremental = SORTED[name]
    rows = pl.DataFrame({"k": range(24)}).with_columns(g=k % 3, n=k * 7 % 24)
    table, target = create_table(tmp_path / "source", rows.schema), TableHandle.at(tmp_path / "view", None)
    table.append(rows)
    if not is_incremental:
        with pytest.raises(InputError, match='incremental="require"'):
            refresh(target, [table], query)
        return
    refresh(target, [table], query)
    table.delete("k = 7")
    assert refresh(target, [table], query).kind == "incremental"
    assert_rows(Table(target).scan(), query(table.scan().collect().lazy()))
