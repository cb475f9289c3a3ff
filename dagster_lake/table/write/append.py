"""Writes that bring a stream of new rows: create, append and overwrite."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import FileChanges, NewFile, Operation
from dagster_lake.model.errors import InputError, TableExistsError
from dagster_lake.model.filters.predicate import Where, condition
from dagster_lake.model.format import WriteContext
from dagster_lake.model.schema import listed, polars_schema, project
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.best_effort import warn
from dagster_lake.table.frames.source import Batch, Rows
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.metadata.schema_merge import SchemaMode, fit_schema, new_fields
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.scan.lookup import rows_where
from dagster_lake.table.scan.spool import Spool
from dagster_lake.table.state.events import follow_update
from dagster_lake.table.state.following import follow_emptying
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.constraints import checked, completed, typed
from dagster_lake.table.transaction.file_writer import discard, stage, stage_each
from dagster_lake.table.transaction.partitions import ROWS
from dagster_lake.table.transaction.row_deletes import (
    read_back,
    remove_rows,
    stage_change_files_of_new,
    stage_change_files_of_stored,
)


class Create(Write):
    only_creates = True

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema

    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        raise TableExistsError("there is a table here already. Use `open_table`, or choose another location.")

    def initial_metadata(self, spec: TableSpec) -> TableMetadata:
        return spec.new(pa.schema(new_fields(self._schema)))

    def file_changes(self, attempt: Attempt) -> FileChanges:
        return FileChanges(Operation.CREATE)


class FrameWrite(Write):
    """A write whose frame may create the table or change its schema."""

    def __init__(self, schema: pa.Schema, schema_mode: SchemaMode, *, replaces_rows: bool) -> None:
        if schema_mode == "overwrite" and not replaces_rows:
            raise InputError('schema_mode="overwrite" replaces every row. Use it with a whole overwrite.')
        self._frame_schema = schema
        self._schema_mode = schema_mode
        self.replaces_rows = replaces_rows

    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        schema = fit_schema(
            existing.schema, self._stored_part(existing), self._schema_mode, existing.generated
        )
        return replace(existing, schema=schema)

    def initial_metadata(self, spec: TableSpec) -> TableMetadata:
        return spec.new(pa.schema(new_fields(self._stored_part(None))))

    def _stored_part(self, existing: TableMetadata | None) -> pa.Schema:
        return self._frame_schema


class Append(FrameWrite):
    def __init__(
        self, rows: Rows, schema_mode: SchemaMode, *, replaces_rows: bool = False, within: Scope | None = None
    ) -> None:
        """With `within`, a row outside those partitions is an error."""
        super().__init__(rows.schema, schema_mode, replaces_rows=replaces_rows)
        self._within = within
        self._rows, self.workers = rows, rows.workers
        self._context: WriteContext | None = None
        self._files: list[NewFile] = []

    def file_changes(self, attempt: Attempt) -> FileChanges:
        files = self._staged(attempt)
        changes = FileChanges(Operation.APPEND, added=list(files), inserted=sum(file.rows for file in files))
        if self.replaces_rows:
            clear(attempt, changes)
        return changes

    def lasting_files(self) -> Iterable[str]:
        return [file.path for file in self._files]

    def _staged(self, attempt: Attempt) -> list[NewFile]:
        """The source is evaluated once. If the table has changed since, the files are converted."""
        context, earlier, store = attempt.context, self._context, attempt.store
        if earlier is not None and earlier.metadata == context.metadata:
            return self._files
        schema, stale = context.metadata.schema, self._files
        rules = self._rules(schema)

        def conformed(batches: Iterable[Batch]) -> Iterator[pl.DataFrame]:
            return checked(completed(typed(batches, schema), context), rules)

        self.has_lost_its_source = True
        if earlier is None:
            self._files = []
            for files in self._rows.consumed(
                lambda batches: stage(store, context, conformed(batches)),
                may_split=not context.partition_values,
            ):
                self._files += files
        else:
            given = project(earlier.metadata.schema, self._rows.schema.names)
            splits = self.workers.splits(stale, lambda file: file.size)
            self._files = stage_each(
                self.workers, store, context, lambda split: conformed(read_back(store, split, given)), splits
            )
        self._context, self.has_lost_its_source = context, False
        discard(store, (file.path for file in stale))
        if earlier is None and self.replaced_rows(schema) is not False and not self.workers.is_remote:
            _warn_of_repeated_keys(attempt, self._files)
        return self._files

    def _rules(self, schema: pa.Schema) -> dict[str, pl.Expr]:
        return self._within.rule(schema) if self._within else {}


class ReplaceWhere(Append):
    def __init__(
        self, rows: Rows, where: Where | Scope, schema_mode: SchemaMode, *, within: Scope | None = None
    ) -> None:
        super().__init__(rows, schema_mode, within=within)
        self._where = where

    def replaced_rows(self, schema: pa.Schema) -> pl.Expr | Scope:
        where = self._where
        return where if isinstance(where, Scope) else condition(where, polars_schema(schema))

    def file_changes(self, attempt: Attempt) -> FileChanges:
        schema = attempt.context.metadata.schema
        where = self.replaced_rows(schema)
        predicate = where.condition(schema) if isinstance(where, Scope) else where
        changes = super().file_changes(attempt)
        changes.operation = Operation.REPLACE_WHERE
        to_delete = rows_where(attempt.base, schema, predicate, attempt.workers) if attempt.base else {}
        changes.deleted = sum(map(len, to_delete.values()))
        remove_rows(attempt, changes, to_delete)
        follow_update(attempt.state, read_back(attempt.store, self._files, schema), schema.names)
        if any(len(positions) < each.row_count() - each.dead_rows for each, positions in to_delete.items()):
            stage_change_files_of_stored(attempt, changes, "delete", to_delete)
            stage_change_files_of_new(attempt, changes, "insert", self._files)
        return changes

    def _rules(self, schema: pa.Schema) -> dict[str, pl.Expr]:
        if isinstance(self._where, Scope):
            return super()._rules(schema)
        return {
            f"the overwrite's own condition `{self._where}`": condition(self._where, polars_schema(schema))
        }


def _warn_of_repeated_keys(attempt: Attempt, files: Sequence[NewFile]) -> None:
    table = attempt.context.metadata
    if not table.primary_key or table.key_is_derived:
        return
    key = project(table.schema, table.primary_key)
    pieces = Spool(polars_schema(key), read_back(attempt.store, files, key)).by_key(key.names)
    if repeats := sum(each.height - each.whole().n_unique() for each in pieces):
        warn(
            f"Its primary key {listed(key.names)} is repeated in {repeats:,} of the new rows, and an "
            "overwrite stores them all. To refuse such rows, give the asset `Audit.unique` of the key."
        )


def clear(attempt: Attempt, changes: FileChanges) -> None:
    """Make `changes` replace all that the table holds."""
    changes.operation = Operation.OVERWRITE
    if not changes.added:
        follow_emptying(attempt.state)
    if attempt.base:
        changes.removed, changes.deleted = attempt.base.slices(), attempt.base.row_count()
        changes.records = {
            name: None for name in attempt.base.records if name.startswith(ROWS)
        } | changes.records
