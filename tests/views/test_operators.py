"""Joins, unions, windows and any aggregate: a view equals recomputation, for any query and history."""

import os
import random
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from dagster_lake import InputError, create_table, explain_view, lake_view, union
from dagster_lake.table.api.table import Table
from dagster_lake.table.incremental.cursors import Source
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import DEFAULT_HOLD_AGE
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.metadata.time_travel import resolve_state
from dagster_lake.table.transaction import commit
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.views.refresh import ViewPolicy, ViewRefresh, view_input
from tests.checks import assert_rows, data_files_read
from tests.parts import FORMATS, IS_THOROUGH

pytestmark = pytest.mark.below_dagster

SCHEMA = {"k": pl.Int64, "g": pl.String, "n": pl.Int64, "x": pl.Float64}
k, g, n, x = map(pl.col, SCHEMA)


def four(rows):
    return rows.select(list(SCHEMA)).cast(SCHEMA)


UNARY = [
    lambda rows: rows.filter((n > 0) | g.is_null()),
    lambda rows: rows.with_columns(k=k % 3, x=x * 0.5),
    lambda rows: rows.drop_nulls("g").rename({"k": "n", "n": "k"}),
    lambda rows: rows.with_columns(k=pl.concat_list(k, n)).explode("k"),
    lambda rows: rows.select("k", "g", both=pl.struct(n, x)).unnest("both"),
    lambda rows: rows.group_by("k", "g").agg(n.sum(), x.sum()),
    lambda rows: rows.group_by("g").agg(k=pl.len(), n=n.count(), x=n.mean()).filter(k > 1),
    lambda rows: rows.group_by("k").agg(g.min(), n.n_unique(), x.median()),
    lambda rows: rows.group_by(k % 2, "g").agg(n.max() - n.min(), x.sum()),
    lambda rows: rows.group_by("k", "g").having(pl.len() > 1).max(),
    lambda rows: rows.unique(),
    lambda rows: rows.sort(n, x, g).with_columns(k=k + 1).unique("k", keep="last"),
    lambda rows: rows.sort(x, n, k).group_by("g").agg(pl.all().first()),
    lambda rows: rows.with_columns(n=n - n.min().over("g")),
    lambda rows: rows.filter(x == x.max().over("k", "g")),
    lambda rows: rows.sort(k, n, x).with_columns(n=n.cum_sum().over("g")).unique("g", keep="last"),
    lambda rows: rows.select(k=pl.len(), n=n.sum(), x=x.sum()).with_columns(g=pl.lit("a")),
    lambda rows: rows.group_by("k").agg(n.sum(), x.sum()).sort("n", "k").head(2).with_columns(g=pl.lit("b")),
]
BINARY = [
    lambda left, right: union(left, right),
    lambda left, right: left.join(right, on=["k", "g"], nulls_equal=True).with_columns(
        n=n + pl.col("n_right")
    ),
    lambda left, right: left.join(right, left_on=k + 1, right_on=k.cast(pl.Int32)).with_columns(x="x_right"),
    lambda left, right: left.join(right, "k", "left").with_columns(g="g_right"),
    lambda left, right: left.join(right, "k", "right").with_columns(n="n_right"),
    lambda left, right: left.join(right, "k", "full", coalesce=True).with_columns(n="n_right"),
    lambda left, right: left.join(right, "g", "semi"),
    lambda left, right: left.join(right, ["k", "g"], "anti", nulls_equal=True),
]


def random_query(chance, depth):
    if depth == 0:
        side = chance.randrange(2)
        return lambda *inputs: four(inputs[side])
    if chance.random() < 0.6:
        step, inner = chance.choice(UNARY), random_query(chance, depth - 1)
        return lambda *inputs: four(step(inner(*inputs)))
    step, parts = chance.choice(BINARY), [random_query(chance, chance.randrange(depth)) for _ in range(2)]
    return lambda *inputs: four(step(*(part(*inputs) for part in parts)))


def random_rows(chance, count):
    values = [[0, 1, 2, 3, 4, None], ["a", "b", "c", None], [-1, 0, 2, 5, None], [0.5, -2.25, 8.0, None]]
    return pl.DataFrame([list(map(chance.choice, values)) for _ in range(count)], SCHEMA, orient="row")


