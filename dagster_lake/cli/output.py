"""Print rows as a table, CSV or JSON, and show the progress of long work."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import click
import polars as pl
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from dagster_lake.model.schema import column
from dagster_lake.storage.parallel import repeating
from dagster_lake.table.frames.display import as_json, spelled_time, texts, with_leaves, writable

OUTPUTS = ("table", "csv", "json", "spreadsheet")

_MOST_TABLE_ROWS = 1_000
_FORMULA = r"^(\s*[-=+@＝＋－＠]|[\t\r\n])"  # noqa: RUF001
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def show(rows: pl.DataFrame | pl.LazyFrame, output: str) -> None:
    rows = rows.lazy()
    if output == "table":
        _show_table(rows.head(_MOST_TABLE_ROWS + 1).collect())
        return
    stream = sys.stdout.buffer
    for text in _json(rows) if output == "json" else _csv(rows, is_for_spreadsheet=output == "spreadsheet"):
        stream.write((_for_terminal(text, output) if sys.stdout.isatty() else text).encode())
    stream.flush()


def _json(rows: pl.LazyFrame) -> Iterator[str]:
    first, others = _batches(with_leaves(rows, writable))
    yield first.write_json().removesuffix("]")
    yield from (f",{each.write_json()[1:-1]}" for each in others)
    yield "]\n"


def _csv(rows: pl.LazyFrame, *, is_for_spreadsheet: bool) -> Iterator[str]:
    schema = rows.collect_schema()
    times = {name: dtype for name, dtype in schema.items() if isinstance(dtype, pl.Datetime)}
    rows = rows.with_columns(_csv_time(column(name), dtype).alias(name) for name, dtype in times.items())
    rows = with_leaves(rows, writable).with_columns(
        as_json(name) for name, dtype in schema.items() if dtype.is_nested()
    )
    first, others = _batches(rows)
    if not is_for_spreadsheet:
        yield first.write_csv()
        yield from (each.write_csv(include_header=False) for each in others)
        return
    header = pl.DataFrame([schema.names()], orient="row")
    for at, each in enumerate(chain([header, first], others)):
        texts = each.with_columns(pl.col(pl.String).str.replace(_FORMULA, "'$0"))
        # Without the mark, Excel takes UTF-8 for a code page.
        yield "\ufeff" * (not at) + texts.write_csv(include_header=False, quote_style="non_numeric")


def _batches(rows: pl.LazyFrame) -> tuple[pl.DataFrame, Iterator[pl.DataFrame]]:
    """The first is read before any output, since a query may fail."""
    batches = filter(len, rows.collect_batches())
    return next(batches, rows.clear().collect()), batches


def _for_terminal(text: str, output: str) -> str:
    if output == "json":
        return _CONTROLS.sub(lambda found: "\n" if found[0] == "\n" else f"\\u{ord(found[0]):04x}", text)
    return "\n".join(map(printable, text.split("\n")))


def show_record(record: dict[str, object], output: str) -> None:
    if output == "json":
        click.echo(json.dumps(record, default=str))
    elif output != "table":
        values = {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()}
        show(pl.DataFrame([values]), output)
    else:
        table = Table(box=None, show_header=False, pad_edge=False)
        table.add_column(style="bold")
        table.add_column(overflow="fold")
        for name, value in record.items():
            table.add_row(name.replace("_", " "), _cell(value))
        _console().print(table)


def show_summary(record: dict[str, object], sample: pl.DataFrame, output: str) -> None:
    """CSV has room for only the record."""
    if output == "json":
        rows = with_leaves(sample.lazy(), writable).collect().write_json()
        click.echo(f'{json.dumps(record).removesuffix("}")}, "sample": {_for_terminal(rows, output)}}}')
        return
    show_record(record, output)
    if output == "table" and sample.height:
        click.echo()
        show(sample, output)


def printable(text: str) -> str:
    """A table's text must not steer the terminal."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


@contextmanager
def progress(work: str, total: int | None = None, done: Callable[[], int] = int) -> Iterator[None]:
    """On a terminal only, and on stderr, so that a pipe gets the result alone."""
    console = Console(stderr=True)
    if not console.is_terminal:  # Older Rich ends even a disabled bar with an empty line.
        yield
        return
    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(work, total=total)
        with repeating(lambda: bar.update(task, completed=min(done(), (total or 0) * 0.99)), 0.1):
            yield


def _show_table(rows: pl.DataFrame) -> None:
    table, shown = Table(box=None, pad_edge=False), rows.head(_MOST_TABLE_ROWS)
    for name, dtype in rows.schema.items():
        table.add_column(_cell(name), justify="right" if dtype.is_numeric() else "left", overflow="fold")
    cells = (each.to_list() if each.dtype == pl.List(pl.String) else texts(each) for each in shown)
    for row in zip(*cells, strict=True):
        table.add_row(*map(_cell, row))
    _console().print(table)
    if rows.height > _MOST_TABLE_ROWS:
        click.echo(f"Only the first {_MOST_TABLE_ROWS:,} rows are shown. Use --output csv for all.", err=True)


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 10_000)


def _cell(value: object) -> Text:
    if isinstance(value, dict):
        value = [f"{name}: {each}" for name, each in value.items()]
    lines = value if isinstance(value, list) else [] if value is None else [value]
    return Text("\n".join(printable(str(each)) for each in lines))


def _csv_time(value: pl.Expr, dtype: pl.Datetime) -> pl.Expr:
    digits = {"ms": 3, "us": 6, "ns": 9}[dtype.time_unit]
    return spelled_time(value, dtype, f"%FT%T%.{digits}f{'%z' if dtype.time_zone else ''}")
