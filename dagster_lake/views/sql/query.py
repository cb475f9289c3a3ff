"""The result of a SQL view's function: a plan, which is the only form that the query has."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from dagster_lake.views.plan.nodes import Project, Scan
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.sql.algebra.planner import Planner
from dagster_lake.views.sql.binding.block import Binding
from dagster_lake.views.sql.binding.queries import query
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.comparisons import check_sortable
from dagster_lake.views.sql.scalars.types import HUGEINT, INTEGER, MOST_DIGITS, inner_type
from dagster_lake.views.sql.syntax.references import TableName
from dagster_lake.views.sql.syntax.text import SqlText


@dataclass(frozen=True)
class PlannedSql:
    text: SqlText
    plan: Plan
    volatile: str | None
    """A function whose value differs from run to run."""


def planned(text: SqlText, scans: Mapping[TableName, Scan]) -> PlannedSql:
    binding = Binding(text, scans, query)
    with text.placing_mistakes():
        table, planner = query(binding, text.tree, None).named(), Planner(binding.names)
        columns = {
            each.name.text: cast(check_sortable(each.value), _stored_type(each.dtype)).expr
            for each in table.columns
        }
        root = Project((planner.node(table.rows),), (), columns, step="SELECT")
        return PlannedSql(text, Plan.of(root, list(columns), planner.checks), binding.volatile)


def _stored_type(dtype: pl.DataType) -> pl.DataType:
    """No table format has whole numbers of 128 bits, or a type for NULL."""
    if dtype == pl.List:
        return pl.List(_stored_type(inner_type(dtype)))
    if isinstance(dtype, pl.Struct):
        return pl.Struct({name: _stored_type(each) for name, each in pl.Schema(dtype.to_schema()).items()})
    return {HUGEINT: pl.Decimal(MOST_DIGITS, 0), pl.Null(): INTEGER}.get(dtype, dtype)
