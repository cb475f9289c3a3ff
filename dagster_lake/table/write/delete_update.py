"""Delete and update the rows that meet a condition."""

from collections.abc import Iterator, Mapping
from decimal import Decimal

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.filters.predicate import Where, condition, require_row_wise
from dagster_lake.model.format import WriteContext
from dagster_lake.model.schema import ROW_ID, listed, polars_schema, project
from dagster_lake.model.types import type_name
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.metadata.schema_merge import fit_schema
from dagster_lake.table.scan.lookup import RowPositions, rows_where, selections_of
from dagster_lake.table.scan.reader import read_selections
from dagster_lake.table.state.events import follow_update
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.constraints import completed, typed
from dagster_lake.table.transaction.row_deletes import (
    read_back,
    remove_rows,
    stage_change_files_of_new,
    stage_change_files_of_stored,
)


class Delete(Write):
    def __init__(self, where: Where) -> None:
        self._where = where

    def file_changes(self, attempt: Attempt) -> FileChanges:
        to_delete = _matching(attempt, self._where)
        changes = FileChanges(Operation.DELETE, deleted=sum(map(len, to_delete.values())))
        remove_rows(attempt, changes, to_delete)
        if changes.added or changes.masked:
            stage_change_files_of_stored(attempt, changes, "delete", to_delete)
        return changes


class Update(Write):
    def __init__(self, values: Mapping[str, object], where: Where) -> None:
        if not values:
            raise InputError("the update sets no column. Give `values` as {column: value or expression}.")
        self._values = values
        self._where = where

    def file_changes(self, attempt: Attempt) -> FileChanges:
        assignments = self._assignments(attempt.context)
        to_delete = _matching(attempt, self._where)
        files = attempt.stage(completed(_updated(attempt.context, to_delete, assignments), attempt.context))
        changes = FileChanges(Operation.UPDATE, added=list(files), updated=sum(map(len, to_delete.values())))
        remove_rows(attempt, changes, to_delete)
        stage_change_files_of_stored(attempt, changes, "update_preimage", to_delete)
        stage_change_files_of_new(attempt, changes, "update_postimage", files)
        if files:
            follow_update(attempt.state, read_back(attempt.store, files, attempt.state.schema), self._values)
        return changes

    def _assignments(self, context: WriteContext) -> list[pl.Expr]:
        metadata = context.metadata
        assigned, dtypes = project(metadata.schema, self._values), polars_schema(metadata.schema)
        if keys := [name for name in assigned.names if name in metadata.primary_key]:
            raise InputError(
                f"updating the key {listed(keys)} could repeat a key. Merge a delete and an insert."
            )
        assignments = [_expression(self._values[field.name], field).alias(field.name) for field in assigned]
        for assignment in assignments:
            require_row_wise(assignment, dtypes)
        fit_schema(assigned, Rows.of(pl.DataFrame(schema=dtypes).select(assignments)).schema, "strict")
        return assignments


def _matching(attempt: Attempt, where: Where) -> RowPositions:
    assert attempt.base is not None
    schema = attempt.context.metadata.schema
    return rows_where(attempt.base, schema, condition(where, polars_schema(schema)), attempt.workers)


def _updated(
    context: WriteContext, to_delete: RowPositions, assignments: list[pl.Expr]
) -> Iterator[pl.DataFrame]:
    schema = pa.schema(
        [*context.metadata.schema, *(field for field in context.row_lineage if field.name == ROW_ID)]
    )
    stale = set(context.metadata.generated) - {assignment.meta.output_name() for assignment in assignments}
    frames = read_selections(selections_of(to_delete), schema)
    return typed(
        (frame.with_columns(assignments).drop(pl.selectors.by_name(stale)) for frame in frames), schema
    )


def _expression(value: object, field: pa.Field) -> pl.Expr:
    if isinstance(value, pl.Expr):
        return value
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if not is_number or not polars_schema(pa.schema([field]))[field.name].is_numeric():
        return pl.lit(value)
    # A Python number has no width of its own, so it takes the column's if it fits.
    try:
        number = pa.array([Decimal(str(value)) if types.is_decimal(field.type) else value])
        held = pl.Series(number.cast(field.type))
        return pl.lit(held.item(), held.dtype)
    except (pa.ArrowException, OverflowError) as error:
        raise SchemaError(
            f"column {field.name!r} is {type_name(field.type)}, which cannot hold {value}."
        ) from error
