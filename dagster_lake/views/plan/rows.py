"""Add the steps that keep a row for a row: new columns, with the windows in them, filters and sorts."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from dagster_lake.model.filters.expressions import expression_of, is_row_wise, parse_node
from dagster_lake.views.plan.lookback import lookbacks
from dagster_lake.views.plan.nodes import Explode, Limit, SortKey, Window
from dagster_lake.views.plan.order_use import OrderUse, is_row_number, order_use
from dagster_lake.views.plan.plan import is_of_groups
from dagster_lake.views.plan.relation import Ordering, Relation, row_number
from dagster_lake.views.plan.steadiness import steady
from dagster_lake.views.plan.trees import (
    NotIncrementalError,
    col,
    column_name,
    functions,
    kind,
    nodes,
    shown,
    split,
    unnamed,
    used_columns,
)

_Frame = tuple[tuple[str, ...], tuple[SortKey, ...]]
"""The keys of a window, and the order that it sets for itself."""


def with_columns(rows: Relation, columns: Mapping[str, pl.Expr]) -> Relation:
    """They are in its node afterwards, but not among its names."""
    schema, parts = rows.node.schema, dict[str, pl.Expr]()

    def lifted(part: pl.Expr) -> pl.Expr:
        parts[name := rows.hidden(part.meta.output_name(), part)] = part
        return col(name)

    columns = {
        name: value if column_name(value) else split(value, schema, lifted) for name, value in columns.items()
    }
    rows = _with_windows(rows, parts)
    for name, value in columns.items():
        if (
            fixed := value if column_name(value) else steady(value, rows.node.schema, rows.constants)
        ) is None:
            # Its values are stored, as a window's are, since computing them again could give others.
            keys, stored = tuple(sorted(used_columns(value))), rows.hidden(name, value)
            rows = rows.having(Window((rows.node,), keys, (), {stored: value}, step=rows.step))
            fixed = col(stored)
        columns[name] = fixed
    return rows.computing(columns)


def as_columns(rows: Relation, values: Sequence[pl.Expr]) -> tuple[Relation, tuple[str, ...]]:
    """With a column for each value, and their names."""
    bare = list(map(unnamed, values))
    names = tuple(
        column_name(value) or rows.hidden(given.meta.output_name(), value)
        for given, value in zip(values, bare, strict=True)
    )
    return with_columns(rows, dict(zip(names, bare, strict=True))), names


def filtered(rows: Relation, predicate: pl.Expr) -> Relation:
    schema = rows.node.schema
    if is_row_wise(predicate, schema) and (fixed := steady(predicate, schema, rows.constants)) is not None:
        return rows.where(fixed)
    rows, [name] = as_columns(rows, [predicate])
    return rows.where(col(name))


def sort(
    rows: Relation,
    by: Sequence[pl.Expr],
    descending: Sequence[bool],
    nulls_last: Sequence[bool],
    *,
    is_stable: bool = False,
) -> Relation:
    try:
        rows, names = as_columns(rows, by)
    except NotIncrementalError:  # A table has no order, so that matters only if a later step sees it.
        return rows.ordered(Ordering.LOST)
    if is_stable and rows.order.kind is Ordering.LOST:
        return rows
    keys = [*map(SortKey, names, descending, nulls_last), *(rows.order.keys if is_stable else ())]
    return rows.ordered(Ordering.SORTED, keys)


def limited(rows: Relation, keys: Sequence[str], count: int, use: OrderUse = OrderUse.ALL) -> Relation:
    """The first rows of each key."""
    obstacle = rows.order.obstacle(use, rows.step)
    return rows.having(
        Limit((rows.node,), tuple(keys), rows.order.keys, count, step=rows.step, obstacle=obstacle)
    )


def exploded(rows: Relation, names: Sequence[str], options: Mapping[str, Any]) -> Relation:
    if rows.order.kind is Ordering.ANY:  # Any order will do that keeps the values of a list together.
        chosen = rows.ordered(Ordering.SORTED, [*rows.order.keys, *map(SortKey, rows.names)])
        chosen = chosen.with_ties_numbered()
        rows = chosen.ordered(Ordering.ANY, chosen.order.keys)
    rows = rows.with_ties_numbered()
    if rows.order.keys:
        copies = {
            key.column: rows.hidden(key.column, "sort") for key in rows.order.keys if key.column in names
        }
        order = [key._replace(column=copies.get(key.column, key.column)) for key in rows.order.keys]
        rows = rows.computing({new: col(old) for old, new in copies.items()}).ordered(rows.order.kind, order)
    position = rows.hidden("position")
    rows = rows.having(Explode((rows.node,), tuple(names), options, position, step=rows.step))
    return rows.ordered(rows.order.kind, [*rows.order.keys, SortKey(position)])


def _with_windows(rows: Relation, parts: Mapping[str, pl.Expr]) -> Relation:
    frames: dict[_Frame, dict[str, pl.Expr]] = defaultdict(dict)
    for name, part in parts.items():
        rows, frame, part = _framed(rows, part)
        frames[frame][name] = part
    for frame, columns in frames.items():
        rows = _with_window(rows, frame, columns)
    return rows


def _framed(rows: Relation, part: pl.Expr) -> tuple[Relation, _Frame, pl.Expr]:
    """A window's keys become columns."""
    tree, schema = parse_node(part), rows.node.schema
    if (over := tree.get("Over")) is None or over["mapping"] == "Explode":
        if (
            part.meta.is_scalar(schema=schema)
            or part.meta.is_length_preserving(schema=schema)
            or is_row_number(tree)
        ):
            return rows, ((), ()), part
        raise NotIncrementalError(f"`{shown(part)}` in `{rows.step}` does not give a value for each row")
    by = [expression_of(each) for each in over["partition_by"] if kind(each) != "Literal"]
    rows, keys = as_columns(rows, by)
    over["partition_by"] = [{"Column": key} for key in keys] or over["partition_by"]
    order: tuple[SortKey, ...] = ()
    if over["order_by"]:
        value, options = over["order_by"]
        values, flags = [value], {flag: [options[flag]] for flag in ("descending", "nulls_last")}
        if kind(value) == "RowEncode":
            values, flags = (
                value["Function"]["input"],
                value["Function"]["function"]["RowEncode"]["variant"]["Ordered"],
            )
        rows, names = as_columns(rows, list(map(expression_of, values)))
        descending, nulls_last = (
            flags[flag] * (len(names) // len(flags[flag])) for flag in ("descending", "nulls_last")
        )
        order = tuple(map(SortKey, names, descending, nulls_last))
    return rows, (tuple(dict.fromkeys(keys)), order), expression_of(tree)


def _with_window(rows: Relation, frame: _Frame, columns: dict[str, pl.Expr]) -> Relation:
    (keys, own_order), before = frame, rows.order
    uses = [order_use(each, rows.node.schema, is_aggregate=False) for each in columns.values()]
    use = OrderUse.ALL if any(map(_is_rolling, columns.values())) else max(uses)
    order = (
        tuple(key for key in (*own_order, *before.keys) if key.column not in keys)
        if use > OrderUse.NONE
        else ()
    )
    tie = None
    if use > OrderUse.NONE:  # A later step must see tied rows in the order in which this one did.
        tie = rows.hidden("tie", keys, order)
        columns = {**columns, tie: row_number(dict.fromkeys([*keys, *(key.column for key in order)]))}
        rows = rows.ordered(before.kind, [*before.keys, SortKey(tie)])
    obstacle = before.obstacle(OrderUse.TIES if own_order else use, rows.step)
    window = Window((rows.node,), keys, order, columns, tie, step=rows.step, obstacle=obstacle)
    if not keys and not is_of_groups(rows.node) and lookbacks(window) is None:
        window = replace(window, obstacle=_needs_all_rows(columns.values(), rows.step, obstacle))
    return rows.having(window)


def _is_rolling(expression: pl.Expr) -> bool:
    """Those want their rows sorted, even if their result has no use for the order."""
    return bool(nodes(parse_node(expression), "Rolling"))


def _needs_all_rows(expressions: Collection[pl.Expr], step: str, of_order: str) -> str:
    trees = (function for each in expressions for function in functions(parse_node(each)))
    if any(kind(each) == "StringExpr.Strptime" for each in trees):
        return f"its `{step}` guesses the form of a date from other rows. Give it a `format`"
    first = shown(next(iter(expressions)))
    return of_order or f"`{first}` in `{step}` may need any row. Give it keys with `over`, or aggregate first"
