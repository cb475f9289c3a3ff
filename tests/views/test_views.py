"""A view equals its query, however it was refreshed."""

import operator
import random
import shutil
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial

import dagster as dg
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from dagster_lake import InputError, lake_view
from tests.checks import assert_others_agree, data_files_read

pytestmark = pytest.mark.below_dagster

SCHEMA = {
    "id": pl.Int64,
    "g": pl.String,
    "n": pl.Int32,
    "x": pl.Float64,
    "d": pl.Decimal(9, 2),
    "tags": pl.List(pl.String),
}
g, n, x = pl.col("g"), pl.col("n"), pl.col("x")


def random_rows(chance, ids):
    choices = [
        ["a", "b", "c", None],
        [-3, 0, 2, 7, None],
        [0.1, -2.5, 1e9, 3e-7, None],
        [Decimal("1.25"), Decimal("-0.10"), None],
        [[], ["p"], ["p", "q"], None],
    ]
    return pl.DataFrame([(id, *map(chance.choice, choices)) for id in ids], schema=SCHEMA, orient="row")


def view_of(query, **options):
    return lake_view(name="view", **options)(lambda source: query(source))


def assert_equals_query(pipeline, query):
    actual = pipeline.lake.table("view").scan().collect()
    expected = query(pipeline.lake.table("source").scan().collect().lazy()).lazy().collect()
    order = [name for name, kind in actual.schema.items() if not kind.is_float()]
    order += [name for name in actual.columns if name not in order]
    assert_frame_equal(
        actual.sort(order), expected.cast(actual.schema).sort(order), rel_tol=1e-9, abs_tol=1e-12
    )


@pytest.fixture
def source(pipeline):
    return pipeline.source("source", random_rows(random.Random(0), range(120)), primary_key="id")


