"""SQL views as assets."""

from datetime import date, timedelta

import dagster as dg
import polars as pl
import pytest

from dagster_lake import (
    InputError,
    LakeSqlViewsComponent,
    build_sql_view,
    build_sql_views,
    explain_view,
    lake_view,
)
from tests.checks import assert_others_agree, tuples

pytestmark = pytest.mark.below_dagster

ORDERS = pl.DataFrame({"id": [1, 2, 3], "Region": ["eu", "us", "eu"], "amount": [10, 20, None]}).with_columns(
    day=pl.date(2025, 1, pl.col("id") % 2 + 1)
)
REVENUE = "SELECT region, sum(amount) AS amount FROM orders GROUP BY 1"


@pytest.fixture
def orders(pipeline):
    return pipeline.source("orders", ORDERS, primary_key="id")


def rows(pipeline, name):
    return tuples(pipeline.lake.table(name).scan())


def write(folder, files, encoding="utf-8"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode(encoding))
    return folder


@pytest.mark.through_dagster
def test_a_folder_of_views_feeds_and_follows_polars_views(pipeline, orders, tmp_path):
    @lake_view(incremental="require")
    def doubled(orders: pl.LazyFrame) -> pl.LazyFrame:
        return orders.with_columns(pl.col("amount") * 2)

    @lake_view(incremental="require")
    def regions(best: pl.LazyFrame) -> pl.LazyFrame:
        return best.select("Region")

    files = {
        "sales/Revenue.sql": "-- expect: [{name: small, condition: amount < 50}]\n"
        + REVENUE.replace("orders", "doubled"),
        "best.SQL": "FROM SALES.revenue ORDER BY amount DESC LIMIT 1;",
        ".ipynb_checkpoints/best.sql": "not SQL",
        "notes.txt": "not SQL",
    }
    models = build_sql_views(write(tmp_path / "models", files), incremental="require")
    assert [each.key.path for each in models] == [["best"], ["sales", "Revenue"]]
    pipeline.run(doubled, *models, regions)
    assert rows(pipeline, "regions") == [("us",)]
    orders.update({"amount": 30}, "id = 3")
    told = pipeline.run(doubled, *models, regions)
    assert {each["refresh"] for each in told.values()} == {"incremental"}
    assert (rows(pipeline, "best"), rows(pipeline, "regions")) == ([("eu", 80)], [("eu",)])
    assert_others_agree(pipeline.lake.table("best"))


def test_only_a_change_of_meaning_rebuilds(pipeline, orders):
    pipeline.run(build_sql_view("revenue", REVENUE))
    orders.append(ORDERS.head(1).with_columns(id=4, note=pl.lit("new")), schema_mode="merge")
    restyled = (
        "/* New words. */ select REGION,\r\n\tSUM( (o.amount) ) amount -- all\nfrom Orders o group by region;"
    )
    told = pipeline.run(view := build_sql_view("revenue", restyled))["revenue"]
    assert (told["refresh"], told["rows_read"]) == ("incremental", 1)
    assert "`GROUP BY` of" in explain_view(view, pipeline.lake)
    assert (
        pipeline.run(build_sql_view("revenue", REVENUE.replace("sum", "max")))["revenue"]["refresh"] == "full"
    )
    assert rows(pipeline, "revenue") == [("eu", 10), ("us", 20)]


def test_every_format_takes_the_names_that_are_made_up(pipeline, orders):
    sql = "SELECT id, id, count(*), sum(amount), -sum(amount), 1, 'a', 2 AS value FROM orders GROUP BY id"
    pipeline.run(build_sql_view("named", sql))
    table = pipeline.lake.table("named")
    assert table.schema.names == [
        "id",
        "id_1",
        "count_star",
        "sum_amount",
        "amount",
        "value_1",
        "value_2",
        "value",
    ]
    assert_others_agree(table)


@pytest.mark.parametrize("call", ["now()", "current_timestamp", "random()"])
def test_the_clock_and_chance_leave_no_stale_view(pipeline, orders, call):
    sql, seen = f"SELECT {call} AS drawn FROM orders WHERE id = 1", set()
    for _ in range(2):
        told = pipeline.run(build_sql_view("drawn", sql))["drawn"]
        seen.update(rows(pipeline, "drawn"))
    assert (told["refresh"], len(seen)) == ("full", 2)
    assert "differs from run to run" in told["refresh_reason"]
    with pytest.raises(InputError, match='incremental="require"'):
        pipeline.run(build_sql_view("drawn", sql, incremental="require"))


def test_a_median_of_all_rows_is_computed_in_full_when_they_change(pipeline, orders):
    view = build_sql_view("middle", "SELECT median(amount) FROM orders")
    pipeline.run(view)
    assert pipeline.run(view)["middle"]["refresh"] == "unchanged"
    orders.delete("id = 1")
    told = pipeline.run(view)["middle"]
    assert (told["refresh"], rows(pipeline, "middle")) == ("full", [(20,)])
    assert "`median`" in told["refresh_reason"]


def test_a_row_that_fails_commits_nothing_until_it_is_gone(pipeline, orders):
    view = build_sql_view("logs", "SELECT floor(log(amount))::INT AS digits FROM orders")
    pipeline.run(view)
    orders.update({"amount": 0}, "id = 3")
    with pytest.raises(InputError, match=r"logs: its SQL, line 1, column 1.: there is no logarithm of zero"):
        pipeline.run(view)
    assert rows(pipeline, "logs") == [(1,), (1,), (None,)]
    orders.update({"amount": 1000}, "id = 3")
    assert pipeline.run(view)["logs"]["refresh"] == "incremental"
    assert rows(pipeline, "logs") == [(1,), (1,), (3,)]


