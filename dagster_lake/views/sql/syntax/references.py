"""The tables that a query names."""

import re
from collections.abc import Iterator

from sqlglot import exp

from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, check_parts, quoted, refused

TableName = tuple[str, ...]

GENERATORS = ("range", "generate_series")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_ONLY_ASSETS = "A view reads only assets: bring files in with `build_ingest_asset`, and name that asset"


def table_name(table: Syntax) -> TableName:
    """A part that is not in quotes counts in lower case."""
    return tuple(part.name if part.quoted else part.name.lower() for part in table.parts)


def definition_of(table: Syntax) -> Syntax | None:
    """The part of a WITH clause that the name stands for."""
    if len(table.parts) > 1:
        return None
    name, inner, node = table.name.lower(), table, table.parent
    while node is not None:
        if isinstance(node, exp.With):
            if node.args.get("recursive") and inner.alias.lower() == name:
                raise refused("a recursive WITH", table, "Use `range` for a series, or a `lake_view`")
            visible = node.expressions[: inner.index]
        else:
            own = node.args.get("with_")
            visible = own.expressions if own and own is not inner else []
        if found := [each for each in visible if each.alias.lower() == name]:
            return found[0]
        inner, node = node, node.parent
    return None


def named_tables(tree: Syntax) -> Iterator[Syntax]:
    """In the order of the text, with the uses of WITH clauses. Any other source of rows is refused."""
    found = []
    for table in tree.find_all(exp.Table):
        if isinstance(table.this, exp.Anonymous) and table.this.name.lower() in GENERATORS:
            check_parts(table, "this", "alias", "joins")
            continue
        if not all(isinstance(part, exp.Identifier) for part in table.parts):
            raise refused(quoted(table.this), table, _ONLY_ASSETS)
        check_parts(table, "this", "db", "catalog", "alias", "joins")
        if not definition_of(table) and not all(_NAME.fullmatch(part.name) for part in table.parts):
            raise MistakeError(f"{'.'.join(table_name(table))!r} is not an asset key. {_ONLY_ASSETS}.", table)
        found.append(table)
    return iter(sorted(found, key=lambda each: each.parts[0].meta.get("start", 0)))
