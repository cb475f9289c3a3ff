"""What is wrong with a query is told by its place and its name."""

import polars as pl
import pytest

from dagster_lake import InputError, build_sql_view

ORDERS = pl.LazyFrame({"id": [1, 2], "amount": [2**62, 2**62], "region": ["eu", "us"]})

IN_THE_TEXT = {
    "SELECT id::UUID FROM orders": "the type `UUID`",
    "SELECT uper(region) FROM orders": "Did you mean 'upper'?",
    "SELECT read_text('secrets.txt') FROM orders": "the function `read_text` is not supported",
    "SELECT md5(region) FROM orders": "the function `md5` is not supported",
    "": "there is no query",
    "-- only a comment": "there is no query",
    "SELECT 1;\nSELECT 2": "line 2, column 1: a view is one query",
    "DROP TABLE orders": "begins with `DROP`",
    "WITH c AS (SELECT 1) INSERT INTO orders FROM c": "one query",
    "COPY orders TO 'out.csv'": "begins with `COPY`",
    "SELECT * FROM read_csv('secrets.csv')": "reads only assets",
    "SELECT (SELECT 1 FROM read_parquet('http://127.0.0.1:9/a'))": "reads only assets",
    "SELECT * FROM 'orders.csv'": "reads only assets",
    'SELECT * FROM "../orders"': "not an asset key",
    "SELECT id,\n  FROM orders WHERE": "line 2, column 15: this is not valid SQL",
    "SELECT 'open FROM orders": "line 1, column 8: a quote or a comment is not closed",
    "SELECT \u2018eu\u2019": "U+2018",
    "SELECT * FROM {{ ref('orders') }}": "Jinja",
    "SELECT * FROM orders a JOIN orders b": "lacks its ON",
    "WITH RECURSIVE c AS (SELECT 1 UNION ALL FROM c) FROM c": "a recursive WITH",
    "SELECT * FROM orders TABLESAMPLE 10%": "is not",
    "SELECT * FROM view": "cannot read itself",
    f"SELECT {'(' * 5000}1{')' * 5000}": "nested over 24 deep",
    f"SELECT {'1, ' * 100_000} 1": "over 200,000 characters",
    f"SELECT {'date(' * 22}1{')' * 22}": "too many ways",
    f"SELECT 1 FROM orders {'JOIN orders ' * 40}": "Give each JOIN its ON",
    "SELECT id,, amount FROM orders": "`,` cannot stand here",
    "SELECT id FROM orders LIMIT 1 WHERE id = 2": "`WHERE` cannot stand here",
    "SELECT count(DISTINCT *) FROM orders": "DISTINCT needs columns",
    "SELECT nvl(id, 0) FROM orders": "Did you mean 'coalesce'?",
    "\x1b[1mSELECT 1": "`\\x1b`",
    "-- Primary key: id\nFROM orders": "`primary_key: value`",
    "-- mode: merge\nFROM orders": "cannot set `mode`",
    "-- expect:\n-- - {name: a, condition: id > 0}\n-- on_violation: fail\nFROM orders": "Indent it",
    "-- expect: [{name: a, condition: coalesce(id, 0) > 0}]\nFROM orders": "in double quotes",
    "-- partitions_def: {type: static, partition_keys: [NO]}\nFROM orders": "gave False in double quotes",
    "-- group_name: Gold Layer\nFROM orders": "Dagster cannot make an asset",
    "SELECT COLUMNS('a.*') FROM orders": "`columns` is not supported",
    "SELECT id IN [1, NULL] FROM orders": "round brackets",
    "FROM range(20) TABLESAMPLE 2 ROWS": "is not supported",
    "FROM range(20) WITH ORDINALITY": "is not supported",
    "SELECT region ~~ 'a' FROM orders": "the operator `~~`",
    "-- primary_kye: id\nFROM orders": "'primary_kye'. Did you mean 'primary_key'?",
    "-- format: delta\n-- format: hudi\nFROM orders": "line 2, column 4: the option format is set twice",
    "-- incremental: required\nFROM orders": "Did you mean 'require'?",
    "-- primary_key: id, region\nFROM orders": "as in [id, region]",
    "-- primary_key = id\nFROM orders": "`primary_key: value`",
    "-- unique_key: id\nFROM orders": "an option of dbt",
    "-- owners: [a\nFROM orders": "not valid YAML",
    "-- ins: {order: {version: 1}}\nFROM orders": "Did you mean 'orders'?",
    "-- expect: [{name: a}]\nFROM orders": "condition",
}
WITH_THE_TABLES = {
    "SELECT id,\n  amout FROM orders": "line 2, column 3: there is no column 'amout'. Did you mean 'amount'?",
    "SELECT order.id FROM orders": "Did you mean 'orders'?",
    "SELECT id FROM orders a, orders b": "write a.id or b.id",
    "SELECT id, sum(amount) FROM orders GROUP BY region": "column 8: the column 'id' is not in GROUP BY",
    "SELECT id FROM orders WHERE sum(amount) > 1": "`sum` cannot stand here",
    "SELECT id FROM orders WHERE rank() OVER () = 1": "QUALIFY",
    "SELECT id FROM orders ORDER BY 2": "from 1 to 1",
    "SELECT id FROM orders UNION SELECT 1, 2": "have 1 and 2 columns",
    "SELECT 1 FROM orders a OUTER JOIN orders b USING (id)": "LEFT, RIGHT or FULL",
    "SELECT id FROM orders WHERE id = 1 || id = 2": "put brackets",
    'SELECT id FROM orders WHERE region = "eu"': "single quotes",
    "SELECT quantile_cont(id, 0.25 ORDER BY id DESC) FROM orders": "with ORDER BY",
    "SELECT id * 2 FROM orders UNION BY NAME SELECT id FROM orders": "a name for each column",
    "FROM (SELECT id, -id FROM orders) NATURAL JOIN (SELECT id, -id FROM orders)": "a name for each column",
    "SELECT id a, id b FROM orders GROUP BY ROLLUP (a, b)": "are the same",
    "SELECT (SELECT count(*) FILTER (WHERE o.id > 1) FROM range(2)) FROM orders o": "outer query's",
    "SELECT amount::DOUBLE % 3 FROM orders": "exact remainder",
    "SELECT region ~ 'a' || 'b' FROM orders": "put brackets",
    "SELECT upper(id) FROM orders": "BIGINT, where VARCHAR is needed",
    "SELECT upper() FROM orders": "`upper` with 0 arguments",
    "SELECT region COLLATE nocase FROM orders": "COLLATE",
    "SELECT id FROM orders USING SAMPLE 1": "SAMPLE",
    "SELECT id FROM orders LIMIT 50 PERCENT": "not supported",
    "SELECT sum(id) OVER (ORDER BY id ROWS 1 PRECEDING EXCLUDE TIES) FROM orders": "TIES",
    "SELECT id FROM orders WHERE (id, region) NOT IN (SELECT 1, 'eu')": "NOT EXISTS",
    "SELECT (SELECT sum(o.id)) FROM orders o": "only the outer query's columns",
    "SELECT INTERVAL 1 MONTH FROM orders": "months",
    "SELECT DATE '2025-02-30' FROM orders": "'2025-02-30' cannot be cast to DATE",
    "SELECT count(*) FROM orders GROUP BY CUBE (1, 1, 1, 1, 1, 1, 1)": "over 64 grouping sets",
    "SELECT * FROM orders, range(1000000000000)": "over 10,000,000 values",
    "SELECT region::INT FROM orders WHERE id = 1": "line 1, column 8: 'eu' cannot be cast to INTEGER",
    "SELECT amount + amount FROM orders": "a number does not fit its type",
    "SELECT (SELECT id FROM orders) FROM orders": "gave several rows",
    "SELECT stddev(id / 0) FROM orders": "no variance",
}


@pytest.mark.parametrize("sql", IN_THE_TEXT, ids=lambda sql: sql[:40])
def test_a_mistake_in_the_text_is_found_when_it_is_defined(sql):
    with pytest.raises(InputError, match=r"^Table view: ") as caught:
        build_sql_view("view", sql)
    assert IN_THE_TEXT[sql] in str(caught.value)


@pytest.mark.parametrize("sql", WITH_THE_TABLES, ids=lambda sql: sql[:40])
def test_a_mistake_that_needs_the_tables_is_found_when_it_runs(sql):
    view = build_sql_view("view", sql)
    with pytest.raises(InputError) as caught:
        view.op.compute_fn.decorated_fn(orders=ORDERS).collect()
    assert WITH_THE_TABLES[sql] in str(caught.value)
    assert "_lake_" not in str(caught.value)
