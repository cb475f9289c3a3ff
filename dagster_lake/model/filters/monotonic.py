"""Expressions that keep the order of a column, so that its bounds give bounds for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import polars as pl

from dagster_lake.model.filters.expressions import (
    expression_of,
    function_name,
    has_node,
    is_constant,
    parse_node,
)

_OF_TIME = {"ConvertTimeZone", "Date", "IsoYear", "Truncate", "Year"}
_OF_DATES = {"MonthEnd", "MonthStart"}
"""Of a timestamp they keep the time of day."""
_WITHIN_A_YEAR = {"Month", "OrdinalDay", "Quarter"}
_NARROW = (pl.Int8, pl.Int16, pl.Int32)
_SORTING_FORMATS = {"%Y", "%Y%m", "%Y-%m", "%Y%m%d", "%Y-%m-%d", "%F"}


@dataclass(frozen=True)
class Monotonic:
    column: str
    dtype: pl.DataType
    steps: tuple[dict[str, Any], ...]
    """From the column outwards."""

    def bounds(self, low: pl.Expr, high: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
        """Null where none is known."""
        if self.dtype in (pl.Date, pl.Datetime):
            # Beyond these years the calendar's functions fail, or their text sorts otherwise.
            low, high = (
                pl.when(end.cast(pl.Date).is_between(date(1001, 1, 1), date(9998, 1, 1))).then(end)
                for end in (low, high)
            )
        zone = getattr(self.dtype, "time_zone", None)
        if zone not in (None, "UTC") or any(function_name(step) == "ConvertTimeZone" for step in self.steps):
            low, high = low - timedelta(1), high + timedelta(1)  # A local clock can go back.
        for step in self.steps:
            if function_name(step) in _WITHIN_A_YEAR:
                low, high = (pl.when(low.dt.year() == high.dt.year()).then(end) for end in (low, high))
            low, high = (expression_of(_with_operand(step, parse_node(end))) for end in (low, high))
        return low, high


def monotonic_in(expression: pl.Expr, schema: Mapping[str, pl.DataType]) -> Monotonic | None:
    """A column counts too."""
    steps, node = list[dict[str, Any]](), parse_node(expression)
    while (inner := _operand(node)) is not None:
        steps, node = [node, *steps], inner
    if (name := node.get("Column", "")) not in schema or has_node(expression, "Selector"):
        return None
    if expression.meta.root_names() != [name]:
        return None
    frame = pl.LazyFrame(schema={name: schema[name]})
    dtypes = [
        schema[name],
        *(frame.select(expression_of(step)).collect_schema().dtypes()[0] for step in steps),
    ]
    return (
        Monotonic(name, schema[name], tuple(steps))
        if all(map(_keeps_order, steps, dtypes, dtypes[1:]))
        else None
    )


def _keeps_order(step: dict[str, Any], before: pl.DataType, after: pl.DataType) -> bool:
    is_time = before in (pl.Date, pl.Datetime)
    if "Cast" in step:
        is_whole = before.is_integer() and after.is_integer()
        is_whole &= step["Cast"]["options"] == "Strict" or (after == pl.Int64 and before in _NARROW)
        return is_whole or (
            is_time and after in (pl.Date, pl.Datetime) and not getattr(after, "time_zone", None)
        )
    if "BinaryExpr" in step:
        operator, other = step["BinaryExpr"]["op"], expression_of(step["BinaryExpr"]["right"])
        if not (is_constant(other) and other.meta.is_scalar() and (is_time or before.is_integer())):
            return False
        return operator in ("Gt", "GtEq") or (
            operator == "FloorDivide" and after.is_integer() and bool(pl.select(other > 0).item())
        )
    function, others = step["Function"]["function"], map(expression_of, step["Function"]["input"][1:])
    own = function.get("TemporalExpr") if isinstance(function, dict) else None
    is_sorting = isinstance(own, dict) and own.get("ToString") in _SORTING_FORMATS
    known = _OF_TIME | _WITHIN_A_YEAR | (_OF_DATES if before == pl.Date else set())
    is_known = own is not None and (function_name(step) in known or is_sorting)
    return is_time and is_known and all(is_constant(each) and each.meta.is_scalar() for each in others)


def _operand(node: dict[str, Any]) -> dict[str, Any] | None:
    inner = node.get("Cast", {}).get("expr") or node.get("BinaryExpr", {}).get("left")
    inner = inner or next(iter(node.get("Function", {}).get("input", ())), None)
    return inner if isinstance(inner, dict) else None


def _with_operand(node: dict[str, Any], operand: dict[str, Any]) -> dict[str, Any]:
    [(name, own)] = node.items()
    if name == "Function":
        return {name: {**own, "input": [operand, *own["input"][1:]]}}
    return {name: {**own, "expr" if name == "Cast" else "left": operand}}
