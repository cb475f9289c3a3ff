"""What a SQL view's function returns: a frame that computes the plan, and that a refresh takes it from."""

from collections.abc import Callable, Iterator, Mapping

import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.table.scan.reader import lazy_frame
from dagster_lake.views.operators.evaluation import all_rows
from dagster_lake.views.operators.operator import Resources
from dagster_lake.views.plan.nodes import Scan
from dagster_lake.views.plan.trees import NotIncrementalError
from dagster_lake.views.sql.query import PlannedSql, planned
from dagster_lake.views.sql.syntax.mistakes import MistakeError
from dagster_lake.views.sql.syntax.references import TableName
from dagster_lake.views.sql.syntax.text import SqlText


class _SqlFrame(pl.LazyFrame):
    _lake_sql: PlannedSql | None = None


def sql_result(
    text: SqlText, inputs: Mapping[TableName, str], frames: Mapping[str, pl.LazyFrame]
) -> pl.LazyFrame:
    """`inputs` has the name of each table's frame."""
    scans = {
        table: Scan((), name, dict(frames[name].collect_schema()), step=".".join(table))
        for table, name in inputs.items()
    }
    sql = planned(text, scans)
    frame = with_own_errors(sql, lambda: all_rows(sql.plan, Resources({}, {}, frames=frames)))
    frame.__class__ = _SqlFrame
    vars(frame)["_lake_sql"] = sql
    return frame


def sql_of(frame: object) -> PlannedSql | None:
    return frame._lake_sql if isinstance(frame, _SqlFrame) else None


def with_own_errors(sql: PlannedSql, rows: Callable[[], pl.LazyFrame]) -> pl.LazyFrame:
    """Its rows, which fail in the words of SQL and with their place in it."""

    def batches(names: list[str], predicate: pl.Expr | None) -> Iterator[pl.DataFrame]:
        with sql.text.placing_mistakes():
            try:
                yield from rows().collect_batches()
            except PolarsError as error:
                raise sql.failures.mistake(error) from None
            except NotIncrementalError:
                raise MistakeError("a variance of numbers beyond 1e140 is out of range.") from None

    return lazy_frame("", {name: sql.plan.root.schema[name] for name in sql.plan.names}, batches)
