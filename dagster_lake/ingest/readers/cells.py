"""Split CSV into cells with Arrow's parser, which refuses a row of another width."""

import mmap
import re
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv

from dagster_lake.ingest import limits
from dagster_lake.ingest.parsed import LINE, Chunk, Chunks, Spelling, name_key
from dagster_lake.ingest.readers.quoting import with_plain_quotes
from dagster_lake.ingest.readers.totals import check_no_total
from dagster_lake.ingest.settings import BadFileError
from dagster_lake.model.schema import column

TOO_LONG = f"a row is longer than its limit of {limits.LINE_BYTES:,} bytes. Shorten it."


def _batches(
    file: pa.NativeFile,
    block_bytes: int,
    delimiter: str,
    names: Sequence[str],
    on_ragged: Callable[[csv.InvalidRow], str],
    skipped: int = 0,
) -> csv.CSVStreamingReader:
    return csv.open_csv(
        file,
        # With threads, it does not number the rows.
        csv.ReadOptions(use_threads=False, block_size=block_bytes, skip_rows=skipped, column_names=names),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
    )


def ragged_rows(text: str, delimiter: str) -> list[list[str]]:
    """Of a few lines that may differ in width. One reading tells the widths, and the next has them evened."""

    def read(text: str, width: int, on_ragged: Callable[[csv.InvalidRow], str]) -> pl.DataFrame:
        file, names = pa.BufferReader(content := text.encode()), list(map(str, range(width)))
        return pl.DataFrame(_batches(file, len(content), delimiter, names, on_ragged).read_all())

    def note(row: csv.InvalidRow) -> str:
        wide.append(row)
        return "skip"

    wide: list[csv.InvalidRow] = []
    if not text:
        return []
    if delimiter != " ":  # Arrow takes a quote for text unless it starts the cell.
        text = re.sub(f'(?m)(^|{re.escape(delimiter)}) +"', r'\1"', text)
    rows = [[cell] for cell in read(text, 1, note).to_series()]
    if wide:
        most = min(max(each.actual_columns for each in wide), limits.COLUMNS + 1)
        if too_wide := [each for each in wide if each.actual_columns > most]:
            raise BadFileError(
                f"it has {too_wide[0].actual_columns:,} columns, and may have {limits.COLUMNS:,}. Split it."
            )
        even = "".join(f"{each.text}{delimiter * (most - each.actual_columns)}\n" for each in wide)
        # The last row may end within a quote, and is then left out.
        for each, cells in zip(wide, read(even, most, lambda _: "skip").rows(), strict=False):
            rows.insert(each.number - 1, list(cells[: each.actual_columns]))
    return rows


def body_chunks(path: Path, delimiter: str, skipped: int, names: list[str], spelling: Spelling) -> Chunks:
    """The rows below the first lines. Empty ones are passed over."""
    blank: list[int] = []
    """For each empty row with too few or too many cells, how many rows were kept above it."""
    ragged: list[csv.InvalidRow] = []

    def on_ragged(row: csv.InvalidRow) -> str:
        if row.text.replace(delimiter, "").replace('""', "").strip():
            ragged.append(row)
            return "error"
        blank.append(row.number - skipped - 1 - len(blank))
        return "skip"

    spellings, count, breaks = dict.fromkeys(names, spelling), 0, 0
    last = pl.DataFrame(schema={**dict.fromkeys(names, pl.String), LINE: pl.Int64})
    with path.open("rb") as file:
        start = sum(map(len, islice(file, skipped)))
    path, quotes = with_plain_quotes(path, delimiter, start)
    dialect = (
        f"delimiter {delimiter!r}, header on line {skipped}{', backslashes' * (quotes == 'backslashes')}"
    )
    yield Chunk(last, spellings, dialect)
    if start == (size := path.stat().st_size):
        return
    try:
        with pa.OSFile(str(path)) as file:
            for batch in _batches(file, min(limits.LINE_BYTES, size), delimiter, names, on_ragged, skipped):
                kept = np.arange(count, count := count + batch.num_rows)
                lines = kept + np.searchsorted(blank, kept, "right") + skipped + breaks + 1
                if quotes != "none":
                    inner = _line_breaks(batch)
                    lines, breaks = lines + inner.cumsum() - inner, breaks + int(inner.sum())
                rows = _trimmed(batch).hstack([pl.Series(LINE, lines, pl.Int64)])
                if all(rows[name].has_nulls() for name in names):
                    rows = rows.remove(pl.all_horizontal(pl.exclude(LINE).is_null()))
                _check_no_header(rows, names)
                if rows.height:
                    check_no_total(last, is_last=False)
                    last = rows
                yield Chunk(rows, spellings)
    except pa.ArrowInvalid as error:
        if ragged:
            raise _ragged(path, start, delimiter, ragged[0]) from error
        cause = f"it cannot be read as CSV ({str(error)[:200]}). Correct it."
        raise BadFileError(TOO_LONG if "straddl" in str(error) else cause) from error
    check_no_total(last, is_last=True)


def _bytes_of(cells: pa.Array) -> np.ndarray:
    return np.frombuffer(cells.buffers()[2] or b"", np.uint8)


def _line_breaks(batch: pa.RecordBatch) -> np.ndarray:
    """Within each row."""
    counts = np.zeros(batch.num_rows, np.int64)
    for cells in batch.columns:
        if (_bytes_of(cells) == ord("\n")).any():
            counts += pl.Series(cells).str.count_matches("\n", literal=True).to_numpy()
    return counts


def _trimmed(batch: pa.RecordBatch) -> pl.DataFrame:
    """Cells without the spaces around them, and null if empty."""
    return pl.DataFrame(batch).select(pl.all().str.strip_chars().replace("", None))


def _ragged(path: Path, start: int, delimiter: str, row: csv.InvalidRow) -> BadFileError:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        line = text[: text.find(f"\n{row.text}\n".encode(), start - 1) + 1].count(b"\n") + 1
    return BadFileError(
        f"the row has {row.actual_columns} cells between {delimiter!r}, and should have "
        f"{row.expected_columns}. Correct it, or set `delimiter` or `header_line`.",
        line,
    )


def _check_no_header(rows: pl.DataFrame, names: Sequence[str]) -> None:
    """As where files were joined."""
    if not names[1:]:
        return
    for name in names:
        spelled = r"[\W_]*".join(["(?i)^", *(f"\\x{{{ord(each):x}}}" for each in name_key(name)), "$"])
        if (rows := rows.filter(column(name).str.contains(spelled))).is_empty():
            return
    raise BadFileError("the header comes again. Remove it.", rows[LINE][0])
