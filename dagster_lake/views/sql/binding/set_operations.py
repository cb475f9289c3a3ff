"""UNION, INTERSECT and EXCEPT."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import polars as pl
from sqlglot import exp

from dagster_lake.views.sql.algebra.rows import ROW_NUMBER, Concat, Group, Match, Over, Pair, Rename, Rows
from dagster_lake.views.sql.binding.block import Binding, Block
from dagster_lake.views.sql.binding.scope import Column, Scope, Table
from dagster_lake.views.sql.binding.select import MODIFIERS
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.types import TEXT, common_type
from dagster_lake.views.sql.scalars.values import NULL, Value
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, check_parts, located, refused


def combined(binding: Binding, root: Syntax, outer: Block | None) -> Table:
    """INTERSECT binds more tightly than the others, which not every release of the parser knows."""
    chain, node = [], root
    while isinstance(node, exp.SetOperation) and (node is root or not any(map(node.args.get, MODIFIERS))):
        check_parts(node, "this", "expression", "distinct", "by_name", *MODIFIERS)
        chain.append(node)
        node = node.this
    terms, steps = [binding.query(binding, node, outer)], []
    for step in reversed(chain):
        right = binding.query(binding, step.expression, outer)
        if isinstance(step, exp.Intersect):
            terms[-1] = _applied(binding, step, [terms[-1], right])
        else:
            terms.append(right)
            steps.append(step)
    result = terms[0]
    for _, run in groupby(zip(steps, terms[1:], strict=True), lambda each: _kind(each[0])):
        alike, others = zip(*run, strict=True)
        result = _applied(binding, alike[0], [result, *others])
    return result


def _kind(step: Syntax) -> object:
    """Unions of one kind in a row are one step."""
    return (step.args.get("distinct"), step.args.get("by_name")) if isinstance(step, exp.Union) else id(step)


def _applied(binding: Binding, node: Syntax, tables: Sequence[Table]) -> Table:
    is_distinct = bool(node.args.get("distinct"))
    step, names = node.key.upper() + " ALL" * (not is_distinct), binding.names
    with located(node.expression):
        if node.args.get("by_name") and not isinstance(node, exp.Union):
            raise refused(f"{step} BY NAME")
        firsts, parts = _by_name(tables) if node.args.get("by_name") else _by_position(tables, step)
        dtypes = [_common(values) for values in zip(*parts, strict=True)]
        columns = [
            Column(each.name, names.new(each.hidden), dtype)
            for each, dtype in zip(firsts, dtypes, strict=True)
        ]

        def aligned(table: Table, values: Sequence[Value], to: Sequence[Column]) -> Rows:
            block = Block(binding, table.rows, Scope(), None)
            old = {
                each.hidden: block.store(cast(value, each.dtype))
                for each, value in zip(to, values, strict=True)
            }
            return Rename((block.rows,), old)

        keys = tuple(each.hidden for each in columns)
        if isinstance(node, exp.Union):
            rows: Rows = Concat(
                tuple(aligned(*each, columns) for each in zip(tables, parts, strict=True)), keys, step=step
            )
            return Table(Group((rows,), keys, {}, step=step) if is_distinct else rows, columns)
        others = [replace(each, hidden=names.new(each.hidden)) for each in columns]
        left, right = aligned(tables[0], parts[0], columns), aligned(tables[1], parts[1], others)
    pairs = [Pair(one.hidden, other.hidden, True) for one, other in zip(columns, others, strict=True)]
    if is_distinct:
        left = Group((left,), keys, {}, step=step)
    else:  # The first copy of a row meets the first, the second the second.
        numbers = Pair(names.new("copy"), names.new("copy"), True)
        left = Over((left,), keys, (), {numbers.left: ROW_NUMBER}, step=step)
        right = Over(
            (right,), tuple(each.right for each in pairs), (), {numbers.right: ROW_NUMBER}, step=step
        )
        pairs.append(numbers)
    return Table(
        Match((left, right), "semi" if isinstance(node, exp.Intersect) else "anti", tuple(pairs), step=step),
        columns,
    )


def _common(values: Sequence[Value]) -> pl.DataType:
    return TEXT if any(each.dtype == TEXT for each in values) else common_type(values)


def _by_position(tables: Sequence[Table], step: str) -> tuple[Sequence[Column], list[list[Value]]]:
    if len(counts := dict.fromkeys(len(each.columns) for each in tables)) > 1:
        raise MistakeError(
            f"the sides of this {step} have {' and '.join(map(str, counts))} columns. Give them the same."
        )
    return tables[0].columns, [[each.value for each in table.columns] for table in tables]


def _by_name(tables: Sequence[Table]) -> tuple[Sequence[Column], list[list[Value]]]:
    if any(each.name.is_made_up for table in tables for each in table.columns):
        raise MistakeError("BY NAME needs a name for each column. Add AS.")
    named = [{each.name.text.lower(): each for each in table.named().columns} for table in tables]
    firsts: dict[str, Column] = {}
    for own in named:
        firsts |= {name: each for name, each in own.items() if name not in firsts}
    return list(firsts.values()), [
        [own[name].value if name in own else NULL for name in firsts] for own in named
    ]
