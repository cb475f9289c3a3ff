"""The result of a SQL view's function: a plan, which is the only form that the query has."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl
from sqlglot import exp

from dagster_lake.views.plan.nodes import Project, Scan
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.sql.algebra.planner import Planner
from dagster_lake.views.sql.binding.block import Binding
from dagster_lake.views.sql.binding.expressions import check_function
from dagster_lake.views.sql.binding.queries import query
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.comparisons import check_sortable
from dagster_lake.views.sql.scalars.types import (
    HUGEINT,
    MOST_DIGITS,
    held_type,
    inner_type,
    parsed_type,
)
from dagster_lake.views.sql.scalars.values import Failures
from dagster_lake.views.sql.syntax.mistakes import located
from dagster_lake.views.sql.syntax.references import TableName
from dagster_lake.views.sql.syntax.text import SqlText


@dataclass(frozen=True)
class PlannedSql:
    text: SqlText
    plan: Plan
    volatile: str | None
    """A function whose value differs from run to run."""
    failures: Failures


def check_text(text: SqlText) -> None:
    """For the mistakes that can be found with no table."""
    with text.placing_mistakes():
        for node in text.tree.find_all(exp.Anonymous, exp.Cast):
            with located(node):
                if isinstance(node, exp.Cast):
                    parsed_type(node.to)
                else:
                    check_function(node.name.lower())


def planned(text: SqlText, scans: Mapping[TableName, Scan]) -> PlannedSql:
    binding = Binding(text, scans, query)
    with text.placing_mistakes():
        table, planner = query(binding, text.tree, None).named(), Planner(binding.names)
        columns = {
            each.name.text: cast(check_sortable(each.value), _stored_type(each.dtype)).expr
            for each in table.columns
        }
        root = Project((planner.node(table.rows),), (), columns, step="SELECT")
        return PlannedSql(
            text, Plan.of(root, list(columns), planner.checks), binding.volatile, binding.failures
        )


def _stored_type(dtype: pl.DataType) -> pl.DataType:
    """No table format has whole numbers of 128 bits, or a type for NULL."""
    if dtype == pl.List:
        return pl.List(_stored_type(inner_type(dtype)))
    if isinstance(dtype, pl.Struct):
        return pl.Struct({name: _stored_type(each) for name, each in pl.Schema(dtype.to_schema()).items()})
    return pl.Decimal(MOST_DIGITS, 0) if dtype == HUGEINT else held_type(dtype)
