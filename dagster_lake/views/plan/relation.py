"""A node as a query sees it: the columns that have names there, and the order of its rows.

A sort is no node. Its keys travel with the rows, in hidden columns if need be, to the steps that use them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import polars as pl

from dagster_lake.views.plan.nodes import Filter, Node, Project, SortKey, Window, digest_of
from dagster_lake.views.plan.order_use import OrderUse
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.plan.trees import col, column_name, shown, used_columns


class Ordering(Enum):
    SORTED = auto()
    ANY = auto()
    """The query leaves the order open."""
    STORED = auto()
    """That of the table's files, which no refresh from changes can follow."""
    LOST = auto()
    """The query sets an order that no columns tell."""


@dataclass(frozen=True)
class Order:
    kind: Ordering
    keys: tuple[SortKey, ...] = ()
    """Unless the rows are sorted, these only settle ties in the way that earlier steps did."""

    def obstacle(self, use: OrderUse, step: str) -> str:
        if self.kind is Ordering.LOST and use is not OrderUse.NONE:
            return f"the order that its `{step}` sees cannot be followed. Sort just before it"
        if self.kind is Ordering.STORED and use is OrderUse.ALL:
            return f"its `{step}` depends on the order of rows. Put a `sort` before it"
        return ""

    def reversed(self) -> "Order":
        return Order(self.kind, tuple(key.reversed() for key in self.keys))


@dataclass(frozen=True)
class Relation:
    node: Node
    names: tuple[str, ...]
    order: Order
    step: str = ""
    """What the user calls the step that is being added."""
    checks: frozenset[Node] = frozenset()
    constants: frozenset[str] = frozenset()
    """The columns that are made of literals."""

    @property
    def schema(self) -> pl.Schema:
        return pl.Schema({name: self.node.schema[name] for name in self.names})

    def plan(self) -> Plan:
        return Plan.of(self.node, self.names, self.checks)

    def hidden(self, label: str, *identity: Any) -> str:
        """A name for a column of the plan's own, which is the same whenever the query is."""
        return f"_lake_{digest_of(self.node.depth, label, identity)[:10]}_{shown(label)}"

    def having(self, node: Node) -> Self:
        return replace(self, node=node)

    def showing(self, names: Iterable[str]) -> Self:
        return replace(self, names=tuple(names))

    def ordered(self, kind: Ordering, keys: Iterable[SortKey] = ()) -> Self:
        return replace(self, order=Order(kind, tuple(keys)))

    def unless(self, rows: "Relation") -> Self:
        """The plan holds only while there are no such rows."""
        return replace(self, checks=self.checks | rows.checks | {rows.node})

    def where(self, predicate: pl.Expr) -> Self:
        return self.having(Filter((self.node,), predicate, step=self.step))

    def computing(self, columns: Mapping[str, pl.Expr]) -> Self:
        """With these row-wise columns in its node. A sort column that they replace lives on, hidden."""
        columns = {name: value for name, value in columns.items() if column_name(value) != name}
        if not columns:
            return self
        moved = {
            key.column: self.hidden(key.column, "sort") for key in self.order.keys if key.column in columns
        }
        computed = {**columns, **{new: col(old) for old, new in moved.items()}}
        kept = tuple(name for name in self.node.schema if name not in computed)
        order = (key._replace(column=moved.get(key.column, key.column)) for key in self.order.keys)
        constants = {name for name, value in columns.items() if used_columns(value) <= self.constants}
        return replace(
            self.ordered(self.order.kind, order),
            node=Project((self.node,), kept, computed, step=self.step),
            constants=self.constants - columns.keys() | constants,
        )

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With only these columns in its node, which must include those of its order."""
        computed = {new: col(old) for old, new in names.items() if old != new}
        kept = tuple(old for old, new in names.items() if old == new)
        return replace(
            self.ordered(
                self.order.kind, (key._replace(column=names[key.column]) for key in self.order.keys)
            ),
            node=Project((self.node,), kept, computed, step=self.step),
            names=tuple(names[name] for name in self.names if name in names),
            constants=frozenset(names[name] for name in self.constants if name in names),
        )

    def with_ties_numbered(self) -> Self:
        """For a step that makes several rows of one, which must stay together."""
        if self.order.kind is not Ordering.SORTED:
            return self
        keys = tuple(dict.fromkeys(key.column for key in self.order.keys))
        name = self.hidden("tie")
        window = Window((self.node,), keys, (), {name: row_number(keys)}, step=self.step)
        return self.having(window).ordered(Ordering.SORTED, [*self.order.keys, SortKey(name)])

    def is_sorted_by(self, name: str, within: Sequence[str]) -> bool:
        first = next((key for key in self.order.keys if key.column not in within), None)
        return self.order.kind is Ordering.SORTED and first is not None and first[:2] == (name, False)


def row_number(keys: Iterable[str]) -> pl.Expr:
    by = list(map(col, keys))
    return pl.int_range(pl.len()).over(by) if by else pl.int_range(pl.len())
