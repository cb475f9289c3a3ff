"""Lower the methods that work on the rows of one frame. Each gets the call's arguments by name."""

from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from dagster_lake.model.filters.expressions import parse_node
from dagster_lake.model.schema import column
from dagster_lake.views.lowering.arguments import by_name, expanded, expressions, for_each, selected
from dagster_lake.views.lowering.recording import MethodCall, Query, query_of, recorded
from dagster_lake.views.plan.groups import aggregated
from dagster_lake.views.plan.nodes import SortKey
from dagster_lake.views.plan.order_use import OrderUse
from dagster_lake.views.plan.relation import Ordering, Relation, row_number
from dagster_lake.views.plan.rows import as_columns, exploded, filtered, limited, sort, with_columns
from dagster_lake.views.plan.trees import NotIncrementalError, col, column_name, constant_of, kind, no_rows

Arguments = Mapping[str, Any]
Lowering = Callable[[Relation, Arguments, pl.Schema], Relation]
"""From the frame, the call's arguments, and the schema that Polars gives the result."""


def _select(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    columns = by_name(expressions(given["exprs"], given["named_exprs"]), rows.schema)
    if all(value.meta.is_scalar(schema=rows.schema) for value in columns.values()):
        if not columns:
            raise NotIncrementalError("its `select` has no column")
        return aggregated(rows, {}, columns)
    [(name, value), *others] = columns.items()
    if not others and parse_node(value).get("Function", {}).get("function") == {"Unique": False}:
        return aggregated(rows, {name: value.meta.pop()[0]}, {})
    return with_columns(rows, columns)


def _with_columns(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    return with_columns(rows, by_name(expressions(given["exprs"], given["named_exprs"]), rows.schema))


def _condition(rows: Relation, given: Arguments) -> pl.Expr:
    equal = (pl.col(name) == value for name, value in given["constraints"].items())
    parts = expanded(
        [*(part for each in given["predicates"] for part in expressions([each])), *equal], rows.schema
    )
    if any(kind(tree) == "Literal" and constant_of(tree) is None for tree in map(parse_node, parts)) or any(
        isinstance(each, list) and any(isinstance(inner, int) for inner in each)
        for each in given["predicates"]
    ):
        raise NotIncrementalError(f"its `{rows.step}` picks rows by position")
    return parts[0] if len(parts) == 1 else pl.all_horizontal(parts)


def _filter(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    return filtered(rows, _condition(rows, given))


def _remove(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    return filtered(rows, _condition(rows, given).ne_missing(True))


def _drop_nulls(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    names = rows.names if given["subset"] is None else selected(given["subset"], rows.schema)
    return rows.where(pl.all_horizontal(col(name).is_not_null() for name in names)) if names else rows


def _drop_nans(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    names = rows.names if given["subset"] is None else selected(given["subset"], rows.schema)
    tests = [col(name).is_nan().ne_missing(True) for name in names if rows.node.schema[name].is_float()]
    return rows.where(pl.all_horizontal(tests)) if tests else rows


def _as_it_is(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    return rows


def _rename(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    return rows.computing({new: col(old) for old, new in zip(rows.names, after, strict=True)})


def _cast(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    changed = {name: dtype for name, dtype in after.items() if dtype != rows.node.schema[name]}
    return rows.computing(
        {name: col(name).cast(dtype, strict=given["strict"]) for name, dtype in changed.items()}
    )


def _fill_null(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    options = {name: value for name, value in given.items() if name != "self"}
    # For a plain value, Polars picks the columns by their types and calls `with_columns`.
    inner = query_of(pl.LazyFrame.fill_null(recorded(no_rows(rows.schema), Query("")), **options))
    filled = pl.all().fill_null(given["value"], given["strategy"], given["limit"])
    [call] = inner.calls if inner else [MethodCall("with_columns", (filled,), {})]
    return _with_columns(rows, call.arguments(), after)


def _fill_nan(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    return with_columns(rows, by_name([pl.selectors.float().fill_nan(given["value"])], rows.schema))


def _explode(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    names = [
        name for each in (given["columns"], *given["more_columns"]) for name in selected(each, rows.schema)
    ]
    options = {name: given[name] for name in given.keys() - {"self", "columns", "more_columns"}}
    return exploded(rows, list(dict.fromkeys(names)), dict(sorted(options.items()))) if names else rows


def _unnest(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    asked = [pl.selectors.struct() if given["columns"] is None else given["columns"], *given["more_columns"]]
    structs = {name for each in asked for name in selected(each, rows.schema)}
    values: list[pl.Expr] = []
    for name, dtype in rows.schema.items():
        if name in structs and isinstance(dtype, pl.Struct):
            values += expanded([col(name).struct.unnest()], rows.schema)
        else:
            values.append(col(name))
    return rows.computing(dict(zip(after, values, strict=True)))


def _unpivot(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    *index, variable, value = after
    on = (
        [name for name in rows.names if name not in index]
        if given["on"] is None
        else selected(given["on"], rows.schema)
    )
    if not on:
        raise NotIncrementalError("its `unpivot` has no column")
    order, place = rows.order, rows.hidden("place")
    cells = (
        pl.struct(place=pl.lit(at), variable=pl.lit(name), value=col(name).cast(after[value]))
        for at, name in enumerate(on)
    )
    rows, [name] = as_columns(rows.ordered(Ordering.LOST), [pl.concat_list(cells)])
    rows = exploded(rows, [name], {}).computing({place: col(name).struct.field("place")})
    rows = rows.ordered(order.kind, [SortKey(place), *order.keys])
    return rows.computing(
        {variable: col(name).struct.field("variable"), value: col(name).struct.field("value")}
    )


def _sort(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    by = expanded([*expressions([given["by"]]), *expressions(given["more_by"])], rows.schema)
    flags = (for_each(given[flag], len(by)) for flag in ("descending", "nulls_last"))
    return sort(rows, by, *flags, is_stable=given["maintain_order"])


def _best(is_top: bool) -> Lowering:
    def lower(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
        by = expanded(expressions([given["by"]]), rows.schema)
        descending = [each != is_top for each in for_each(given["reverse"], len(by))]
        return limited(sort(rows, by, descending, [True] * len(by)), (), given["k"])

    return lower


def first_rows(
    rows: Relation, keys: list[str], count: object, *, from_end: bool, use: OrderUse = OrderUse.ALL
) -> Relation:
    if not isinstance(count, int) or count < 0:
        raise NotIncrementalError(f"its `{rows.step}` takes a number of rows that depends on all the others")
    order = rows.order.reversed() if from_end else rows.order
    return limited(rows.ordered(order.kind, order.keys), keys, count, use).ordered(
        order.kind, rows.order.keys
    )


def _end(*, from_end: bool) -> Lowering:
    return lambda rows, given, _: first_rows(rows, [], given.get("n", 1), from_end=from_end)


def _slice(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    offset, length = given["offset"], given["length"]
    rows = first_rows(rows, [], None if offset < 0 or length is None else offset + length, from_end=False)
    return filtered(rows, row_number([]) >= offset) if offset else rows


def _with_row_index(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    index = (row_number([]) + given["offset"]).cast(after[given["name"]])
    return with_columns(rows, {given["name"]: index})


def _reverse(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    return rows.ordered(rows.order.kind, rows.order.reversed().keys)


def _unique(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    subset, keep = given["subset"], given["keep"]
    by = expanded(expressions([pl.all() if subset is None else subset]), rows.schema)
    is_whole = {column_name(each) for each in by} >= set(rows.names)
    order = rows.order if given["maintain_order"] else None
    if is_whole and keep != "none" and not (order and order.keys):
        distinct = aggregated(rows, {name: col(name) for name in rows.names}, {})
        return distinct.ordered(order.kind if order else Ordering.ANY)
    rows, keys = as_columns(rows, by)
    if keep == "none":
        rows = filtered(rows, pl.len().over([col(key) for key in keys]) == 1)
    else:
        use = OrderUse.NONE if keep == "any" or is_whole else OrderUse.ALL
        rows = first_rows(rows, list(dict.fromkeys(keys)), 1, from_end=keep == "last", use=use)
    return rows if order else rows.ordered(Ordering.ANY)


def _of_each_column(method: str) -> Lowering:
    def lower(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
        options = {name: value for name, value in given.items() if name != "self"}
        values = [getattr(column(name), method)(**options) for name in rows.names]
        return aggregated(rows, {}, by_name(values, rows.schema))

    return lower


ROW_STEPS: dict[str, Lowering] = {
    "select": _select,
    "select_seq": _select,
    "with_columns": _with_columns,
    "with_columns_seq": _with_columns,
    "filter": _filter,
    "remove": _remove,
    "drop_nulls": _drop_nulls,
    "drop_nans": _drop_nans,
    **dict.fromkeys(("drop", "cache", "clone"), _as_it_is),
    "rename": _rename,
    "cast": _cast,
    "fill_null": _fill_null,
    "fill_nan": _fill_nan,
    "explode": _explode,
    "unnest": _unnest,
    "unpivot": _unpivot,
    "sort": _sort,
    "top_k": _best(is_top=True),
    "bottom_k": _best(is_top=False),
    **dict.fromkeys(("head", "limit", "first"), _end(from_end=False)),
    **dict.fromkeys(("tail", "last"), _end(from_end=True)),
    "slice": _slice,
    "with_row_index": _with_row_index,
    "reverse": _reverse,
    "unique": _unique,
    **{
        each: _of_each_column(each)
        for each in ("count", "max", "mean", "min", "null_count", "std", "sum", "var")
    },
}
