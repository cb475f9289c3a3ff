"""Make the nodes of a plan. Each condition moves towards the tables, and products become joins."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from dagster_lake.model.filters.expressions import parse_node
from dagster_lake.views.plan.groups import aggregated
from dagster_lake.views.plan.lookback import lookbacks
from dagster_lake.views.plan.nodes import (
    AsOfJoin,
    Explode,
    Filter,
    Join,
    Limit,
    Node,
    Project,
    Scan,
    Union,
    Window,
    in_order,
)
from dagster_lake.views.plan.relation import Order, Ordering, Relation, row_number
from dagster_lake.views.plan.trees import col, column_name, constant_of, used_columns
from dagster_lake.views.sql.algebra.conditions import Condition, conditions
from dagster_lake.views.sql.algebra.rows import (
    ROW_NUMBER,
    AsOf,
    Compute,
    Concat,
    First,
    Group,
    Match,
    Names,
    Over,
    Pair,
    Planned,
    Product,
    Rename,
    Rows,
    Shared,
    Unnest,
    Where,
)
from dagster_lake.views.sql.algebra.semi_joins import filtered_source, pushed_down

_LONGEST_COPY = 500
"""The bytes of an expression that is worth computing twice, to filter by it sooner."""


@dataclass(frozen=True, eq=False)
class _Factor:
    node: Node
    columns: frozenset[str]
    is_filtered: bool
    tables: int = 1


class Planner:
    def __init__(self, names: Names) -> None:
        self.checks: set[Node] = set()
        self._names = names
        self._shared: dict[Rows, Node] = {}

    def node(self, rows: Rows, tests: Sequence[Condition] = ()) -> Node:
        """Of the rows that meet the tests."""
        while isinstance(rows, Where):
            tests = [*conditions(rows.tests, rows.step), *tests]
            rows = rows.inputs[0]
        match rows:
            case Planned():
                return _filtered(rows.node, tests)
            case Shared():
                if rows not in self._shared:
                    self._shared[rows] = self.node(rows.inputs[0])
                return _filtered(self._shared[rows], tests)
            case Rename():
                values = {new: col(old) for new, old in rows.old_names.items()}
                node = self.node(rows.inputs[0], [test.through(values) for test in tests])
                return Project((node,), (), values, step=node.step)
            case Concat():
                parts = (self.node(each, tests) for each in rows.inputs)
                return Union(
                    tuple(Project((each,), rows.names, {}, step=rows.step) for each in parts), step=rows.step
                )
            case Product():
                return self._joined(rows, tests)
            case Compute():
                short = {
                    name: each
                    for name, each in rows.values.items()
                    if len(each.meta.serialize()) < _LONGEST_COPY
                }
                tests = [test.through(short) for test in tests]
        passing = _columns_that_filter_sooner(rows)
        early, late = _split(tests, lambda test: passing is not None and test.columns <= passing)
        return _filtered(self._step(rows, self.node(rows.inputs[0], early), late), late)

    def _step(self, rows: Rows, node: Node, tests: Sequence[Condition]) -> Node:
        step = rows.step
        match rows:
            case Compute():
                return _with(node, rows.values, step)
            case Unnest():
                return Explode(
                    (node,), (rows.column,), {"empty_as_null": False, "keep_nulls": False}, None, step=step
                )
            case Match():
                return self._matched(rows, node, self.node(rows.inputs[1]))
            case AsOf():
                keys = tuple(each.left for each in rows.pairs), tuple(each.right for each in rows.pairs)
                return AsOfJoin((node, self.node(rows.inputs[1])), keys, rows.on, (), rows.options, step=step)
            case Group():
                given = Relation(node, (), Order(Ordering.ANY), step)
                groups = aggregated(given, {key: col(key) for key in rows.keys}, rows.values)
                self.checks |= groups.checks
                return Project((groups.node,), groups.names, {}, step=step)
            case First():
                return Limit((node,), rows.keys, rows.order, rows.count, step=step)
        assert isinstance(rows, Over)
        return self._window(rows, node, tests)

    def _matched(self, rows: Match, left: Node, right: Node) -> Node:
        shared, pairs, step = set(self._shared.values()), rows.pairs, rows.step

        def with_keys(node: Node, keys: Sequence[str]) -> Node:
            own = [pair._replace(left=key) for pair, key in zip(pairs, keys, strict=True)]
            return _keyed_join(node, right, rows.how, own, (), step)

        keys = [pair.left for pair in pairs]
        if rows.how == "semi" and right.is_small and pairs and not set(in_order(right)) & shared:
            return pushed_down(left, keys, with_keys, shared)
        for pair in pairs if rows.is_scalar else ():
            if not pair.nulls_equal and (source := filtered_source(left, pair.left)):
                right = self._only_for(right, pair.right, *source, step)
        return with_keys(left, keys)

    def _only_for(self, groups: Node, key: str, outer: Node, outer_key: str, step: str) -> Node:
        """A subquery's groups are needed only for the rows that a filter leaves of another table."""
        tables = [
            {each.source for each in in_order(node) if isinstance(each, Scan)} for node in (groups, outer)
        ]
        if tables[0] & tables[1]:
            return groups
        values = Project((outer,), (), {(name := self._names.new(outer_key)): col(outer_key)}, step=step)

        def semi_join(node: Node, keys: Sequence[str]) -> Node:
            return _keyed_join(node, values, "semi", [Pair(keys[0], name, False)], (), step)

        return pushed_down(groups, [key], semi_join, set(self._shared.values()))

    def _window(self, rows: Over, node: Node, tests: Sequence[Condition]) -> Node:
        keys, order, step = (
            rows.keys,
            tuple(key for key in rows.order if key.column not in rows.keys),
            rows.step,
        )
        if most := _most_rows(rows.values, tests):
            node = Limit((node,), keys, order, most, step=step)
            if most == 1:
                return _with(node, dict.fromkeys(rows.values, pl.lit(1, pl.Int64)), step)
        values = {name: each.over(map(col, keys)) if keys else each for name, each in rows.values.items()}
        if lookbacks(window := Window((node,), keys, order, values, step=step)) is None:
            return window
        tie = self._names.new("tie")
        values[tie] = row_number(dict.fromkeys([*keys, *(key.column for key in order)]))
        return replace(window, columns=values, tie=tie)

    def _joined(self, rows: Product, tests: Sequence[Condition]) -> Node:
        """In the order of the text, but a table waits for a key, and one with a filter goes sooner."""
        parts, tests = _factors(rows, list(tests))
        waiting = []
        for part in parts:
            own, tests = _split(tests, lambda test, part=part: test.columns <= part.columns)  # type: ignore[misc]
            own += filter(None, (test.implied_for(part.columns) for test in tests))
            waiting.append(_Factor(self.node(part, own), part.columns, bool(own)))

        def links(*factors: _Factor) -> list[Condition]:
            columns = factors[0].columns | factors[1].columns
            return [each for each in tests if each.columns <= columns]

        def has_key(one: _Factor, other: _Factor) -> bool:
            return any(_sides(test, one.columns) for test in links(one, other))

        def preference(first: _Factor, each: _Factor) -> tuple[bool, ...]:
            """A passed-on filter does not count, or two tables could meet by a key such as a country."""
            is_linked = bool(links(first, each))
            return has_key(first, each), is_linked, is_linked and each.is_filtered and each.tables == 1

        def branch() -> Sequence[_Factor] | None:
            """A filtered table that has a key to only one other, such as a region, passes its filter on."""
            for leaf in sorted((each for each in waiting if each.is_filtered), key=lambda each: each.tables):
                neighbours = [each for each in waiting if each is not leaf and has_key(leaf, each)]
                if len(neighbours) == 1 and not neighbours[0].is_filtered:
                    return (leaf, *neighbours) if leaf is waiting[0] else (*neighbours, leaf)
            return None

        has_branches = True
        while len(waiting) > 1:
            has_branches = bool(pair := has_branches and branch())
            left, right = pair or (waiting[0], max(waiting[1:], key=partial(preference, waiting[0])))
            node = self._inner_join(
                left.node, right.node, left.columns, used := links(left, right), rows.step
            )
            waiting[waiting.index(left)] = _Factor(
                node, left.columns | right.columns, True, left.tables + right.tables
            )
            waiting.remove(right)
            tests = [each for each in tests if each not in used]
        return waiting[0].node

    def _inner_join(
        self, left: Node, right: Node, columns: Collection[str], tests: Sequence[Condition], step: str
    ) -> Node:
        pairs, rest, nodes = [], [], [left, right]
        for test in tests:
            if (found := _sides(test, columns)) is None:
                rest.append(test.test)
                continue
            keys = [column_name(each) or self._names.new(each.meta.output_name()) for each in found[:2]]
            for side in (0, 1):
                if keys[side] not in nodes[side].schema:
                    nodes[side] = _with(nodes[side], {keys[side]: found[:2][side]}, step)
            pairs.append(Pair(keys[0], keys[1], found[2]))
        return _keyed_join(nodes[0], nodes[1], "inner", pairs, rest, step)


