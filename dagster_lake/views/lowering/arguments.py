"""Turn what a Polars method was given into expressions that name their columns, and give one column each."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import polars as pl

from dagster_lake.model.filters.expressions import expression_of, is_repeatable, parse_node
from dagster_lake.views.plan.trees import (
    NotIncrementalError,
    Tree,
    kind,
    no_rows,
    nodes,
    operands,
    overwrite,
    root,
    slots,
    unnamed,
)

_APART = "_lake_selected_"
_FIRST = {"ByIndex": {"indices": [0], "strict": True}}
_TAKE_ANY_NUMBER = {
    *("ArrayExpr.Concat", "AsList", "AsStruct", "Coalesce", "ConcatExpr", "ListExpr.Concat", "RowEncode"),
    *("CumSumHorizontal", "MaxHorizontal", "MeanHorizontal", "MinHorizontal", "SumHorizontal"),
    *("Boolean.AllHorizontal", "Boolean.AnyHorizontal", "StringExpr.ConcatHorizontal"),
}


def expressions(args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[pl.Expr]:
    """As `select` takes them: a text is a column, and only a list that stands alone is several."""

    def one(value: Any) -> pl.Expr:
        if isinstance(value, pl.Expr):
            return value
        return pl.col(value) if isinstance(value, str) else pl.lit(value)

    values = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    return [*map(one, values), *(one(value).alias(name) for name, value in (kwargs or {}).items())]


def by_name(values: Sequence[pl.Expr], schema: pl.Schema) -> dict[str, pl.Expr]:
    names = no_rows(schema).select(values).collect_schema()
    return dict(zip(names, expanded(values, schema), strict=True))


def selected(value: Any, schema: pl.Schema) -> list[str]:
    """The columns that names and selectors stand for."""
    parts = (no_rows(schema).select(each).collect_schema() for each in expressions([value]))
    return list(dict.fromkeys(name for names in parts for name in names))


def for_each(flag: Any, count: int) -> list[bool]:
    flags = list(flag) if isinstance(flag, list | tuple) else [flag]
    return flags * count if len(flags) == 1 else flags


def expanded(values: Iterable[pl.Expr], schema: pl.Schema, keys: Iterable[str] = ()) -> list[pl.Expr]:
    """Without their names. In an aggregation, a selector leaves out the `keys`."""
    selectable = no_rows(schema), set(keys)
    trees = (tree for value in values for tree in _expanded(parse_node(value), *selectable))
    return [_with_names_spelled(unnamed(expression_of(tree)), schema) for tree in trees]


def _with_names_spelled(expression: pl.Expr, schema: pl.Schema) -> pl.Expr:
    """A Python function that only names the fields of a struct gives way to the names that it gives."""
    for each in reversed(nodes(tree := parse_node(expression), "RenameAlias", "Function")):
        if kind(each) in ("RenameAlias", "StructExpr.MapFieldNames") and not is_repeatable(each):
            [(name, dtype)] = no_rows(schema).select(expression_of(each)).collect_schema().items()
            inner = expression_of(operands(each)[0])
            if isinstance(dtype, pl.Struct):
                inner = inner.struct.rename_fields(list(dtype.to_schema()))
            overwrite(each, inner.alias(name))
    return expression_of(tree)


def _expanded(tree: Tree, frame: pl.LazyFrame, keys: set[str]) -> list[Tree]:
    for each in nodes(tree["Eval"]["evaluation"], "Selector") if root(tree) == "Eval" else ():
        if each["Selector"] == _FIRST:  # In a list, that is its element.
            overwrite(each, pl.element())
    if not nodes(tree, "Selector") and not nodes(tree, "SelectFields"):
        return [tree]
    if root(tree) == "Selector":
        return [{"Column": name} for name in _names(tree, frame, keys)]
    if root(tree) == "StructEval":
        own = tree["StructEval"]["evaluation"]
        own[:] = [each for inner in own for each in _expanded(inner, frame, keys)]
    if not slots(tree) or (root(tree) == "Eval" and nodes(tree["Eval"]["evaluation"], "Selector")):
        raise NotIncrementalError(f"`{expression_of(tree)}` stands for several columns. Give each by name")
    field = {"Over": "partition_by", "SortBy": "by"}.get(
        root(tree), "input" if kind(tree) in _TAKE_ANY_NUMBER else ""
    )
    if field:
        own = tree[root(tree)][field]
        own[:] = [each for inner in own for each in _expanded(inner, frame, keys)]
    choices = [_expanded(each, frame, keys) for each in operands(tree)]
    found = []
    for at in range(next((len(each) for each in choices if len(each) != 1), 1)):
        found.append(copy := deepcopy(tree))
        for (holder, place), own in zip(slots(copy), choices, strict=True):
            holder[place] = own[at if len(own) > 1 else 0]
    if kind(tree) != "StructExpr.SelectFields":
        return found
    return [
        {"Function": {"input": operands(each), "function": {"StructExpr": {"FieldByName": name}}}}
        for each in found
        for name in frame.select(expression_of(each)).collect_schema()
    ]


def _names(selector: Tree, frame: pl.LazyFrame, keys: set[str]) -> list[str]:
    """Polars leaves out a key, except where the selector asks for it by name or by position."""
    values = expression_of(selector).name.prefix(_APART)
    result = (
        frame.group_by(pl.lit(0).alias(key) for key in keys).agg(values) if keys else frame.select(values)
    )
    return [name.removeprefix(_APART) for name in result.collect_schema().names()[len(keys) :]]
