"""Which columns of its inputs each column of a plan takes its values from."""

from collections.abc import Iterable

from dagster_lake.views.plan.nodes import Aggregate, Call, Node, Project, Scan, Totals, Window
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.plan.trees import used_columns

Origins = dict[str, set[tuple[str, str]]]
"""By column, the inputs and their columns. Those that only filter or match rows do not count."""


def column_origins(plan: Plan) -> Origins:
    found: dict[Node, Origins] = {}
    for node in plan.nodes:
        if isinstance(node, Scan):
            found[node] = {name: {(node.source, name)} for name in node.schema}
        else:
            inputs = [found[each] for each in node.inputs]
            found[node] = {
                name: {
                    origin
                    for each in inputs
                    for old in _made_from(node, name)
                    for origin in each.get(old, ())
                }
                for name in node.schema
            }
    return {name: found[plan.root][name] for name in plan.names}


def _made_from(node: Node, name: str) -> Iterable[str]:
    match node:
        case Project() if name in node.computed:
            return used_columns(node.computed[name])
        case Aggregate() if name in node.columns:
            return used_columns(node.columns[name])
        case Window() if name in node.columns:
            return used_columns(node.columns[name]) - {*node.keys} or node.keys
        case Totals() if name in node.totals:
            return node.totals[name].columns
        case Call():
            names = [old for each in node.inputs for old in each.schema]
            return [name] if name in names else names
        case _:
            return [name]