def _columns_that_filter_sooner(rows: Rows) -> frozenset[str] | None:
    """A test of these gives the same rows before the step as after it."""
    if isinstance(rows, Group | Over | First):
        return frozenset(rows.keys) or None
    return rows.inputs[0].columns - ({rows.column} if isinstance(rows, Unnest) else set())


def _split(
    tests: Sequence[Condition], is_first: Callable[[Condition], bool]
) -> tuple[list[Condition], list[Condition]]:
    return [each for each in tests if is_first(each)], [each for each in tests if not is_first(each)]


def _filtered(node: Node, tests: Sequence[Condition]) -> Node:
    for test in tests:  # One by one, so that each spares the next the rows that it might fail on.
        node = Filter((node,), test.test, step=test.step)
    return node


def _with(node: Node, values: Mapping[str, pl.Expr], step: str) -> Node:
    return Project((node,), tuple(node.schema), values, step=step)


def _factors(rows: Rows, tests: list[Condition]) -> tuple[list[Rows], list[Condition]]:
    parts, waiting = [], [rows]
    while waiting:
        each = waiting.pop()
        if isinstance(each, Where):
            tests = [*conditions(each.tests, each.step), *tests]
        if isinstance(each, Where | Product):
            waiting += reversed(each.inputs)
        else:
            parts.append(each)
    return parts, tests


