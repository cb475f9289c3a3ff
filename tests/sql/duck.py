"""DuckDB judges what a SQL view gives."""

import polars as pl
from polars.testing import assert_frame_equal

from dagster_lake.views.sql.result import sql_result
from dagster_lake.views.sql.syntax.text import SqlText
from tests.checks import duckdb_with


def with_tables(frames, connection=None):
    connection = connection or duckdb_with()
    for name, frame in frames.items():
        connection.register("given", frame.lazy().collect().to_arrow())
        connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM given")
    return connection


def rows_of(connection, sql):
    """By position, since DuckDB's names can repeat."""
    table = connection.execute(sql).to_arrow_table()
    return pl.DataFrame(table.rename_columns([f"c{at}" for at in range(table.num_columns)]))


def query_of(sql, names):
    """As the function of a view, whose inputs are called t0, t1 and so on."""
    text = SqlText(sql)
    inputs = {table: f"t{list(names).index(table[0])}" for table in text.tables}
    return lambda *frames: sql_result(text, inputs, {f"t{at}": each.lazy() for at, each in enumerate(frames)})


def computed(sql, frames):
    return query_of(sql, frames)(*frames.values()).collect()


def assert_same(actual, expected, *, tolerance=1e-9):
    """The same types and rows, whatever their names and order."""
    actual = actual.lazy().collect()
    assert actual.dtypes == expected.dtypes
    actual.columns = expected.columns
    assert_frame_equal(_in_order(actual), _in_order(expected), rel_tol=tolerance, abs_tol=tolerance)


def _in_order(rows):
    floats = [name for name, dtype in rows.schema.items() if dtype.is_float()]
    exact = [pl.col(name) for name in rows.columns if name not in floats]
    rounded = [
        pl.when(pl.col(each).abs() > 1e-9).then(pl.col(each).round_sig_figs(7)).otherwise(pl.col(each) * 0)
        for each in floats
    ]
    return rows.sort(*exact, *rounded)
