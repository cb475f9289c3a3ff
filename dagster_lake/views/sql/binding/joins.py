"""The kinds of JOIN."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl
from sqlglot import exp

from dagster_lake.views.plan.nodes import SortKey
from dagster_lake.views.plan.trees import col, used_columns
from dagster_lake.views.sql.algebra.correlation import How, joined
from dagster_lake.views.sql.algebra.rows import AsOf, Concat, Pair, Rows, Shared, computed, where
from dagster_lake.views.sql.binding.block import Binding, Block
from dagster_lake.views.sql.binding.expressions import COMPARISONS, operands_of, value_of
from dagster_lake.views.sql.binding.filters import keep_where
from dagster_lake.views.sql.binding.scope import Column, Scope
from dagster_lake.views.sql.scalars.comparisons import coalesced, comparable, compared
from dagster_lake.views.sql.scalars.types import held_type
from dagster_lake.views.sql.scalars.values import TRUE, Value
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, located, nearest, quoted, refused

_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Source:
    rows: Rows
    scope: Scope
    order: tuple[SortKey, ...] = ()


def join(binding: Binding, node: Syntax, left: Source, right: Source, outer: Block | None) -> Source:
    side, kind, method = node.side.upper(), node.kind.upper(), node.method.upper()
    step = " ".join(filter(None, [method, side, kind, "JOIN"]))
    if method not in ("", "NATURAL", "ASOF") or kind not in ("", "INNER", "OUTER", "CROSS", "SEMI", "ANTI"):
        raise refused(step)
    if kind == "OUTER" and not side:
        raise MistakeError("an OUTER JOIN is LEFT, RIGHT or FULL. Say which.")
    if side in ("RIGHT", "FULL") and (
        kind in ("SEMI", "ANTI") or not right.rows.free.isdisjoint(left.rows.columns)
    ):
        raise refused(f"{step} in this way", None, "Swap the tables")
    both, pairs = left.scope + right.scope, _common_columns(node, left.scope, right.scope)

    def matching(rows: Rows) -> Rows:
        block = Block(binding, rows, both, outer)
        if condition := node.args.get("on"):
            keep_where(block, condition, step)
        return where(block.rows, (compared("=", one.value, other.value).expr for one, other in pairs), step)

    def paired(one: Rows, other: Rows, how: How) -> Rows:
        return joined(one, matching(other), how, binding.names, step)

    if method == "ASOF":
        if side not in ("", "LEFT") or kind in ("SEMI", "ANTI"):
            raise refused(step)
        rows = _as_of(
            binding, node, (left.rows, right.rows), Block(binding, left.rows, both, outer), pairs, step
        )
    elif kind in ("SEMI", "ANTI"):
        return replace(left, rows=paired(left.rows, right.rows, "semi" if kind == "SEMI" else "anti"))
    elif side == "FULL":
        rows = _full(left, right, paired, step)
    elif side:
        rows = (
            paired(left.rows, right.rows, "left") if side == "LEFT" else paired(right.rows, left.rows, "left")
        )
    else:
        rows = matching(joined(left.rows, right.rows, "inner", binding.names, step))
    block = Block(binding, rows, both, outer)
    merged = {one: _merged(block, one, other, side) for one, other in pairs}
    dropped = {other for _, other in pairs}
    columns = [merged.get(each, each) for each in both.columns if each not in dropped]
    return Source(block.rows, replace(both, columns=columns))


def _common_columns(node: Syntax, left: Scope, right: Scope) -> list[tuple[Column, Column]]:
    names = [each.name for each in node.args.get("using") or ()]
    if node.method.upper() == "NATURAL":
        if all(any(each.name.is_made_up for each in side.columns) for side in (left, right)):
            raise MistakeError("a NATURAL JOIN needs a name for each column. Add AS.")
        names = [
            each.name.text
            for each in right.columns
            if not each.name.is_made_up and left.find([each.name.text])
        ]
        if not names:
            raise MistakeError("these tables share no column's name. Join them with ON.")

    def own(scope: Scope, name: str) -> Column:
        if (found := scope.find([name])) is None:
            hint = nearest(name, (each.name.text for each in scope.columns))
            raise MistakeError(
                f"one side of this join has no column {name!r}. {hint}".strip(), node.args["using"][0]
            )
        return found[0]

    return [(own(left, name), own(right, name)) for name in names]


def _merged(block: Block, left: Column, right: Column, side: str) -> Column:
    if side == "FULL":
        return block.column(left.name, coalesced(left.value, right.value))
    return replace(right, name=left.name) if side == "RIGHT" else left


def _full(left: Source, right: Source, paired: Callable[[Rows, Rows, How], Rows], step: str) -> Rows:
    one, other = Shared((left.rows,)), Shared((right.rows,))
    nulls = {each.hidden: pl.lit(None, held_type(each.dtype)) for each in left.scope.all_columns()}
    names = dict.fromkeys([*nulls, *(each.hidden for each in right.scope.all_columns())])
    return Concat(
        (paired(one, other, "left"), computed(paired(other, one, "anti"), nulls)), tuple(names), step=step
    )


def _as_of(
    binding: Binding,
    node: Syntax,
    rows: Sequence[Rows],
    both: Block,
    pairs: Sequence[tuple[Column, Column]],
    step: str,
) -> Rows:
    sides = [Block(binding, each, Scope(), None) for each in rows]
    tests = [
        ("=" if at < len(pairs) else ">=", one.value, other.value) for at, (one, other) in enumerate(pairs, 1)
    ]
    for test in operands_of(node.args["on"], exp.And) if node.args.get("on") else ():
        with located(test):
            tests.append(_across(both, test, rows))
    keys, ends = list[tuple[str, str, str]](), list[tuple[str, str, str]]()
    for name, *values in tests:
        one, other = (side.store(value) for side, value in zip(sides, comparable(values), strict=True))
        (keys if name == "=" else ends).append((name, one, other))
    if len(ends) != 1:
        raise MistakeError("an ASOF JOIN needs just one of <, <=, > and >=.")
    [(name, one, other)] = ends
    found = sides[1].store(TRUE)
    options = {"strategy": "backward" if ">" in name else "forward", "allow_exact_matches": "=" in name}
    right = where(sides[1].rows, (col(each[2]).is_not_null() for each in (*keys, *ends)), step)
    by = tuple(Pair(one, other, False) for _, one, other in keys)
    result = AsOf((sides[0].rows, right), by, (one, other), options, step=step)
    return result if node.side else where(result, [col(found)], step)


def _across(both: Block, test: Syntax, rows: Sequence[Rows]) -> tuple[str, Value, Value]:
    """A comparison, with the value of the left rows first."""
    if (name := COMPARISONS.get(test.key)) in _MIRRORED:
        values = [value_of(both, each) for each in (test.this, test.expression)]
        for own, (one, other) in ((name, values), (_MIRRORED[name], values[::-1])):
            if all(
                used_columns(value.expr) <= side.columns
                for value, side in zip((one, other), rows, strict=True)
            ):
                return own, one, other
    raise refused(
        f"{quoted(test)} in an ASOF JOIN", None, "Compare a value of one side with one of the other"
    )
