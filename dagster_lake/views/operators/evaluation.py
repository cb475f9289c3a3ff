"""Run a plan: once over all rows, or over the changes of its inputs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import polars as pl

from dagster_lake.table.scan.scan import has_rows
from dagster_lake.table.scan.spool import Spool
from dagster_lake.views.operators.first_rows import LimitOperator
from dagster_lake.views.operators.joins import AsOfOperator, JoinOperator
from dagster_lake.views.operators.operator import Operator, Resources
from dagster_lake.views.operators.recompute import AggregateOperator, CallOperator, WindowOperator
from dagster_lake.views.operators.row_wise import (
    ExplodeOperator,
    FilterOperator,
    ProjectOperator,
    RowWise,
    ScanOperator,
    UnionOperator,
    ValuesOperator,
)
from dagster_lake.views.operators.totals import TotalsOperator
from dagster_lake.views.plan import nodes
from dagster_lake.views.plan.nodes import Filter, Node, Scan
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.plan.trees import NotIncrementalError, col

_OPERATORS: dict[type[Node], type[Operator[Any]]] = {
    nodes.Aggregate: AggregateOperator,
    nodes.AsOfJoin: AsOfOperator,
    nodes.Call: CallOperator,
    nodes.Explode: ExplodeOperator,
    nodes.Filter: FilterOperator,
    nodes.Join: JoinOperator,
    nodes.Limit: LimitOperator,
    nodes.Project: ProjectOperator,
    nodes.Scan: ScanOperator,
    nodes.Totals: TotalsOperator,
    nodes.Union: UnionOperator,
    nodes.Values: ValuesOperator,
    nodes.Window: WindowOperator,
}


def all_rows(plan: Plan, resources: Resources) -> pl.LazyFrame:
    """The state is complete when this returns. What follows the last of it is still to be computed."""
    users, frames = _users(plan), dict[Node, pl.LazyFrame]()
    for node, operator in _operators(plan, resources).items():
        rows = operator.build(*(frames[each] for each in node.inputs))
        table = resources.inputs.get(node.source) if isinstance(node, Scan) else None
        is_kept = len(users[node]) > 1 and (table is None or table.is_worth_keeping)
        frames[node] = Spool.of(_of_use(node, rows, users[node])).lazy() if is_kept else rows
    _check(plan, [has_rows(frames[check]) for check in plan.checks])
    return frames[plan.root].select(map(col, plan.names))


def changed_rows(plan: Plan, resources: Resources) -> Spool:
    operators = _operators(plan, resources)
    is_changed: dict[Node, bool] = {}
    for node in plan.nodes:
        is_input = isinstance(node, Scan) and bool(resources.inputs[node.source].change)
        is_changed[node] = is_input or any(is_changed[each] for each in node.inputs)
    for node, operator in reversed(operators.items()):
        asks = operator.asks([is_changed[each] for each in node.inputs])
        for each, count in zip(operator.inputs, asks, strict=True):
            each.lookups += count
    users, changes, chains = _users(plan), dict[Node, Spool](), dict[Node, pl.LazyFrame]()
    waiting = Counter({node: len(own) for node, own in users.items()})
    for node, operator in operators.items():
        [first, *_], [user, *others] = node.inputs or [node], users[node]
        if isinstance(operator, RowWise) and (first in chains or changes[first]):
            # As one query, in which a later filter can spare a cast the rows that it would fail on.
            chains[node] = operator.build(chains.pop(first) if first in chains else changes[first].lazy())
            if others or not (user and isinstance(operators[user], RowWise)):
                changes[node] = operator.spooled(chains.pop(node).collect_batches())
        elif node.inputs and not any(changes[each] for each in node.inputs):
            changes[node] = operator.spooled(())
        else:
            changes[node] = operator.change(*(changes[each] for each in node.inputs))
        waiting.subtract(node.inputs)
        changes = {each: change for each, change in changes.items() if waiting[each]}
    _check(plan, [bool(changes[check].net()) for check in plan.checks])
    return changes[plan.root].net()


def _operators(plan: Plan, resources: Resources) -> dict[Node, Operator[Any]]:
    operators: dict[Node, Operator[Any]] = {}
    for node in plan.nodes:
        operators[node] = _OPERATORS[type(node)](node, [operators[each] for each in node.inputs], resources)
    return operators


def _users(plan: Plan) -> dict[Node, list[Node | None]]:
    """None stands for the plan itself."""
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in plan.nodes:
        for each in node.inputs:
            users[each].append(node)
    for each in (plan.root, *plan.checks):
        users[each].append(None)
    return users


def _of_use(node: Node, rows: pl.LazyFrame, users: Sequence[Node | None]) -> pl.LazyFrame:
    """A scan that only filters use can still skip files."""
    tests = [each.predicate for each in users if isinstance(each, Filter)]
    if isinstance(node, Scan) and len(tests) == len(users):
        return rows.filter(reduce(or_, tests))
    return rows


def _check(plan: Plan, failed: Sequence[bool]) -> None:
    for check, has_failed in zip(plan.checks, failed, strict=True):
        if has_failed:
            raise NotIncrementalError(f"its `{check.step}` met values that it cannot follow")
