"""A whole query: its graph without the columns that nothing needs, and what derives from that."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

from dagster_lake.views.plan.nodes import (
    Aggregate,
    AsOfJoin,
    Call,
    Explode,
    Filter,
    Join,
    Limit,
    Node,
    Project,
    Scan,
    SortKey,
    Totals,
    Union,
    Values,
    Window,
    digest_of,
    in_order,
)
from dagster_lake.views.plan.trees import col, column_name, used_columns

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Plan:
    root: Node
    names: Sequence[str]
    """The result's columns, in their order."""
    checks: Sequence[Node]
    """If one has a row, the plan does not hold for these inputs. Then the query runs as it was written."""

    @classmethod
    def of(cls, root: Node, names: Sequence[str], checks: Iterable[Node]) -> Self:
        pruned, *pruned_checks = _pruned({root: set(names), **{check: set() for check in checks}})
        return cls(pruned, names, sorted(set(pruned_checks), key=lambda check: check.digest))

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.root, *self.checks)

    @property
    def fingerprint(self) -> str:
        return digest_of(self.root, self.names, self.checks)

    @property
    def obstacle(self) -> str | None:
        return next((node.obstacle for node in self.nodes if node.obstacle), None)

    @property
    def scans(self) -> dict[str, Scan]:
        return {node.source: node for node in self.nodes if isinstance(node, Scan)}

    @property
    def key(self) -> Sequence[str]:
        """Columns that are known to identify a row of the result."""
        return unique_key(self.root) or ()


def unique_key(node: Node) -> tuple[str, ...] | None:
    """Empty for at most one row, and None if none is known."""
    chain = []
    while isinstance(node, Project | Filter | Window | AsOfJoin) or (
        isinstance(node, Join) and (node.how in ("semi", "anti") or _adds_columns_only(node))
    ):
        chain.append(node)
        node = node.inputs[0]
    if not isinstance(node, Totals | Aggregate) and not (isinstance(node, Limit) and node.count == 1):
        return None
    key = node.keys
    for step in reversed(chain):
        if isinstance(step, Project):
            names = {column_name(value): name for name, value in step.computed.items()}
            names |= {name: name for name in step.kept}
            if not set(key) <= names.keys():
                return None
            key = tuple(names[name] for name in key)
    return key


def is_of_groups(node: Node) -> bool:
    """Whether it is small, or groups that joins have given more columns, such as their names."""
    first = node
    while not first.is_small and first.inputs and not isinstance(first, Union):
        first = first.inputs[0]
    return node.is_small or (first.is_small and any(isinstance(each, Scan) for each in in_order(first)))


def _adds_columns_only(join: Join) -> bool:
    key = unique_key(join.inputs[1]) if join.how == "left" else None
    return key is not None and set(key) <= set(join.keys[1])


def _pruned(roots: Mapping[Node, set[str]]) -> list[Node]:
    """A node that is used twice keeps what either use needs, so that it stays one."""
    order = in_order(*roots)
    wanted: dict[Node, set[str]] = defaultdict(set, {node: set(names) for node, names in roots.items()})
    needs: dict[Node, list[set[str]]] = {}
    for node in reversed(order):
        if node in wanted:
            if isinstance(node, Window) and node.tie and not _is_idle(node, wanted[node]):
                wanted[node].add(node.tie)
            needs[node] = [wanted[node]] if _is_idle(node, wanted[node]) else _needs(node, wanted[node])
            for each, names in zip(node.inputs, needs[node], strict=False):
                wanted[each] |= names
    new: dict[Node, Node] = {}
    for node in filter(needs.__contains__, order):
        inputs = [new[each] for each in node.inputs[: len(needs[node])]]
        if _is_idle(node, wanted[node]):
            new[node] = inputs[0]
            continue
        if not isinstance(node, Project | Filter):
            inputs = [_only(each, names) for each, names in zip(inputs, needs[node], strict=True)]
        new[node] = _narrowed(node, tuple(inputs), wanted[node])
    return [_only(new[node], names) for node, names in roots.items()]


def _is_idle(node: Node, wanted: set[str]) -> bool:
    """Whether its first input would do in its place."""
    if isinstance(node, Project):
        return wanted <= set(node.kept)
    adds_columns = isinstance(node, Window | AsOfJoin) or (
        isinstance(node, Join) and _adds_columns_only(node)
    )
    return adds_columns and wanted <= node.inputs[0].schema.keys()


def _only(node: Node, names: Collection[str]) -> Node:
    kept = tuple(sorted(names))
    return node if len(kept) == len(node.schema) else Project((node,), kept, {}, step=node.step)


def _names(order: Iterable[SortKey]) -> set[str]:
    return {key.column for key in order}


def _needs(node: Node, wanted: set[str]) -> list[set[str]]:
    match node:
        case Project():
            computed = (value for name, value in node.computed.items() if name in wanted)
            return [wanted & set(node.kept) | used_columns(*computed)]
        case Filter():
            return [wanted | used_columns(node.predicate)]
        case Explode():
            return [wanted - {node.position} | set(node.columns)]
        case Union():
            return [wanted for _ in node.inputs]
        case Join():
            return [
                (wanted | used_columns(*node.conditions)) & each.schema.keys() | set(keys)
                for each, keys in zip(node.inputs, node.keys, strict=True)
            ]
        case AsOfJoin():
            own = wanted | {*node.keys[0], *node.keys[1], *node.on} | _names(node.right_order)
            return [own & each.schema.keys() for each in node.inputs]
        case Totals():
            totals = (total for name, total in node.totals.items() if name in wanted)
            return [{*node.keys, *(name for total in totals for name in total.columns)}]
        case Aggregate() | Window():
            values = (value for name, value in node.columns.items() if name in wanted)
            return [wanted - node.columns.keys() | {*node.keys} | _names(node.order) | used_columns(*values)]
        case Limit():
            return [wanted | {*node.keys} | _names(node.order)]
        case _:
            return [set(each.schema) for each in node.inputs]


def _narrowed(node: Node, inputs: tuple[Node, ...], wanted: set[str]) -> Node:
    def own(columns: Mapping[str, _Value]) -> dict[str, _Value]:
        return {name: columns[name] for name in sorted(wanted & columns.keys())}

    match node:
        case Scan():
            return replace(node, columns=own(node.columns))
        case Values():
            return replace(node, rows=node.rows.select(map(col, sorted(wanted) or node.schema)))
        case Project():
            kept = tuple(sorted(wanted & set(node.kept)))
            return replace(node, inputs=inputs, kept=kept, computed=own(node.computed))
        case Totals():
            return replace(node, inputs=inputs, totals=own(node.totals))
        case Aggregate() if not node.keys and wanted.isdisjoint(node.columns):
            return Totals(inputs, (), {}, step=node.step)
        case Aggregate() | Window():
            return replace(node, inputs=inputs, columns=own(node.columns))
        case Call() | Explode():
            return replace(node, inputs=inputs, position=node.position if node.position in wanted else None)
        case _:
            return replace(node, inputs=inputs)
