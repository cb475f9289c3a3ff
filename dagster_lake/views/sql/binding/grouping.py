"""GROUP BY, and the aggregates of a SELECT."""

from collections.abc import Callable, Sequence
from itertools import combinations, product

import polars as pl
from sqlglot import exp

from dagster_lake.views.plan.trees import col, shown, used_columns
from dagster_lake.views.sql.algebra.rows import Concat, Group, Rows, Shared, computed
from dagster_lake.views.sql.binding.block import Block
from dagster_lake.views.sql.binding.columns import own_column, signature
from dagster_lake.views.sql.binding.expressions import sort_key, truth_of, value_of
from dagster_lake.views.sql.scalars.aggregates import AGGREGATES, SEE_ORDER, Gathering
from dagster_lake.views.sql.scalars.comparisons import check_sortable
from dagster_lake.views.sql.scalars.signatures import check_count
from dagster_lake.views.sql.scalars.types import BIGINT, INTEGER, held_type
from dagster_lake.views.sql.scalars.values import Value
from dagster_lake.views.sql.syntax.calls import QUERIES, Call, bare, call_of, found_in, is_call_of
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, check_parts, located, refused

MOST_GROUPING_SETS = 64
_GROUPING = ("grouping", "grouping_id")

_Sets = list[list[Syntax]]


def aggregates_in(roots: Sequence[Syntax]) -> list[Syntax]:
    return list(found_in(roots, lambda node: is_call_of(node, AGGREGATES)))


def aggregate_of(block: Block, call: Call, take: Callable[[pl.Expr], pl.Expr]) -> Value:
    if call.ignores_nulls:
        raise MistakeError("IGNORE NULLS is for `lag`, `lead` and the `_value` functions. Use FILTER.")
    check_count(call.name, AGGREGATES[call.name], len(call.arguments), besides=1)
    values = [value_of(block, each) for each in call.arguments]
    among = call.filter and truth_of(block, call.filter)
    if (used := used_columns(*(each.expr for each in [*values, among] if each))) and used.isdisjoint(
        block.rows.columns
    ):
        raise refused("an aggregate of only the outer query's columns", None, "Compute it in the outer query")
    order = [
        *(sort_key(block, each) for each in call.order),
        *(block.order if call.name in SEE_ORDER else ()),
    ]
    return AGGREGATES[call.name](Gathering(block.store, take, among, order, call.is_distinct), *values)


def numbered_item(node: Syntax, count: int) -> int | None:
    """The index of the item that a plain number stands for."""
    if not isinstance(node := bare(node), exp.Literal):
        return None
    if not node.is_int or not 1 <= int(node.name) <= count:
        raise MistakeError(f"a constant here is the number of a column, from 1 to {count}.", node)
    return int(node.name) - 1


def group(block: Block, clause: Syntax | None, items: Sequence[Syntax], roots: Sequence[Syntax]) -> None:
    """`roots` are the expressions that are computed from the groups."""
    sets = [[_key_node(block, each, items) for each in own] for own in _sets(block, clause, items)]
    if clause and clause.args.get("all") and not sets[0] and not aggregates_in(roots):
        return
    keys: dict[int, Value] = {}
    matched: dict[int, Value] = {}
    known: dict[int, Value] = {}
    named: dict[int, Syntax] = {}
    for node in (each for own in sets for each in own):
        value = check_sortable(value_of(block, node))
        if (spelling := signature(block, node)) not in keys:
            name = block.store(value)
            is_taken = any(each.expr.meta.eq(col(name)) for each in keys.values())
            keys[spelling] = Value(col(block.store(value, is_own=True) if is_taken else name), value.dtype)
        is_named_key = len(sets) > 1 and isinstance(node.parent, exp.Alias)
        if is_named_key and named.setdefault(spelling, node) is not node:
            raise MistakeError("two keys of the grouping sets are the same. Keep one.", node)
        known[id(node)] = keys[spelling]
        if not value.is_constant:  # The same constant elsewhere stays one.
            matched[spelling] = keys[spelling]
    aggregates: dict[bytes, tuple[str, pl.Expr]] = {}

    def take(aggregate: pl.Expr) -> pl.Expr:
        if (spelling := aggregate.meta.serialize()) not in aggregates:
            label = min(map(shown, used_columns(aggregate)), default="count")
            aggregates[spelling] = block.binding.names.new(label), aggregate
        return col(aggregates[spelling][0])

    calls = [(node, call) for node in aggregates_in(roots) if (call := call_of(node))]
    for node, call in calls:
        with located(node):
            known[id(node)] = aggregate_of(block, call, take)
    number, members = (
        block.binding.names.new("grouping"),
        [{signature(block, each) for each in own} for own in sets],
    )
    for node in found_in(roots, lambda each: is_call_of(each, _GROUPING)):
        asked = [signature(block, _key_node(block, each, items)) for each in node.expressions]
        if not asked or not set(asked) <= keys.keys():
            raise MistakeError("`grouping` takes keys of GROUP BY.", node)
        masks = [int("".join(str(int(each not in own)) for each in asked), 2) for own in members]
        known[id(node)] = Value(
            col(number).replace_strict(dict(enumerate(masks)), return_dtype=BIGINT), BIGINT
        )
    functions = ", ".join(dict.fromkeys(call.name for _, call in calls)) or "SELECT"
    block.rows = _groups(block.rows, keys, members, dict(aggregates.values()), number, functions)
    block.keys, block.known, block.order = matched, known, ()