INCREMENTAL = {
    "filter": lambda rows: rows.filter(n > 0, g.is_in(["a", "b"])).with_columns(y=x * 2).drop("d"),
    "duplicates": lambda rows: rows.select("g", big=n > 1).drop_nulls("g").rename({"g": "h"}),
    "explode": lambda rows: rows.pipe(lambda piped: piped.explode("tags")).select("tags", "n").sort("n"),
    "sums": lambda rows: rows.group_by("g").agg(n.sum(), x.sum(), pl.sum("d"), pl.len(), c=x.count()),
    "means": lambda rows: rows.group_by("g", odd=n % 2).agg(
        pl.col("n", "x", "d").mean().name.suffix("_mean")
    ),
    "shorthand": lambda rows: rows.select("g", "n", "d").group_by("g").sum(),
    "having": lambda rows: rows.filter(x > 0).group_by(["g", "n"]).len().filter(pl.col("len") > 3).drop("g"),
    "flags": lambda rows: rows.group_by(pl.col("id") // 3).agg((n > 0).sum(), share=(x * n).mean()),
    "top": lambda rows: rows.sort("id", descending=True).head(3),
    "named by a function": lambda rows: rows.select(
        both=pl.struct(pl.col("g", "n").name.map(str.upper)).name.map_fields(lambda name: name * 2)
    ).unnest("both"),
}


@pytest.mark.parametrize("name", INCREMENTAL)
def test_incremental_queries_follow_any_history(pipeline, source, name):
    query, chance, first = INCREMENTAL[name], random.Random(name), source.version
    view = view_of(query, incremental="require")
    writes = [
        lambda: source.merge(random_rows(chance, chance.sample(range(140), 12))),
        lambda: (source.delete("g = 'c'"), source.compact(), source.merge(random_rows(chance, [1, 2, 200]))),
        lambda: source.restore(first),
        lambda: source.delete("id >= 0"),
    ]
    assert pipeline.run(view)["view"]["refresh"] == "full"
    hold = source.snapshot()
    for write in writes:
        assert_equals_query(pipeline, query)
        write()
        assert pipeline.run(view)["view"]["refresh"] == "incremental"
    assert_equals_query(pipeline, query)
    pipeline.lake.table("view").restore(pipeline.lake.table("view").history()[-1].version)
    source.restore(hold.version)
    pipeline.run(view)
    assert_equals_query(pipeline, query)
    assert_others_agree(pipeline.lake.table("view"))


OUTSIDE = pl.LazyFrame({"g": ["a", "b"], "label": ["A", "B"]})
FULL = {
    "grand median": (lambda rows: rows.select(n.median()), "needs all rows", True),
    "unsorted last": (
        lambda rows: rows.select("g", "id").unique("id", keep="last"),
        "Put a `sort` before it",
        True,
    ),
    "cross": (
        lambda rows: rows.select("id").join(rows.select("g").unique(), how="cross"),
        "how='cross'",
        True,
    ),
    "fill": (lambda rows: rows.select("id", "n").fill_null(strategy="max"), "`fill_null`", True),
    "reversed": (lambda rows: OUTSIDE.join(rows, on="g"), "LazyFrame methods alone", True),
    "concat": (lambda rows: pl.concat([rows, rows]).filter(n > 0), "LazyFrame methods alone", True),
    "sql": (lambda rows: rows.sql("SELECT g FROM self WHERE n IN (SELECT max(n) FROM self)"), "`sql`", True),
    "collect": (lambda rows: rows.filter(n == rows.select(n.max()).collect().item()), "collects", True),
    "reduce": (lambda rows: rows.select(pl.reduce(operator.add, [n, n])), "Python code", False),
    "fold": (
        lambda rows: pl.concat([rows.select(pl.fold(0, operator.add, [n]))] * 2),
        "methods alone",
        False,
    ),
    "frame function": (
        lambda rows: pl.concat([rows, rows.map_batches(pl.DataFrame.reverse)]),
        "methods alone",
        False,
    ),
    "rolling map": (
        lambda rows: rows.sort("id").select(pl.col("id").rolling_map(pl.Series.sum, 2)),
        "Python code",
        False,
    ),
    "udf": (
        lambda rows: rows.select(n.map_batches(lambda s: s.abs(), pl.Int32, is_elementwise=True)),
        "Python code",
        False,
    ),
}


@pytest.mark.parametrize("name", FULL)
def test_other_queries_refresh_in_full_and_say_why(pipeline, source, name):
    query, reason, is_closed = FULL[name]
    pipeline.run(view_of(query))
    source.merge(random_rows(random.Random(1), range(110, 130)))
    told = pipeline.run(view_of(query))["view"]
    assert told["refresh"] == "full"
    assert reason in told["refresh_reason"]
    assert_equals_query(pipeline, query)
    assert pipeline.run(view_of(query))["view"]["refresh"] == ("unchanged" if is_closed else "full")
    with pytest.raises(InputError, match='incremental="require"'):
        pipeline.run(view_of(query, incremental="require"))


def test_a_join_follows_both_inputs(pipeline, source):
    labels = pipeline.source("labels", OUTSIDE.collect())
    view = lake_view(name="view")(lambda source, labels: source.join(labels, on="g").select("label").unique())
    pipeline.run(view)
    labels.update({"label": "Z"}, "g = 'a'")
    pipeline.run(view)
    assert pipeline.rows("view") == [("B",), ("Z",)]


@pytest.mark.through_dagster
def test_only_changed_rows_of_used_columns_count(pipeline, source):
    view = view_of(lambda rows: rows.group_by("g").agg(n.sum()))
    before = pipeline.run(view)["view"]
    source.update({"x": 5.0}, "id < 3")
    after = pipeline.run(view)["view"]
    assert (after["rows_read"], after["rows_updated"], after["data_version"]) == (
        6,
        0,
        before["data_version"],
    )
    source.append(
        random_rows(random.Random(0), [500]).with_columns(g=pl.lit("a"), n=pl.lit(1, pl.Int32), extra=1),
        schema_mode="merge",
    )
    after = pipeline.run(view)["view"]
    assert (after["refresh"], after["rows_read"], after["rows_updated"]) == ("incremental", 1, 1)
    with data_files_read() as read:
        assert pipeline.run(view)["view"]["refresh"] == "unchanged"
    assert not read


def test_a_changed_literal_or_a_new_column_rebuilds(pipeline, source):
    for limit in (0, 2):
        told = pipeline.run(view_of(lambda rows, limit=limit: rows.filter(n > limit)))["view"]
    assert (told["refresh"], "has changed" in told["refresh_reason"]) == ("full", True)
    source.append(random_rows(random.Random(0), [500]).with_columns(extra=1), schema_mode="merge")
    pipeline.run(view_of(lambda rows: rows.filter(n > 2)))
    assert_equals_query(pipeline, lambda rows: rows.filter(n > 2))


@pytest.mark.parametrize("outlier", [1e300, 1.7e308, 5e-324, float("inf"), float("-inf"), float("nan")])
def test_a_retracted_outlier_leaves_no_trace(pipeline, outlier):
    source = pipeline.source(
        "source", pl.DataFrame({"id": [1, 2], "g": [0, 1], "x": [0.1, 0.0]}), primary_key="id"
    )
    view = view_of(lambda rows: rows.group_by("g").agg(x.sum()))
    pipeline.run(view)
    source.append(pl.DataFrame({"id": [3, 4], "g": [0, 1], "x": outlier}))
    pipeline.run(view)
    assert repr(pipeline.rows("view")) == repr([(0, 0.1 + outlier), (1, outlier)])
    source.delete("id > 2")
    assert pipeline.run(view)["view"]["refresh"] == "incremental"
    assert pipeline.rows("view") == [(0, 0.1), (1, 0.0)]


def test_a_sum_that_would_wrap_around_is_an_error(pipeline):
    pipeline.source("source", pl.DataFrame({"g": 0, "n": [2**31 - 1] * 2}).cast({"n": pl.Int32}))
    with pytest.raises(InputError, match="'n' does not fit Int32"):
        pipeline.run(view_of(lambda rows: rows.group_by("g").agg(n.sum())))


def lose_state(view, source):
    shutil.rmtree(f"{view.uri}/_lake/state")


def lose_history(view, source):
    source.release_hold(source.holds()[0].holder)
    source.expire(timedelta(0), force=True)


def tamper(view, source):
    view.update({"n": 0}, "g = 'a'")
    view.append(view.scan())
    view.compact()


@pytest.mark.parametrize(
    ("cause", "reason"), [(lose_state, "state file"), (lose_history, "gone"), (tamper, "writer")]
)
def test_on_a_gap_a_view_rebuilds_and_says_why(pipeline, source, cause, reason):
    query = INCREMENTAL["sums"]
    pipeline.run(view_of(query))
    source.delete("id < 5")
    cause(pipeline.lake.table("view"), source)
    told = pipeline.run(view_of(query))["view"]
    assert (told["refresh"], reason in told["refresh_reason"]) == ("full", True)
    assert_equals_query(pipeline, query)


@pytest.mark.through_dagster
def test_views_feed_views_through_narrowed_inputs(pipeline, source):
    inner = view_of(
        lambda rows: rows.group_by("g", "n").len(), ins={"source": dg.AssetIn(metadata={"where": "x > 0"})}
    )
    outer = lake_view(name="outer")(lambda view: view.group_by("g").agg(pl.sum("len")))
    pipeline.run(inner, outer)
    source.merge(random_rows(random.Random(1), range(20)))
    assert {told["refresh"] for told in pipeline.run(inner, outer).values()} == {"incremental"}
    assert dict(pipeline.rows("outer")) == dict(
        source.scan().filter(x > 0).group_by("g").len().collect().rows()
    )


def test_a_view_can_be_called_like_a_function():
    rows = pl.LazyFrame({"g": ["a", "a"]})
    assert view_of(lambda rows: rows.group_by("g").len())(rows).collect().rows() == [("a", 2)]


def test_infinite_literals_are_told_apart(pipeline, source):
    for limit in (float("inf"), float("-inf"), float("nan")):
        query = partial(lambda limit, rows: rows.group_by("g").agg((x < limit).sum()), limit)
        assert pipeline.run(view_of(query, incremental="require"))["view"]["refresh"] == "full"
        assert_equals_query(pipeline, query)


def test_a_filter_on_the_clock_is_never_stale(pipeline):
    pipeline.source("source", pl.DataFrame({"at": [datetime(2000, 1, 1)]}))
    view = view_of(lambda rows: rows, ins={"source": dg.AssetIn(metadata={"where": "at < now()"})})
    assert [pipeline.run(view)["view"]["refresh"] for _ in range(2)] == ["full", "full"]


def test_a_rebuild_does_not_go_back_behind_the_cursor_unasked(pipeline, source):
    view, pin = view_of(FULL["concat"][0]), f"source={source.version}"
    source.delete("id < 60")
    pipeline.run(view)
    with pytest.raises(InputError, match="consumed already"):
        pipeline.run(view, versions=pin)
    assert pipeline.run(view, versions=pin, full_refresh="true")["view"]["refresh"] == "full"


def test_a_file_outside_the_inputs_is_never_stale(pipeline, source, tmp_path):
    path = tmp_path / "labels.parquet"
    for query in (
        lambda rows: rows.join(pl.scan_parquet(path), on="g"),
        lambda rows: pl.concat([rows.select("g"), pl.scan_parquet(path).select("g")]),
        lambda rows: rows.join(pl.read_parquet(path).lazy(), on="g"),
        lambda rows: rows.sql(f"SELECT g FROM self UNION ALL SELECT g FROM read_parquet('{path}')"),
    ):
        for label in "ab":
            pl.DataFrame({"g": [label]}).write_parquet(path)
            assert pipeline.run(view_of(query))["view"]["refresh"] == "full"
            assert_equals_query(pipeline, query)


def test_a_set_of_values_is_the_same_query_in_any_order(pipeline, source):
    views = [view_of(lambda rows, each=each: rows.filter(g.is_in(list(each)))) for each in ("ab", "ba", "bc")]
    assert [pipeline.run(view)["view"]["refresh"] for view in views] == ["full", "unchanged", "full"]


def test_a_join_that_is_validated_fails_when_a_key_repeats(pipeline, source):
    labels = pipeline.source("labels", OUTSIDE.collect())
    view = lake_view(name="view")(lambda source, labels: source.join(labels, on="g", validate="m:1"))
    pipeline.run(view)
    before = pipeline.lake.table("view").version
    labels.append(pl.DataFrame({"g": ["a"], "label": ["again"]}))
    with pytest.raises(Exception, match="m:1 validation"):
        pipeline.run(view)
    assert pipeline.lake.table("view").version == before
    labels.delete("label = 'again'")
    assert pipeline.run(view)["view"]["refresh"] == "incremental"
