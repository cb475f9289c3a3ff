"""One SELECT, with its clauses in the order in which they act."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl
from sqlglot import exp

from dagster_lake.views.plan.nodes import SortKey
from dagster_lake.views.plan.trees import col
from dagster_lake.views.sql.algebra.rows import ROW_NUMBER, First, Group, Over, where
from dagster_lake.views.sql.binding.block import Binding, Block
from dagster_lake.views.sql.binding.columns import own_column, reference_to, signature
from dagster_lake.views.sql.binding.expressions import sort_key, value_of
from dagster_lake.views.sql.binding.filters import keep_where
from dagster_lake.views.sql.binding.grouping import aggregates_in, group, numbered_item
from dagster_lake.views.sql.binding.joins import Source
from dagster_lake.views.sql.binding.scope import Column, Scope, Table
from dagster_lake.views.sql.binding.sources import from_clause, unnested
from dagster_lake.views.sql.binding.windows import add_windows
from dagster_lake.views.sql.scalars.comparisons import check_sortable
from dagster_lake.views.sql.scalars.signatures import fixed
from dagster_lake.views.sql.scalars.types import BIGINT
from dagster_lake.views.sql.scalars.values import Value
from dagster_lake.views.sql.syntax.calls import bare, call_of, found_in, is_call_of
from dagster_lake.views.sql.syntax.mistakes import (
    MistakeError,
    Syntax,
    check_parts,
    located,
    nearest,
    refused,
)
from dagster_lake.views.sql.syntax.naming import Name, name_of

MODIFIERS = ("with_", "order", "limit", "offset")
_CLAUSES = ("expressions", "from_", "joins", "where", "group", "having", "qualify", "windows", "distinct")


class _Item(NamedTuple):
    name: Name
    node: Syntax


def select(binding: Binding, node: Syntax, outer: Block | None) -> Table:
    check_parts(node, *_CLAUSES, *MODIFIERS)
    source, clause = Source(binding.one_row(), Scope()), node.args.get
    if tables := clause("from_"):
        source = from_clause(binding, tables.this, outer, clause("joins") or ())
    block = Block(binding, source.rows, source.scope, outer)
    block.order = source.order
    items = [item for each in node.expressions for item in _items(block, each)]
    if not items:
        raise MistakeError("this SELECT has no columns.")
    block.aliases = {
        each.alias.lower(): each.this for each in node.expressions if isinstance(each, exp.Alias)
    }
    if condition := clause("where"):
        keep_where(block, condition.this, "WHERE")
    nodes, named = [each.node for each in items], clause("windows") or []
    later = [*nodes, *filter(None, map(clause, ("qualify", "order", "distinct")))]
    of_groups = [*later, *named, *filter(None, [clause("having")])]
    if clause("group") or clause("having") or aggregates_in(of_groups):
        group(block, clause("group"), nodes, of_groups)
    if condition := clause("having"):
        keep_where(block, condition.this, "HAVING")
    add_windows(block, later, named)
    if condition := clause("qualify"):
        keep_where(block, condition.this, "QUALIFY")
    _add_unnest(block, later)
    columns: list[Column] = []
    for item in items:
        block.expanding = set() if item.name.is_made_up else {item.name.text.lower()}
        block.known[id(item.node)] = value = value_of(block, item.node)
        columns.append(block.column(item.name, value, columns))
    block.expanding = set()
    return finished(block, columns, node)


def finished(block: Block, columns: Sequence[Column], node: Syntax) -> Table:
    """With DISTINCT, ORDER BY and LIMIT."""
    order = tuple(_order(block, columns, node.args["order"])) if node.args.get("order") else block.order
    if isinstance(distinct := node.args.get("distinct"), exp.Distinct):
        keys = [each.hidden for each in columns]
        if on := distinct.args.get("on"):
            parts = on.expressions if isinstance(on, exp.Tuple) else [on]
            keys = [block.store(check_sortable(_sorted_value(block, columns, each))) for each in parts]
        order = order if on or node.args.get("order") else ()
        by = tuple(dict.fromkeys(keys))
        if on or any(key.column not in keys for key in order):
            block.rows = First((block.rows,), by, order, 1, step="DISTINCT")
        else:
            block.rows = Group((block.rows,), by, {}, step="DISTINCT")
    count, skipped = _count(block, node.args.get("limit")), _count(block, node.args.get("offset")) or 0
    if count == 0:
        block.rows = where(block.rows, [pl.lit(False)], "LIMIT")
    elif count is not None:
        block.rows = First((block.rows,), (), order, count + skipped, step="LIMIT")
    if skipped:
        number = block.binding.names.new("row")
        ties = tuple(SortKey(each.hidden) for each in columns)
        numbered = Over((block.rows,), (), (*order, *ties), {number: ROW_NUMBER}, step="OFFSET")
        block.rows = where(numbered, [col(number) > skipped], "OFFSET")
    return Table(block.rows, columns, order)


def _items(block: Block, node: Syntax) -> Iterator[_Item]:
    with located(node):
        if isinstance(node, exp.Star):
            yield from _starred(
                node, [(each.name, reference_to(each, node)) for each in block.scope.columns], block
            )
        elif isinstance(node, exp.Column) and isinstance(node.this, exp.Star):
            yield from _starred(node.this, _members(block, node), block)
        else:
            name, found = name_of(node), isinstance(bare(node), exp.Column) and own_column(block, bare(node))
            yield _Item(found[0].name if found and not found[1] else name, node.unalias())


def _members(block: Block, node: Syntax) -> list[tuple[Name, Syntax]]:
    """The columns of a table, or the fields of a struct."""
    qualifier = [each.name for each in node.parts[:-1]]
    if len(tables := block.scope.of_table(qualifier)) == 1:
        return [(each.name, reference_to(each, node)) for each in tables[0]]
    found = block.scope.find(qualifier)
    if found and not found[1] and isinstance(dtype := found[0].dtype, pl.Struct):
        fields = [
            exp.Dot(this=reference_to(found[0], node), expression=exp.to_identifier(each.name))
            for each in dtype.fields
        ]
        return [(Name(each.name), each) for each in fields]
    hint = nearest(qualifier[-1], (name[-1] for name, _ in block.scope.tables if name))
    raise MistakeError(f"not just one table here is called {'.'.join(qualifier)!r}. {hint}".strip())


def _starred(star: Syntax, members: Sequence[tuple[Name, Syntax]], block: Block) -> list[_Item]:
    check_parts(star, "except_", "replace", "rename")
    items = [_Item(*each) for each in members]

    def places(node: Syntax) -> list[int]:
        own = isinstance(node, exp.Column) and node.table and own_column(block, node)
        found = [
            at
            for at, (name, member) in enumerate(members)
            if name.text.lower() == node.name.lower() and (not own or own_column(block, member) == own)
        ]
        if not found or (isinstance(node, exp.Column) and node.table and not own):
            hint = nearest(node.name, (name.text for name, _ in members))
            raise MistakeError(f"`*` has no column {node.name!r}. {hint}".strip(), node)
        return found

    for each in star.args.get("replace") or ():
        [at, *others] = places(each.args.get("alias") or each)
        if others or not isinstance(each, exp.Alias):
            raise MistakeError("REPLACE takes `expression AS name`, with the name of just one column.", each)
        items[at] = _Item(Name(each.alias), each.this)
    for each in star.args.get("rename") or ():
        for at in places(each.this):
            items[at] = items[at]._replace(name=Name(each.alias))
    left_out = {at for each in star.args.get("except_") or () for at in places(each)}
    return [each for at, each in enumerate(items) if at not in left_out]


def _add_unnest(block: Block, roots: Sequence[Syntax]) -> None:
    nodes = list(found_in(roots, lambda each: is_call_of(each, ["unnest"])))
    if len({signature(block, each) for each in nodes}) > 1:
        raise refused("more than one `unnest` in a SELECT", nodes[1], "Put them in FROM")
    if nodes and (call := call_of(nodes[0])):
        with located(nodes[0]):
            if len(call.arguments) != 1:
                raise MistakeError("`unnest` takes one list.")
            value = unnested(block, value_of(block, call.arguments[0])).value
        block.known |= dict.fromkeys(map(id, nodes), value)


def _order(block: Block, columns: Sequence[Column], clause: Syntax) -> Iterator[SortKey]:
    for each in clause.expressions:
        if isinstance(each.this, exp.Var) and each.name.upper() == "ALL":
            yield from (sort_key(block, each, column.value) for column in columns)
        else:
            yield sort_key(block, each, _sorted_value(block, columns, each.this))


def _sorted_value(block: Block, columns: Sequence[Column], node: Syntax) -> Value:
    """Here a name of the result comes before a column of the tables."""
    if (at := numbered_item(node, len(columns))) is not None:
        return columns[at].value
    if isinstance(node := bare(node), exp.Column) and not node.table:
        if alias := block.aliases.get(node.name.lower()):
            return block.known[id(alias)]
        if len(found := [each for each in columns if each.is_called(node.name)]) == 1:
            return found[0].value
    return value_of(block, node)


def _count(block: Block, clause: Syntax | None) -> int | None:
    if clause is None:
        return None
    with located(clause):
        if options := clause.args.get("limit_options"):
            check_parts(options, "rows")
        check_parts(clause, "expression", "count", "direction", "limit_options")
        node = (
            clause.args.get("count", exp.Literal.number(1))
            if isinstance(clause, exp.Fetch)
            else clause.expression
        )
        if node is not None and node.sql().upper() == "ALL":
            return None
        count = fixed(value_of(block, node or exp.Literal.number(1)), BIGINT)
        if count is not None and count < 0:
            raise MistakeError("LIMIT and OFFSET cannot be negative.")
        return count
