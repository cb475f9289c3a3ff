"""Lower a recorded query to a plan."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import reduce
from typing import Any

import polars as pl
from polars.datatypes import DataTypeClass
from polars.exceptions import PolarsError

from dagster_lake.views.lowering.closure import closed_digest
from dagster_lake.views.lowering.group_steps import grouped, pivoted
from dagster_lake.views.lowering.join_steps import join, join_asof
from dagster_lake.views.lowering.recording import UNION, MethodCall, Query, query_of
from dagster_lake.views.lowering.row_steps import ROW_STEPS
from dagster_lake.views.lowering.sql_steps import sql_steps
from dagster_lake.views.plan.joins import united
from dagster_lake.views.plan.nodes import Call, Scan, SortKey, Values, digest_of
from dagster_lake.views.plan.order_use import OrderUse
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.plan.relation import Order, Ordering, Relation
from dagster_lake.views.plan.trees import NotIncrementalError, col, no_rows

_MOST_WRITTEN_ROWS = 100_000
_POSITION = "_lake_0_position"
_GROUPINGS = {"group_by", "group_by_dynamic", "rolling"}
_OF_ROWS_ALONE = {
    *ROW_STEPS,
    *_GROUPINGS,
    *("clear", "gather", "gather_every", "interpolate", "join", "join_asof", "join_where", "match_to_schema"),
    *("median", "merge_sorted", "pivot", "quantile", "set_sorted", "shift", "update"),
}
"""The methods whose result depends on nothing but their frames and their arguments."""


def plan_of(query: Query, schemas: Mapping[str, pl.Schema]) -> Plan:
    """Raises NotIncrementalError if the query uses more than its inputs, or a step cannot be spelled."""
    lowered: dict[Query, Relation] = {}
    waiting = [query]
    try:
        while waiting:
            each = waiting[-1]
            before = (
                [] if isinstance(each.before, str) else [each.before, *map(query_of, _frames(each.calls))]
            )
            if missing := [inner for inner in before if inner and inner not in lowered]:
                waiting += missing
            elif isinstance(each.before, str):
                lowered[waiting.pop()] = _input(each.before, schemas)
            else:
                others = [
                    lowered[inner] if (inner := query_of(frame)) else _written(frame)
                    for frame in _frames(each.calls)
                ]
                lowered[waiting.pop()] = _lowered(lowered[each.before], others, each.calls)
        return lowered[query].plan()
    except (PolarsError, RecursionError) as error:  # If the query itself is at fault, running it says so.
        raise NotIncrementalError(f"a step cannot be taken apart ({str(error).splitlines()[0]})") from error


def _input(name: str, schemas: Mapping[str, pl.Schema]) -> Relation:
    if name not in schemas:
        raise NotIncrementalError("it uses a frame from outside its inputs")
    return Relation(
        Scan((), name, dict(schemas[name]), step=name), tuple(schemas[name]), Order(Ordering.STORED)
    )


def _written(frame: pl.LazyFrame) -> Relation:
    if closed_digest(frame, ()) is None:
        raise NotIncrementalError(
            "it uses a frame from outside its inputs, or one that `pl.concat` made of them"
        )
    if (rows := frame.head(_MOST_WRITTEN_ROWS + 1).collect()).height > _MOST_WRITTEN_ROWS:
        raise NotIncrementalError(
            f"a frame in its function has over {_MOST_WRITTEN_ROWS:,} rows. Make that a table"
        )
    node = Values((), rows.with_row_index(_POSITION), step="LazyFrame")
    return Relation(node, tuple(rows.columns), Order(Ordering.SORTED, (SortKey(_POSITION),)))


def _frames(calls: Sequence[MethodCall]) -> Iterator[pl.LazyFrame]:
    values = (value for call in calls for value in (*call.args, *call.kwargs.values()))
    return (value for value in values if isinstance(value, pl.LazyFrame))


def _applied(
    calls: Sequence[MethodCall], frame: pl.LazyFrame, others: Sequence[pl.LazyFrame]
) -> pl.LazyFrame:
    """With `others` in place of the frames that the calls were given."""
    remaining = iter(others)

    def swapped(value: Any) -> Any:
        return next(remaining) if isinstance(value, pl.LazyFrame) else value

    def apply(to: Any, call: MethodCall) -> Any:
        args, kwargs = (
            tuple(map(swapped, call.args)),
            {name: swapped(each) for name, each in call.kwargs.items()},
        )
        return MethodCall(call.method, args, kwargs).apply(to)

    return reduce(apply, calls, frame)


def _lowered(rows: Relation, others: Sequence[Relation], calls: Sequence[MethodCall]) -> Relation:
    method = calls[0].method
    if method == "sql":
        return _as_other_calls(rows, calls[0])
    if method not in _OF_ROWS_ALONE and method != UNION:
        raise NotIncrementalError(f"it uses `{method}`, which cannot be followed")
    rows, others = replace(rows, step=method), [replace(each, step=method) for each in others]
    frame, *frames = (no_rows(each.schema) for each in (rows, *others))
    after = _applied(calls, frame, frames).collect_schema()
    unknown = f"its `{method}` step cannot be worked out from changed rows alone"
    try:
        result = _looked_into(rows, others, calls, after)
    except NotIncrementalError as error:
        return _as_a_whole(rows, others, calls, str(error))
    except (PolarsError, ValueError, TypeError, KeyError):  # Polars took it, so it means what we do not know.
        result = None
    if result is None or any(result.node.schema.get(name) != dtype for name, dtype in after.items()):
        return _as_a_whole(rows, others, calls, unknown)
    return result.showing(after)


def _as_other_calls(rows: Relation, call: MethodCall) -> Relation:
    result = rows
    for calls in sql_steps(call, rows.schema):
        result = _lowered(result, [], calls)
    if result.schema != call.apply(no_rows(rows.schema)).collect_schema():
        raise NotIncrementalError("it uses `sql` in a way that cannot be followed. Use `build_sql_view`")
    return result


def _looked_into(
    rows: Relation, others: Sequence[Relation], calls: Sequence[MethodCall], after: pl.Schema
) -> Relation | None:
    call = calls[0]
    if call.method == UNION:
        return united([rows, *others], after)
    if call.method in _GROUPINGS:
        return grouped(rows, calls, after)
    if with_other := {"join": join, "join_asof": join_asof}.get(call.method):
        return with_other(rows, others[0], call.arguments(), after)
    lower = {**ROW_STEPS, "pivot": pivoted}.get(call.method)
    return lower and lower(rows, call.arguments(), after)


def _as_a_whole(
    rows: Relation, others: Sequence[Relation], calls: Sequence[MethodCall], reason: str
) -> Relation:
    """Groups are few and at hand, so anything can be worked out from all of them."""
    parts = [rows, *others]

    def apply(*frames: pl.LazyFrame) -> pl.LazyFrame:
        frame, *more = (each.select(map(col, part.names)) for each, part in zip(frames, parts, strict=True))
        return _applied(calls, frame, more)

    obstacle = reason if others or not rows.node.is_small else rows.order.obstacle(OrderUse.ALL, rows.step)
    spelling = digest_of(
        [(call.method, _plain(call.args), _plain(call.kwargs)) for call in calls],
        [each.names for each in parts],
    )
    position = rows.hidden("position")
    inputs = tuple(
        each.renamed({name: name for name in (*each.names, *(key.column for key in each.order.keys))}).node
        for each in parts
    )
    node = Call(inputs, rows.order.keys, spelling, apply, position, step=rows.step, obstacle=obstacle)
    names, checks = (name for name in node.schema if name != position), (each.checks for each in parts)
    return Relation(
        node,
        tuple(names),
        Order(Ordering.SORTED, (SortKey(position),)),
        rows.step,
        frozenset().union(*checks),
    )


def _plain(value: object) -> object:
    """Something whose spelling tells all about it."""
    if isinstance(value, pl.DataType | DataTypeClass):
        return pl.first().cast(value)
    if isinstance(value, dict):
        return [(_plain(key), _plain(inner)) for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, pl.LazyFrame | pl.Series):
        return value.to_frame() if isinstance(value, pl.Series) else "frame"
    plain = pl.Expr | pl.DataFrame | str | bytes | int | float | Decimal | date | time | timedelta
    if value is None or isinstance(value, plain):
        return value
    raise NotIncrementalError(f"it uses a {type(value).__name__} from outside its inputs")
