"""SQL over tables that are named by their place."""

import re
from collections.abc import Callable

import polars as pl
import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from dagster_lake.model.errors import InputError
from dagster_lake.table.api.table import Table

_PIN = re.compile(
    r"\s+(?:FOR\s+)?(?P<kind>VERSION|TIMESTAMP)\s+AS\s+OF\s+(?:TIMESTAMP\s+)?(?:'(?P<text>[^']*)'|(?P<number>-?\d+))",
    re.IGNORECASE,
)
_QUOTED_OR_PIN = re.compile(
    r"""('[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/)|\b(?:FOR\s+)?(VERSION|TIMESTAMP)\s+AS\s+OF\b""",
    re.IGNORECASE | re.DOTALL,
)


def query(text: str, opened: Callable[[str], Table]) -> pl.LazyFrame:
    """Only the tables' names are rewritten, so the rest is Polars' SQL as it was typed."""
    # Older sqlglot parses a pin only with its FOR.
    text = _QUOTED_OR_PIN.sub(lambda found: found[1] or f"FOR {found[2]} AS OF", text)
    tree, frames = _parsed(text), dict[str, pl.LazyFrame]()
    own = {each.alias for each in tree.find_all(exp.CTE)}
    named = [each for each in tree.find_all(exp.Table) if isinstance(each.this, exp.Identifier)]
    heads: dict[str, pl.LazyFrame] = {}
    for table in sorted(named, key=lambda each: each.this.meta["start"], reverse=True):
        if table.name in own:
            continue
        place, end = ".".join(part.name for part in table.parts), table.this.meta["end"] + 1
        if pin := _PIN.match(text, end):
            rows = opened(place).scan(**{pin["kind"].lower(): pin["text"] or pin["number"]})
        elif table.args.get("version"):
            raise InputError("Write a pin as VERSION AS OF 12, or TIMESTAMP AS OF '2025-01-31 09:00'.")
        else:
            rows = heads[place] = heads[place] if place in heads else opened(place).scan()
        frames[name := f"_lake_{len(frames)}"] = rows
        short = place.rstrip("/").rpartition("/")[2] if len(table.parts) == 1 else table.name
        alias = "" if table.alias else f" AS {exp.to_identifier(short, quoted=True).sql()}"
        text = f"{text[: table.parts[0].meta['start']]}{name}{alias}{text[pin.end() if pin else end :]}"
    return pl.SQLContext(frames).execute(text)


def _parsed(text: str) -> exp.Query:
    try:
        statements = [each for each in sqlglot.parse(text) if each]
    except SqlglotError as error:
        where = error.errors[0] if isinstance(error, ParseError) and error.errors else None
        cause = f"near {where['highlight']!r}, line {where['line']}" if where else error
        raise InputError(f"The query cannot be parsed ({cause}). Correct it.") from None
    if len(statements) != 1 or not isinstance(statements[0], exp.Query):
        raise InputError("`sql` only reads. Give it one SELECT.")
    return statements[0]