@pytest.mark.through_dagster
def test_a_comment_sets_partitions_and_pins(pipeline, orders):
    daily = build_sql_view(
        "daily",
        """
        -- partitions_def: {type: daily, start_date: 2025-01-01}
        -- partition_expr: day
        -- ins:
        --   orders: {partition_expr: day}
        SELECT day, count(*) AS orders FROM orders GROUP BY day
        """,
    )
    pinned = build_sql_view(
        "pinned", f"-- ins: {{orders: {{version: {orders.version}}}}}\nSELECT count(*) FROM orders"
    )
    pipeline.run(daily, partition="2025-01-02")
    orders.append(ORDERS.with_columns(pl.col("id") + 3))
    assert pipeline.run(daily, partition="2025-01-02")["daily"]["refresh"] == "incremental"
    pipeline.run(pinned)
    assert (rows(pipeline, "daily"), rows(pipeline, "pinned")) == ([(date(2025, 1, 2), 4)], [(3,)])


def test_the_text_alone_gives_dependencies_lineage_and_options():
    sql = """/*
     * Net revenue.
     *
     * Note: in ```euros```.
     * group_name: gold
     * owners: [team:sales]
     * max_hold_age_days: 2
     */
    WITH paid AS (SELECT * FROM sales.orders),
    top AS (SELECT customer, sum(amount - tax) AS net FROM paid GROUP BY 1)
    SELECT c.name, net, net * 2 AS twice, unknown FROM top, "Customers" c, input
    WHERE id IN (SELECT 1 FROM "my-list")
    """
    view = build_sql_view("net", sql, key_prefix="marts", ins={"input": dg.AssetIn("other")})
    spec = view.get_asset_spec()
    assert (spec.key.path, spec.group_name, spec.owners) == (["marts", "net"], "gold", ["team:sales"])
    assert (spec.description, spec.kinds) == ("Net revenue.\n\nNote: in ```euros```.", {"sql"})
    assert spec.metadata["max_hold_age"] == timedelta(2)
    assert {each.asset_key.to_user_string() for each in spec.deps} == {
        "sales/orders",
        "Customers",
        "other",
        "my-list",
    }
    assert spec.metadata["lake/sql"].value == f"````sql\n{sql.strip()}\n````"
    lineage = spec.metadata["dagster/column_lineage"].value.deps_by_column
    found = {
        name: [f"{each.asset_key.path[-1]}.{each.column_name}" for each in own]
        for name, own in lineage.items()
    }
    assert found == {
        "name": ["Customers.name"],
        **{name: ["orders.amount", "orders.tax"] for name in ("net", "twice")},
    }


def test_a_view_can_be_called_with_frames():
    assert tuples(build_sql_view("revenue", REVENUE)(orders=ORDERS.lazy())) == [("eu", 10), ("us", 20)]


def test_an_unknown_table_is_told_with_the_nearest_key():
    view = build_sql_view("revenue", REVENUE.replace("orders", "order_s"))
    with pytest.raises(dg.DagsterInvalidDefinitionError, match=r'(?s)order_s.*Did you mean.*"orders"'):
        dg.Definitions([view, dg.AssetSpec("orders")]).resolve_asset_graph()


def test_a_file_from_windows_is_the_same_view(tmp_path):
    text = "-- Umsätze.\n-- primary_key: region\n" + REVENUE
    [plain] = build_sql_views(write(tmp_path / "a", {"revenue.sql": text}))
    [saved] = build_sql_views(write(tmp_path / "b", {"revenue.sql": text.replace("\n", "\r\n")}, "utf-8-sig"))
    assert saved.get_asset_spec() == plain.get_asset_spec()


@pytest.mark.parametrize(
    ("files", "encoding", "message"),
    [
        ({}, "utf-8", "there is no folder"),
        ({"notes.txt": ""}, "utf-8", "holds no .sql file"),
        ({"a.sql": "SELECT 'ä'"}, "cp1252", r"a\.sql is not UTF-8"),
        ({"a.sql": "SELECT 1"}, "utf-16", r"a\.sql is not UTF-8"),
        ({"a copy.sql": "SELECT 1"}, "utf-8", "cannot name an asset"),
        ({"sub/a.sql": "SELECT 1\nFROM"}, "utf-8", r"Table sub/a: .*a\.sql, line 2, column 1"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, files, encoding, message):
    with pytest.raises(InputError, match=message):
        build_sql_views(write(tmp_path / "models", files, encoding))


def test_a_component_gives_options_to_all_files(tmp_path):
    write(
        tmp_path / "models",
        {"a.sql": "-- group_name: own\n-- tags: {a: '1'}\nFROM orders", "b.sql": "FROM a"},
    )
    options = {"group_name": "gold", "automation_condition": "on_new_data", "tags": {"b": "2"}}
    component = LakeSqlViewsComponent(folder="models", key_prefix="marts", options=options)
    a, b = (
        each.get_asset_spec() for each in component.build_defs(type("Context", (), {"path": tmp_path})).assets
    )
    assert (a.group_name, a.tags["a"], a.tags["b"], b.group_name) == ("own", "1", "2", "gold")
    assert [each.asset_key.path for each in b.deps] == [["marts", "a"]]
    assert b.automation_condition is not None


def test_a_comment_tells_prose_from_options():
    view = build_sql_view(
        "view",
        """
        -- Description: Top #1 sellers: by region.
        -- expect:
        --   - {name: first, condition: id > 0}
        --
        --   - name: second
        --     condition: coalesce(id, 0) < 9
        -- Columns:
        --   pool: where it was sold
        FROM context
        """,
    )
    assert (
        view.get_asset_spec().description
        == "Top #1 sellers: by region.\n\nColumns:\n  pool: where it was sold"
    )
    assert ({each.name for each in view.check_keys}, view.op.pool) == ({"first", "second"}, None)
