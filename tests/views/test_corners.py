"""Queries whose meaning in Polars is easy to miss. Each equals itself on plain frames, after each change."""

from datetime import datetime
from decimal import Decimal

import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

from dagster_lake import InputError, create_table, lake_view, union
from dagster_lake.table.api.table import Table
from dagster_lake.table.metadata.handle import TableHandle
from tests.checks import assert_rows
from tests.views.histories import refresh

pytestmark = pytest.mark.below_dagster

k, g, n, t, b, d = map(pl.col, "kgntbd")
ROWS = pl.DataFrame({"k": range(12)}).with_columns(
    g=pl.when(k % 3 > 0).then((k % 3).cast(pl.String)),
    n=k * 7 % 5,
    t=pl.lit(datetime(2025, 1, 30)) + pl.duration(hours=k * 17),
    b=k % 4 > 0,
    d=k.cast(pl.Decimal(10, 2)) / Decimal(4),
)


def sums(rows):
    return rows.group_by("g").agg(n.sum())


def lists(rows):
    return rows.with_columns(n=pl.concat_list(n + 9, n, n + 4))


FOLLOWED = {
    **{
        f"sql {at}": lambda rows, sql=sql: rows.sql(sql)
        for at, sql in enumerate(
            [
                "SELECT g, sum(n) AS n, count(*), avg(d) / 2 AS half FROM self GROUP BY g HAVING max(k) > 9",
                "select distinct (k - 6) % 4 as r, upper(g) from self where t > '2025-01-31' and k / 2 > 1;",
                "SELECT k / 4 AS q, g, max(t) FROM self GROUP BY q, 2 ORDER BY g DESC, 1 LIMIT 3 -- first",
                "SELECT *, (k IS DISTINCT FROM n) AS differs FROM self ORDER BY g, k LIMIT 9",
                "SELECT sum(n) AS none, count(DISTINCT g) FROM self WHERE k > 99",
            ]
        )
    },
    "first in a list": lambda rows: lists(sums(rows)).explode("n").group_by("g").agg(n.first(), y=n),
    "tie in a list": lambda rows: lists(rows).explode("n").with_columns(y=b.rank("ordinal").over("k")),
    "list of a window": lambda rows: rows.sort(k).with_columns(y=n.over("g", mapping_strategy="join")),
    "start of a month": lambda rows: rows.group_by(t.dt.month_start()).agg(n.median()),
    "counted pivot": lambda rows: rows.pivot(
        "g", ["1", "2"], index="b", values="n", aggregate_function=pl.len()
    ),
    "pivot by a fraction": lambda rows: rows.pivot(
        "n", [1.5, 2.0], index="b", values="k", aggregate_function="sum"
    ),
    "as of a decimal": lambda rows: (
        rows.select("k", "d").sort("d").join_asof(rows.filter(k % 4 == 3).select("d", "n").sort("d"), on="d")
    ),
    "null group of periods": lambda rows: (
        rows.sort(t).group_by_dynamic("t", every="2d", group_by="g").agg(n.sum()).head(3)
    ),
    "null group that rolls": lambda rows: (
        rows.sort(t).rolling("t", period="2d", group_by="g").agg(n.sum()).head(3)
    ),
    "literal of no type": lambda rows: rows.group_by("g").agg(
        pl.len() - pl.when(b).then(2).otherwise(0).sum()
    ),
    "selector with a key": lambda rows: rows.group_by("n").agg(
        (cs.by_name("n") | cs.boolean()).max().name.suffix("_")
    ),
    "bits of each row": lambda rows: rows.sort(k).group_by("g").agg(n.bitwise_count_ones()),
    "bits of all rows": lambda rows: rows.group_by("g").agg(n.bitwise_or()),
    "sum of a literal": lambda rows: rows.sort(k).with_columns(
        y=pl.lit(1).cum_sum().over("g"), z=n.cum_sum().over("g")
    ),
    "literal in a window": lambda rows: rows.with_columns(
        y=(pl.len().over("g") - pl.when(b).then(2).otherwise(0).sum().over("g")) / 2
    ),
    "key used twice": lambda rows: rows.select("k", "n").join(
        rows.select(a=k + 3, c=k + n), left_on=["k", "k"], right_on=["a", "c"], how="full", coalesce=True
    ),
    "bytes": lambda rows: rows.with_columns(y=g.cast(pl.Binary).bin.size()),
    "structs of two types": lambda rows: union(
        rows.select(s=pl.struct(n)), rows.select(s=pl.struct(k, n / 2)), how="vertical_relaxed"
    ),
    "rolling rank": lambda rows: rows.sort(k).with_columns(n.rolling_rank(3).over("g")),
    "many flags": lambda rows: rows.group_by("g").agg(
        n.sort_by([k + each for each in range(25)], descending=[True] * 25).head(2)
    ),
    "window in a struct": lambda rows: rows.with_columns(
        s=pl.struct(n).struct.with_fields(m=k.max().over("g"))
    ),
    "counts of values": lambda rows: rows.group_by("g").agg(n.value_counts().struct.field("count").max()),
    "histogram": lambda rows: rows.group_by("g").agg(n.hist(bins=[0, 2, 5])),
    "appended": lambda rows: rows.group_by("g").agg(n.append(k).sum(), y=n.extend_constant(1, 2).sum()),
    "guessed date": lambda rows: rows.group_by("g").agg(t.dt.date().cast(pl.String).str.to_date().max()),
    "first of a list": lambda rows: lists(rows).with_columns(n.list.eval(pl.first() + 1)),
    "cast behind a filter": lambda rows: rows.with_columns(y=(k * 12).cast(pl.Int8)).filter(k < 10),
}
NOT_FOLLOWED = {
    "list of a window": lambda rows: rows.with_columns(y=n.over("g", mapping_strategy="join")),
    "shifted by a value": lambda rows: rows.group_by("g").agg(
        (n.append(pl.lit(0)) * pl.lit(0).append(n)).sum()
    ),
    "first bits": lambda rows: rows.group_by("g").agg(n.bitwise_count_ones()),
}


