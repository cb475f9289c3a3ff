"""Any query, with its WITH clause."""

import polars as pl
from sqlglot import exp

from dagster_lake.views.plan.nodes import Values
from dagster_lake.views.sql.algebra.rows import Planned
from dagster_lake.views.sql.binding.block import Binding, Block
from dagster_lake.views.sql.binding.expressions import value_of
from dagster_lake.views.sql.binding.scope import Column, Scope, Table
from dagster_lake.views.sql.binding.select import MODIFIERS, finished, select
from dagster_lake.views.sql.binding.set_operations import combined
from dagster_lake.views.sql.scalars.casts import alike, cast
from dagster_lake.views.sql.scalars.types import held_type
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, check_parts, located, quoted, refused
from dagster_lake.views.sql.syntax.naming import Name

_DEEPEST = 80
"""Beyond this many steps, a part of a WITH clause is planned by itself, so that the stack suffices."""


def query(binding: Binding, node: Syntax, outer: Block | None) -> Table:
    with located(node):
        for each in node.args["with_"].expressions if node.args.get("with_") else ():
            if uses := binding.text.uses[id(each)]:
                check_parts(each, "this", "alias", "materialized")
                with located(each):
                    table = query(binding, each.this, outer).named(each.alias_column_names)
                is_shared = uses > 1 or table.rows.depth > _DEEPEST
                binding.definitions[id(each)] = table.shared() if is_shared else table
        if isinstance(node, exp.Select):
            return select(binding, node, outer)
        table = _unsorted(binding, node, outer)
        block = Block(binding, table.rows, Scope(table.columns), outer)
        block.order = table.order
        return finished(block, table.columns, node)


def _unsorted(binding: Binding, node: Syntax, outer: Block | None) -> Table:
    if isinstance(node, exp.SetOperation):
        return combined(binding, node, outer)
    if isinstance(node, exp.Subquery):
        check_parts(node, "this", "alias", "joins", *MODIFIERS)
        return query(binding, node.this, outer)
    if isinstance(node, exp.Values):
        check_parts(node, "expressions", "alias", "joins", *MODIFIERS)
        return _written(binding, node, outer)
    raise refused(f"{quoted(node)} as a query")


def _written(binding: Binding, node: Syntax, outer: Block | None) -> Table:
    block = Block(binding, binding.one_row(), Scope(), outer)
    rows = [
        [value_of(block, each) for each in (row.expressions if isinstance(row, exp.Tuple) else [row])]
        for row in node.expressions
    ]
    if len(set(map(len, rows))) != 1 or not rows[0]:
        raise MistakeError("the rows of VALUES differ in length.")
    if not all(each.is_constant for row in rows for each in row):
        raise refused("VALUES with more than constants", None, "Use SELECT and UNION ALL")
    columns, series = [], []
    for at, values in enumerate(map(alike, zip(*rows, strict=True))):
        columns.append(Column(Name(f"col{at}"), binding.names.new(f"col{at}"), dtype := values[0].dtype))
        cells = (pl.select(cast(each, held_type(dtype)).expr).to_series() for each in values)
        series.append(pl.concat(cells, rechunk=True).alias(columns[-1].hidden))
    return Table(Planned((), Values((), pl.DataFrame(series), step="VALUES")), columns)
