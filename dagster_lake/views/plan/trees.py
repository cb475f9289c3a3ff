"""Take Polars expressions apart and put them together. Their trees are spelled as Polars serializes them."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import msgpack
import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.model.filters.expressions import expression_of, is_row_wise, parse_node, walk
from dagster_lake.model.schema import is_pattern

Tree = Any
Slot = tuple[Any, Any]
"""A list or a dict, and the place in it of an operand."""

_OPERANDS = {
    "BinaryExpr": ("left", "right"),
    "Cast": ("expr",),
    "Eval": ("expr",),
    "Explode": ("input",),
    "Filter": ("input", "by"),
    "Function": ("input",),
    "Gather": ("expr", "idx"),
    "Over": ("function", "partition_by"),
    "RenameAlias": ("expr",),
    "Rolling": ("function", "index_column"),
    "Slice": ("input", "offset", "length"),
    "Sort": ("expr",),
    "SortBy": ("expr", "by"),
    "StructEval": ("expr",),
    "Ternary": ("predicate", "truthy", "falsy"),
}
_NAMING = {"Alias", "KeepName", "RenameAlias"}
_COMBINING = {*_NAMING, "BinaryExpr", "Cast", "Eval", "Function", "StructEval", "Ternary"}
_SETS = {"Boolean.IsIn", "StringExpr.ContainsAny"}
_HIDDEN = re.compile(r"_lake_[0-9a-f]+_|(?<=\[|\()dyn (?:int|float): ")


class NotIncrementalError(Exception):
    """The reason, as the end of a sentence, why a query must be computed in full."""


def col(name: str) -> pl.Expr:
    """Never a selector, whatever the name looks like."""
    return expression_of({"Column": name}) if is_pattern(name) else pl.col(name)


def no_rows(schema: Mapping[str, pl.DataType]) -> pl.LazyFrame:
    """To ask Polars for a schema. Making one takes longer than the answer."""
    return _no_rows(tuple(schema.items()))


@lru_cache(maxsize=256)
def _no_rows(columns: tuple[tuple[str, pl.DataType], ...]) -> pl.LazyFrame:
    return pl.LazyFrame(schema=columns)


def shown(text: object) -> str:
    """With the columns that a plan made under the names that they came from."""
    return _HIDDEN.sub("", str(text))


def root(tree: Tree) -> str:
    return tree if isinstance(tree, str) else next(iter(tree))


def kind(tree: Tree) -> str:
    """Such as `Column`, `Agg.Sum`, `Rank` or `Boolean.IsIn`."""
    if root(tree) not in ("Agg", "Function"):
        return root(tree)
    function = tree["Function"]["function"] if "Function" in tree else tree
    inner = None if isinstance(function, str) else function[root(function)]
    is_family = isinstance(inner, str | dict) and root(inner)[:1].isupper()
    return f"{root(function)}.{root(inner)}" if is_family else root(function)


def settings(tree: Tree) -> Any:
    """What a function or an aggregate is given beside its operands."""
    found = tree["Function"]["function"] if "Function" in tree else tree
    for name in kind(tree).split("."):
        found = found[name] if isinstance(found, dict) else None
    return found


def slots(tree: Tree) -> list[Slot]:
    name = root(tree)
    if name == "KeepName":
        return [(tree, name)]
    if name == "Alias":
        return [(tree[name], 0)]
    if name == "Agg":
        inner = settings(tree)
        if isinstance(inner, list):
            return [(inner, 0)]
        return [(inner, "input") if root(inner) == "input" else (tree[name], root(tree[name]))]
    found: list[Slot] = []
    for field in _OPERANDS.get(name, ()):
        value = tree[name][field]
        found += (
            [(value, at) for at in range(len(value))] if isinstance(value, list) else [(tree[name], field)]
        )
    if name == "Over" and tree[name]["order_by"]:
        found.append((tree[name]["order_by"], 0))
    if name == "StructEval":  # Those that use its fields cannot stand alone.
        new = tree[name]["evaluation"]
        found += [(new, at) for at, each in enumerate(new) if not nodes(each, "Field")]
    return found


def operands(tree: Tree) -> list[Tree]:
    return [holder[place] for holder, place in slots(tree)]


def nodes(tree: Tree, *names: str) -> list[Tree]:
    """Those of its expressions that have one of these roots. The functions of `bin` only look like one."""
    found = (each for each in walk(tree) if len(each) == 1 and root(each) in names)
    return [each for each in found if each.get("BinaryExpr") is None or "op" in each["BinaryExpr"]]


def functions(tree: Tree) -> list[Tree]:
    return [each for each in nodes(tree, "Function") if "input" in each["Function"]]


def used_columns(*expressions: pl.Expr) -> set[str]:
    return {each["Column"] for expression in expressions for each in nodes(parse_node(expression), "Column")}


def column_name(expression: pl.Expr) -> str | None:
    """If it is just a column."""
    return parse_node(expression).get("Column")


def substituted(expression: pl.Expr, columns: Mapping[str, pl.Expr]) -> pl.Expr:
    for each in nodes(tree := parse_node(expression), "Column"):
        if (other := columns.get(each["Column"])) is not None:
            overwrite(each, other)
    return expression_of(tree)


def overwrite(tree: Tree, expression: pl.Expr) -> None:
    tree.clear()
    tree.update(parse_node(expression))


def unnamed(expression: pl.Expr) -> pl.Expr:
    tree = parse_node(expression)
    while root(tree) in _NAMING:
        [tree] = operands(tree)
    return expression_of(tree)


def dtype_of(expression: pl.Expr, schema: Mapping[str, pl.DataType]) -> pl.DataType:
    own = {name: schema[name] for name in used_columns(expression)}
    return no_rows(own).select(expression).collect_schema().dtypes()[0]


def constant_of(tree: Tree) -> Any:
    """The value of a single literal. Otherwise None."""
    values = pl.select(expression_of(tree)).to_series() if root(tree) == "Literal" else pl.Series()
    return values[0] if len(values) == 1 else None


def split(expression: pl.Expr, schema: pl.Schema, replace: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    """A row-wise expression, in which `replace` has stood in for each largest part that sees other rows."""
    if is_row_wise(expression, schema):
        return expression
    if not combines_row_by_row(tree := parse_node(expression), schema):
        return replace(expression)
    dtype = dtype_of(expression, schema)
    # Literals give `when(b).then(1).sum()` no type of its own. A column in its place would have one.
    is_retyped = dtype.is_numeric() and dtype != dtype_of(*_with_stand_ins(tree, schema))
    for holder, place in slots(tree):
        operand = expression_of(holder[place])
        if (other := split(operand, schema, replace)) is not operand:
            if is_retyped and dtype_of(operand, schema).is_numeric():
                other = other.cast(dtype, strict=False)
            is_field = kind(tree) in ("AsStruct", "StructEval") or root(tree) in _NAMING
            holder[place] = parse_node(other.alias(operand.meta.output_name()) if is_field else other)
    return expression_of(tree)


def combines_row_by_row(tree: Tree, schema: pl.Schema) -> bool:
    """Whether it would be row-wise if its operands were columns."""
    if root(tree) not in _COMBINING:
        return False
    stand_in = _with_stand_ins(tree, schema)
    try:
        return is_row_wise(*stand_in)
    except PolarsError:  # It takes a single value there.
        return False


def _with_stand_ins(tree: Tree, schema: pl.Schema) -> tuple[pl.Expr, pl.Schema]:
    tree, dtypes = msgpack.unpackb(msgpack.packb(tree)), dict(schema)
    for at, (holder, place) in enumerate(slots(tree)):
        if root(holder[place]) != "Literal":
            dtypes[name := f"_lake_operand_{at}"] = dtype_of(expression_of(holder[place]), schema)
            holder[place] = {"Column": name}
    return expression_of(tree), pl.Schema(dtypes)


def spelled(tree: Tree) -> bytes:
    """The same in every process, although Python orders a set of values differently in each."""
    for each in functions(tree):
        if kind(each) in _SETS and root(values := operands(each)[1]) == "Literal":
            members = pl.select(expression_of(values)).to_series()
            if isinstance(members.dtype, pl.List) and len(members) == 1:
                values["Literal"] = [repr(members.dtype), repr(members.list.sort().to_list())]
        elif kind(each).startswith("Hash"):
            each["Function"]["release"] = pl.__version__
    return msgpack.packb(tree)