def change(chance, table, versions):
    key = k.eq_missing(chance.choice([0, 1, 2, 3, None]))
    chance.choice(
        [
            lambda: table.append(random_rows(chance, 3), schema_mode="merge"),
            lambda: table.append(random_rows(chance, 1).with_columns(extra=1), schema_mode="merge"),
            lambda: table.delete(key),
            lambda: table.update({"n": n + 1, "g": chance.choice(["a", "c"])}, key),
            lambda: table.update({"k": chance.choice([1, None])}, n == 2),
            table.compact,
            lambda: table.restore(chance.choice(versions)),
        ]
    )()
    versions.append(table.version)


def refresh(target, tables, query, pins=(None, None)):
    """As a step would, without Dagster's overhead."""
    sources = [
        Source(f"t{at}", each._handle, resolve_state(each._handle, pins[at], None))
        for at, each in enumerate(tables)
    ]
    policy = ViewPolicy(DEFAULT_HOLD_AGE, False, True, "overwrite")
    result = query(*map(view_input, sources))
    view = ViewRefresh(target, sources, result, policy, CommitOptions(TableSpec()), ExpectationValidator())
    assert list(view.origins()) == result.collect_schema().names()
    return view.run()


def rounded(rows):
    return Counter(rows.with_columns(x.round(9) + 0.0).collect().rows())


def check_history(tmp_path, format, chance, query, steps):
    tables = [
        create_table(tmp_path / name, SCHEMA, format, row_updates=how)
        for name, how in (("a", "merge_on_read"), ("b", "copy_on_write"))
    ]
    histories = [
        [table.append(random_rows(chance, size)).version] for table, size in zip(tables, (14, 6), strict=True)
    ]
    target = TableHandle.at(tmp_path / "view", None, format)
    assert refresh(target, tables, query).kind == "full"
    kinds = []
    while len(kinds) < steps or "incremental" not in kinds:  # Random changes may miss the query's input.
        assert len(kinds) < 20, "No refresh was incremental."
        for side in chance.choices([0, 1], k=3):
            change(chance, tables[side], histories[side])
        if chance.random() < 0.2:  # A crash between the state and the commit.
            with (
                patch.object(commit, "publish", side_effect=KeyboardInterrupt),
                suppress(KeyboardInterrupt),
            ):
                refresh(target, tables, query)
        outcome = refresh(target, tables, query)
        assert outcome.kind != "full", outcome.reason
        kinds.append(outcome.kind)
        assert rounded(Table(target).scan()) == rounded(
            query(*(each.scan().collect().lazy() for each in tables))
        )


STEPS = [*(lambda left, _, step=step: step(left) for step in UNARY), *BINARY]


@pytest.mark.parametrize("number", range(len(STEPS)))
def test_each_step_follows_any_history(tmp_path, number):
    query = lambda left, right: four(STEPS[number](four(left), four(right)))  # noqa: E731
    check_history(tmp_path, FORMATS[number % 3], random.Random(number), query, steps=4 if IS_THOROUGH else 2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("LAKE_QUERIES", 21 if IS_THOROUGH else 3))))
def test_random_queries_follow_random_histories(tmp_path, seed):
    chance = random.Random(seed)
    check_history(tmp_path, FORMATS[seed % 3], chance, random_query(chance, 3), steps=4)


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


def test_an_explanation_is_that_of_the_next_run(pipeline):
    source = pipeline.source("source", random_rows(random.Random(0), 9))
    view = lake_view(name="view")(lambda source: source.group_by("g").agg(n.max()))
    for step in range(3):
        if step == 1:
            source.append(random_rows(random.Random(1), 2))
        with data_files_read() as read:
            explained = explain_view(view, pipeline.lake)
        assert not read
        told = pipeline.run(view)["view"]
        assert explained == f"{told['refresh']}: {told['refresh_reason']}"
        assert explained.startswith(
            ["full: The view is new", "incremental: Only the touched values of (g)", "unchanged"][step]
        )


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
    "joined": (lambda rows: sums(rows).sort(n).join(sums(rows), "k", maintain_order="left").head(3), False),
    "united": (lambda rows: union(sums(rows).sort(n), sums(rows).sort(k)).with_row_index(), False),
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
    assert_rows(Table(target).scan(), query(table.scan().collect()))
