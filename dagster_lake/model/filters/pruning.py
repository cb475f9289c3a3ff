"""Decide from statistics which slices a predicate cannot match. What is not understood may match."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.model.capabilities import SupportsManifests
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.expressions import (
    function_name,
    has_node,
    is_constant,
    is_repeatable,
    is_row_wise,
    parse_node,
)
from dagster_lake.model.filters.monotonic import monotonic_in
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import FieldPath, polars_schema, struct_leaves
from dagster_lake.model.statistics import Bounds, Measure, statistic

_MIRRORED = {"Lt": "Gt", "LtEq": "GtEq", "Gt": "Lt", "GtEq": "LtEq", "Eq": "Eq", "NotEq": "NotEq"}
_NEGATED = {"Lt": "GtEq", "LtEq": "Gt", "Gt": "LtEq", "GtEq": "Lt", "Eq": "NotEq", "NotEq": "Eq"}
_MAYBE = pl.lit(True)


def matching_slices(state: TableState, predicate: pl.Expr | None) -> list[FileSlice]:
    if predicate is None:
        return state.slices()
    schema, named = state.metadata.schema, set(predicate.meta.root_names())
    paths = [path for path, _ in struct_leaves(field for field in schema if field.name in named)]
    return _kept(state, paths, lambda pruner: pruner.may_be(True, predicate))


def slices_holding(state: TableState, keys: pl.DataFrame) -> list[FileSlice]:
    """The slices that may hold a row equal to one of `keys`."""
    leaves = struct_leaves(state.metadata.schema)
    paths = [path for path, _ in leaves if len(path) == 1 and path[0] in keys.schema]
    return _kept(
        state, paths, lambda pruner: pl.all_horizontal(pruner.one_of(path, keys[path[0]]) for path in paths)
    )


def _kept(
    state: TableState, paths: Sequence[FieldPath], keep: Callable[["_Pruner"], pl.Expr]
) -> list[FileSlice]:
    schema = polars_schema(state.metadata.schema)

    def may_match(bounds: Bounds) -> pl.Series:
        try:
            return bounds.frame.with_columns(keep=keep(_Pruner(bounds, schema)))["keep"]
        except PolarsError:
            # An expression may fail on bounds and not on rows. If it is at fault, the scan says so.
            return pl.repeat(True, bounds.frame.height, eager=True)

    if not paths:
        return state.slices()
    if isinstance(state, SupportsManifests):
        state = state.narrowed(paths, may_match)
    return state.slices(may_match(state.bounds(paths)))


class _Pruner:
    def __init__(self, bounds: Bounds, schema: pl.Schema) -> None:
        self._bounds = bounds.frame.schema
        self._hashed = bounds.hashed
        self._schema = schema

    def may_be(self, outcome: bool, predicate: pl.Expr) -> pl.Expr:
        """Whether a slice may hold a row for which `predicate` is `outcome`. Never null."""
        node = parse_node(predicate)
        parts = predicate.meta.pop(schema=self._schema)[::-1]
        operator = node.get("BinaryExpr", {}).get("op")
        function = function_name(node)
        if self._reads_only_constants(predicate):
            return self._on_constants(predicate).eq_missing(outcome)
        if operator in {"And", "LogicalAnd", "Or", "LogicalOr"}:
            sides = [self.may_be(outcome, part) for part in parts]
            needs_both = operator.endswith("And") == outcome
            return pl.all_horizontal(sides) if needs_both else pl.any_horizontal(sides)
        if function == "Not":
            return self.may_be(not outcome, parts[0])
        if outcome and function == "IsIn" and (found := self._derived_among(*parts)) is not None:
            return found
        if operator in _MIRRORED:
            return self._comparison(operator if outcome else _NEGATED[operator], *parts)
        if function == "IsBetween":
            closed = node["Function"]["function"]["Boolean"]["IsBetween"]["closed"]
            value, low, high = parts
            above = value >= low if closed in {"Both", "Left"} else value > low
            below = value <= high if closed in {"Both", "Right"} else value < high
            return self.may_be(outcome, above & below)
        if (path := self._path(predicate)) is not None:
            return self._compare(path, "Eq", pl.lit(outcome))
        if function and parts and (path := self._path(parts[0])) is not None:
            return self._function(outcome, function, path, parts[1:])
        return _MAYBE

    def _function(self, outcome: bool, name: str, path: FieldPath, arguments: list[pl.Expr]) -> pl.Expr:
        if name in {"IsNull", "IsNotNull"}:
            return _measure("may_be_null" if (name == "IsNull") == outcome else "may_be_present", path)
        if not outcome or len(arguments) != 1 or not is_constant(arguments[0]):
            return _MAYBE
        values = pl.select(arguments[0]).to_series()
        if name == "StartsWith" and values.dtype == pl.String and len(values) == 1:
            prefix = values.item() or ""
            low, high = (_measure(end, path).str.head(len(prefix)) for end in ("min", "max"))
            return (low <= prefix).fill_null(True) & (high >= prefix).fill_null(True)
        if name == "IsIn" and values.dtype == pl.List and len(values) == 1 and values[0] is not None:
            return self.one_of(path, values[0])
        return _MAYBE

    def _derived_among(self, value: pl.Expr, choices: pl.Expr) -> pl.Expr | None:
        """For a value such as `ts.dt.date()`, which has bounds since its column has."""
        derived = monotonic_in(value, self._schema)
        if not derived or not derived.steps or statistic("min", (derived.column,)) not in self._bounds:
            return None
        lists = pl.select(choices).to_series() if is_constant(choices) else pl.Series()
        dtype = pl.LazyFrame(schema=self._schema).select(value).collect_schema().dtypes()[0]
        if lists.dtype != pl.List(dtype) or len(lists) != 1 or lists[0] is None or lists[0].has_nulls():
            return None
        low, high = derived.bounds(*(_measure(end, (derived.column,)) for end in ("min", "max")))
        return _any_between(lists[0], low, high) & _measure("may_be_present", (derived.column,))

    def one_of(self, path: FieldPath, values: pl.Series) -> pl.Expr:
        dtype = self._bounds.get(statistic("min", path), pl.Boolean())
        if values.dtype.is_integer() and dtype.is_integer():
            values = values.cast(dtype, strict=False)
        if values.dtype != dtype or dtype.is_float() or dtype == pl.Boolean:
            return _MAYBE
        found = _any_between(values, _measure("min", path), _measure("max", path))
        found &= _measure("may_be_present", path)
        found = pl.all_horizontal(found, *(may_hold(values) for may_hold in self._hashed.get(path, ())))
        return found | _measure("may_be_null", path) if values.has_nulls() else found

    def _comparison(self, operator: str, left: pl.Expr, right: pl.Expr) -> pl.Expr:
        for side, other, applied in ((left, right, operator), (right, left, _MIRRORED[operator])):
            if (path := self._path(side)) is not None and is_constant(other) and other.meta.is_scalar():
                return self._compare(path, applied, other)
        return _MAYBE

    def _compare(self, path: FieldPath, operator: str, value: pl.Expr) -> pl.Expr:
        def spans(low: pl.Expr, high: pl.Expr) -> pl.Expr:
            tests = {
                "Lt": [low < value],
                "LtEq": [low <= value],
                "Gt": [high > value],
                "GtEq": [high >= value],
                "Eq": [low <= value, high >= value],
                "NotEq": [(low != value) | (high != value)],
            }[operator]
            return pl.all_horizontal(test.fill_null(True) for test in tests)

        possible = spans(_measure("min", path), _measure("max", path))
        if self._bounds[statistic("min", path)].is_float():
            nan = pl.lit(float("nan"))  # Bounds leave NaN out. Polars sorts it above all numbers.
            possible |= _measure("may_be_nan", path) & spans(nan, nan)
        if operator == "Eq" and path in self._hashed:
            possible &= self.one_of(path, pl.select(value).to_series())
        return possible & _measure("may_be_present", path)

    def _path(self, expression: pl.Expr) -> FieldPath | None:
        path = _field_path(parse_node(expression))
        return path if path and statistic("min", path) in self._bounds else None

    def _reads_only_constants(self, predicate: pl.Expr) -> bool:
        names = predicate.meta.root_names()
        return (
            bool(names)
            and all(statistic("value", (name,)) in self._bounds for name in names)
            and is_repeatable(parse_node(predicate))
            and not has_node(predicate, "Selector")
            and is_row_wise(predicate, self._schema)
        )

    def _on_constants(self, predicate: pl.Expr) -> pl.Expr:
        values = [_measure("value", (name,)).alias(name) for name in set(predicate.meta.root_names())]
        return pl.struct(values).map_batches(
            lambda batch: batch.struct.unnest().select(predicate).to_series(), pl.Boolean
        )


def _any_between(values: pl.Series, low: pl.Expr, high: pl.Expr) -> pl.Expr:
    ordered = pl.lit(values.drop_nulls().sort())
    is_between = ordered.search_sorted(low, "left") < ordered.search_sorted(high, "right")
    return low.is_null() | high.is_null() | is_between


def _measure(measure: Measure, path: FieldPath) -> pl.Expr:
    return pl.col(statistic(measure, path))


def _field_path(node: dict[str, Any]) -> FieldPath | None:
    if "Column" in node:
        return (node["Column"],)
    if function_name(node) == "FieldByName":
        parent = _field_path(node["Function"]["input"][0])
        return parent and (*parent, node["Function"]["function"]["StructExpr"]["FieldByName"])
    return None
