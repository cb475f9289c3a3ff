"""Split JSON Lines into columns."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.ingest.parsed import LINE, Chunk, Chunks, Spelling, column_names
from dagster_lake.ingest.settings import BadFileError, ReadSettings
from dagster_lake.model.schema import columns

_CHUNK_BYTES = 16 * 2**20
_STRING = r'"((?:[^"\\]|\\.)*)"'
_TOKEN = rf"{_STRING}|(-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false)"
_WHAT_IS_WANTED = "Give each record a line of its own, as one JSON object."


def read_json_lines(path: Path, settings: ReadSettings, known: Collection[str]) -> Chunks:
    with path.open(encoding="utf-8", newline="\n") as file:
        first = 1
        while texts := file.readlines(_CHUNK_BYTES):
            lines = pl.DataFrame({"text": texts}).with_row_index(LINE, first).cast({LINE: pl.Int64})
            lines = lines.with_columns(pl.col("text").str.strip_chars()).remove(
                pl.col("text").is_in(["", "null"])
            )
            first += len(texts)
            if lines.height:
                yield _chunk(lines, known)


def _chunk(lines: pl.DataFrame, known: Collection[str]) -> Chunk:
    """Plain values are taken as they are spelled, since a parser would round a long number."""
    text = lines["text"]
    try:
        rows = _parsed(text.str.replace_all(_TOKEN, '"${1}${2}"'))
        strings = _parsed(text.str.replace_all(_TOKEN, '"${1}"'))  # Here a literal is an empty string.
        nested = [key for key, dtype in rows.schema.items() if dtype.is_nested()]
        values = _parsed(text).select(columns(nested)) if nested else pl.DataFrame()
    except PolarsError as error:
        _raise_fault(lines, str(error).partition("\n")[0])
    if not text.str.starts_with("{").all():
        _raise_fault(lines, "")
    for key in rows.columns:
        # Polars spells out an object that stands among strings, here with its numbers in quotes.
        if (
            key not in nested
            and ((own := strings.get_column(key)) != rows.get_column(key))
            .filter(own.cast(pl.String) != "")
            .any()
        ):
            _raise_fault(lines, f"objects and strings in {key!r}")
    for each in values:
        _check_not_rounded(lines, each, rows.get_column(each.name))
    names = dict(zip(rows.columns, column_names(rows.columns, known, lines[LINE][0]), strict=True))
    spellings: dict[str, Spelling] = {
        name: "quoted" if (strings.get_column(key).cast(pl.String) != "").any() else "literal"
        for key, name in names.items()
        if key not in nested
    }
    rows = rows.with_columns(values).rename(names).cast(dict.fromkeys(spellings, pl.String))
    return Chunk(rows.with_columns(lines[LINE]), spellings)


def _parsed(lines: pl.Series) -> pl.DataFrame:
    return pl.read_ndjson(lines.str.join("\n").item().encode(), infer_schema_length=None)


def _check_not_rounded(lines: pl.DataFrame, values: pl.Series, spelled: pl.Series) -> None:
    """A long whole number in a list or an object becomes a float if its neighbours are."""

    def long_numbers(each: pl.Series) -> pl.Series:
        text = each.to_frame("value").select(pl.struct("value").struct.json_encode()).to_series()
        return text.str.replace_all('"', "").str.extract_all(r"[\[,:]-?\d{16,}\b[^.]").list.len()

    if (lost := lines.filter(long_numbers(values) < long_numbers(spelled))).height:
        raise BadFileError(
            f"{values.name!r} holds a whole number too long to stand among fractions. Put it in quotes.",
            lost[LINE][0],
        )


def _raise_fault(lines: pl.DataFrame, cause: str) -> NoReturn:
    """Polars does not say which line it stumbled over."""
    for line, text in lines.iter_rows():
        try:
            record = json.loads(text, parse_constant=int)
        except (ValueError, RecursionError) as error:
            raise BadFileError(
                f"it is not JSON ({getattr(error, 'msg', text[:40])}). {_WHAT_IS_WANTED}", line
            ) from None
        if not isinstance(record, dict):
            raise BadFileError(f"it is not an object. {_WHAT_IS_WANTED}", line)
    raise BadFileError(f"a key holds values of kinds that no column can mix ({cause}). Give it one kind.")
