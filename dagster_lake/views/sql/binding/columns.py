"""What a name in an expression stands for, and whether two expressions are the same."""

from collections.abc import Callable, Sequence
from functools import reduce

from sqlglot import exp

from dagster_lake.views.sql.binding.block import Block
from dagster_lake.views.sql.binding.scope import Column
from dagster_lake.views.sql.scalars.nested import field_of
from dagster_lake.views.sql.scalars.units import MONTHS_IN, TICKS_IN
from dagster_lake.views.sql.scalars.values import Value
from dagster_lake.views.sql.syntax.calls import QUERIES
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, located, nearest

_COLUMN = "lake_column"
_MOST_LISTED = 12


def reference_to(column: Column, place: Syntax) -> Syntax:
    """A node that stands for just this column."""
    node = exp.column(column.name.text)
    node.meta[_COLUMN], node.parent = column, place
    return node


def own_column(block: Block, node: Syntax) -> tuple[Column, Sequence[str]] | None:
    if _COLUMN in node.meta:
        return node.meta[_COLUMN], ()
    with located(node):
        return block.scope.find([each.name for each in node.parts])


def resolved(start: Block, node: Syntax, bind: Callable[[Block, Syntax], Value]) -> Value:
    """A column of its own tables comes first, then an alias, and then the same of the outer query."""
    if isinstance(node.this, exp.Star):
        raise MistakeError("`*` cannot stand in an expression. Name a column.")
    name, *fields = (each.name for each in node.parts)
    for block in _outwards(start):
        if found := own_column(block, node):
            value = found[0].value if block.keys is None else block.keys.get(_number(block, found[0].hidden))
            if value is not None:
                return reduce(field_of, found[1], value)
        is_alias = name.lower() in block.aliases.keys() - block.expanding and _COLUMN not in node.meta
        if is_alias and not (fields and any(each.scope.of_table([name]) for each in _outwards(block))):
            return reduce(field_of, fields, _aliased(block, name.lower(), bind))
        if found:
            raise MistakeError(
                f"the column {found[0].name.text!r} is not in GROUP BY. Add it there, or aggregate it."
            )
    mistake = _unknown(start, [name, *fields])
    is_text = not fields and (node.this.quoted or name.lower() in (*MONTHS_IN, *TICKS_IN))
    raise MistakeError(f"{mistake.message} A text goes in single quotes.") if is_text else mistake


def _aliased(block: Block, name: str, bind: Callable[[Block, Syntax], Value]) -> Value:
    node = block.aliases[name]
    if id(node) not in block.known:
        block.expanding.add(name)
        with block.guarded(None):
            block.known[id(node)] = bind(block, node)
        block.expanding.remove(name)
    return block.known[id(node)]


def _outwards(start: Block) -> list[Block]:
    return [start, *(_outwards(start.outer) if start.outer else ())]


def _unknown(start: Block, parts: Sequence[str]) -> MistakeError:
    blocks = _outwards(start)
    tables = [own for block in blocks for own in block.scope.of_table(parts[:-1])]
    if not tables:
        known = [name[-1] for block in blocks for name, _ in block.scope.tables if name]
        return MistakeError(
            f"no table here is called {'.'.join(parts[:-1])!r}. {nearest(parts[-2], known)}".strip()
        )
    names = [each.name.text for own in tables for each in own if not each.name.is_made_up]
    names += sorted(start.aliases.keys() - start.expanding) if len(parts) == 1 else []
    listed = (
        f"There are {', '.join(names[:_MOST_LISTED])}{', …' * (len(names) > _MOST_LISTED)}." if names else ""
    )
    return MistakeError(
        f"there is no column {'.'.join(parts)!r}. {nearest(parts[-1], names) or listed}".strip()
    )


def signature(block: Block, root: Syntax) -> int:
    """Equal for expressions that differ only in brackets, in case, or in how they name a column."""
    known = block.signatures
    nodes = list(root.dfs(prune=lambda each: id(each) in known or isinstance(each, (exp.Column, *QUERIES))))
    for node in reversed(nodes):
        if id(node) not in known:
            known[id(node)] = (
                known[id(node.this)]
                if isinstance(node, exp.Paren)
                else _number(block, _spelling(block, node))
            )
    return known[id(root)]


def _spelling(block: Block, node: Syntax) -> object:
    if isinstance(node, exp.Column) and (found := own_column(block, node)):
        return (found[0].hidden, *(each.lower() for each in found[1])) if found[1] else found[0].hidden
    if isinstance(node, (exp.Column, *QUERIES)):
        return "text", node.sql("duckdb", comments=False, normalize=True)

    def spelled(part: object) -> object:
        if isinstance(part, list):
            return tuple(map(spelled, part))
        if hasattr(part, "args"):
            return block.signatures[id(part)]
        return part if node.key.endswith(("literal", "string")) else str(part).lower()

    return node.key, frozenset(
        (name, spelled(part)) for name, part in node.args.items() if part and name != "quoted"
    )


def _number(block: Block, spelling: object) -> int:
    return block.spellings.setdefault(spelling, len(block.spellings))
