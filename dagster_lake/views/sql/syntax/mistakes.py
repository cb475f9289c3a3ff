"""What is wrong with a query, and where."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from sqlglot import ErrorLevel, exp

from dagster_lake.model.errors import InputError

Syntax = Any
"""A node of sqlglot's tree. Its base class differs between releases."""

_SHOWN_CHARACTERS = 60


class MistakeError(InputError):
    def __init__(self, message: str, at: Syntax | int | None = None) -> None:
        super().__init__(message)
        self.offset = at if at is None or isinstance(at, int) else offset_of(at)


def offset_of(node: Syntax) -> int | None:
    """Only names and literals know their place, so it is that of the first one in the node, or around it."""
    while node is not None:
        if starts := [each.meta["start"] for each in node.walk() if "start" in each.meta]:
            return min(starts)
        node = node.parent
    return None


@contextmanager
def located(node: Syntax) -> Iterator[None]:
    try:
        yield
    except MistakeError as mistake:
        mistake.offset = offset_of(node) if mistake.offset is None else mistake.offset
        raise


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def quoted(node: Syntax) -> str:
    if isinstance(node, exp.Func) and not isinstance(node, exp.Anonymous | exp.Binary):
        return f"`{node.sql_name().lower()}`"  # It would be printed as another function.
    text = node.sql("duckdb", comments=False, unsupported_level=ErrorLevel.IGNORE).strip()
    return f"`{text[:_SHOWN_CHARACTERS]}{'…' * (len(text) > _SHOWN_CHARACTERS)}`"


def refused(what: str, at: Syntax | int | None = None, way_out: str = "") -> MistakeError:
    way_out = way_out or "Write it another way, or compute it in a `lake_view`"
    return MistakeError(f"{what} is not supported in a SQL view. {way_out}.", at)


def check_parts(node: Syntax, *known: str) -> None:
    """So that no clause that the parser knows, and we do not, is passed over."""
    for name, part in node.args.items():
        if name not in known and part not in (None, False, []):
            first = part[0] if isinstance(part, list) else part
            is_node = hasattr(first, "sql")
            raise refused(quoted(first if is_node else node), first if is_node else node)


def nearest(name: str, known: Iterable[str], likeness: float = 0.4) -> str:
    names = {each.lower(): each for each in known}
    close = get_close_matches(name.lower(), names, 1, likeness)
    return f"Did you mean {names[close[0]]!r}?" if close else ""
