"""Take a `group_by.agg`, or a `select` of totals, apart into plain sums, counts and means."""

import polars as pl

from dagster_lake.model.expressions import parse_node
from dagster_lake.model.schema import column
from dagster_lake.views.aggregation import WHOLE, Aggregate, Grouping
from dagster_lake.views.fingerprint import NotIncrementalError
from dagster_lake.views.recording import Step
from dagster_lake.views.steps import expression_of, has_a_value_a_row, outputs


def keys_step(group_by: Step) -> Step:
    return Step("select", group_by.args, {k: v for k, v in group_by.kwargs.items() if k != "maintain_order"})


def totals_of(schema: pl.Schema, select: Step) -> Grouping:
    """Raises NotIncrementalError unless each output is such a total."""
    frame = pl.LazyFrame(schema=schema).with_columns(pl.lit(0).alias(WHOLE))
    grouping = sums_of(
        frame.collect_schema(), Step("group_by", (WHOLE,), {}), Step("agg", select.args, select.kwargs)
    )
    if [each.name for each in grouping.aggregates] != select.apply(
        frame.drop(WHOLE)
    ).collect_schema().names():
        raise NotIncrementalError("its `select` gives one row for the whole input")
    return grouping


def sums_of(schema: pl.Schema, group_by: Step, reduce: Step) -> Grouping:
    frame, keys = pl.LazyFrame(schema=schema), keys_step(group_by)
    groups, key_names = group_by.apply(frame), keys.apply(frame).collect_schema().names()
    shorthand = {"len": pl.len(), "sum": pl.all().sum(), "mean": pl.all().mean()}
    if reduce.method != "agg" and reduce.method not in shorthand:
        raise NotIncrementalError(f"`group_by.{reduce.method}` cannot be worked out from changed rows alone")
    result = reduce.apply(groups).collect_schema()
    names = iter(result.names()[len(key_names) :])
    aggregates = []
    for expression in outputs(reduce) if reduce.method == "agg" else [shorthand[reduce.method]]:
        function, value = _taken_apart(expression, schema)
        width = len(groups.agg(expression.name.prefix("_lake_")).collect_schema()) - len(key_names)
        for each in _expanded(value, frame, key_names, width):
            name, held = next(names), frame.select(each).collect_schema().dtypes()[0]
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
                value = expression_of(inner)
            else:
                [value] = bare.meta.pop(schema=schema)
            if has_a_value_a_row(value, schema):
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
