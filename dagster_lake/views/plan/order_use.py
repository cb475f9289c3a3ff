"""What an expression makes of the order of the rows that it is given. What is not listed depends on it."""

from enum import Enum, IntEnum, auto

import polars as pl

from dagster_lake.model.filters.expressions import parse_node
from dagster_lake.views.plan.trees import (
    Tree,
    combines_row_by_row,
    constant_of,
    kind,
    operands,
    root,
    settings,
)

_AGGREGATES = {
    *(
        f"Agg.{name}"
        for name in ("Count", "Item", "Max", "Mean", "Median", "Min", "NUnique", "Std", "Sum", "Var")
    ),
    *(f"Boolean.{name}" for name in ("All", "Any", "HasNulls", "IsEmpty")),
    *(f"Bitwise.{name}" for name in ("And", "Or", "Xor")),
    *("ApproxNUnique", "Correlation", "Entropy", "Kurtosis", "NullCount", "Product", "Quantile", "Skew"),
}
_FOR_EACH_VALUE = {
    *("Boolean.IsDuplicated", "Boolean.IsUnique", "QCut", "Rank", "RollingExprBy", "Rolling"),
    *(f"FillNullWithStrategy.{name}" for name in ("Max", "Mean", "Min", "One", "Zero")),
}
_SUBSETS = {"DropNans", "DropNulls", "Explode", "Filter", "Mode", "Unique", "ValueCounts"}
_SORTS = {"Sort", "SortBy", "TopK", "TopKBy"}


class OrderUse(IntEnum):
    NONE = auto()
    TIES = auto()
    """Only to choose between rows that are equal to it."""
    ALL = auto()


class _Shape(Enum):
    SCALAR = auto()
    AS_GIVEN = auto()
    OWN_ORDER = auto()
    SHIFTED = auto()
    """As given, but no longer beside the other values of their rows."""


_LISTED_AS_GIVEN = (_Shape.AS_GIVEN, _Shape.SHIFTED)
_NOT_BY_ROW = (_Shape.OWN_ORDER, _Shape.SHIFTED)


def order_use(expression: pl.Expr, schema: pl.Schema, *, is_aggregate: bool) -> OrderUse:
    """An aggregate gathers its values in a list, and a window lays them beside the rows."""
    shape, use = _analysed(parse_node(expression), schema)
    return OrderUse.ALL if shape in (_LISTED_AS_GIVEN if is_aggregate else _NOT_BY_ROW) else use


def is_row_number(tree: Tree) -> bool:
    """As `pl.int_range(1, pl.len() + 1)` is."""
    if kind(tree) != "Range.IntRange" or settings(tree)["step"] != 1:
        return False
    start, end = operands(tree)
    if kind(end) == "BinaryExpr" and end["BinaryExpr"]["op"] == "Plus":
        return operands(end) == ["Len", start] and root(start) == "Literal"
    return end == "Len" and constant_of(start) == 0


def _analysed(tree: Tree, schema: pl.Schema) -> tuple[_Shape, OrderUse]:
    name = kind(tree)
    if name == "Column":
        return _Shape.AS_GIVEN, OrderUse.NONE
    if name in ("Len", "Literal"):
        is_series = name == "Literal" and root(tree[name]) in ("Series", "Range")
        return _Shape.OWN_ORDER if is_series else _Shape.SCALAR, OrderUse.NONE
    parts = [_analysed(each, schema) for each in operands(tree)]
    if name == "Over":
        is_sorted = tree[name]["order_by"] is not None
        telling = _LISTED_AS_GIVEN if tree[name]["mapping"] == "Join" else _NOT_BY_ROW
        use = OrderUse.ALL if parts[0][0] in telling else max(use for _, use in parts)
        return _Shape.AS_GIVEN, OrderUse.TIES if is_sorted else use
    shapes = {shape for shape, _ in parts} - {_Shape.SCALAR}
    use = max((use for _, use in parts), default=OrderUse.ALL)
    shape = next(iter(shapes), _Shape.SCALAR)
    if name == "Boolean.IsIn" and root(operands(tree)[1]) == "Literal":
        return parts[0]
    if name == "Hist" and all(root(each) == "Literal" for each in operands(tree)[1:]):
        return _Shape.OWN_ORDER, use
    if name in ("Append", "ExtendConstant"):
        return _Shape.OWN_ORDER if shapes.isdisjoint(_LISTED_AS_GIVEN) else _Shape.SHIFTED, use
    if len(shapes) > 1 or sum(each is _Shape.SHIFTED for each, _ in parts) > 1:
        return _Shape.AS_GIVEN, OrderUse.ALL
    if name in _AGGREGATES or name.partition(".")[0] in _AGGREGATES:
        return _Shape.SCALAR, use
    if name in ("MinBy", "MaxBy"):
        return _Shape.SCALAR, max(use, OrderUse.TIES)
    if name in _SORTS:
        return _Shape.OWN_ORDER, max(use, OrderUse.TIES if name.endswith("By") else OrderUse.NONE)
    if name == "Rank" and settings(tree)["options"]["method"] == "Ordinal":
        return shape, max(use, OrderUse.TIES)
    if name == "StringExpr.Strptime" and settings(tree)[1]["strict"]:  # Any row gives the form of all.
        return shape, use
    if name == "Agg.Implode":
        return _Shape.SCALAR, OrderUse.ALL if shape in _LISTED_AS_GIVEN else use
    if name in _FOR_EACH_VALUE or name in _SUBSETS or combines_row_by_row(tree, schema):
        return shape, use
    is_one = root(tree) == "Agg" or (name == "Gather" and tree[name]["returns_scalar"])
    return _Shape.SCALAR if is_one else _Shape.OWN_ORDER, OrderUse.ALL if shape in _LISTED_AS_GIVEN else use
