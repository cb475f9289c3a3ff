"""Make a division by a constant give the same bits however many rows it sees.

Polars multiplies a column by the reciprocal, but divides a single row. A row that is taken back alone would
then have another value than it came with. So the multiplication is spelled out.
"""

from typing import Any

import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.model.expressions import is_constant, parse_node
from dagster_lake.views.fingerprint import NotIncrementalError
from dagster_lake.views.steps import expression_of

_DIVISIONS = ("TrueDivide", "RustDivide", "Divide", "FloorDivide", "Modulus")


def steady(value: Any, schema: pl.Schema) -> Any:
    """A step's arguments, with each expression in them made so."""
    if isinstance(value, dict):
        return {key: steady(inner, schema) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(steady(inner, schema) for inner in value)
    if not isinstance(value, pl.Expr):
        return value
    node = parse_node(value)
    try:
        if (rewritten := _rewritten(node, schema)) == node:
            return value
        if expression_of(node).meta.eq(value):  # JSON cannot spell every float.
            return expression_of(rewritten)
    except PolarsError:
        pass  # Its types are not known, which is the error below.
    raise NotIncrementalError(
        f"the division in `{value}` may round differently from run to run. Multiply instead"
    )


def _rewritten(node: Any, schema: pl.Schema) -> Any:
    if isinstance(node, list):
        return [_rewritten(each, schema) for each in node]
    if not isinstance(node, dict):
        return node
    node = {key: _rewritten(inner, schema) for key, inner in node.items()}
    parts = node.get("BinaryExpr")
    if not isinstance(parts, dict) or parts["op"] not in _DIVISIONS:
        return node
    left, right = expression_of(parts["left"]), expression_of(parts["right"])
    if is_constant(left) or not is_constant(right):
        return node
    kinds = set(pl.LazyFrame(schema=schema).select(expression_of(node)).collect_schema().dtypes())
    if not any(kind.is_float() for kind in kinds):
        return node
    if len(kinds) > 1:
        raise PolarsError
    [kind] = kinds
    left, right = left.cast(kind), right.cast(kind)
    quotient = left * (pl.lit(1, kind) / right)
    floored = {"FloorDivide": quotient.floor(), "Modulus": left - right * quotient.floor()}
    return parse_node(floored.get(parts["op"], quotient))
