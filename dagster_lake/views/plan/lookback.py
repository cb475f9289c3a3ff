"""How far back a window looks, so that it can go on from its stored rows before the first change."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from dagster_lake.model.filters.expressions import expression_of, is_row_wise, parse_node
from dagster_lake.views.plan.nodes import SortKey, Window
from dagster_lake.views.plan.order_use import is_row_number
from dagster_lake.views.plan.trees import Tree, col, constant_of, kind, operands, settings, used_columns

IS_EARLIER = "_lake_is_earlier"
"""Marks the rows before the first change. They bring their stored values."""

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6}
_A_DAY = 86_400 * 10**9


@dataclass(frozen=True)
class Lookback:
    resumed: pl.Expr
    """Gives the later rows their values."""
    rows: int = 0
    span: int = 0
    """In physical units of the first sort column."""
    needs_value: bool = False
    """Whether it goes on from the last stored value that is not null."""


def lookbacks(window: Window) -> dict[str, Lookback] | None:
    """None unless each of its columns looks only backwards."""
    if not window.order or window.order[0] != SortKey(window.order[0].column):
        return None
    found = {name: _lookback(window, name) for name in window.columns}
    return {name: each for name, each in found.items() if each} if all(found.values()) else None


def _lookback(window: Window, name: str) -> Lookback | None:
    expression, by = window.columns[name], {"Column": window.order[0].column}
    tree = whole = parse_node(expression)
    if over := whole.get("Over"):
        if by in over["partition_by"]:
            return Lookback(expression)
        tree, order = over["function"], over["order_by"]
        if over["mapping"] != "GroupsToRows" or (
            order and (order[0] != by or order[1]["descending"] or order[1]["nulls_last"])
        ):
            return None

    def windowed(function: pl.Expr) -> pl.Expr:
        return expression_of({"Over": {**over, "function": parse_node(function)}}) if over else function

    function, schema, parts = kind(tree), window.inputs[0].schema, operands(tree)
    stored, is_earlier = col(name), pl.col(IS_EARLIER)
    options: Any = settings(tree) if "Function" in tree else {}
    is_forward = options in ({"reverse": False}, None)
    if function == "Rolling" and parts[1] == by:
        period, offset = (tree["Rolling"][each] for each in ("period", "offset"))
        is_trailing = offset == {**period, "negative": True} and not period["negative"]
        return Lookback(expression, span=_span(period, schema[by["Column"]])) if is_trailing else None
    is_of_rows = all(is_row_wise(expression_of(each), schema) for each in parts)
    is_of_rows = is_of_rows and bool(parts) and bool(used_columns(expression_of(parts[0])))
    if is_row_number(tree) or (function == "CumCount" and is_forward and is_of_rows):
        count = expression_of(tree)
        return Lookback(windowed(count + (stored - count).filter(is_earlier).last().fill_null(0)), rows=1)
    if not is_of_rows:
        return None
    value = expression_of(parts[0])
    if function in ("Shift", "ShiftAndFill", "Diff.Ignore") and isinstance(
        rows := constant_of(parts[1]), int
    ):
        is_filled_alike = all(kind(each) == "Literal" for each in parts[2:])
        return Lookback(expression, rows=rows) if rows >= 0 and is_filled_alike else None
    if function == "RollingExpr" and not options["options"]["center"]:
        return Lookback(expression, rows=options["options"]["window_size"])
    if function == "RollingExprBy" and parts[1] == by:
        return Lookback(expression, span=_span(options["options"]["window_size"], schema[by["Column"]]))
    if function == "CumSum" and is_forward and window.schema[name].is_numeric():
        so_far = stored.filter(is_earlier).drop_nulls().last().fill_null(0)
        total = _with_operand(tree, pl.when(~is_earlier).then(value)) + so_far
        return Lookback(windowed(total.cast(window.schema[name])), needs_value=True)
    if function in ("CumMin", "CumMax", "FillNullWithStrategy.Forward") and is_forward:
        seeded = _with_operand(tree, pl.when(is_earlier).then(stored).otherwise(value))
        return Lookback(windowed(seeded), needs_value=True)
    return None


def _with_operand(function: Tree, operand: pl.Expr) -> pl.Expr:
    return expression_of({"Function": {**function["Function"], "input": [parse_node(operand)]}})


def _span(duration: dict[str, Any], dtype: pl.DataType) -> int:
    """At least as long as the duration, whatever the calendar and the clocks do."""
    if not dtype.is_temporal():
        return duration["nsecs"]
    days = 31 * duration["months"] + 7 * duration["weeks"] + duration["days"] + 1
    unit = _NANOSECONDS[dtype.time_unit] if isinstance(dtype, pl.Datetime) else _A_DAY
    return (days * _A_DAY + duration["nsecs"]) // unit + 1
