"""OVER clauses."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import polars as pl
from sqlglot import exp

from dagster_lake.views.plan.nodes import SortKey
from dagster_lake.views.plan.trees import col, shown, used_columns
from dagster_lake.views.sql.algebra.rows import Over
from dagster_lake.views.sql.binding.block import Block
from dagster_lake.views.sql.binding.expressions import sort_key, value_of
from dagster_lake.views.sql.binding.grouping import aggregate_of
from dagster_lake.views.sql.scalars.aggregates import AGGREGATES, SEE_ORDER
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.comparisons import check_sortable
from dagster_lake.views.sql.scalars.signatures import check_count, fixed, implicit
from dagster_lake.views.sql.scalars.types import BIGINT, DATE, INTERVAL, TIMESTAMP, common_type, type_name
from dagster_lake.views.sql.scalars.values import Value, checked, folded
from dagster_lake.views.sql.scalars.windows import FAR, WINDOW_FUNCTIONS, Frame
from dagster_lake.views.sql.syntax.calls import call_of, found_in
from dagster_lake.views.sql.syntax.mistakes import (
    MistakeError,
    Syntax,
    check_parts,
    located,
    nearest,
    quoted,
    refused,
)

_Window = tuple[tuple[str, ...], tuple[SortKey, ...]]
_Steps = dict[_Window, dict[bytes, tuple[str, pl.Expr]]]
_CLAUSES = ("partition_by", "order", "spec")


def add_windows(block: Block, roots: Sequence[Syntax], named: Sequence[Syntax]) -> None:
    steps: tuple[_Steps, _Steps] = defaultdict(dict), defaultdict(dict)
    known = {}
    for node in found_in(roots, lambda each: isinstance(each, exp.Window)):
        with located(node):
            known[id(node)] = _bound(block, node, _clauses(node, named), steps)
    for (keys, order), values in (each for step in steps for each in step.items()):
        block.rows = Over((block.rows,), keys, order, dict(values.values()), step="OVER")
    block.known |= known


def _clauses(node: Syntax, named: Sequence[Syntax]) -> dict[str, Syntax]:
    check_parts(node, "this", "alias", "over", *_CLAUSES)
    own = {key: node.args[key] for key in _CLAUSES if node.args.get(key)}
    if not node.alias:
        return own
    for at, each in enumerate(named):
        if each.name.lower() == node.alias.lower():
            return _clauses(each, named[:at]) | own
    raise MistakeError(
        f"there is no window {node.alias!r}. {nearest(node.alias, (each.name for each in named))}".strip()
    )


def _bound(block: Block, node: Syntax, clauses: dict[str, Syntax], steps: tuple[_Steps, _Steps]) -> Value:
    def take(step: _Steps, window: _Window, value: pl.Expr) -> pl.Expr:
        if (spelling := value.meta.serialize()) not in step[window]:
            step[window][spelling] = (
                block.binding.names.new(min(map(shown, used_columns(value)), default="window")),
                value,
            )
        return col(step[window][spelling][0])

    call = call_of(node.this)
    if call is None or call.name not in AGGREGATES.keys() | WINDOW_FUNCTIONS.keys():
        raise refused(f"{quoted(node.this)} as a window function")
    keys = tuple(
        dict.fromkeys(
            block.store(check_sortable(value_of(block, each))) for each in clauses.get("partition_by", ())
        )
    )
    ordered = clauses["order"].expressions if "order" in clauses else []
    values = [value_of(block, each.this) for each in ordered]
    order = [sort_key(block, *each) for each in zip(ordered, values, strict=True)]
    unit, ends = _extent(block, clauses.get("spec"))
    measure, columns = None, [key.column for key in order]
    if unit == "range" and any(isinstance(end, tuple) for end in ends):
        if len(order) != 1:
            raise MistakeError("a RANGE with an offset needs one key in its ORDER BY.")
        measure, (low, high) = _measured(block, values[0], order[0], ends)
        order.insert(0, SortKey(measure))
    else:
        low, high = (
            _offset(fixed(end[1], BIGINT)) * end[0] if isinstance(end, tuple) else end for end in ends
        )
        order = [*_resumable(block, values[0], order[0]), *order] if order else list(block.order)
    if unit != "rows" and not columns and (low, high) == (None, 0):
        high = None
    sees_order = bool(call.name in WINDOW_FUNCTIONS or (low, high) != (None, None) or call.name in SEE_ORDER)
    frame = Frame(
        block.store,
        partial(take, steps[0], (keys, tuple(order) if sees_order else ())),
        partial(take, steps[1], (tuple(dict.fromkeys([*keys, *columns])), ())),
        columns,
        unit,
        low,
        high,
        measure,
        call.ignores_nulls,
    )
    if call.name not in WINDOW_FUNCTIONS:
        order_before, block.order = block.order, ()
        value = aggregate_of(block, call, frame.aggregated)
        block.order = order_before
        return value
    if call.is_distinct or call.order or call.filter:
        raise refused(f"DISTINCT, ORDER BY or FILTER in `{call.name}`")
    check_count(call.name, WINDOW_FUNCTIONS[call.name], len(call.arguments), besides=1)
    return WINDOW_FUNCTIONS[call.name](frame, *(value_of(block, each) for each in call.arguments))


_End = tuple[int, Value] | int | None
"""A direction and an offset, 0 for the current row, or None for no bound."""


def _extent(block: Block, spec: Syntax | None) -> tuple[str, list[_End]]:
    if spec is None:
        return "range", [None, 0]
    check_parts(spec, "kind", "start", "start_side", "end", "end_side")
    ends: list[_End] = []
    for key, open_side in (("start", "preceding"), ("end", "following")):
        end, side = spec.args.get(key) or "CURRENT ROW", spec.text(f"{key}_side").lower()
        if end == "UNBOUNDED" and side != open_side:
            raise MistakeError(f"a frame cannot {key} at UNBOUNDED {side.upper()}.")
        if isinstance(end, str):
            ends.append(None if end == "UNBOUNDED" else 0)
        else:
            ends.append((-1 if side == "preceding" else 1, value_of(block, end)))
    return spec.text("kind").lower(), ends


def _offset(number: int | None) -> int:
    if number is None or not 0 <= number < FAR // 4:
        raise MistakeError("the offset of a frame is a constant that is not negative, and not huge.")
    return number


def _resumable(block: Block, value: Value, key: SortKey) -> list[SortKey]:
    """A first key without nulls, by which a window can go on from its first changed row."""
    if key.descending or not (value.dtype in (DATE, pl.Datetime) or value.dtype in (pl.Int32, pl.Int64)):
        return []
    number = (
        col(key.column).cast(BIGINT, strict=False).clip(-FAR, FAR).fill_null(FAR if key.nulls_last else -FAR)
    )
    return [SortKey(block.store(Value(number, BIGINT)))]


def _measured(block: Block, value: Value, key: SortKey, ends: Sequence[_End]) -> tuple[str, list[int | None]]:
    """Whole numbers that rise with the order, and the frame's ends in the same unit."""
    offsets = [end[1] for end in ends if isinstance(end, tuple)]
    dtype: pl.DataType
    if value.dtype in (DATE, pl.Datetime) and all(each.dtype == INTERVAL for each in offsets):
        value, dtype = implicit(value, TIMESTAMP), INTERVAL
    elif value.dtype == DATE and all(each.dtype.is_integer() for each in offsets):
        dtype = BIGINT
    elif all(each.dtype.is_integer() or each.dtype.is_decimal() for each in (value, *offsets)):
        value = cast(value, dtype := common_type([value, *offsets], keeps_scale=True))
    else:
        raise refused(
            f"a RANGE over a {type_name(value.dtype)} with {type_name(offsets[0].dtype)} as an offset",
            None,
            "Order by a whole number, a decimal, or a time with an offset in days or less",
        )

    def whole(each: Value) -> pl.Expr:
        return each.expr.to_physical().cast(BIGINT)

    def distance(end: tuple[int, Value]) -> int:
        fixed(end[1], end[1].dtype)
        return end[0] * _offset(folded(Value(whole(cast(end[1], dtype)), BIGINT)).constant)

    number = checked(
        whole(value), ~whole(value).is_between(-FAR // 2, FAR // 2), "a key is too large for a RANGE"
    )
    number = (-number if key.descending else number).fill_null(FAR if key.nulls_last else -FAR)
    return block.store(Value(number, BIGINT)), [
        distance(end) if isinstance(end, tuple) else end for end in ends
    ]
