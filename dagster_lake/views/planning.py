"""Prove that a query can be refreshed from changes, or say why not."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import polars as pl

from dagster_lake.views.division import steady
from dagster_lake.views.fingerprint import NotIncrementalError
from dagster_lake.views.operators import Join, Operator, Recompute, RowWise, Scan, Sums, Union
from dagster_lake.views.recording import UNION, Query, Step, query_of, replay
from dagster_lake.views.steps import (
    breaks_ties,
    expressions,
    flat,
    kept_columns,
    may_vary,
    outputs,
    sees_order,
    single_keys,
    window_keys,
)
from dagster_lake.views.sums import keys_step, sums_of, totals_of

_NO_EFFECT = {"cache", "clone"}
_JOINS = {"inner", "left", "right", "full", "semi", "anti"}


@dataclass(frozen=True)
class _Order:
    """A sort, and the steps since, which a later step that sees the order must repeat."""

    start: Operator
    steps: tuple[Step, ...]
    kept: set[str]
    """The columns that those steps leave as they are."""
    keys: Sequence[pl.Expr] | None = None
    """If some of them work by keys: those that they share."""
    is_lost: bool = False
    """The rows have an order that those steps do not give."""


def plan_query(query: Query, schemas: Mapping[str, pl.Schema]) -> Operator:
    return _Planner(schemas, count()).plan(query)


def unique_key(root: Operator) -> list[str]:
    """Columns that are known to identify a row of the result."""
    while isinstance(root, RowWise) and all(step.method in {"filter", "remove"} for step in root.steps):
        root = root.inputs[0]
    return root.grouping.keys if isinstance(root, Sums) and not root.grouping.is_whole else []


def final_recompute(root: Operator) -> tuple[Recompute, list[str], tuple[Step, ...]] | None:
    """If the view shows the keys of its last keyed step: that step, those columns, and the steps after it.

    The view's own rows are then the old result.
    """
    after = root.steps if isinstance(root, RowWise) else ()
    node = root.inputs[0] if after else root
    if not isinstance(node, Recompute) or not node.keys:
        return None
    names = [key.meta.output_name() for key in node.keys]
    groups = [step for step in node.steps if step.method == "group_by"]
    if groups:  # Their keys are the first columns of their result.
        is_shown = (
            len(groups) == 1 and node.steps[-2] is groups[0] and names == node.schema.names()[: len(names)]
        )
    else:
        is_shown = all(key.meta.is_column() for key in node.keys) and _keeps(
            node.steps, node.inputs[0].schema, names
        )
    return (node, names, after) if is_shown and _keeps(after, node.schema, names) else None


def _keeps(steps: Sequence[Step], schema: pl.Schema, names: Sequence[str]) -> bool:
    for step in steps:
        if not set(names) <= kept_columns(step, schema):
            return False
        schema = _after((step,), schema)
    return True


class _Planner:
    def __init__(self, schemas: Mapping[str, pl.Schema], slots: "count[int]") -> None:
        self._schemas = schemas
        self._slots = slots

    def plan(self, query: Query) -> Operator:
        if query.source not in self._schemas:
            raise NotIncrementalError("it uses a frame from outside its inputs")
        node: Operator = Scan(self._schemas[query.source], (), query.source)
        order: _Order | None = None
        steps = iter(step for step in query.steps if step.method not in _NO_EFFECT)
        for step in steps:
            unit = [step]
            while unit[-1].method in {"group_by", "having", "group_by_dynamic", "rolling"}:
                unit.append(next(steps))
            if step.method != "join":
                unit = [
                    Step(each.method, steady(each.args, node.schema), steady(each.kwargs, node.schema))
                    for each in unit
                ]
            try:
                node, order = self._extended(node, order, tuple(unit))
            except NotIncrementalError:
                start, before = (order.start, order.steps) if order else (node, ())
                if (
                    not start.is_from_state
                    or (order and order.is_lost)
                    or any(map(query_of, flat([step.args, step.kwargs])))
                ):
                    raise
                # Groups are few and at hand, so anything can be worked out from all of them.
                node = Recompute(_after(unit, node.schema), (start,), (*before, *unit), (), needs_order=True)
                order = _Order(start, node.steps, set(), ())
        return node

    def _extended(
        self, node: Operator, order: _Order | None, unit: tuple[Step, ...]
    ) -> tuple[Operator, _Order | None]:
        step = unit[0]
        if step.method == "sort":
            return node, _sorted(node, order, step)
        if step.method == "join":
            return self._join(node, step)
        if step.method == UNION:
            inputs = [node, *(self._input(each) for each in step.args)]
            schema = pl.concat(
                [pl.LazyFrame(schema=each.schema) for each in inputs], **step.kwargs
            ).collect_schema()
            union = Union(schema, inputs, step.kwargs["how"])
            return union, _lost(union)  # One input comes after the other, if nothing else.
        if step.method == "group_by":
            return self._grouped(node, order, unit)
        if step.method == "unique":
            subset = step.args[0] if step.args else step.kwargs.get("subset")
            keys = single_keys([pl.all()] if subset is None else list(flat(subset)), node.schema, "unique")
            return _keyed(node, order, unit, keys, keeps_order=bool(step.kwargs.get("maintain_order")))
        try:
            windows = window_keys(step, node.schema)
        except NotIncrementalError as error:
            if step.method != "select" or not all(isinstance(each, pl.Expr) for each in outputs(step)):
                raise
            try:
                return Sums(
                    _after(unit, node.schema), (node,), totals_of(node.schema, step), next(self._slots)
                ), None
            except NotIncrementalError:
                raise error from None
        if windows is not None:
            return _keyed(node, order, unit, windows, keeps_order=True)
        return _row_wise(node, step), order and _carried(order, node, step)

    def _grouped(
        self, node: Operator, order: _Order | None, unit: tuple[Step, ...]
    ) -> tuple[Operator, _Order | None]:
        group_by = unit[0]
        named = keys_step(group_by)
        keys = single_keys(outputs(named), node.schema, "group_by")
        if not keys:
            raise NotIncrementalError("its `group_by` has no key")
        names = named.apply(pl.LazyFrame(schema=node.schema)).collect_schema().names()
        keys = [
            key if key.meta.output_name() == name else key.alias(name)
            for key, name in zip(keys, names, strict=True)
        ]
        keeps_order = bool(order and group_by.kwargs.get("maintain_order"))
        try:
            grouping = sums_of(node.schema, group_by, unit[1])
        except NotIncrementalError:
            return _keyed(node, order, unit, keys, keeps_order=keeps_order)
        sums = Sums(_after(unit, node.schema), (node,), grouping, next(self._slots))
        return sums, _lost(sums) if group_by.kwargs.get("maintain_order") else None

    def _join(self, left: Operator, step: Step) -> tuple[Operator, _Order | None]:
        bound = inspect.signature(pl.LazyFrame.join).bind(None, *step.args, **step.kwargs)
        bound.apply_defaults()
        options = {name: value for name, value in bound.arguments.items() if name not in ("self", "other")}
        if options["how"] not in _JOINS or options["validate"] != "m:m":
            raise NotIncrementalError(
                f"its `join` with how={options['how']!r} and validate={options['validate']!r} needs all rows"
            )
        right = self._input(bound.arguments["other"])
        if (on := options.pop("on")) is not None:
            options["left_on"] = options["right_on"] = on
        options |= {
            side: steady(options[side], each.schema)
            for side, each in (("left_on", left), ("right_on", right))
        }
        left_keys, right_keys = (
            single_keys(list(flat(options[side])), each.schema, "join")
            for side, each in (("left_on", left), ("right_on", right))
        )
        joined = pl.LazyFrame(schema=left.schema).join(pl.LazyFrame(schema=right.schema), **options)
        join = Join(joined.collect_schema(), (left, right), options, (left_keys, right_keys))
        return join, None if options["maintain_order"] in (None, "none") else _lost(join)

    def _input(self, frame: object) -> Operator:
        if (query := query_of(frame)) is None:
            raise NotIncrementalError("it uses a frame from outside its inputs")
        return self.plan(query)


def _after(steps: Sequence[Step], schema: pl.Schema) -> pl.Schema:
    return replay(tuple(steps), pl.LazyFrame(schema=schema)).collect_schema()


def _lost(node: Operator) -> _Order:
    return _Order(node, (), set(), (), is_lost=True)


def _row_wise(node: Operator, step: Step) -> RowWise:
    inputs, steps = (node.inputs, node.steps) if isinstance(node, RowWise) else ((node,), ())
    return RowWise(_after([step], node.schema), inputs, (*steps, step))


def _sort_keys(sort: Step, schema: pl.Schema) -> list[pl.Expr]:
    return single_keys(list(flat([sort.args, sort.kwargs.get("by", ())])), schema, "sort")


def _sorted(node: Operator, order: _Order | None, step: Step) -> _Order:
    """A table has no order, so a sort counts only if a later step sees it."""
    stable = replace(step, kwargs={**step.kwargs, "maintain_order": True})
    try:
        _sort_keys(step, node.schema)
    except NotIncrementalError:
        return _Order(node, (stable,), set(), ())
    if order and step.kwargs.get("maintain_order"):  # The earlier sort breaks its ties.
        return replace(order, steps=(*order.steps, stable))
    return _Order(node, (stable,), set(node.schema))


def _carried(order: _Order, node: Operator, step: Step) -> _Order:
    kept = kept_columns(step, node.schema)
    if len(order.steps) == 1 and order.keys is None and step.method != "explode":
        [sort] = order.steps
        keys = _sort_keys(sort, node.schema)
        is_by_name = not any(each.meta.has_multiple_outputs() for each in expressions(sort))
        if is_by_name and all(
            set(key.meta.root_names()) <= kept for key in keys
        ):  # It can as well come after the step.
            later = _row_wise(node, step)
            return _Order(later, order.steps, set(later.schema))
    return replace(order, steps=(*order.steps, step), kept=order.kept & kept)


def _keyed(
    node: Operator,
    order: _Order | None,
    unit: tuple[Step, ...],
    keys: Sequence[pl.Expr],
    *,
    keeps_order: bool,
) -> tuple[Operator, _Order | None]:
    schema, method = _after(unit, node.schema), ".".join(step.method for step in unit)
    shared = [
        key
        for key in keys
        if order
        and set(key.meta.root_names()) <= order.kept
        and (order.keys is None or any(key.meta.eq(each) for each in order.keys))
    ]
    later = order and replace(
        order, steps=(*order.steps, *unit), kept=order.kept & kept_columns(unit[0], node.schema), keys=shared
    )
    # A sort is kept wherever it can be, and left out only before steps that surely do not see it.
    if not shared and not any(
        sees_order(step, node.schema) or (order and breaks_ties(step)) for step in unit
    ):
        return Recompute(
            schema, (node,), unit, keys, any(may_vary(step, node.schema) for step in unit)
        ), later if keeps_order else None
    if later is None:
        if node.is_from_state:  # Groups come in no order, so any will do.
            return Recompute(schema, (node,), unit, keys, needs_order=True), None
        raise NotIncrementalError(f"its `{method}` depends on the order of rows. Put a `sort` before it")
    if not shared:
        raise NotIncrementalError(
            f"the order that its `{method}` sees cannot be worked out key by key. Sort just before it"
        )
    return Recompute(
        schema, (later.start,), later.steps, shared, needs_order=True
    ), later if keeps_order else None
