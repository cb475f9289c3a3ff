"""Lower `group_by`, `group_by_dynamic`, `rolling` and `pivot`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import polars as pl
from polars.lazyframe.group_by import LazyGroupBy

from dagster_lake.model.filters.expressions import expression_of, parse_node
from dagster_lake.views.lowering.arguments import by_name, expanded, expressions, selected
from dagster_lake.views.lowering.recording import MethodCall
from dagster_lake.views.lowering.row_steps import Arguments, first_rows
from dagster_lake.views.plan.groups import aggregated
from dagster_lake.views.plan.nodes import SortKey
from dagster_lake.views.plan.relation import Ordering, Relation
from dagster_lake.views.plan.rows import as_columns, filtered, with_columns
from dagster_lake.views.plan.trees import NotIncrementalError, Tree, col, column_name, slots, used_columns

_SHORTHANDS = {"all", "first", "last", "len", "max", "mean", "median", "min", "n_unique", "quantile", "sum"}
_EVEN_PERIOD = re.compile(r"(\d+(ns|us|ms|s|m|h|d))+|1w|[12346]mo|12mo|[124]q|1y")
"""Those whose windows start where `dt.truncate` says, wherever the first row is."""
_FIXED = re.compile(r"(\d+(s|m|h|d|w))+")
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_LOCAL_PERIODS = {"1d", "1w", "1mo", "1q", "1y"}


def grouped(rows: Relation, calls: Sequence[MethodCall], after: pl.Schema) -> Relation:
    first, *havings, last = calls
    given = first.arguments()
    having = [each for call in havings for each in expressions(call.args)]
    if first.method == "group_by":
        by = by_name(expressions(given["by"], given["named_by"]), rows.schema)
        if not by:
            raise NotIncrementalError("its `group_by` has no key")
        if last.method in ("head", "tail") and not having:
            return _ends(rows, by, last, keeps_order=given["maintain_order"])
        columns, having = _aggregates(rows, last, having, by, after)
        return aggregated(rows, by, columns, having, keeps_order=given["maintain_order"])
    by = {} if given["group_by"] is None else by_name(expressions([given["group_by"]]), rows.schema)
    [index] = selected(given["index_column"], rows.schema)
    if not rows.is_sorted_by(index, [column_name(each) or "" for each in by.values()]):
        raise NotIncrementalError(
            f"its `{rows.step}` depends on the order of rows. Sort by {index!r} before it"
        )
    if first.method == "rolling":
        return _rolling(
            rows, by, index, given, *_aggregates(rows, last, having, {**by, index: col(index)}, after)
        )
    keys, end = (
        {**by, index: _window_start(rows, index, given)},
        col(index).dt.offset_by(_text(given["every"])),
    )
    labels = {"_lower_boundary": col(index), "_upper_boundary": end} if given["include_boundaries"] else {}
    groups = aggregated(rows, keys, *_aggregates(rows, last, having, {**keys, **labels}, after))
    groups = groups.unless(groups.where(col(index).is_null()))
    groups = groups.ordered(Ordering.SORTED, _order_of_groups(groups, keys))
    return groups.computing(labels | ({index: end} if given["label"] == "right" else {}))


def _order_of_groups(rows: Relation, keys: Iterable[str]) -> list[SortKey]:
    """As Polars leaves them after `group_by_dynamic` and `rolling`."""
    return [SortKey(key, nulls_last=rows.node.schema[key] in (pl.String, pl.Binary)) for key in keys]


def _aggregates(
    rows: Relation, call: MethodCall, having: Sequence[pl.Expr], by: Mapping[str, pl.Expr], after: pl.Schema
) -> tuple[dict[str, pl.Expr], list[pl.Expr]]:
    if call.method in _SHORTHANDS:
        catcher = SimpleNamespace(agg=lambda *args, **kwargs: MethodCall("agg", args, kwargs))
        call = getattr(LazyGroupBy, call.method)(catcher, *call.args, **call.kwargs)
    if call.method != "agg":
        raise NotIncrementalError(f"its `{rows.step}` ends in `{call.method}`, which cannot be followed")
    values = expanded(expressions(call.args, call.kwargs), rows.schema, by)
    return dict(zip(after.names()[len(by) :], values, strict=True)), expanded(having, rows.schema, by)


def _ends(rows: Relation, by: Mapping[str, pl.Expr], call: MethodCall, *, keeps_order: bool) -> Relation:
    rows, keys = as_columns(rows, list(by.values()))
    order, partition = rows.order, [col(key) for key in keys]
    firsts = {rows.hidden(key.column, "first"): key for key in order.keys} if keeps_order else {}
    rows = with_columns(rows, {name: col(key.column).first().over(partition) for name, key in firsts.items()})
    [count] = [*call.args, *call.kwargs.values()] or [5]
    rows = first_rows(rows, list(dict.fromkeys(keys)), count, from_end=call.method == "tail")
    of_groups = (*(key._replace(column=name) for name, key in firsts.items()), *map(SortKey, keys))
    rows = rows.ordered(order.kind, [*of_groups, *order.keys])
    return rows.computing({name: col(key) for name, key in zip(by, keys, strict=True)})


def _rolling(
    rows: Relation,
    by: Mapping[str, pl.Expr],
    index: str,
    given: Arguments,
    columns: Mapping[str, pl.Expr],
    having: Sequence[pl.Expr],
) -> Relation:
    rows, keys = as_columns(rows, list(by.values()))

    def window(value: pl.Expr) -> pl.Expr:
        rolled = value.rolling(
            col(index), period=given["period"], offset=given["offset"], closed=given["closed"]
        )
        return rolled.over([col(key) for key in keys]) if keys else rolled

    tests = {rows.hidden("having", each): each for each in having}
    rows = rows.ordered(Ordering.SORTED, [*_order_of_groups(rows, keys), *rows.order.keys])
    windows = {name: window(value) for name, value in {**columns, **tests}.items()}
    rows = with_columns(rows, windows | {name: col(key) for name, key in zip(by, keys, strict=True)})
    for name in tests:
        rows = filtered(rows, col(name))
    return rows


def _window_start(rows: Relation, index: str, given: Arguments) -> pl.Expr:
    every, dtype, offset = _text(given["every"]), rows.node.schema[index], _text(given["offset"] or "")
    is_local = isinstance(dtype, pl.Datetime) and dtype.time_zone not in (None, "UTC")
    start_by, closed = given["start_by"], given["closed"]
    if start_by in _WEEKDAYS and every == "1w" and not offset and not is_local:
        start_by, offset = "window", f"{_WEEKDAYS.index(start_by)}d"
    is_tiled = (
        _text(given["period"] or every) == every
        and start_by == "window"
        and given["label"] != "datapoint"
        and (every in _LOCAL_PERIODS if is_local else _EVEN_PERIOD.fullmatch(every))
        and (dtype == pl.Datetime or (dtype == pl.Date and re.fullmatch(r"\d+(d|w|mo|q|y)", every)))
    )
    if is_tiled and not offset and closed == "left":
        return col(index).dt.truncate(every)
    can_shift = (
        isinstance(dtype, pl.Datetime) and not is_local and _FIXED.fullmatch(every + offset.lstrip("-"))
    )
    if not (is_tiled and can_shift and closed in ("left", "right")):
        raise NotIncrementalError(
            "the windows of its `group_by_dynamic` may overlap, or may move with its first row. Give it only "
            "`every`, or group by `dt.truncate`"
        )
    back = offset[1:] if offset.startswith("-") else f"-{offset or '0d'}"
    within = (col(index).to_physical() - int(closed == "right")).cast(dtype)
    return within.dt.offset_by(back).dt.truncate(every).dt.offset_by(offset or "0d")


def _text(period: Any) -> str:
    if isinstance(period, str):
        return period
    if period < timedelta(0):
        return "-" + _text(-period)
    parts = {"d": period.days, "s": period.seconds, "us": period.microseconds}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count)


def pivoted(rows: Relation, given: Arguments, after: pl.Schema) -> Relation:
    on = selected(given["on"], rows.schema)
    index, values = (
        None if given[each] is None else selected(given[each], rows.schema) for each in ("index", "values")
    )
    others = [name for name in rows.names if name not in (*on, *(index or ()), *(values or ()))]
    index, values = others if index is None else index, others if values is None else values
    wanted, function = given["on_columns"], given["aggregate_function"]
    wanted = wanted if isinstance(wanted, pl.DataFrame) else pl.DataFrame({on[0]: wanted})
    if not isinstance(function, pl.Expr):
        function = (
            pl.element().item(allow_empty=True)
            if function in (None, "item")
            else getattr(pl.element(), function)()
        )
    tests = [
        pl.all_horizontal(col(name).eq_missing(pl.lit(part[name].item(), part[name].dtype)) for name in on)
        for part in wanted.iter_slices(1)
    ]
    cells = (_with_element(function, col(value).filter(test)) for value in values for test in tests)
    columns = dict(zip(after.names()[len(index) :], cells, strict=True))
    if not index or used_columns(function):
        raise NotIncrementalError("its `pivot` has no index, or aggregates more than its values")
    return aggregated(rows, {name: col(name) for name in index}, columns, keeps_order=given["maintain_order"])


def _with_element(function: pl.Expr, value: pl.Expr) -> pl.Expr:
    def replaced(tree: Tree) -> Tree:
        if tree in ("Element", {"Element": None}):
            return parse_node(value)
        if tree in ("Len", {"Len": None}):
            return parse_node(value.len())
        for holder, place in slots(tree):
            holder[place] = replaced(holder[place])
        return tree

    return expression_of(replaced(parse_node(function)))
