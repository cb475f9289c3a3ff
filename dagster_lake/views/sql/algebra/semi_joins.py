"""Move a semi join towards the tables, so that the steps above it have fewer rows to work on and to store."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from dagster_lake.views.plan.nodes import Aggregate, Filter, Join, Limit, Node, Project, Scan, Totals
from dagster_lake.views.plan.trees import column_name


def pushed_down(
    node: Node,
    keys: Sequence[str],
    semi_join: Callable[[Node, Sequence[str]], Node],
    shared: Collection[Node],
) -> Node:
    """The same rows as `semi_join(node, keys)`. It enters no node that other steps use too."""
    path: list[tuple[Node, int]] = []
    best = 0, node, keys
    while node not in shared and (below := _below(node, keys)):
        path.append((node, below[0]))
        node, keys, is_gain = node.inputs[below[0]], below[1], not isinstance(node, Project | Filter)
        best = (len(path), node, keys) if is_gain else best
    depth, node, keys = best
    node = semi_join(node, keys)
    for parent, side in reversed(path[:depth]):
        node = replace(parent, inputs=(*parent.inputs[:side], node, *parent.inputs[side + 1 :]))
    return node


def filtered_source(node: Node, key: str) -> tuple[Node, str] | None:
    """The filtered rows of one table, and their column, which has all the values that `key` has."""
    waiting = [(node, key)]
    while waiting:
        node, key = waiting.pop()
        if _is_filtered_table(node):
            return node, key
        if isinstance(node, Project | Filter | Join) and (below := _below(node, [key])):
            side, [name] = below
            if isinstance(node, Join) and node.how in ("inner", "semi") and name in node.keys[side]:
                waiting.append((node.inputs[1 - side], node.keys[1 - side][node.keys[side].index(name)]))
            waiting.append((node.inputs[side], name))
    return None


def _is_filtered_table(node: Node) -> bool:
    has_filter = False
    while isinstance(node, Project | Filter):
        has_filter, node = has_filter or isinstance(node, Filter), node.inputs[0]
    return has_filter and isinstance(node, Scan)


def _below(node: Node, keys: Sequence[str]) -> tuple[int, Sequence[str]] | None:
    """The input, and its names for the keys, in which a test of them can be made instead."""
    match node:
        case Filter():
            return 0, keys
        case Project():
            names = [column_name(node.computed[key]) if key in node.computed else key for key in keys]
            return (0, [name for name in names if name]) if all(names) else None
        case Totals() | Aggregate() | Limit() if set(keys) <= set(node.keys):
            return 0, keys
        case Join() if node.how != "full":
            sides = (0, 1) if node.how == "inner" else (0,)
            return next(
                ((side, keys) for side in sides if set(keys) <= node.inputs[side].schema.keys()), None
            )
    return None