def stages(table):
    table.append(ROWS.head(5))
    table.append(ROWS.slice(5, 4))
    yield
    table.append(ROWS.slice(9))
    yield
    table.delete("k in (3, 7)")
    yield


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_followed_query_equals_itself(tmp_path, name):
    query, table = FOLLOWED[name], create_table(tmp_path / "source", ROWS.schema)
    target = TableHandle.at(tmp_path / "view", None)
    for at, _ in enumerate(stages(table)):
        assert refresh(target, [table], query).kind == ("incremental" if at else "full")
        assert_frame_equal(
            Table(target).scan(),
            query(table.scan().collect().lazy()),
            check_row_order=False,
            check_dtypes=False,
        )


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_a_hidden_use_of_the_order_of_rows_is_found(tmp_path, name):
    table = create_table(tmp_path / "source", ROWS.schema)
    with pytest.raises(InputError, match="depends on the order of rows"):
        refresh(TableHandle.at(tmp_path / "view", None), [table], NOT_FOLLOWED[name])


def test_a_scan_by_the_start_of_a_month_skips_no_row(make_table):
    times = [datetime(2025, 1, 2, 12), datetime(2025, 1, 3, 1), datetime(2025, 1, 4, 13)]
    found = (
        make_table(pl.DataFrame({"t": times})).scan().filter(t.dt.month_start() == datetime(2025, 1, 1, 1))
    )
    assert found.collect()["t"].to_list() == [times[1]]


def test_a_query_that_is_computed_in_full_follows_what_only_its_order_depends_on(pipeline):
    def view(by):
        return lake_view(name="view")(
            lambda source: (
                source.sort(by).join(source.select("k"), "k", maintain_order="left_right").select("k").head(1)
            )
        )

    source = pipeline.source("source", pl.DataFrame({"k": [1, 2, 3], "n": [2, 1, 3]}))
    for by, first in ((k, 1), (-k, 3), (n, 2)):
        pipeline.run(view(by))
        assert_rows(pipeline.lake.table("view").scan(), pl.DataFrame({"k": [first]}))
    source.update({"n": 0}, "k = 3")
    pipeline.run(view(n))
    assert_rows(pipeline.lake.table("view").scan(), pl.DataFrame({"k": [3]}))
