"""An append that takes any columns, for a table that nobody declares and that must never refuse a row."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.errors import InputError, UnsupportedError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import plain
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.table.frames.display import as_json, with_leaves, writable
from dagster_lake.table.frames.source import Rows, are_whole, table_schema
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.schema_merge import SchemaMode, fit_schema
from dagster_lake.table.metadata.spec import TableSpec, check_metadata
from dagster_lake.table.scan.reader import Selection, read_selections
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.constraints import completed, typed
from dagster_lake.table.write.append import clear


class LenientAppend(Write):
    """A column gets a type that holds its old and its new values, which is text if no other does.

    If the format cannot make that change in place, the stored rows are written again.
    """

    def __init__(self, handle: TableHandle, rows: pl.DataFrame) -> None:
        self._handle, self._given = handle, rows

    def prepare(self, base: TableState | None) -> None:
        self._schema, self._rows = _fit(self._handle, base, self._given)
        self.replaces_rows = base is not None and not (
            _is_grown(base.metadata.schema, self._schema)
            and _is_taken(self._handle, base, self._schema, keeps_files=True)
        )

    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        mode: SchemaMode = "overwrite" if self.replaces_rows else "merge"
        return replace(existing, schema=fit_schema(existing.schema, self._schema, mode))

    def initial_metadata(self, spec: TableSpec) -> TableMetadata:
        return spec.new(self._schema)

    def file_changes(self, attempt: Attempt) -> FileChanges:
        base, stored = attempt.base, iter(list[pl.DataFrame]())
        if base and self.replaces_rows:
            stored = read_selections(map(Selection, base.slices()), base.metadata.schema)
        frames = (_converted(each, self._schema) for each in chain(stored, [self._rows]))
        files = attempt.stage(completed(frames, attempt.context))
        changes = FileChanges(Operation.APPEND, added=files, inserted=sum(file.rows for file in files))
        if self.replaces_rows:
            clear(attempt, changes)
        return changes


def fitted(handle: TableHandle, base: TableState, rows: pl.DataFrame) -> pl.DataFrame:
    """The rows with the names and types that the table would give them."""
    schema, renamed = _fit(handle, base, rows)
    return _converted(renamed, schema)


def _fit(handle: TableHandle, base: TableState | None, rows: pl.DataFrame) -> tuple[pa.Schema, pl.DataFrame]:
    """The schema that the table needs, and the rows under its names."""
    fields = {field.name.lower(): field for field in (plain(base.metadata.schema) if base else ())}
    named: dict[str, pl.Series] = {}
    for values in rows:
        for field in _candidates(fields, values):
            schema = pa.schema({**fields, field.name.lower(): field}.values())
            if field.name not in named and _is_taken(handle, base, schema, keeps_files=False):
                break
        fields[field.name.lower()], named[field.name] = field, values
    return pa.schema(fields.values()), pl.DataFrame(named)


def _candidates(fields: dict[str, pa.Field], values: pl.Series) -> Iterator[pa.Field]:
    """The most faithful first. Every format takes the last."""
    for name in (values.name, "column_" + re.sub(r"[^A-Za-z0-9_]", "_", values.name)):
        held = fields.get(name.lower())
        name = held.name if held else name
        if held and held.type == pa.int64() and are_whole(values):
            yield held
        with suppress(InputError):
            given = table_schema({name: values.dtype})
            yield fit_schema(pa.schema([held] if held else []), given, "merge").field(0)
        yield pa.field(name, pa.string())


def _is_grown(before: pa.Schema, after: pa.Schema) -> bool:
    with suppress(InputError):
        return plain(fit_schema(before, after, "merge")).equals(after)
    return False


def _is_taken(handle: TableHandle, base: TableState | None, schema: pa.Schema, *, keeps_files: bool) -> bool:
    existing = base.metadata if base else TableMetadata(pa.schema([]))
    with suppress(InputError, UnsupportedError):
        fitting = fit_schema(existing.schema, schema, "merge" if keeps_files else "overwrite")
        check_metadata(wanted := replace(existing, schema=fitting))
        handle.format.write_context(base, wanted, keeps_files=keeps_files)
        return True
    return False


def _converted(rows: pl.DataFrame, schema: pa.Schema) -> pl.DataFrame:
    spelled = rows.with_columns(
        _as_text(each) for each in rows if schema.field(each.name).type == pa.string()
    )
    return pl.concat(typed(Rows.of(spelled).batches, schema))


def _as_text(values: pl.Series) -> pl.Series:
    rows = with_leaves(values.to_frame().lazy(), writable)
    return (
        rows.select(as_json(values.name) if values.dtype.is_nested() else pl.first().cast(pl.String))
        .collect()
        .to_series()
    )
