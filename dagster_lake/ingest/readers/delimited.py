"""Find the layout of a CSV file: its separator and its header."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import TextIO

from clevercsv import Detector

from dagster_lake.ingest import limits
from dagster_lake.ingest.parsed import Chunks, Spelling, column_names, name_key
from dagster_lake.ingest.readers.cells import TOO_LONG, body_chunks, ragged_rows
from dagster_lake.ingest.settings import BadFileError, ReadSettings

UNNAMED = "column_"
"""With its number, the name of a column that has no heading."""

_DELIMITERS = [",", ";", "\t", "|"]
_SAMPLE_LINES, _MOST_NOTES = 60, 12
_VALUE = re.compile(r"[-+]?\d[\d .,:/+-]*(T[\d:.+-]+Z?)?")
_COMMENT = re.compile(r"#([ #]|[^,;\t|]*$)")
_SPELLINGS: dict[str, Spelling] = {",": "standard", ";": "continental"}

_Row = tuple[int, list[str]]


def read_delimited(
    path: Path, settings: ReadSettings, known: Collection[str], *, is_sheet: bool = False
) -> Chunks:
    with path.open(encoding="utf-8", newline="\n") as file:
        lines = list(islice(_limited(file), (settings.header_line or 0) + _SAMPLE_LINES))
    if not lines:
        return
    start = (settings.header_line or 1) - 1
    if said := re.fullmatch(r'"?sep=(.)"?\n', lines[0], re.IGNORECASE):
        start = max(start, 1)
    start += 0 if settings.header_line else _comment_count(lines[start:], known, start)
    delimiter = settings.delimiter or (said[1] if said else _delimiter_of("".join(lines[start:])))
    is_header = settings.header_line or name_key(lines[min(start, len(lines) - 1)]) in map(name_key, known)
    if is_header and not settings.delimiter and delimiter == "," not in "".join(lines[start : start + 1]):
        delimiter = ";"  # It has one column, and the commas are its values' own.
    sample = list(_rows("".join(lines[start:]), delimiter, start))
    if not sample:
        return
    at = 0 if settings.header_line else _header_at(sample, known)
    (line, headings), below = sample[at], sample[at + 1 :]
    named = max(number for number, each in enumerate(headings, 1) if each.strip())
    width = max(named, _usual_width(below) if below else 0)
    if width > len(headings) + 1 or any(any(map(str.strip, cells[len(headings) :])) for _, cells in below):
        width = len(headings)  # Not a separator at the end of each row, so the longer rows are wrong.
    if width > limits.COLUMNS:
        raise BadFileError(f"it has {width:,} columns, and may have {limits.COLUMNS:,}. Split it.", line)
    headings = [*headings, ""][:width]
    names = column_names(
        (each.strip() or f"{UNNAMED}{number}" for number, each in enumerate(headings, 1)), known, line
    )
    header_end = line + sum(each.count("\n") for each in headings)
    spelling = _SPELLINGS.get(delimiter, "local") if names[1:] or is_sheet else "local"
    yield from body_chunks(path, delimiter, header_end, names, spelling)


def _limited(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, limits.LINE_BYTES + 1), ""), 1):
        if len(line) > limits.LINE_BYTES:
            raise BadFileError(TOO_LONG, number)
        yield line


def _comment_count(lines: Sequence[str], known: Collection[str], skipped: int) -> int:
    """A header can start with # too, as in "#order" or "# of items", and so can a row."""
    count = len(list(takewhile(_COMMENT.match, lines)))
    if not 0 < count < len(lines):
        return 0
    cells = [
        [each.strip() for each in re.split(r"[,;\t|]", re.sub('"[^"]*"', "text", line))]
        for line in [*lines, ""][: count + 2]
    ]
    for at in range(count + 1):
        if {*map(name_key, cells[at])} <= {*map(name_key, known)}:
            return at
    last, first, second = cells[-3:]
    if any(map(_VALUE.fullmatch, first)):
        return count - 1
    if len(first) != len(last):
        return count
    if count == 1 and not any(map(_VALUE.fullmatch, second)):
        return 0
    raise BadFileError(
        "it is unclear whether this is a comment or the header. Set `header_line`.", skipped + count
    )


def _delimiter_of(sample: str) -> str:
    if len(present := [each for each in _DELIMITERS if each in sample]) < 2:
        return next(iter(present), ",")
    dialect = Detector().detect(sample[: 2**14].replace("\0", ""), delimiters=present)
    if dialect is None:
        raise BadFileError(f"its separator could be any of {present}. Name the `delimiter`.")
    return dialect.delimiter or ","


def _rows(text: str, delimiter: str, skipped: int) -> Iterator[_Row]:
    """Of the first lines, in which titles make rows ragged. Those that are not empty, each with its line."""
    line = skipped + 1
    for cells in ragged_rows(text, delimiter):
        yield from [(line, cells)] if any(map(str.strip, cells)) else []
        line += 1 + sum(each.count("\n") for each in cells)


def _usual_width(rows: Sequence[_Row]) -> int:
    return max(Counter(len(cells) for _, cells in rows).items(), key=lambda each: each[::-1])[0]


def _header_at(sample: Sequence[_Row], known: Collection[str]) -> int:
    keys, filled = set(map(name_key, known)), [[c.strip() for c in cells if c.strip()] for _, cells in sample]
    matches = [len(keys.intersection(map(name_key, cells))) for cells in filled]
    at = matches.index(max(matches))
    if 2 * matches[at] > len(filled[at]):
        return at
    # Titles and notes fill few cells. An index column's heading is often empty.
    most = max(map(len, filled))
    at = next(at for at, cells in enumerate(filled) if 2 * len(cells) > most and len(cells) + 1 >= most)
    has_values = [any(map(_VALUE.fullmatch, cells)) for cells in filled] + [False]
    is_apart = [at > 0 and line > sample[at - 1][0] + 1 for at, (line, _) in enumerate(sample)]
    is_clear = (
        not has_values[at]
        and all(2 * len(cells) <= most or len(cells) <= 2 < most for cells in filled[:at])
        and (at == 0 or is_apart[at] or has_values[at + 1])
        # Notes as wide as the table look like one, until an empty row and another header follow.
        and not any(
            is_apart[later] and not has_values[later] and (later == at + 1 or has_values[later + 1])
            for later in range(at + 1, min(len(sample), _MOST_NOTES))
        )
    )
    if not is_clear:
        raise BadFileError(
            f"it is unclear whether {filled[at][:4]} starts the header. Give the file one that names each "
            "column, or set `header_line`.",
            sample[at][0],
        )
    return at
