"""A subquery in an expression joins its rows to those of the outer query."""

from collections.abc import Callable, Mapping, Sequence

import polars as pl

from dagster_lake.views.plan.trees import col
from dagster_lake.views.sql.algebra.correlation import is_one_row, joined, with_one_row
from dagster_lake.views.sql.algebra.rows import Group, Rows, computed, where
from dagster_lake.views.sql.binding.block import Block
from dagster_lake.views.sql.binding.scope import Scope, Table
from dagster_lake.views.sql.scalars.aggregates import AGGREGATES, Gathering
from dagster_lake.views.sql.scalars.comparisons import comparable, compared
from dagster_lake.views.sql.scalars.types import BIGINT, BOOLEAN
from dagster_lake.views.sql.scalars.values import Value, checked
from dagster_lake.views.sql.syntax.mistakes import MistakeError

OPPOSITES = {"=": "<>", "<>": "=", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
_SEVERAL = (
    "a subquery that stands for one value gave several rows. Aggregate them, or add ORDER BY and LIMIT 1"
)


def scalar(block: Block, inner: Table) -> Value:
    [value] = _values(inner, 1)
    if is_one_row(inner.rows):
        block.rows = with_one_row(block.rows, inner.rows, block.binding.names, "a subquery")
        return value
    first, count = _summary(
        block, inner.rows, "a subquery", lambda rows: [AGGREGATES["first"](rows, value), _has_more(rows, 1)]
    )
    return block.applied(
        lambda one, more: Value(checked(one.expr, more.expr, _SEVERAL), one.dtype), first, count
    )


def exists(block: Block, rows: Rows, step: str = "EXISTS") -> Value:
    return _summary(block, rows, step, lambda own: [_has_more(own, 0)])[0]


def any_row(block: Block, left: Value, test: str, inner: Table) -> Value:
    """Whether the test holds for some row. It is null if it holds for none, and a null leaves that open."""
    names, inner, step = block.binding.names, inner.shared(), "IN" if test == "=" else "ANY"
    whole = inner.copy(names)
    left, right = comparable([left, *_values(whole, 1)], for_equality=test in ("=", "<>"))
    ends = {"=": [], "<>": ["min", "max"]}.get(test, ["max" if "<" in test else "min"])

    def summarize(rows: Gathering) -> list[Value]:
        has_null = _has_more(rows.where(right.expr.is_null()), 0)
        return [_has_more(rows, 0), has_null, *(AGGREGATES[end](rows, right) for end in ends)]

    has_rows, has_null, *bounds = _summary(block, whole.rows, step, summarize)
    if test == "=":
        holds = exists(block, _equal_to([left], inner.copy(names)), step).expr
    else:
        holds = pl.any_horizontal(compared(test, left, each).expr for each in bounds)
    is_open = has_null.expr | (left.expr.is_null() & has_rows.expr)
    return Value(pl.when(holds).then(True).when(~is_open).then(False), BOOLEAN)


def keep_if_exists(block: Block, inner: Table, *, wanted: bool) -> None:
    step = "EXISTS" if wanted else "NOT EXISTS"
    block.rows = joined(block.rows, inner.rows, "semi" if wanted else "anti", block.binding.names, step)


def keep_if_in(block: Block, left: Sequence[Value], inner: Table) -> None:
    block.rows = joined(block.rows, _equal_to(left, inner), "semi", block.binding.names, "IN")


def _equal_to(left: Sequence[Value], inner: Table) -> Rows:
    pairs = zip(left, _values(inner, len(left)), strict=True)
    return where(inner.rows, (compared("=", one, other).expr for one, other in pairs), "IN")


def _values(inner: Table, count: int) -> list[Value]:
    if len(inner.columns) != count:
        raise MistakeError(
            f"this subquery must have {count} column{'s' * (count > 1)}, and has {len(inner.columns)}."
        )
    return [each.value for each in inner.columns]


def _has_more(rows: Gathering, than: int) -> Value:
    return Value(AGGREGATES["count"](rows).expr > pl.lit(than, BIGINT), BOOLEAN)


def _summary(
    block: Block, rows: Rows, step: str, summarize: Callable[[Gathering], Sequence[Value]]
) -> list[Value]:
    """They are columns before the join, so that a change that leaves them alone touches no outer row."""
    names, inner, aggregates = (
        block.binding.names,
        Block(block.binding, rows, Scope(), None),
        dict[str, pl.Expr](),
    )

    def take(aggregate: pl.Expr) -> pl.Expr:
        aggregates[name := names.new("subquery")] = aggregate
        return col(name)

    results: Mapping[str, Value] = {
        names.new("subquery"): each for each in summarize(Gathering(inner.store, take))
    }
    row = computed(
        Group((inner.rows,), (), aggregates, step=step), {name: each.expr for name, each in results.items()}
    )
    block.rows = with_one_row(block.rows, row, names, step)
    return [Value(col(name), each.dtype) for name, each in results.items()]
