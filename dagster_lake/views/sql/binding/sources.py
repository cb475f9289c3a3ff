"""FROM."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl
from sqlglot import exp

from dagster_lake.views.sql.algebra.correlation import joined
from dagster_lake.views.sql.algebra.rows import Planned, Rename, Unnest
from dagster_lake.views.sql.binding.block import Binding, Block
from dagster_lake.views.sql.binding.expressions import value_of
from dagster_lake.views.sql.binding.joins import Source, join
from dagster_lake.views.sql.binding.scope import Column, Scope, Table
from dagster_lake.views.sql.scalars.nested import member_type
from dagster_lake.views.sql.scalars.values import Value
from dagster_lake.views.sql.syntax.calls import QUERIES
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, check_parts, located, quoted, refused
from dagster_lake.views.sql.syntax.naming import Name
from dagster_lake.views.sql.syntax.references import definition_of, table_name


def from_clause(binding: Binding, first: Syntax, outer: Block | None, joins: Sequence[Syntax] = ()) -> Source:
    """A comma binds more loosely than JOIN. Each source may use the columns of those before it."""

    def seeing(source: Source | None, beyond: Block | None) -> Block | None:
        return Block(binding, source.rows, source.scope, beyond) if source else beyond

    def beside(left: Source | None, right: Source) -> Source:
        if left is None:
            return right
        return Source(joined(left.rows, right.rows, "inner", binding.names, "JOIN"), left.scope + right.scope)

    earlier, current = None, _source(binding, first, outer)
    for node in [*(first.args.get("joins") or ()), *joins]:
        with located(node):
            check_parts(node, "this", "on", "using", "side", "kind", "method")
            nested = partial(from_clause, binding, node.this)
            if any(part for name, part in node.args.items() if name != "this"):
                beyond = seeing(earlier, outer)
                current = join(binding, node, current, nested(seeing(current, beyond)), beyond)
            else:
                earlier = beside(earlier, current)
                current = nested(seeing(earlier, outer))
    return beside(earlier, current)


def unnested(block: Block, lists: Value) -> Column:
    if lists.dtype == pl.Struct:
        raise refused("`unnest` of a struct", None, "Write `name.*`, or name its fields")
    column = Column(Name("unnest"), block.store(lists, is_own=True), member_type(lists))
    block.rows = Unnest((block.rows,), column.hidden, step="unnest")
    return column


def _source(binding: Binding, node: Syntax, outer: Block | None) -> Source:
    with located(node):
        if isinstance(node, exp.Subquery) and _is_bracketed_join(node):
            check_parts(node, "this", "alias", "joins")
            inner = from_clause(binding, node.this, outer)
            return _named(Table(inner.rows, inner.scope.columns), node, ()) if node.alias else inner
        if isinstance(node, exp.Lateral):
            check_parts(node, "this", "alias")
            return _named(_table(binding, node.this, outer), node if node.alias else node.this, ())
        own = (
            table_name(node) if isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier) else ()
        )
        return _named(_table(binding, node, outer), node, own)


def _is_bracketed_join(node: Syntax) -> bool:
    if isinstance(node.this, exp.Subquery) and not node.this.args.get("joins"):
        return _is_bracketed_join(node.this)
    return isinstance(node.this, exp.Table | exp.Subquery)


def _named(table: Table, node: Syntax, own: Sequence[str]) -> Source:
    table = table.named(node.alias_column_names)
    name = tuple(each.lower() for each in ([node.alias] if node.alias else own))
    return Source(table.rows, Scope(table.columns, [(name, table.columns)]), table.order)


def _table(binding: Binding, node: Syntax, outer: Block | None) -> Table:
    if isinstance(node, QUERIES):
        return binding.query(binding, node, outer)
    if isinstance(node, exp.Unnest):
        if node.args.get("offset"):
            raise refused(
                "WITH ORDINALITY", None, "Join `generate_series(1, len(list))`, and index the list by it"
            )
        check_parts(node, "expressions", "alias", "joins")
        if len(node.expressions) != 1:
            raise MistakeError("`unnest` takes one list.")
        return _of_list(binding, node.expressions[0], "unnest", outer)
    if not isinstance(node, exp.Table):
        raise refused(f"{quoted(node)} in FROM")
    if isinstance(node.this, exp.Anonymous):
        return _of_list(binding, node.this, node.this.name.lower(), outer)
    if definition := definition_of(node):
        return binding.definitions[id(definition)].copy(binding.names)
    scan = binding.scans[table_name(node)]
    hidden = binding.names.family(scan.schema)
    rows = Rename((Planned((), scan),), {new: old for old, new in hidden.items()})
    return Table(rows, [Column(Name(name), hidden[name], dtype) for name, dtype in scan.schema.items()])


def _of_list(binding: Binding, node: Syntax, name: str, outer: Block | None) -> Table:
    block = Block(binding, binding.one_row(), Scope(), outer)
    column = unnested(block, value_of(block, node))
    return Table(block.rows, [replace(column, name=Name(name))])
