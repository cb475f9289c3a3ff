"""Find the records of a JSON file: one on each line, the items of an array, or objects over many lines."""

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

import polars as pl

from dagster_lake.ingest import limits
from dagster_lake.ingest.parsed import LINE, name_key
from dagster_lake.ingest.settings import BadFileError
from dagster_lake.model.batching import batched_by_size

_CHUNK_BYTES = 4 * 2**20
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_SPREAD = re.compile(r'\s*(\[|\{\s*?\n|\{[^\n]*[,:{\[] *\n\s*")')
_BETWEEN, _GAP = re.compile(r"[\s,]*"), re.compile(r"[\s,:]*")

_Record = tuple[int, str]


def record_chunks(path: Path) -> Iterator[pl.DataFrame]:
    """With LINE and `text`. A record that is `null` is left out: a change log has one after each delete."""
    with path.open(encoding="utf-8", newline="\n") as file:
        is_spread = _SPREAD.match(file.read(2**16))
        file.seek(0)
        if is_spread:  # An array may be empty.
            yield pl.DataFrame(schema={LINE: pl.Int64, "text": pl.String})
        for records in _spread(file) if is_spread else _lines(file):
            records = records.with_columns(pl.col("text").str.strip_chars()).remove(pl.col("text") == "")
            if (long := records.filter(pl.col("text").str.len_bytes() > limits.LINE_BYTES)).height:
                raise _too_long(long[LINE][0])
            if records.height:
                yield records.remove(pl.col("text") == "null")


def _lines(file: TextIO) -> Iterator[pl.DataFrame]:
    first = 1
    while text := file.read(_CHUNK_BYTES):
        texts = (text + file.readline(limits.LINE_BYTES + 1)).removesuffix("\n").split("\n")
        yield pl.DataFrame({LINE: range(first, first := first + len(texts)), "text": texts})


def _spread(file: TextIO) -> Iterator[pl.DataFrame]:
    for records in batched_by_size(_items(file), lambda each: len(each[1]), _CHUNK_BYTES):
        rows = pl.DataFrame(records, [LINE, "text"], orient="row")
        yield rows.with_columns(pl.col("text").str.replace_all(r"\n\s*", " "))


def _items(file: TextIO) -> Iterator[_Record]:
    text, at, line, is_open = "", 0, 1, False
    more = partial(file.read, _CHUNK_BYTES)
    while True:
        start = _skipped(_BETWEEN, text, at)
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            if not (text := more()):
                break
            at = 0
        elif text[at] == "[]"[is_open]:
            at, is_open = at + 1, not is_open
        else:
            try:
                end = _DECODER.raw_decode(text, at)[1]
            except RecursionError:
                raise too_deep(line) from None
            except json.JSONDecodeError as error:
                if len(text) - at <= limits.LINE_BYTES and (rest := more()):
                    text, at = text[at:] + rest, 0
                    continue
                if error.pos > len(text) - 2**10 > at + limits.LINE_BYTES - 2**10 or (
                    len(text) - at > limits.LINE_BYTES and error.msg.startswith("Unterminated")
                ):
                    raise _too_long(line) from None
                raise BadFileError(
                    f"it is not JSON ({error.msg}). Correct it.", line + text.count("\n", at, error.pos)
                ) from None
            yield line, text[at:end]
            line, at = line + text.count("\n", at, end), end
    if is_open:
        raise BadFileError("its array is not closed, as if it were cut short. Send it again.", line)


def with_values_as_text(records: pl.Series, names: Collection[str]) -> pl.Series:
    """The objects and arrays under those keys become strings that spell them exactly."""
    keys = set(map(name_key, names))

    def quoted(record: str) -> str:
        parts, done, at = [], 0, _skipped(_GAP, record, 1)
        try:
            while record.startswith('"', at):
                key, at = _DECODER.raw_decode(record, at)
                end = _DECODER.raw_decode(record, at := _skipped(_GAP, record, at))[1]
                if record[at] in "[{" and name_key(key) in keys:
                    parts += [record[done:at], json.dumps(record[at:end], ensure_ascii=False)]
                    done = end
                at = _skipped(_GAP, record, end)
        except (ValueError, RecursionError):
            return record  # Parsing it tells what is wrong.
        return "".join([*parts, record[done:]])

    if not keys:
        return records
    nested = records.str.contains(r":\s*[\[{]").arg_true()
    return records.clone().scatter(nested, list(map(quoted, records[nested]))) if len(nested) else records


def too_deep(line: int) -> BadFileError:
    return BadFileError(f"it is nested more than {limits.DEPTH} deep. Flatten it.", line)


def _too_long(line: int) -> BadFileError:
    return BadFileError(f"a record is longer than its limit of {limits.LINE_BYTES:,} bytes. Split it.", line)


def _skipped(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
