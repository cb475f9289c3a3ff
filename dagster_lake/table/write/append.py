"""Writes that bring a stream of new rows: create, append and overwrite."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Edit, NewFile, Operation
from dagster_lake.model.errors import InputError, TableExistsError
from dagster_lake.model.format import Layout
from dagster_lake.model.predicate import Where, condition
from dagster_lake.model.schema import polars_schema, project
from dagster_lake.model.table_metadata import Definition
from dagster_lake.table.frames.source import Batch, Rows
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.metadata.schema_merge import SchemaMode, check_typed, fit_schema
from dagster_lake.table.metadata.spec import Declaration
from dagster_lake.table.metadata.state_store import STATE
from dagster_lake.table.scan.lookup import rows_where
from dagster_lake.table.transaction.commit import ROWS, Attempt, Write
from dagster_lake.table.transaction.constraints import checked, completed, typed
from dagster_lake.table.transaction.file_writer import discard, stage, stage_each
from dagster_lake.table.transaction.row_deletes import feed_new_rows, feed_stored_rows, read_back, remove_rows


class Create(Write):
    only_creates = True

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema

    def definition(self, existing: Definition) -> Definition:
        raise TableExistsError("there is a table here already. Use `open_table`, or choose another location.")

    def first_definition(self, declaration: Declaration) -> Definition:
        check_typed(self._schema)
        return declaration.new(self._schema)

    def edit(self, attempt: Attempt) -> Edit:
        return Edit(Operation.CREATE)


class FrameWrite(Write):
    """A write whose frame may create the table or change its schema."""

    def __init__(self, schema: pa.Schema, schema_mode: SchemaMode, *, replaces_rows: bool) -> None:
        if schema_mode == "overwrite" and not replaces_rows:
            raise InputError('schema_mode="overwrite" replaces every row. Use it with a whole overwrite.')
        self._frame_schema = schema
        self._schema_mode = schema_mode
        self.replaces_rows = replaces_rows

    def definition(self, existing: Definition) -> Definition:
        schema = fit_schema(
            existing.schema, self._stored_part(existing), self._schema_mode, existing.generated
        )
        return replace(existing, schema=schema)

    def first_definition(self, declaration: Declaration) -> Definition:
        check_typed(schema := self._stored_part(None))
        return declaration.new(schema)

    def _stored_part(self, existing: Definition | None) -> pa.Schema:
        return self._frame_schema


class Append(FrameWrite):
    def __init__(
        self, rows: Rows, schema_mode: SchemaMode, *, replaces_rows: bool = False, within: Scope | None = None
    ) -> None:
        """With `within`, a row outside those partitions is an error."""
        super().__init__(rows.schema, schema_mode, replaces_rows=replaces_rows)
        self._within = within
        self._rows, self.workers = rows, rows.workers
        self._layout: Layout | None = None
        self._files: list[NewFile] = []

    def edit(self, attempt: Attempt) -> Edit:
        files = self._staged(attempt)
        edit = Edit(Operation.APPEND, added=list(files), inserted=sum(file.rows for file in files))
        if self.replaces_rows:
            clear(attempt, edit)
        return edit

    def lasting_files(self) -> Iterable[str]:
        return [file.path for file in self._files]

    def _staged(self, attempt: Attempt) -> list[NewFile]:
        """The source is evaluated once. If the table has changed since, the files are converted."""
        layout, earlier, store = attempt.layout, self._layout, attempt.store
        if earlier is not None and earlier.definition == layout.definition:
            return self._files
        schema, stale = layout.definition.schema, self._files
        rules = self._rules(schema)

        def conformed(batches: Iterable[Batch]) -> Iterator[pl.DataFrame]:
            return checked(completed(typed(batches, schema), layout), rules)

        self.has_lost_its_source = True
        if earlier is None:
            self._files = []
            for files in self._rows.consumed(
                lambda batches: stage(store, layout, conformed(batches)),
                may_split=not layout.partition_values,
            ):
                self._files += files
        else:
            given = project(earlier.definition.schema, self._rows.schema.names)
            shares = self.workers.shares(stale, lambda file: file.size)
            self._files = stage_each(
                self.workers, store, layout, lambda share: conformed(read_back(store, share, given)), shares
            )
        self._layout, self.has_lost_its_source = layout, False
        discard(store, (file.path for file in stale))
        return self._files

    def _rules(self, schema: pa.Schema) -> dict[str, pl.Expr]:
        return self._within.rule(schema) if self._within else {}


class ReplaceWhere(Append):
    def __init__(
        self, rows: Rows, where: Where | Scope, schema_mode: SchemaMode, *, within: Scope | None = None
    ) -> None:
        super().__init__(rows, schema_mode, within=within)
        self._where = where

    def edit(self, attempt: Attempt) -> Edit:
        schema = attempt.layout.definition.schema
        where = self._where
        predicate = (
            where.condition(schema) if isinstance(where, Scope) else condition(where, polars_schema(schema))
        )
        edit = super().edit(attempt)
        edit.operation = Operation.REPLACE_WHERE
        doomed = rows_where(attempt.base, schema, predicate, attempt.workers) if attempt.base else {}
        edit.deleted = sum(map(len, doomed.values()))
        remove_rows(attempt, edit, doomed)
        if any(len(positions) < piece.row_count() - piece.dead_rows for piece, positions in doomed.items()):
            feed_stored_rows(attempt, edit, "delete", doomed)
            feed_new_rows(attempt, edit, "insert", self._files)
        return edit

    def _rules(self, schema: pa.Schema) -> dict[str, pl.Expr]:
        if isinstance(self._where, Scope):
            return super()._rules(schema)
        return {
            f"the overwrite's own condition `{self._where}`": condition(self._where, polars_schema(schema))
        }


def clear(attempt: Attempt, edit: Edit) -> None:
    """Make `edit` replace all that the table holds, and what it remembers about those rows."""
    edit.operation = Operation.OVERWRITE
    if attempt.base:
        edit.removed, edit.deleted = attempt.base.slices(), attempt.base.row_count()
        edit.records = {
            name: None for name in attempt.base.records if name.startswith((STATE, ROWS))
        } | edit.records
