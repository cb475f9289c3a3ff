"""Add the steps that bring several relations together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from dagster_lake.views.plan.nodes import (
    AsOfJoin,
    Join,
    JoinKind,
    Node,
    Project,
    SortKey,
    Total,
    Totals,
    Union,
    Values,
)
from dagster_lake.views.plan.relation import Order, Ordering, Relation
from dagster_lake.views.plan.rows import as_columns
from dagster_lake.views.plan.trees import col, dtype_of, no_rows

Keys = tuple[Sequence[pl.Expr], Sequence[pl.Expr]]


def joined(
    left: Relation, right: Relation, how: JoinKind, on: Keys, *, nulls_equal: bool, keeps_order: bool = False
) -> tuple[Relation, dict[str, str]]:
    """With the names and the order of `left`. Then the hidden names of the columns of `right`."""
    if keeps_order and how in ("inner", "left"):
        left = left.with_ties_numbered()
    left, right, keys, names = _side_by_side(left, right.ordered(Ordering.ANY), on)
    is_cheap = (
        keys[0]
        or _is_literal(left.node)
        or _is_literal(right.node)
        or (left.node.is_small and right.node.is_small)
    )
    obstacle = "" if is_cheap else f"its `{left.step}` with how='cross' pairs all rows. Join on a key"
    node = Join((left.node, right.node), how, keys, nulls_equal, step=left.step, obstacle=obstacle)
    kind = left.order.kind if keeps_order else Ordering.ANY if node.is_small else Ordering.STORED
    order = Order(Ordering.LOST if keeps_order and how == "full" else kind, left.order.keys)
    constants = frozenset() if how == "full" else left.constants
    return replace(
        left, node=node, order=order, checks=left.checks | right.checks, constants=constants
    ), names


def joined_as_of(
    left: Relation, right: Relation, by: Keys, on: tuple[str, str], options: Mapping[str, Any]
) -> tuple[Relation, dict[str, str]]:
    left, right, keys, names = _side_by_side(left, right, by)
    node = AsOfJoin(
        (left.node, right.node), keys, (on[0], names[on[1]]), right.order.keys, options, step=left.step
    )
    return replace(left, node=node, checks=left.checks | right.checks), names


def repeats(rows: Relation, key: Sequence[pl.Expr], *, nulls_equal: bool) -> Relation:
    """The values of the key that several rows have."""
    rows, names = as_columns(rows, key)
    if not nulls_equal:
        rows = rows.where(pl.all_horizontal(col(name).is_not_null() for name in names))
    count = {rows.hidden("len"): Total("len", (), pl.Int64())}
    groups = rows.having(Totals((rows.node,), tuple(dict.fromkeys(names)), count, step=rows.step))
    return groups.where(col(*count) > 1)


def united(parts: Sequence[Relation], schema: pl.Schema) -> Relation:
    """One after the other. A column that a part lacks is null there."""
    first = parts[0]
    number = first.hidden("part")
    hidden = [
        {first.hidden(key.column, "part", at): key for key in part.order.keys}
        for at, part in enumerate(parts)
    ]
    sorting = {
        new: part.node.schema[key.column]
        for part, keys in zip(parts, hidden, strict=True)
        for new, key in keys.items()
    }
    nodes = []
    for at, part in enumerate(parts):
        own = {name: name for name in part.names} | {new: key.column for new, key in hidden[at].items()}
        columns = {number: pl.lit(at)}
        for name, dtype in {**schema, **sorting}.items():
            value = col(own[name]) if name in own else pl.lit(None, dtype)
            columns[name] = (
                value
                if name not in own or part.node.schema[own[name]] == dtype
                else value.cast(dtype, strict=False)
            )
        kept = tuple(name for name in part.names if part.node.schema[name] == schema[name])
        computed = {name: value for name, value in columns.items() if name not in kept}
        nodes.append(Project((part.node,), kept, computed, step=first.step))
    kinds = {part.order.kind for part in parts}
    kind = next(
        each for each in (Ordering.LOST, Ordering.STORED, Ordering.ANY, Ordering.SORTED) if each in kinds
    )
    order = (SortKey(number), *(key._replace(column=new) for keys in hidden for new, key in keys.items()))
    checks = frozenset(check for part in parts for check in part.checks)
    return Relation(
        Union(tuple(nodes), step=first.step), tuple(schema), Order(kind, order), first.step, checks
    )


def _side_by_side(
    left: Relation, right: Relation, on: Keys
) -> tuple[Relation, Relation, tuple[tuple[str, ...], tuple[str, ...]], dict[str, str]]:
    """With keys that are columns of one type, and no name on both sides."""
    pairs = []
    for one, other in zip(*on, strict=True):
        dtypes = dtype_of(one, left.node.schema), dtype_of(other, right.node.schema)
        common = pl.concat((no_rows({"key": each}) for each in dtypes), how="vertical_relaxed")
        dtype = common.collect_schema()["key"]
        pairs.append(
            [key if own == dtype else key.cast(dtype) for key, own in zip((one, other), dtypes, strict=True)]
        )
    left, left_keys = as_columns(left, [one for one, _ in pairs])
    right, right_keys = as_columns(replace(right, step=left.step), [other for _, other in pairs])
    needed = [*right.names, *right_keys, *(key.column for key in right.order.keys)]
    names = {name: left.hidden(name, "right", name, right.node.depth) for name in needed}
    return left, right.renamed(names), (left_keys, tuple(names[key] for key in right_keys)), names


def _is_literal(node: Node) -> bool:
    return isinstance(node, Values) or (len(node.inputs) == 1 and _is_literal(node.inputs[0]))
