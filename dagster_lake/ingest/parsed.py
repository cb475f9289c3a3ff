"""What each reader of a kind of file gives."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import polars as pl

from dagster_lake.ingest.settings import BadFileError

LINE = "_lake_line"
"""Where a row starts in its file."""


_UNITS = "$€£¥%#"
"""They tell columns apart."""

Spelling = Literal["standard", "continental", "local", "literal", "quoted"]
"""CSV with commas, whose points are decimal; with semicolons; other CSV; JSON's literals; and its strings."""


class Chunk(NamedTuple):
    rows: pl.DataFrame
    """With LINE. Values that a text file spells are still text."""
    spellings: Mapping[str, Spelling]
    """Of those columns."""
    dialect: str = ""
    """In words."""


Chunks = Iterator[Chunk]


def name_key(name: str) -> str:
    """The same for "Order ID", "order_id" and "orderId"."""
    return re.sub(f"[^\\w{_UNITS}]+|_", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def column_names(headings: Iterable[str], known: Iterable[str], line: int | None) -> list[str]:
    """Those that the table has, and for the rest their words in lower case."""
    headings, known, seen = list(headings), list(known), dict[str, str]()
    by_key = {name_key(name): name for name in known} | {_words(name): name for name in known}
    for heading in headings:
        words = _words(heading)
        name = heading if heading in known else by_key.get(words) or by_key.get(name_key(heading), words)
        if heading not in known and heading != heading.strip("_") and heading.strip("_") in headings:
            name = heading.lower()  # As `_id` beside `id`.
        if name in seen or not name:
            cause = f"{seen[name]!r} and {heading!r} are one name" if name else "a column has no name"
            raise BadFileError(f"{cause}. Rename it in the file.", line)
        seen[name] = heading
    return list(seen)


def _words(heading: str) -> str:
    """Marks, such as the vowel signs of Indic scripts, belong to their words."""
    text = unicodedata.normalize("NFKC", heading).lower().strip()
    marks = "".join(each for each in text if unicodedata.category(each) in ("Mn", "Mc"))
    return re.sub(f"[^\\w{_UNITS}{marks}]+", "_", text).strip("_") or heading.strip()
