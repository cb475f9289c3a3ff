"""Delete and update the rows that meet a condition."""

from collections.abc import Iterator, Mapping
from decimal import Decimal

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.model.commit import Edit, Operation
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.format import Layout
from dagster_lake.model.predicate import Where, condition, require_row_wise
from dagster_lake.model.schema import ROW_ID, listed, polars_schema, project
from dagster_lake.model.types import type_name
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.metadata.schema_merge import fit_schema
from dagster_lake.table.scan.lookup import Places, rows_where, selections_of
from dagster_lake.table.scan.reader import read_selections
from dagster_lake.table.transaction.commit import Attempt, Write
from dagster_lake.table.transaction.constraints import completed, typed
from dagster_lake.table.transaction.row_deletes import feed_new_rows, feed_stored_rows, remove_rows


class Delete(Write):
    def __init__(self, where: Where) -> None:
        self._where = where

    def edit(self, attempt: Attempt) -> Edit:
        doomed = _matching(attempt, self._where)
        edit = Edit(Operation.DELETE, deleted=sum(map(len, doomed.values())))
        remove_rows(attempt, edit, doomed)
        if edit.added or edit.masked:
            feed_stored_rows(attempt, edit, "delete", doomed)
        return edit


class Update(Write):
    def __init__(self, values: Mapping[str, object], where: Where) -> None:
        if not values:
            raise InputError("the update sets no column. Give `values` as {column: value or expression}.")
        self._values = values
        self._where = where

    def edit(self, attempt: Attempt) -> Edit:
        assignments = self._assignments(attempt.layout)
        doomed = _matching(attempt, self._where)
        files = attempt.stage(completed(_updated(attempt.layout, doomed, assignments), attempt.layout))
        edit = Edit(Operation.UPDATE, added=list(files), updated=sum(map(len, doomed.values())))
        remove_rows(attempt, edit, doomed)
        feed_stored_rows(attempt, edit, "update_preimage", doomed)
        feed_new_rows(attempt, edit, "update_postimage", files)
        return edit

    def _assignments(self, layout: Layout) -> list[pl.Expr]:
        definition = layout.definition
        assigned, kinds = project(definition.schema, self._values), polars_schema(definition.schema)
        if keys := [name for name in assigned.names if name in definition.primary_key]:
            raise InputError(
                f"updating the key {listed(keys)} could repeat a key. Merge a delete and an insert."
            )
        assignments = [_expression(self._values[field.name], field).alias(field.name) for field in assigned]
        for assignment in assignments:
            require_row_wise(assignment, kinds)
        fit_schema(assigned, Rows.of(pl.DataFrame(schema=kinds).select(assignments)).schema, "strict")
        return assignments


def _matching(attempt: Attempt, where: Where) -> Places:
    assert attempt.base is not None
    schema = attempt.layout.definition.schema
    return rows_where(attempt.base, schema, condition(where, polars_schema(schema)), attempt.workers)


def _updated(layout: Layout, doomed: Places, assignments: list[pl.Expr]) -> Iterator[pl.DataFrame]:
    schema = pa.schema(
        [*layout.definition.schema, *(field for field in layout.lineage if field.name == ROW_ID)]
    )
    stale = set(layout.definition.generated) - {assignment.meta.output_name() for assignment in assignments}
    frames = read_selections(selections_of(doomed), schema)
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
