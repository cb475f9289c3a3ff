"""Add an aggregation, taken apart into the nodes that keep each of its aggregates cheaply."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from dagster_lake.model.filters.expressions import expression_of, is_row_wise, parse_node
from dagster_lake.views.plan.nodes import (
    Aggregate,
    Join,
    Limit,
    Node,
    Project,
    SortKey,
    Total,
    TotalFunction,
    Totals,
)
from dagster_lake.views.plan.order_use import OrderUse, order_use
from dagster_lake.views.plan.plan import is_of_groups
from dagster_lake.views.plan.relation import Order, Ordering, Relation
from dagster_lake.views.plan.rows import as_columns, filtered, with_columns
from dagster_lake.views.plan.trees import (
    Tree,
    col,
    column_name,
    dtype_of,
    kind,
    operands,
    settings,
    shown,
    split,
    unnamed,
    used_columns,
)

_COUNT = pl.Schema({"count": pl.get_index_type()})["count"]
_LONGEST_SHOWN = 100
_HUGE = 1e140
"""A variance is kept as a sum of squares, which for larger numbers may not fit a float."""


class _NeedsAllRowsError(Exception):
    pass


def aggregated(
    rows: Relation,
    by: Mapping[str, pl.Expr],
    columns: Mapping[str, pl.Expr],
    having: Sequence[pl.Expr] = (),
    *,
    keeps_order: bool = False,
) -> Relation:
    """With no keys, one row. With `keeps_order`, the groups are in the order of their first rows."""
    rows, keys = as_columns(rows, [value.alias(name) for name, value in by.items()])
    tests = {rows.hidden("having", each): each for each in having}
    firsts = {key: rows.hidden(key.column, "first") for key in rows.order.keys} if keeps_order else {}
    hidden = {rows.hidden(name, value): value for name, value in {**columns, **tests}.items()}
    groups = _grouped(
        rows, tuple(dict.fromkeys(keys)), hidden, {new: key.column for key, new in firsts.items()}
    )
    order = (key._replace(column=name) for key, name in firsts.items())
    groups = groups.ordered(rows.order.kind if keeps_order and by else Ordering.ANY, order)
    names = zip([*by, *columns, *tests], [*keys, *hidden], strict=True)
    groups = groups.computing({name: col(old) for name, old in names}).showing([*by, *columns])
    for name in tests:
        groups = filtered(groups, col(name))
    return groups


def _grouped(
    rows: Relation, keys: tuple[str, ...], columns: Mapping[str, pl.Expr], firsts: Mapping[str, str]
) -> Relation:
    parts = _Parts(rows, keys)
    try:
        results = {name: parts.taken_apart(value) for name, value in columns.items()}
    except _NeedsAllRowsError:
        return _recomputed(rows, keys, columns, firsts)
    results |= {name: parts.first(col(old), [], is_last=False) for name, old in firsts.items()}
    return with_columns(parts.joined(), results)


def _recomputed(
    rows: Relation, keys: tuple[str, ...], columns: Mapping[str, pl.Expr], firsts: Mapping[str, str]
) -> Relation:
    use = max(order_use(each, rows.node.schema, is_aggregate=True) for each in columns.values())
    obstacle = rows.order.obstacle(use, rows.step)
    if not keys and not is_of_groups(rows.node):
        listed = " of " + ", ".join(f"`{shown(each)}`" for each in columns.values())
        listed *= len(listed) <= _LONGEST_SHOWN
        obstacle = f"its `{rows.step}`{listed} needs all rows. Group by a key, such as the day"
    columns = {**columns, **{name: col(old).first() for name, old in firsts.items()}}
    order = rows.order.keys if use > OrderUse.NONE or firsts else ()
    node = Aggregate((rows.node,), keys, order, columns, step=rows.step, obstacle=obstacle)
    return replace(rows, node=node, order=Order(Ordering.ANY), constants=frozenset())


class _Parts:
    """Gathers what the aggregates need, and gives each as an expression over that."""

    def __init__(self, rows: Relation, keys: tuple[str, ...]) -> None:
        self._rows, self._keys, self._schema = rows, keys, rows.node.schema
        self._values: dict[str, pl.Expr] = {}
        self._totals: dict[str, Total] = {}
        self._distinct: dict[str, tuple[str, ...]] = {}
        self._best: dict[tuple[SortKey, ...], dict[str, str]] = defaultdict(dict)
        self._tied: dict[str, None] = {}
        """The values that ties could make a difference to. All choices break ties by them, to agree."""
        self._use = OrderUse.NONE
        self._too_large: list[pl.Expr] = []

    def taken_apart(self, expression: pl.Expr) -> pl.Expr:
        result = split(unnamed(expression), self._schema, self._aggregate)
        if not used_columns(result).isdisjoint(self._schema):  # A column that is not aggregated gives a list.
            raise _NeedsAllRowsError
        return result

    def first(
        self, value: pl.Expr, before: Sequence[SortKey], *, is_last: bool, among: pl.Expr | None = None
    ) -> pl.Expr:
        order = [*before, *self._rows.order.keys]
        order = [key.reversed() for key in order] if is_last else order
        if among is not None:
            value, order = pl.when(among).then(value), [SortKey(self._value(among), True), *order]
        name, key = self._value(value), (*order, SortKey("", is_last))
        self._tied[name] = None
        return self._best_of(key, name)

    def joined(self) -> Relation:
        rows = with_columns(self._rows, self._values)
        node, step = rows.node, rows.step
        parts: list[Node] = []
        if self._totals or not (self._keys and (self._distinct or self._best)):
            parts.append(Totals((node,), self._keys, self._totals, step=step))
        for name, (value, *counts) in self._distinct.items():
            pairs = Totals((node,), tuple(dict.fromkeys([*self._keys, value, *counts])), {}, step=step)
            total = Total("sum" if counts else "len", tuple(counts), _COUNT)
            parts.append(Totals((pairs,), self._keys, {name: total}, step=step))
        for order, names in self._best.items():
            obstacle = ""
            if not order[-1].column:
                ties = (SortKey(name, order[-1].descending, order[-1].descending) for name in self._tied)
                order, obstacle = (*order[:-1], *ties), rows.order.obstacle(self._use, step)
            best = Limit((node,), self._keys, order, 1, step=step, obstacle=obstacle)
            parts.append(
                Project((best,), self._keys, {new: col(old) for new, old in names.items()}, step=step)
            )
        groups = replace(
            rows, node=self._side_by_side(parts), order=Order(Ordering.ANY), constants=frozenset()
        )
        if self._too_large:
            groups = groups.unless(groups.having(parts[0]).where(pl.any_horizontal(self._too_large)))
        return groups

    def _side_by_side(self, parts: Sequence[Node]) -> Node:
        if len(parts) == 1:
            return parts[0]
        left, right = (
            self._side_by_side(parts[: len(parts) // 2]),
            self._side_by_side(parts[len(parts) // 2 :]),
        )
        others, step = tuple(name for name in right.schema if name not in self._keys), self._rows.step
        keys = {self._rows.hidden(key, others): key for key in self._keys}
        right = Project((right,), others, {new: col(old) for new, old in keys.items()}, step=step)
        return Join((left, right), "left", (self._keys, tuple(keys)), nulls_equal=True, step=step)

    def _aggregate(self, expression: pl.Expr) -> pl.Expr:
        tree, dtype = parse_node(expression), dtype_of(expression, self._schema)
        function = kind(tree)
        if function == "Len":
            return self._count(None)
        if function in ("MinBy", "MaxBy"):
            return self._extreme_by(tree)
        if len(operands(tree)) != 1:
            raise _NeedsAllRowsError
        [inner] = operands(tree)
        if function in ("Agg.First", "Agg.Last", "Agg.FirstNonNull", "Agg.LastNonNull"):
            return self._first_or_last(function, inner)
        if function == "Agg.Count" and kind(inner) == "Unique":
            value, among = self._selected(operands(inner)[0])
            return self._distinct_count(
                value, among if settings(tree)["include_nulls"] else _both(among, value.is_not_null())
            )
        value, among = self._selected(inner)
        held, masked = dtype_of(value, self._schema), value if among is None else pl.when(among).then(value)
        is_number = held.is_numeric() or held == pl.Boolean
        if function == "Agg.Count":
            return self._count(among if settings(tree)["include_nulls"] else masked.is_not_null())
        if function in ("NullCount", "Boolean.HasNulls"):
            nulls = self._count(_both(among, value.is_null()))
            return nulls if function == "NullCount" else nulls > 0
        if function in ("Boolean.Any", "Boolean.All"):
            decisive = function == "Boolean.Any"
            found = self._count(masked if decisive else ~masked) > 0
            unknown = (
                pl.lit(False)
                if settings(tree)["ignore_nulls"]
                else self._count(_both(among, value.is_null())) > 0
            )
            return pl.when(found).then(decisive).when(~unknown).then(not decisive)
        if function == "Agg.NUnique":
            return self._distinct_count(value, among)
        if function == "Agg.Sum" and (is_number or held == pl.Duration):
            return self._total("sum", [masked], dtype)
        if function == "Agg.Mean" and (is_number or held in (pl.Duration, pl.Datetime)):
            count = self._count(masked.is_not_null())
            mean = pl.when(count > 0).then(self._total("sum", [masked], pl.Float64()) / count)
            return (mean if is_number else mean.cast(pl.Int64)).cast(dtype)
        if function in ("Agg.Var", "Agg.Std") and is_number:
            variance = self._variance(masked.cast(pl.Float64), settings(tree)[1])
            return (variance.sqrt() if function == "Agg.Std" else variance).cast(dtype)
        is_ordered = is_number or held.is_temporal() or held in (pl.String, pl.Binary, pl.Enum)
        if function in ("Agg.Min", "Agg.Max") and is_ordered and not settings(tree)["propagate_nans"]:
            return self._best_of(self._extremes_first(masked, function == "Agg.Max"), self._value(masked))
        raise _NeedsAllRowsError

    def _selected(self, tree: Tree) -> tuple[pl.Expr, pl.Expr | None]:
        """A row-wise value, and the rows that a `filter` has left of it."""
        if kind(tree) == "DropNulls":
            value, among = self._selected(operands(tree)[0])
            return value, _both(among, value.is_not_null())
        if kind(tree) == "Filter":
            value, among = map(self._of_each_row, operands(tree))
            return value, among.fill_null(False)
        return self._of_each_row(tree), None

    def _of_each_row(self, tree: Tree) -> pl.Expr:
        value = expression_of(tree)
        if not (is_row_wise(value, self._schema) and value.meta.is_length_preserving(schema=self._schema)):
            raise _NeedsAllRowsError
        return value

    def _first_or_last(self, function: str, inner: Tree) -> pl.Expr:
        before: list[SortKey] = []
        if kind(inner) == "DropNulls" and kind(operands(inner)[0]) == "SortBy":
            function, [inner] = function + "NonNull", operands(inner)
        if kind(inner) == "SortBy":
            (inner, *by), options = operands(inner), inner["SortBy"]["sort_options"]
            names = [self._value(self._of_each_row(each)) for each in by]
            flags = (options[flag] * (len(by) // len(options[flag])) for flag in ("descending", "nulls_last"))
            value, among, before = self._of_each_row(inner), None, list(map(SortKey, names, *flags))
        else:
            value, among = self._selected(inner)
        self._use = max(self._use, OrderUse.TIES if before else OrderUse.ALL)
        among = _both(among, value.is_not_null()) if function.endswith("NonNull") else among
        return self.first(value, before, is_last="Last" in function, among=among)

    def _extreme_by(self, tree: Tree) -> pl.Expr:
        value, by = map(self._of_each_row, operands(tree))
        if dtype_of(by, self._schema).is_nested():
            raise _NeedsAllRowsError
        self._use = max(self._use, OrderUse.TIES)
        order = self._extremes_first(by, kind(tree) == "MaxBy")
        return self.first(pl.when(by.is_not_null()).then(value), order, is_last=False)

    def _extremes_first(self, value: pl.Expr, is_max: bool) -> tuple[SortKey, ...]:
        """NaN counts only where there is no number."""
        order = (SortKey(self._value(value), is_max, nulls_last=True),)
        is_float = is_max and dtype_of(value, self._schema).is_float()
        return (SortKey(self._value(value.is_nan()), nulls_last=True), *order) if is_float else order

    def _best_of(self, order: tuple[SortKey, ...], value: str) -> pl.Expr:
        self._best[order][name := self._rows.hidden(value, order, value)] = value
        return col(name)

    def _variance(self, value: pl.Expr, ddof: int) -> pl.Expr:
        """A square is the exact sum of its rounded value and an error, after Dekker."""
        scaled, square = value * (2.0**27 + 1), value * value
        high = scaled - (scaled - value)
        low = value - high
        error = high * high - square + 2.0 * high * low + low * low
        self._too_large.append(self._count(value.is_finite() & (value.abs() > _HUGE)) > 0)
        spread = self._total("spread", [value.is_not_null(), value, square, error], pl.Float64())
        count = self._count(value.is_not_null())
        return pl.when(count > ddof).then(spread / (count.cast(pl.Float64) - ddof))

    def _distinct_count(self, value: pl.Expr, among: pl.Expr | None) -> pl.Expr:
        pair = tuple(map(self._value, [value] if among is None else [pl.when(among).then(value), among]))
        self._distinct[name := self._rows.hidden(pair[0], "distinct", pair)] = pair
        return col(name)

    def _count(self, among: pl.Expr | None) -> pl.Expr:
        return self._total("len" if among is None else "sum", [] if among is None else [among], _COUNT)

    def _total(self, function: TotalFunction, values: Sequence[pl.Expr], dtype: pl.DataType) -> pl.Expr:
        total = Total(function, tuple(map(self._value, values)), dtype)
        self._totals[name := self._rows.hidden(next(iter(total.columns), "len"), total)] = total
        return col(name)

    def _value(self, value: pl.Expr) -> str:
        if name := column_name(value):
            return name
        self._values[name := self._rows.hidden(value.meta.output_name(), "value", value)] = value
        return name


def _both(one: pl.Expr | None, other: pl.Expr) -> pl.Expr:
    return other if one is None else one & other
