"""Say in words how a plan is refreshed."""

from collections.abc import Iterable

import polars as pl

from dagster_lake.views.operators.joins import may_be_stored
from dagster_lake.views.operators.operator import listed_keys
from dagster_lake.views.plan.lookback import lookbacks
from dagster_lake.views.plan.nodes import (
    Aggregate,
    AsOfJoin,
    Call,
    Join,
    Limit,
    Node,
    Project,
    Scan,
    Totals,
    Union,
    Values,
    Window,
)
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.plan.trees import column_name, shown, used_columns


def summary(plan: Plan) -> str:
    ways = dict.fromkeys(filter(None, map(_way, plan.nodes)))
    return " ".join(ways) or "Only the changed rows were recomputed."


def steps(plan: Plan) -> list[str]:
    """One numbered line for each node that does more than to pick and rename columns."""
    numbers: dict[Node, int] = {}
    lines: list[str] = []
    for node in plan.nodes:
        if isinstance(node, Project) and not node.obstacle and all(map(column_name, node.computed.values())):
            numbers[node] = numbers[node.inputs[0]]
            continue
        numbers[node] = len(lines) + 1
        inputs = " and ".join(str(numbers[each]) for each in node.inputs)
        what = f"`{node.step}` of {inputs}" if inputs else f"`{node.step}`"
        how = f"in full, because {node.obstacle}" if node.obstacle else _how(node)
        if plan.obstacle and isinstance(node, Scan):
            how = f"reads all rows of ({listed_keys(node.schema)})"
        lines.append(f"{numbers[node]}. {what}: {how}.")
    return lines


def _way(node: Node) -> str | None:
    match node:
        case Totals():
            return "The changed rows were applied to their groups."
        case Limit():
            return "The changed rows were compared with the best ones that are stored."
        case Join() | AsOfJoin() if not node.is_small:
            return "Each side's changed rows were joined to their partners on the other."
        case Aggregate() | Window() if node.keys:
            return f"Only the touched values of ({listed_keys(node.keys)}) were recomputed."
        case Aggregate() | Window() | Call() if node.inputs[0].is_small:
            return f"`{node.step}` was worked out again from the groups."
        case Window():
            return f"`{node.step}` was worked out again from the first change on."
    return None


def _how(node: Node) -> str:
    match node:
        case Scan():
            return f"reads the changes of ({listed_keys(node.schema)})"
        case Values():
            return f"{node.rows.height:,} rows that are written in the query"
        case Union():
            return "passes on the changed rows of each"
        case Totals():
            return f"{'keeps running totals' if node.totals else 'counts the rows'}{_by(node.keys)}, in state"
        case Limit():
            first = "the first row" if node.count == 1 else f"the first {node.count:,} rows"
            return f"keeps {first}{_in_order(node)}{_by(node.keys)}, in state, with a reserve"
        case Join() if node.is_small and node.how == "left" and node.nulls_equal and node.step != "join":
            return "puts their aggregates side by side"
        case Window() if not used_columns(*node.columns.values()) - {*node.keys} and not node.order:
            return f"numbers or counts the rows{_by(node.keys)}, in state"
        case Join() | AsOfJoin():
            return "; ".join(_partners(node, side) for side in (0, 1))
        case Window() if node.keys or not node.is_small:
            start = ", from the first change on" if lookbacks(node) else ""
            return f"recomputes its stored rows{_by(node.keys, 'the touched values of')}{start}"
        case Aggregate() if not node.inputs[0].is_small:
            keys, looks_up = listed_keys(node.keys), _looks_up(node.inputs[0])
            return f"recomputes the touched values of ({keys}), whose rows it {looks_up}"
        case Aggregate() | Window() | Call():
            return "is worked out again from the stored groups"
    return "works on the changed rows alone"


def _by(keys: Iterable[str], words: str = "each") -> str:
    return f" for {words} ({names})" if (names := listed_keys(keys)) else ""


def _in_order(limit: Limit) -> str:
    keys = [key for key in limit.order if limit.schema[key.column] != pl.Boolean] or limit.order
    return f" by {'descending ' * keys[0].descending}{shown(keys[0].column)}" if keys else ""


def _partners(join: Join | AsOfJoin, side: int) -> str:
    node, name, keys = join.inputs[side], ("left", "right")[side], listed_keys(join.keys[side])
    if side and isinstance(join, Join) and join.how in ("semi", "anti"):
        return f"counts its right rows for each ({keys}), in state"
    unless = ", unless they are so few that it stores them" if may_be_stored(node) else ""
    return f"{_looks_up(node)} its {name} rows{f' by ({keys})' if keys else ''}{unless}"


def _looks_up(node: Node) -> str:
    while len(node.inputs) == 1 and not node.is_small and not isinstance(node, Window):
        node = node.inputs[0]
    if node.is_small or isinstance(node, Window):
        return "finds in state"
    return f"looks up in `{node.source}`" if isinstance(node, Scan) else "looks up in the inputs"
