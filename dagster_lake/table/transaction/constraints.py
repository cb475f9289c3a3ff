"""Give rows the table's types, and hold them to its rules."""

from collections.abc import Iterable, Iterator
from datetime import date

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import ConstraintError
from dagster_lake.model.format import TableState, WriteContext
from dagster_lake.model.reshape import by_name, reshape_column
from dagster_lake.model.schema import column, columns, listed, polars_schema, walk
from dagster_lake.model.types import children
from dagster_lake.table.frames.display import examples
from dagster_lake.table.frames.source import Batch
from dagster_lake.table.scan.reader import Selection, read_selections


def typed(batches: Iterable[Batch], schema: pa.Schema) -> Iterator[pl.DataFrame]:
    """Each batch with the types of `schema`, for the columns that both have."""
    dtypes = polars_schema(schema)

    def convert(batch: Batch, field: pa.Field) -> pl.Series:
        values = batch[field.name] if isinstance(batch, pa.Table) else batch.get_column(field.name)
        if isinstance(values, pl.Series):
            if values.dtype == dtypes[field.name]:
                return values
            values = values.to_frame().to_arrow().column(0)
        if values.null_count == len(values):  # With no value, any type fits.
            values = pa.chunked_array([pa.nulls(len(values))])
        return pl.Series(field.name, reshape_column(values, field, by_name))

    for batch in batches:
        names = set(batch.column_names if isinstance(batch, pa.Table) else batch.columns)
        yield pl.DataFrame([convert(batch, field) for field in schema if field.name in names])


def completed(frames: Iterable[pl.DataFrame], context: WriteContext) -> Iterator[pl.DataFrame]:
    """Typed frames with the columns they lack filled in, once every row has passed the table's rules."""
    schema, rules = context.metadata.schema, context.rules()
    dtypes = polars_schema(schema)
    fillers = {**rules.defaults, **rules.generated}
    strict = [field for field in schema if not all(inner.nullable for _, inner in walk([field]))]
    checks = {**rules.checks, **_partition_checks(context, dtypes)}
    for frame in frames:
        absent = [name for name in dtypes if name not in frame.columns]
        if absent:
            frame = frame.with_columns(pl.lit(None, dtypes[name]).alias(name) for name in absent)
        if computed := [fillers[name].alias(name) for name in absent if name in fillers]:
            frame = frame.with_columns(computed)
        for field in strict:
            _check_not_null(frame.get_column(field.name), field, field.name)
        generated = {
            f"the definition of the generated column {name!r}": column(name).eq_missing(expression)
            for name, expression in rules.generated.items()
            if name not in absent
        }
        check_rows(frame, {**checks, **generated})
        yield frame


def _partition_checks(context: WriteContext, dtypes: pl.Schema) -> dict[str, pl.Expr]:
    """Engines disagree on how to spell a far date, and those in Python cannot hold one."""
    dates = (
        value
        for value in context.partition_values.values()
        if pl.LazyFrame(schema=dtypes).select(value).collect_schema().dtypes() == [pl.Date]
    )
    return {
        f"the rule that a partition of {listed(value.meta.root_names())} lies in the years 1 to 9999": (
            value.is_between(date.min, date.max).fill_null(True)
        )
        for value in dates
    }


def check_stored_rows(base: TableState, context: WriteContext) -> None:
    """A constraint can be added only if the rows that are there meet it."""
    if context.metadata.constraints.items() <= base.metadata.constraints.items():
        return
    checks, schema = dict(context.rules().checks), context.metadata.schema
    named = {name for check in checks.values() for name in check.meta.root_names()}
    read = pa.schema([field for field in schema if field.name in named]) if named else schema
    for frame in read_selections(map(Selection, base.slices()), read):
        check_rows(frame, checks)


def checked(frames: Iterable[pl.DataFrame], checks: dict[str, pl.Expr]) -> Iterator[pl.DataFrame]:
    for frame in frames:
        check_rows(frame, checks)
        yield frame


def check_rows(frame: pl.DataFrame, checks: dict[str, pl.Expr]) -> None:
    for rule, check in checks.items():
        if (broken := frame.remove(check)).height:
            named = [name for name in frame.columns if name in check.meta.root_names()]
            example = examples(broken.head(1).select(columns(named)))[0] if named else {}
            raise ConstraintError(f"a row with {example} breaks {rule}. Correct or filter out such rows.")


def _check_not_null(values: pl.Series, field: pa.Field, path: str) -> None:
    if not field.nullable and values.has_nulls():
        raise ConstraintError(
            f"column {path!r} is NOT NULL, and a row has no value. Fill or filter out the nulls."
        )
    if not (inner := children(field.type)):
        return
    values = values.drop_nulls()
    if types.is_struct(field.type):
        parts = values.struct.unnest().get_columns()
    else:
        lists = [values.map.keys(), values.map.values()] if types.is_map(field.type) else [values]
        parts = [each.filter(each.list.len() > 0).explode() for each in lists]
    for part, child in zip(parts, inner, strict=True):
        _check_not_null(part, child, f"{path}.{child.name}")
