"""Keep the queries of TPC-H or TPC-DS as views while every table changes, and compare them with DuckDB.

`python -m tests.sql.tpc tpcds 1` runs all at scale factor 1. Further numbers choose queries.
"""

import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import polars as pl

from dagster_lake import create_table
from dagster_lake.table.api.table import Table
from dagster_lake.table.metadata.handle import TableHandle
from tests.checks import duckdb_with
from tests.parts import FORMATS
from tests.sql.duck import assert_same, query_of, rows_of, with_tables
from tests.views.histories import refresh

STEPS = 3
_ROW = pl.col("row_id")
_MOST_CHANGED = 2000
_OF_DATES = ("d_dow", "d_day_name", "d_qoy", "d_dom")
"""Other changes to the calendar would make some scalar subqueries give several rows."""


class Benchmark:
    """Before each refresh but the first, each table has rows inserted, updated and deleted."""

    def __init__(self, folder, name, scale, tables=None):
        self.folder, self.judge = Path(folder), duckdb_with(name)
        self.judge.execute(f"CALL {'dbgen' if name == 'tpch' else 'dsdgen'}(sf = {scale})")
        self.queries = dict(self.judge.execute(f"FROM {name}_queries()").fetchall())
        self.tables, self.pins = {}, {}
        for at, (table,) in enumerate(self.judge.execute("SHOW TABLES").fetchall()):
            if tables is None or table in tables:
                self._make(
                    table, self.judge.table(table).pl().with_row_index("row_id"), FORMATS[at % len(FORMATS)]
                )
            self.judge.execute(f"DROP TABLE {table}")

    def _make(self, name, rows, format):
        rows = rows.cast({"row_id": pl.Int64})
        every = max(min(rows.height, 50), rows.height // _MOST_CHANGED)

        def share(number):
            return (_ROW * 7919 + 3) % every == number % every

        table = create_table(
            self.folder / name, rows.schema, format, primary_key="row_id", row_updates="merge_on_read"
        )
        now = rows.remove(share(0))
        table.append(now)
        changing = [each for each in rows.columns[2:] if name != "date_dim" or each in _OF_DATES]
        self.tables[name], self.pins[name] = table, []
        for step in range(STEPS):
            if step:
                updated = rows.with_columns(
                    pl.col(changing[step % 2 :: 2]).shift(-step).forward_fill()
                ).filter(share(step + 2))
                merged = pl.concat([rows.filter(share(step - 1)), updated]).unique("row_id", keep="last")
                table.merge(merged)
                table.delete(_ROW.is_in(rows.filter(share(step))["row_id"].to_list()))
                now = pl.concat([now.join(merged, "row_id", "anti"), merged]).remove(share(step))
            self.pins[name].append(table.version)
            self.judge.execute(f"CREATE SCHEMA IF NOT EXISTS step{step}")
            with_tables({f"step{step}.{name}": now}, self.judge)

    def check(self, number):
        """Gives what it saw. Every refresh but the first must be from changes."""
        sql, seen, before = self.queries[number], Counter(), None
        query = query_of(sql, self.tables)
        target = TableHandle.at(self.folder / f"view{number}", None, FORMATS[number % 2])
        for step in range(STEPS):
            outcome = refresh(
                target, list(self.tables.values()), query, [each[step] for each in self.pins.values()]
            )
            assert outcome.kind == ("incremental" if step else "full"), outcome.reason
            assert step or outcome.reason == "The view is new."
            self.judge.execute(f"USE step{step}")
            expected = rows_of(self.judge, sql)
            assert_same(Table(target).scan(), expected)
            seen.update(
                results=1, empty=expected.is_empty(), changed=step > 0 and not expected.equals(before)
            )
            before = expected
        return seen + Counter(always_empty=seen["empty"] == STEPS)


def main(name, scale, *numbers):
    seen = Counter()
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(folder, name, float(scale))
        for number in map(int, numbers or benchmark.queries):
            try:
                own = benchmark.check(number)
            except Exception:
                own = Counter(failed=1)
                traceback.print_exc(limit=-4)
            print(number, dict(own), flush=True)
            seen += own
    print(dict(seen))
    return bool(seen["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
