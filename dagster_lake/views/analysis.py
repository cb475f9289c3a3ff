"""What can be known about a view's result before any of it is computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from dagster_lake.table.frames.source import Frame, is_spark_frame
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.views.lowering.closure import closed_digest
from dagster_lake.views.lowering.query import plan_of
from dagster_lake.views.lowering.recording import query_of
from dagster_lake.views.plan.nodes import digest_of
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.plan.trees import NotIncrementalError
from dagster_lake.views.sql.result import sql_of


@dataclass(frozen=True)
class Analysis:
    plan: Plan | None
    obstacle: str | None
    """Why it cannot be refreshed from changes, as the end of a sentence."""
    used: Mapping[str, Sequence[str]]
    """The inputs and their columns that decide the result."""
    spelling: str | None
    """Of all else that does. None if the result can differ from run to run."""


def analysed(result: Frame, sources: Sequence[Source], validator: ExpectationValidator) -> Analysis:
    schemas = {source.name: source.scan().collect_schema() for source in sources}
    used, plan, obstacle = {name: each.names() for name, each in schemas.items()}, None, None
    sql = sql_of(result)
    try:
        plan = sql.plan if sql else _plan(result, sources, schemas)
        obstacle = plan.obstacle
    except NotIncrementalError as error:
        obstacle = str(error)
    if sql and sql.volatile:
        return Analysis(plan, f"it calls `{sql.volatile}`, whose value differs from run to run", used, None)
    # With an obstacle, a plan of Polars calls omits some of what decides the result, such as a lost order.
    if whole := None if obstacle and not sql else plan:
        used = {name: scan.schema.names() for name, scan in whole.scans.items()}
    if not isinstance(result, pl.LazyFrame):
        return Analysis(plan, obstacle, used, None)
    if (query := whole.fingerprint if whole else closed_digest(result, schemas)) is None:
        return Analysis(plan, obstacle, used, None)
    schema = result.collect_schema()
    conditions = {source.name: source.where_condition for source in sources if source.name in used}
    try:
        spelling = digest_of(
            query, sorted(conditions.items()), validator.filters(schema), list(schema.items())
        )
    except NotIncrementalError as error:
        return Analysis(plan, obstacle or str(error), used, None)
    return Analysis(plan, obstacle, used, spelling)


def _plan(result: Frame, sources: Sequence[Source], schemas: Mapping[str, pl.Schema]) -> Plan:
    if is_spark_frame(type(result)):
        raise NotIncrementalError("it runs on Spark")
    if any(source.meter.was_used for source in sources):
        raise NotIncrementalError("its function collects an input")
    if (query := query_of(result)) is None:
        raise NotIncrementalError(
            "its result does not come from an input by LazyFrame methods alone. Use `union` for `pl.concat`, "
            "and call `join` on the frame that comes from an input"
        )
    return plan_of(query, schemas)
