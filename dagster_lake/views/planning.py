"""Prove that a query can be refreshed from changes alone, or say why not."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
from polars.exceptions import PolarsError
from polars.io.plugins import register_io_source

from dagster_lake.model.expressions import is_row_wise, parse_node
from dagster_lake.model.schema import column
from dagster_lake.views.aggregation import Aggregate, Grouping
from dagster_lake.views.fingerprint import NotIncrementalError
from dagster_lake.views.recording import Query, Step, replay

_ROW_WISE = {
    "cast",
    "drop",
    "drop_nans",
    "drop_nulls",
    "explode",
    "fill_nan",
    "fill_null",
    "filter",
    "remove",
    "rename",
    "select",
    "unnest",
    "with_columns",
}
_NO_EFFECT = {"cache", "clone", "sort"}
"""A table has no order, and no step that we accept depends on one."""


@dataclass(frozen=True)
class IncrementalPlan:
    source: str
    columns: list[str]
    """The source's columns that the query uses."""
    before: tuple[Step, ...]
    grouping: Grouping | None
    after: tuple[Step, ...]

    @property
    def key(self) -> list[str]:
        """Columns that are known to identify a row of the result."""
        keeps_groups = all(step.method in {"filter", "remove"} for step in self.after)
        return self.grouping.keys if self.grouping and keeps_groups else []


def plan_query(query: Query, schema: pl.Schema) -> IncrementalPlan:
    steps = tuple(step for step in query.steps if step.method not in _NO_EFFECT)
    at = next((index for index, step in enumerate(steps) if step.method == "group_by"), len(steps))
    before, grouped, after = steps[:at], steps[at : at + 2], steps[at + 2 :]
    frame = _check_row_wise(before, pl.LazyFrame(schema=schema))
    grouping = _grouping(frame, *grouped) if grouped else None
    _check_row_wise(after, replay(grouped, frame))
    return IncrementalPlan(query.source, _used_columns(steps, schema), before, grouping, after)


def _check_row_wise(steps: tuple[Step, ...], frame: pl.LazyFrame) -> pl.LazyFrame:
    for step in steps:
        if (
            step.method not in _ROW_WISE
            or step.kwargs.get("strategy")
            or (step.method == "fill_null" and step.args[1:])
        ):
            raise NotIncrementalError(
                f"its `{step.method}` step cannot be worked out from changed rows alone"
            )
        schema = frame.collect_schema()
        arguments = list(_flat([step.args, list(step.kwargs.values())]))
        for expression in arguments:
            if isinstance(expression, pl.Expr) and not is_row_wise(expression, schema):
                raise NotIncrementalError(
                    f"`{expression}` in `{step.method}` depends on other rows than its own"
                )
        if step.method == "select" and not any(_has_a_value_a_row(each, schema) for each in _outputs(step)):
            raise NotIncrementalError("its `select` gives one row for the whole input")
        if step.method in {"filter", "remove"} and any(isinstance(each, int) for each in _flat(step.args)):
            raise NotIncrementalError(f"its `{step.method}` picks rows by position")
        frame = step.apply(frame)
    return frame


def _grouping(frame: pl.LazyFrame, group_by: Step, reduce: Step) -> Grouping:
    schema = frame.collect_schema()
    keys = Step("select", group_by.args, {k: v for k, v in group_by.kwargs.items() if k != "maintain_order"})
    if not all(_has_a_value_a_row(each, schema) for each in _outputs(keys)) or not _outputs(keys):
        raise NotIncrementalError("a key of its `group_by` is not a value of each row")
    groups, key_names = group_by.apply(frame), keys.apply(frame).collect_schema().names()
    shorthand = {"len": pl.len(), "sum": pl.all().sum(), "mean": pl.all().mean()}
    if reduce.method != "agg" and reduce.method not in shorthand:
        raise NotIncrementalError(f"`group_by.{reduce.method}` cannot be worked out from changed rows alone")
    result = reduce.apply(groups).collect_schema()
    outputs = iter(result.names()[len(key_names) :])
    aggregates = []
    for expression in _outputs(reduce) if reduce.method == "agg" else [shorthand[reduce.method]]:
        function, value = _taken_apart(expression, schema)
        width = len(groups.agg(expression.name.prefix("_lake_")).collect_schema()) - len(key_names)
        for each in _expanded(value, frame, key_names, width):
            name, held = next(outputs), frame.select(each).collect_schema().dtypes()[0]
            if function in {"sum", "mean"} and not (held.is_numeric() or held == pl.Boolean):
                raise NotIncrementalError(f"`{expression}` is a {function} of {held}, which is not a number")
            aggregates.append(Aggregate(name, function, each, held, result[name]))
    return Grouping(keys, key_names, aggregates)


def _taken_apart(expression: object, schema: pl.Schema) -> tuple[str, pl.Expr]:
    if isinstance(expression, pl.Expr):
        bare = expression.meta.undo_aliases()
        node = parse_node(bare)
        if "Len" in node:
            return "len", pl.lit(True)
        [(function, details)] = node.get("Agg", {"": None}).items()
        if function in {"Sum", "Mean", "Count"}:
            if bare.meta.has_multiple_outputs():  # `pop` takes only an expression with one output.
                inner = details["input"] if function == "Count" else details
                if "Selector" not in inner:
                    raise NotIncrementalError(
                        f"`{expression}` stands for several columns. Aggregate each by name"
                    )
                value = pl.Expr.deserialize(io.StringIO(json.dumps(inner)), format="json")
            else:
                [value] = bare.meta.pop(schema=schema)
            if _has_a_value_a_row(value, schema):
                return "len" if function == "Count" and details["include_nulls"] else function.lower(), value
    raise NotIncrementalError(f"`{expression}` is not a plain sum, len, count or mean")


def _expanded(value: pl.Expr, frame: pl.LazyFrame, keys: list[str], width: int) -> list[pl.Expr]:
    """One expression for each column that a selector stands for."""
    if not value.meta.has_multiple_outputs():
        return [value]
    names = frame.select(value).collect_schema().names()
    if len(names) != width:
        names = [name for name in names if name not in keys]
    if len(names) != width:
        raise NotIncrementalError(f"`{value}` stands for several columns. Aggregate each by name")
    return [column(name) for name in names]


def _outputs(step: Step) -> list[Any]:
    """The arguments of `select` or `agg`. A list given by keyword is one literal."""
    return [*_flat(step.args), *step.kwargs.values()]


def _has_a_value_a_row(value: object, schema: pl.Schema) -> bool:
    if isinstance(value, pl.Expr):
        return is_row_wise(value, schema) and value.meta.is_length_preserving(schema=schema)
    return isinstance(value, str)


def _flat(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _flat(inner)
    else:
        yield value


def _used_columns(steps: tuple[Step, ...], schema: pl.Schema) -> list[str]:
    """Ask the optimizer, by seeing what it wants from a source with no rows."""
    asked: set[str] = set()

    def source(names: list[str] | None, predicate: pl.Expr | None, *_: object) -> Iterator[pl.DataFrame]:
        asked.update(
            schema if names is None else names, () if predicate is None else predicate.meta.root_names()
        )
        yield from ()

    try:
        replay(steps, register_io_source(source, schema=schema)).collect()
    except PolarsError:
        return schema.names()  # If the query is at fault, running it says so.
    return [name for name in schema if name in asked] or schema.names()