def _groups(
    rows: Rows,
    keys: dict[int, Value],
    sets: Sequence[set[int]],
    aggregates: dict[str, pl.Expr],
    number: str,
    functions: str,
) -> Rows:
    names = {spelling: each.expr.meta.output_name() for spelling, each in keys.items()}
    rows, parts = Shared((rows,)) if len(sets) > 1 else rows, []
    for at, own in enumerate(sets):
        by = tuple(name for spelling, name in names.items() if spelling in own)
        absent = {
            names[spelling]: pl.lit(None, held_type(each.dtype))
            for spelling, each in keys.items()
            if spelling not in own
        }
        groups = Group((rows,), by, aggregates, step="GROUP BY" if by else functions)
        parts.append(computed(groups, {**absent, number: pl.lit(at, INTEGER)}))
    return (
        parts[0]
        if len(parts) == 1
        else Concat(tuple(parts), (*names.values(), *aggregates, number), step="GROUP BY")
    )


def _key_node(block: Block, node: Syntax, items: Sequence[Syntax]) -> Syntax:
    if not any(node is each for each in items) and (at := numbered_item(node, len(items))) is not None:
        return items[at]
    is_name = isinstance(node := bare(node), exp.Column) and not node.table and not own_column(block, node)
    return block.aliases.get(node.name.lower(), node) if is_name else node


def _sets(block: Block, clause: Syntax | None, items: Sequence[Syntax]) -> _Sets:
    if clause is None:
        return [[]]
    check_parts(clause, "expressions", "all", "rollup", "cube", "grouping_sets")
    if clause.args.get("all"):
        if any(found_in(items, lambda each: isinstance(each, exp.Window))):
            raise MistakeError("GROUP BY ALL cannot go with a window function. List the keys.", clause.parent)
        return [[each for each in items if _is_of_rows(block, each)]]
    parts = [
        each
        for key in ("expressions", "rollup", "cube", "grouping_sets")
        for each in clause.args.get(key) or ()
    ]
    if not parts:
        raise MistakeError("GROUP BY has no key. Give it one, or ALL.", clause.parent)
    sets: _Sets = [[]]
    for part in parts:
        sets = _within_limit([[*one, *other] for one, other in product(sets, _choices(part))], part)
    return sets


def _is_of_rows(block: Block, item: Syntax) -> bool:
    """Whether it uses a column of the block's own, and no aggregate, also through aliases."""
    parts, uses_column = [item], False
    for part in parts:
        for node in part.walk(prune=lambda each: isinstance(each, QUERIES)):
            if isinstance(node, QUERIES):
                uses_column |= not block.subquery(node).rows.free.isdisjoint(block.rows.columns)
            elif isinstance(node, exp.Column) and own_column(block, node):
                uses_column = True
            elif isinstance(node, exp.Column) and (alias := block.aliases.get(node.parts[0].name.lower())):
                parts += [alias] * all(alias is not each for each in parts)
    return uses_column and not aggregates_in(parts)


def _choices(node: Syntax) -> _Sets:
    if isinstance(node, exp.GroupingSets):
        return _within_limit([own for each in node.expressions for own in _choices(each)], node)
    if not isinstance(node, exp.Rollup | exp.Cube):
        return [_members(node)]
    units = list(map(_members, node.expressions))
    if not units:
        raise refused("WITH ROLLUP or WITH CUBE", node, "Write GROUP BY ROLLUP (a, b)")
    sizes = range(len(units), -1, -1)
    if isinstance(node, exp.Rollup):
        return [[each for unit in units[:size] for each in unit] for size in sizes]
    _within_limit([[]] * 2 ** min(len(units), 10), node)
    return [
        [each for unit in chosen for each in unit] for size in sizes for chosen in combinations(units, size)
    ]


def _members(node: Syntax) -> list[Syntax]:
    return node.expressions if isinstance(node, exp.Tuple) else [node]


def _within_limit(sets: _Sets, node: Syntax) -> _Sets:
    if len(sets) > MOST_GROUPING_SETS:
        raise MistakeError(
            f"there are over {MOST_GROUPING_SETS} grouping sets. List only those that you need.", node
        )
    return sets
