"""What can be known about a Polars expression without running it."""

import io
from collections.abc import Iterator
from typing import Any

import msgpack
import polars as pl

LONGEST_LIST = 100_000
_SHORTEST_PICKLE = 20
_OPAQUE = {"AnonymousFunction", "AnonymousAgg", "FfiPlugin", "SubPlan"}
_STEADY_RANKS = ("Average", "Dense", "Max", "Min", "Ordinal")
_TESTS = {"Eq", "NotEq", "Lt", "LtEq", "Gt", "GtEq", "And", "Or", "LogicalAnd", "LogicalOr"}
_TESTS |= {"IsIn", "IsBetween", "IsNull", "IsNotNull", "Not"}


def is_row_wise(expression: pl.Expr, schema: pl.Schema) -> bool:
    """Whether it gives one value a row, from that row alone. A literal counts."""
    meta = expression.meta
    if meta.is_row_separable(schema=schema):
        return meta.is_length_preserving(schema=schema) or meta.is_scalar(schema=schema)
    # Polars does not vouch for `is_in(series.implode())`, though a constant list is harmless.
    return _combines_row_by_row(expression) and all(
        is_row_wise(part, schema) or (is_constant(part) and part.meta.is_scalar())
        for part in meta.pop(schema=schema)
    )


def _combines_row_by_row(expression: pl.Expr) -> bool:
    node = parse_node(expression)
    return "BinaryExpr" in node or "Alias" in node or function_name(node) in {"IsIn", "Not"}


def is_constant(expression: pl.Expr) -> bool:
    """Whether it is made of literals alone."""
    if expression.meta.root_names():
        return False
    node = parse_node(expression)
    if "Literal" in node:
        return True
    parts = [] if "Selector" in node else expression.meta.pop()
    return bool(parts) and all(map(is_constant, parts))


def parse_node(expression: pl.Expr) -> dict[str, Any]:
    """The expression's tree. Its spelling is Polars' own, so callers treat what they don't know as opaque."""
    node = msgpack.unpackb(expression.meta.serialize())  # Its JSON form cannot spell NaN or infinity.
    return node if isinstance(node, dict) else {node: None}


def expression_of(node: Any) -> pl.Expr:
    if isinstance(node, dict) and list(node.values()) == [None]:
        [node] = node
    return pl.Expr.deserialize(io.BytesIO(msgpack.packb(node)))


def function_name(node: dict[str, Any]) -> str | None:
    """`IsIn` for `{"Function": {"function": {"Boolean": {"IsIn": ...}}}}`."""
    function = node.get("Function", {}).get("function")
    if not isinstance(function, dict):
        return function
    inner = next(iter(function.values()))
    return next(iter(inner), None) if isinstance(inner, dict) else str(inner)


def walk(tree: Any) -> Iterator[dict[str, Any]]:
    """Every dict in it, parents first, but none inside a literal or a schema."""
    waiting = [tree]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += reversed(value)
        elif isinstance(value, dict):
            waiting += (inner for key, inner in reversed(value.items()) if key not in ("Literal", "fields"))
            yield value


def has_node(expression: pl.Expr, name: str) -> bool:
    return any(name in each for each in walk(parse_node(expression)))


def is_repeatable(tree: Any) -> bool:
    """False for Python code and plugins, whose bytes do not tell what they will do, and for random draws."""
    for each in walk(tree):
        is_random = "seed" in each and each.get("options", each).get("method") not in _STEADY_RANKS
        if (
            is_random
            or each.keys() & _OPAQUE
            or any(_is_code(each[key]) for key in each.keys() - {"Literal"})
        ):
            return False
    return True


def _is_code(value: Any) -> bool:
    """A pickle, which Polars writes as bytes or as a list of them."""
    is_long = isinstance(value, list) and len(value) > _SHORTEST_PICKLE
    return isinstance(value, bytes) or (is_long and all(type(each) is int for each in value))


def is_plain_test(expression: pl.Expr, schema: pl.Schema) -> bool:
    """Whether it only compares constants and columns with a plain order, and so cannot fail on a row."""
    node = parse_node(expression)
    if "Column" in node:
        return not schema[node["Column"]].is_float()
    is_test = node.get("BinaryExpr", {}).get("op") in _TESTS or function_name(node) in _TESTS
    return is_constant(expression) or (
        is_test and all(is_plain_test(part, schema) for part in expression.meta.pop())
    )


def can_be_listed(values: pl.Series) -> bool:
    return values.dtype.is_integer() or values.dtype in (pl.String, pl.Date, pl.Datetime)


def among(key: pl.Expr, values: pl.Series) -> pl.Expr:
    """True at least where `key` is one of the values, in a form by which scans can skip."""
    values = values.rename("")  # A series takes its own name for a pattern, if it looks like one.
    present = values.drop_nulls().unique().sort()
    if present.is_empty():
        return key.is_null()
    if len(present) <= LONGEST_LIST:
        test = key.is_in(present.implode())
    else:
        test = key.is_between(literal_at(present, 0), literal_at(present, -1))
    return test | key.is_null() if values.has_nulls() else test


def literal_at(values: pl.Series, at: int) -> pl.Expr:
    """Python's own times would lose nanoseconds, and far years."""
    plain = values.to_physical() if values.dtype.is_temporal() else values
    return pl.lit(plain[at], plain.dtype).cast(values.dtype)


def calendar_cycles(value: pl.Expr, dtype: pl.DataType) -> tuple[pl.Expr, pl.Expr]:
    """A date or a timestamp as a count of 400 years since 1970, and the rest.

    The calendar repeats after that long, and Polars' own ends near the year 262,000.
    """
    a_day = (
        86_400 * {"ms": 10**3, "us": 10**6, "ns": 10**9}[dtype.time_unit]
        if isinstance(dtype, pl.Datetime)
        else 1
    )
    ticks, a_cycle = value.to_physical().cast(pl.Int128), pl.lit(146_097 * a_day, pl.Int128)
    return (ticks // a_cycle).cast(pl.Int32), (ticks % a_cycle).cast(pl.Int64, strict=False).cast(dtype)
