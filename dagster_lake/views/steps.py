"""What can be known about one recorded step."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from dagster_lake.model.expressions import is_row_wise, parse_node
from dagster_lake.model.schema import column
from dagster_lake.views.fingerprint import NotIncrementalError
from dagster_lake.views.recording import Step

FILTERS = {"drop_nans", "drop_nulls", "filter", "remove"}
ROW_WISE = {
    *FILTERS,
    "cast",
    "drop",
    "explode",
    "fill_nan",
    "fill_null",
    "rename",
    "select",
    "unnest",
    "with_columns",
}

_SEES_ORDER = re.compile(
    r'"(First\w*|Last\w*|Implode|Shift\w*|Diff|PctChange|Cum\w+|Rolling\w*|Ewm\w*|Gather\w*|Slice|Arg\w+|Range|Ordinal'
    r'|Forward|Backward|Interpolate\w*|Reverse|RLE\w*|Rle\w*|Is(First|Last)Distinct|Unique\w*|ConcatVertical|Peak\w+|IndexOf|Join)"'
)
_SETS_ORDER = {"Sort", "SortBy"}
_CHOOSES = re.compile(r'"(Mode|M..By|TopK\w*|Sort\w*)"|"order_by":\[')
_ROUNDS = re.compile(r'"(Sum|Mean|Std|Var|Product|Skew|Kurtosis|Correlation|Entropy)"')


def flat(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from flat(inner)
    else:
        yield value


def expressions(step: Step) -> list[pl.Expr]:
    return [each for each in flat([step.args, list(step.kwargs.values())]) if isinstance(each, pl.Expr)]


def outputs(step: Step) -> list[Any]:
    """The arguments of `select` or `agg`. A list given by keyword is one literal."""
    return [*flat(step.args), *step.kwargs.values()]


def has_a_value_a_row(value: object, schema: pl.Schema) -> bool:
    if isinstance(value, pl.Expr):
        return is_row_wise(value, schema) and value.meta.is_length_preserving(schema=schema)
    return isinstance(value, str)


def single_keys(keys: Sequence[object], schema: pl.Schema, method: str) -> list[pl.Expr]:
    """One expression a key, whatever selectors stand for them."""
    found = []
    for key in keys:
        expression = pl.col(key) if isinstance(key, str) else key
        if not isinstance(expression, pl.Expr) or not has_a_value_a_row(expression, schema):
            raise NotIncrementalError(f"a key of its `{method}` is not a value of each row")
        if not expression.meta.has_multiple_outputs():
            found.append(expression)
        elif expression.meta.is_column_selection():
            found += map(column, pl.LazyFrame(schema=schema).select(expression).collect_schema())
        else:
            raise NotIncrementalError(f"`{expression}` stands for several keys. Give each by name")
    return found


def window_keys(step: Step, schema: pl.Schema) -> list[pl.Expr] | None:
    """None for a row-wise step. For one with windows, the keys that they all share. Else an error."""
    method = step.method
    if method not in ROW_WISE or step.kwargs.get("strategy") or (method == "fill_null" and step.args[1:]):
        raise NotIncrementalError(f"its `{method}` step cannot be worked out from changed rows alone")
    if method in FILTERS and any(isinstance(each, int) for each in flat(step.args)):
        raise NotIncrementalError(f"its `{method}` picks rows by position")
    windows = [
        window
        for each in expressions(step)
        if not is_row_wise(each, schema)
        for window in _windows(each, schema, method)
    ]
    if not windows:
        if method == "select" and not any(has_a_value_a_row(each, schema) for each in outputs(step)):
            raise NotIncrementalError("its `select` gives one row for the whole input")
        return None
    # JSON cannot spell every float, so a key with one in it is left out. Fewer keys only recompute more.
    shared = [
        key
        for key in windows[0]
        if all(key in others for others in windows) and "Float" not in json.dumps(key)
    ]
    if not shared:
        raise NotIncrementalError(f"the windows of its `{method}` share no key. Give each a step of its own")
    return single_keys([expression_of(key) for key in shared], schema, "over")


def sees_order(step: Step, schema: pl.Schema) -> bool:
    """Whether its result depends on an order of rows that the step does not set itself."""
    if step.method == "unique":
        return _has_subset(step) and step.kwargs.get("keep") in ("first", "last")
    if step.method in {"first", "last", "head", "tail", "all"}:
        return True
    is_listing = step.method == "agg" and any(
        not isinstance(each, pl.Expr)
        or not (each.meta.is_scalar(schema=schema) or _sets_order(parse_node(each)))
        for each in outputs(step)
    )
    return is_listing or any(_sees_order(parse_node(each)) for each in expressions(step))


def breaks_ties(step: Step) -> bool:
    """Whether an earlier sort could decide between rows that are equal to the step."""
    is_choice = step.method == "unique" and _has_subset(step)
    return is_choice or any(_CHOOSES.search(each.meta.serialize(format="json")) for each in expressions(step))


def may_vary(step: Step, schema: pl.Schema) -> bool:
    """Whether another order of rows could give another rounding, or another of several equal choices."""
    texts = (each.meta.serialize(format="json") for each in expressions(step))
    return (
        breaks_ties(step)
        or step.method in {"sum", "mean"}
        or sees_order(step, schema)
        or any(map(_ROUNDS.search, texts))
    )


def kept_columns(step: Step, schema: pl.Schema) -> set[str]:
    """Those that come out of it under the same name, with the values that went in."""
    frame, method = pl.LazyFrame(schema=schema), step.method
    if method in {*FILTERS, "sort", "unique"}:
        return set(schema)
    after = step.apply(frame).collect_schema() if method in ROW_WISE else pl.Schema()
    if method == "rename":
        return {old for old, new in zip(schema, after, strict=True) if old == new}
    if method in {"select", "with_columns"}:
        computed: list[Any] = [
            each
            for each in flat(step.args)
            if not (isinstance(each, str) or (isinstance(each, pl.Expr) and each.meta.is_column_selection()))
        ]
        return (schema.keys() & after.keys()) - set(frame.select(*computed, **step.kwargs).collect_schema())
    return {name for name in after if after[name] == schema.get(name) and not method.startswith("fill_")}


def _windows(expression: pl.Expr, schema: pl.Schema, method: str) -> list[list[Any]]:
    """The keys of each window. All else in the expression must be row-wise."""
    windows, kinds = [], dict(schema)

    def without_windows(node: Any) -> Any:
        if isinstance(node, list):
            return [without_windows(each) for each in node]
        if not isinstance(node, dict):
            return node
        if (
            "Over" in node
            and node["Over"]["mapping"] != "Explode"
            and '"Over"' not in json.dumps(node["Over"])
        ):
            windows.append(node["Over"]["partition_by"])
            name = f"_lake_window_{len(windows)}"
            kinds[name] = pl.LazyFrame(schema=schema).select(expression_of(node)).collect_schema().dtypes()[0]
            return {"Column": name}
        return {key: without_windows(inner) for key, inner in node.items()}

    try:
        rest = without_windows(parse_node(expression))
        if windows and is_row_wise(expression_of(rest), pl.Schema(kinds)):
            return windows
    except (pl.exceptions.PolarsError, IndexError):
        pass  # It is not understood, which is the error below.
    raise NotIncrementalError(f"`{expression}` in `{method}` depends on other rows than its own")


def expression_of(node: Any) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")


def _has_subset(unique: Step) -> bool:
    return bool(unique.args) or unique.kwargs.get("subset") is not None


def _sets_order(node: Any) -> bool:
    """Whether its values come in an order of its own choosing."""
    while isinstance(node, dict) and "Alias" in node:
        node = node["Alias"][0]
    return isinstance(node, dict) and not _SETS_ORDER.isdisjoint(node)


def _sees_order(node: Any) -> bool:
    if isinstance(node, list):
        return any(map(_sees_order, node))
    if not isinstance(node, dict):
        return isinstance(node, str) and bool(_SEES_ORDER.fullmatch(f'"{node}"'))
    if node.keys() & {"Column", "Literal", "Selector"} or node.get("order_by"):
        return False
    if "Alias" in node:
        return _sees_order(node["Alias"][0])
    for name, inner in node.items():
        source = inner.get("input", inner) if isinstance(inner, dict) else inner
        first = source[0] if isinstance(source, list) and source else source
        if _sees_order(first) if _sets_order(first) else _sees_order(name) or _sees_order(inner):
            return True
    return False
