"""The columns of tables that each column of a query comes from, as far as the text alone tells.

It does not tell which of several tables has a column that is not qualified, or what `*` stands for.
"""

from dataclasses import dataclass, field

from sqlglot import exp

from dagster_lake.views.sql.syntax.calls import found_in
from dagster_lake.views.sql.syntax.mistakes import Syntax
from dagster_lake.views.sql.syntax.naming import Name, name_of, told_apart
from dagster_lake.views.sql.syntax.references import TableName, definition_of, table_name

Origins = set[tuple[TableName, str]]


@dataclass
class _Known:
    columns: list[tuple[Name, Origins]] = field(default_factory=list)
    tables: list[set[TableName]] = field(default_factory=list)
    """Those whose other columns it has too. An empty set stands for a source that is not known."""

    def named(self, name: str) -> Origins | None:
        return next((origins for own, origins in self.columns if own.text.lower() == name.lower()), None)


def column_origins(tree: Syntax) -> dict[str, Origins]:
    columns = _Tracing().query(tree).columns
    names = told_apart([name for name, _ in columns])
    return {name.text: origins for name, (_, origins) in zip(names, columns, strict=True) if origins}


class _Tracing:
    def __init__(self) -> None:
        self._definitions: dict[int, _Known] = {}

    def query(self, node: Syntax) -> _Known:
        for each in node.args["with_"].expressions if node.args.get("with_") else ():
            self._definitions[id(each)] = _renamed(self.query(each.this), each)
        if isinstance(node, exp.Subquery):
            return self.query(node.this)
        if isinstance(node, exp.SetOperation):
            return self._combined(node)
        return self._selected(node) if isinstance(node, exp.Select) else _Known()

    def _combined(self, node: Syntax) -> _Known:
        steps = [node]
        while isinstance(steps[-1].this, exp.SetOperation):
            steps.append(steps[-1].this)
        left = self.query(steps[-1].this)
        for step in filter(lambda each: isinstance(each, exp.Union), reversed(steps)):
            right = self.query(step.expression)
            if step.args.get("by_name"):
                more = [right.named(name.text) or set() for name, _ in left.columns]
            elif left.tables or right.tables or len(left.columns) != len(right.columns):
                return _Known()
            else:
                more = [origins for _, origins in right.columns]
            left = _Known(
                [(name, own | other) for (name, own), other in zip(left.columns, more, strict=True)]
            )
        return left

    def _selected(self, node: Syntax) -> _Known:
        clauses = [*filter(None, [node.args.get("from_")]), *(node.args.get("joins") or ())]
        for clause in clauses:  # If FROM comes first, its joins are part of its table.
            clauses += clause.this.args.get("joins") or ()
        sources = [(each.this.alias_or_name.lower(), self._source(each.this)) for each in clauses]
        result = _Known()
        for item in node.expressions:
            if not isinstance(star := item.this if isinstance(item, exp.Column) else item, exp.Star):
                result.columns.append((name_of(item), self._origins(item, sources, result)))
            elif not any(star.args.values()):
                for _, each in (own for own in sources if item.text("table").lower() in ("", own[0])):
                    result.columns += each.columns
                    result.tables += each.tables
        return result

    def _source(self, node: Syntax) -> _Known:
        if not isinstance(node, exp.Table) or not isinstance(node.this, exp.Identifier):
            known = self.query(node) if isinstance(node, exp.Subquery) else _Known()
            return _renamed(known if known.columns or known.tables else _Known(tables=[set()]), node)
        definition = definition_of(node)
        return _renamed(
            self._definitions[id(definition)] if definition else _Known(tables=[{table_name(node)}]), node
        )

    def _origins(self, item: Syntax, sources: list[tuple[str, _Known]], earlier: _Known) -> Origins:
        found: Origins = set()
        for column in found_in([item], lambda each: isinstance(each, exp.Column)):
            own = [each for name, each in sources if column.table.lower() in ("", name)]
            named = (each.named(column.name) for each in [*own, *[earlier] * (not column.table)])
            tables = [table for each in own for table in each.tables]
            if (origins := next((each for each in named if each is not None), None)) is not None:
                found |= origins
            elif len(tables) == 1:
                found |= {(table, column.name) for table in tables[0]}
        return found


def _renamed(known: _Known, node: Syntax) -> _Known:
    if not (names := node.alias_column_names):
        return known
    if known.tables or len(names) > len(known.columns):
        return _Known(tables=[set()])
    given = [(Name(name), origins) for name, (_, origins) in zip(names, known.columns, strict=False)]
    return _Known([*given, *known.columns[len(names) :]])
