"""Split JSON records into columns."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

import polars as pl
from polars.exceptions import PanicException, PolarsError

from dagster_lake.ingest import limits
from dagster_lake.ingest.parsed import LINE, Chunk, Chunks, Spelling, column_names
from dagster_lake.ingest.readers.json_records import record_chunks, too_deep, with_values_as_text
from dagster_lake.ingest.settings import BadFileError, ReadSettings
from dagster_lake.model.schema import columns

_CHUNK_VALUES = 4_000_000
_STRING = r'"((?:[^"\\]|\\.)*)"'
_CONSTANT = "NaN|-?Infinity"
_TOKEN = rf"{_STRING}|(-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|{_CONSTANT})"
_WHOLE_ESCAPE = r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\[^u]"
_WHAT_IS_WANTED = "Give it one JSON object on each line, or an array of objects."


def read_json_lines(path: Path, settings: ReadSettings, known: Collection[str]) -> Chunks:
    texts = [name for name, dtype in settings.schema_overrides.items() if dtype in (pl.String, str)]
    for records in record_chunks(path):
        if records.is_empty():
            yield Chunk(records.select(LINE), {})
            continue
        records = records.with_columns(with_values_as_text(records["text"], texts))
        keys = _key_count(records)
        # Each row has room for every key.
        yield from (_chunk(each, known) for each in records.iter_slices(_CHUNK_VALUES // (keys or 1)))


def _key_count(lines: pl.DataFrame) -> int:
    """Checks the limits, beyond which the parser would run out of stack or memory."""
    text = lines["text"]
    outline = text.str.replace_all(_STRING, "").str.replace_all(r"[^\[\]{}]", "")
    deep = lines.with_columns(outline=outline).filter(pl.col("outline").str.len_bytes() > limits.DEPTH)
    if deep.height:
        steps = pl.element().is_in(["[", "{"]).cast(pl.Int32) * 2 - 1
        depth = pl.col("outline").str.split("").list.eval(steps.cum_sum()).list.max()
        if (deep := deep.filter(depth > limits.DEPTH)).height:
            raise too_deep(deep[LINE][0])
    if (
        halves := lines.filter(text.str.replace_all(_WHOLE_ESCAPE, "").str.contains(r"\\u[dD][89a-fA-F]"))
    ).height:
        raise BadFileError(
            "it has half of a character, as where an emoji was cut. Remove it.", halves[LINE][0]
        )
    keys = text.str.extract_all(rf"{_STRING}\s*:?").explode(empty_as_null=False)
    if (count := keys.filter(keys.str.ends_with(":")).n_unique()) > limits.COLUMNS:
        raise BadFileError(
            f"it has {count:,} different keys, and may have {limits.COLUMNS:,}. If objects are keyed by ids, "
            "keep their column as text: declare it as pl.String in `schema_overrides`."
        )
    return count


def _chunk(lines: pl.DataFrame, known: Collection[str]) -> Chunk:
    """Plain values are taken as they are spelled, since a parser would round a long number."""
    text = lines["text"]
    try:
        rows = _parsed(text.str.replace_all(_TOKEN, '"${1}${2}"'))
        strings = _parsed(text.str.replace_all(_TOKEN, '"${1}"'))  # Here a literal is an empty string.
        nested = [key for key, dtype in rows.schema.items() if dtype.is_nested()]
        values = _nested_values(lines, nested) if nested else pl.DataFrame()
    except (PolarsError, PanicException) as error:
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


def _nested_values(lines: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    if not (text := lines["text"]).str.contains(_CONSTANT).any():
        return _parsed(text).select(columns(keys))
    marked = text.str.replace_all(f"({_STRING})|{_CONSTANT}", "${1}\0").str.replace_all(
        '"\0', '"', literal=True
    )
    values, other = (
        _parsed(marked.str.replace_all("\0", each)).select(columns(keys)) for each in ("null", "0")
    )
    if not values.equals(other):
        raise BadFileError("an object or a list has NaN or Infinity. Write null, or keep its column as text.")
    return values


def _parsed(lines: pl.Series) -> pl.DataFrame:
    return pl.read_ndjson(lines.str.join("\n").item().encode(), infer_schema_length=None)


def _check_not_rounded(lines: pl.DataFrame, values: pl.Series, spelled: pl.Series) -> None:
    """A long whole number in a list or an object becomes a float if its neighbours are."""

    def long_numbers(each: pl.Series) -> pl.Series:
        text = each.to_frame("value").select(pl.struct("value").struct.json_encode()).to_series()
        return text.str.replace_all('"', "").str.extract_all(r"[\[,:]-?\d{16,}\b[^.]").list.len()

    if "Int128" in repr(values.dtype):
        raise BadFileError(
            f"{values.name!r} holds a number of over 63 bits. Put it in quotes, or keep the column as text."
        )
    if (lost := lines.filter(long_numbers(values) < long_numbers(spelled))).height:
        raise BadFileError(
            f"{values.name!r} holds a whole number too long to stand among fractions. Put it in quotes.",
            lost[LINE][0],
        )


def _raise_fault(lines: pl.DataFrame, cause: str) -> NoReturn:
    """Polars does not say which line it stumbled over."""
    for line, text in lines.iter_rows():
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise BadFileError(
                f"it is not JSON ({getattr(error, 'msg', text[:40])}). {_WHAT_IS_WANTED}", line
            ) from None
        if not isinstance(record, dict):
            raise BadFileError(f"it is not an object. {_WHAT_IS_WANTED}", line)
    raise BadFileError(f"a key holds values of kinds that no column can mix ({cause}). Give it one kind.")