def _sides(test: Condition, left: Collection[str]) -> tuple[pl.Expr, pl.Expr, bool] | None:
    """If it is a key of a join between these columns and others."""
    for one, other, nulls_equal in test.equalities:
        own, others = used_columns(one), used_columns(other)
        if own and others and own.issubset(left) and others.isdisjoint(left):
            return one, other, nulls_equal
    return None


def _keyed_join(
    left: Node, right: Node, how: str, pairs: Sequence[Pair], tests: Sequence[pl.Expr], step: str
) -> Node:
    pairs = [each for each in dict.fromkeys(pairs) if not (each.nulls_equal and (*each[:2], False) in pairs)]
    if nulls_equal := any(each.nulls_equal for each in pairs):
        present = [Condition(col(each.right).is_not_null(), step) for each in pairs if not each.nulls_equal]
        right = _filtered(right, present)
    keys = tuple(each.left for each in pairs), tuple(each.right for each in pairs)
    return Join((left, right), how, keys, nulls_equal, tuple(tests), step=step)  # type: ignore[arg-type]


def _most_rows(values: Mapping[str, pl.Expr], tests: Sequence[Condition]) -> int | None:
    """If a window only numbers rows, and a test keeps the first few."""
    if len(values) > 1 or not next(iter(values.values())).meta.eq(ROW_NUMBER):
        return None
    for test in tests:
        tree = parse_node(test.test).get("BinaryExpr", {})
        if tree.get("op") in ("Eq", "Lt", "LtEq") and tree["left"].get("Column") in values:
            bound = constant_of(tree["right"])
            if isinstance(bound, int) and bound - (tree["op"] == "Lt") > 0:
                return bound - (tree["op"] == "Lt")
    return None
