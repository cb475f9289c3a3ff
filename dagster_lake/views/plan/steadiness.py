"""Make a row-wise expression give the same bits each time, so that a row can be taken back by its values.

Polars divides by a constant by multiplying with its reciprocal, unless it sees a single row. And a column
counts as a constant whenever Polars happens to know that all its values are equal. So we spell out each way.
"""

from collections.abc import Collection

import polars as pl

from dagster_lake.model.filters.expressions import expression_of, parse_node
from dagster_lake.views.plan.trees import (
    Tree,
    dtype_of,
    functions,
    kind,
    nodes,
    operands,
    overwrite,
    used_columns,
)

_DIVISIONS = {"TrueDivide", "RustDivide", "Divide", "FloorDivide", "Modulus"}
_IN_ANY_ORDER = (
    "ListExpr.SetOperation",
    "Unique",
    "Mode",
    "ValueCounts",
    "TopK",
    "ListExpr.Unique",
    "ArrayExpr.Unique",
)


def steady(expression: pl.Expr, schema: pl.Schema, constants: Collection[str]) -> pl.Expr | None:
    """None if its values may differ from run to run even so. `constants` are columns made of literals."""
    tree = parse_node(expression)
    if any(kind(each).startswith(_IN_ANY_ORDER) for each in functions(tree)):
        return None
    for inner in nodes(tree, "Eval", "StructEval"):
        if _rounded([each["evaluation"] for each in inner.values()]):
            return None
    for each in reversed(_rounded(tree)):
        left, right = map(expression_of, operands(each))
        dtype, is_fixed = dtype_of(expression_of(each), schema), used_columns(right) <= set(constants)
        if dtype.is_nested():
            return None
        if kind(each) != "BinaryExpr":
            if dtype.is_float() and used_columns(right) and used_columns(left):
                overwrite(each, left.pow(as_column(right, dtype_of(right, schema), left)))
        elif used_columns(left) <= set(constants):
            continue
        elif dtype.is_float():
            if (unit := dtype_of(left, schema)) == pl.Duration:
                left, right = left.to_physical(), right.cast(unit).to_physical()
            overwrite(each, _divided(each["BinaryExpr"]["op"], left, right, dtype, is_fixed))
        elif dtype == pl.Duration and dtype_of(right, schema).is_float():
            ticks = _divided("Divide", left.to_physical(), right, pl.Float64(), is_fixed)
            overwrite(each, ticks.cast(pl.Int64, strict=False).cast(dtype))
    return expression_of(tree)


def _rounded(tree: Tree) -> list[Tree]:
    """Its divisions and powers, outer ones first."""
    return [
        each
        for each in nodes(tree, "BinaryExpr", "Function")
        if each.get("BinaryExpr", {}).get("op") in _DIVISIONS or kind(each) == "Pow.Generic"
    ]


def _divided(operator: str, left: pl.Expr, right: pl.Expr, dtype: pl.DataType, is_fixed: bool) -> pl.Expr:
    left, right = left.cast(dtype), right.cast(dtype)
    quotient = left * (pl.lit(1, dtype) / right) if is_fixed else left / as_column(right, dtype, left)
    return {"FloorDivide": quotient.floor(), "Modulus": left - right * quotient.floor()}.get(
        operator, quotient
    )


def as_column(value: pl.Expr, dtype: pl.DataType, other: pl.Expr) -> pl.Expr:
    """The same wherever `other` is not null, and never known to be a constant unless that is too."""
    return value * other.is_not_null().cast(dtype)
