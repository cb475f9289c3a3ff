"""A column that has held no value was stored as text. Its first object or list gives it its real type."""

from collections.abc import Iterator
from itertools import chain

import polars as pl

from dagster_lake.model.format import TableState
from dagster_lake.model.schema import column, polars_schema
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.scan.scan import has_rows, scan_state


def clashes(value: pl.Expr, stored: pl.DataType, given: pl.DataType) -> Iterator[pl.Expr]:
    """For each place where one type has a plain value and the other none, whether `value` has any there."""
    if isinstance(stored, pl.Struct) and isinstance(given, pl.Struct):
        fields = pl.Schema(given.to_schema())
        for name, own in pl.Schema(stored.to_schema()).items():
            yield from clashes(value.struct.field(name), own, fields.get(name, own))
    elif isinstance(stored, pl.List) and isinstance(given, pl.List):
        for each in clashes(pl.element(), stored.inner, given.inner):  # type: ignore[arg-type]
            yield value.list.eval(each).list.any()
    elif pl.Null not in (stored, given) and _kind(stored) != _kind(given):
        yield value.is_not_null()


def _kind(dtype: pl.DataType) -> str:
    return "list" if dtype in (pl.List, pl.Array) else "object" if dtype.is_nested() else "plain"


def retyped(stored: pl.DataType, given: pl.DataType) -> pl.DataType:
    """With the objects and lists of `given` in the places of text."""
    if isinstance(stored, pl.Struct) and isinstance(given, pl.Struct):
        fields = pl.Schema(given.to_schema())
        own = pl.Schema(stored.to_schema())
        return pl.Struct({name: retyped(each, fields.get(name, each)) for name, each in own.items()})
    if isinstance(stored, pl.List) and isinstance(given, pl.List):
        return pl.List(retyped(stored.inner, given.inner))  # type: ignore[arg-type]
    return given if stored == pl.String and given.is_nested() else stored


def is_blank(table: str, state: TableState, name: str, given: pl.DataType) -> bool:
    """Whether no stored row has a value where `given` would change the column's type."""
    rows = scan_state(table, state)
    tests = clashes(column(name), rows.collect_schema()[name], given)
    return not has_rows(rows.filter(pl.any_horizontal(False, *tests)))


def retyped_columns(state: TableState, new: Rows) -> list[str]:
    stored, given = polars_schema(state.metadata.schema), polars_schema(new.schema)
    return [name for name, own in stored.items() if retyped(own, given.get(name, own)) != own]


def after_stored_rows(table: str, state: TableState, new: Rows) -> Rows:
    """All rows, under the schema of the new ones. No format changes such a type in place."""
    dtypes = polars_schema(new.schema)

    def converted(rows: pl.DataFrame) -> pl.DataFrame:
        kept = (_emptied(column(name), own, dtypes[name]).alias(name) for name, own in rows.schema.items())
        return pl.concat([pl.DataFrame(schema=dtypes), rows.select(kept)], how="diagonal_relaxed")

    return Rows(new.schema, chain(map(converted, scan_state(table, state).collect_batches()), new.batches))


def _emptied(value: pl.Expr, stored: pl.DataType, wanted: pl.DataType) -> pl.Expr:
    if retyped(stored, wanted) == stored:
        return value
    if isinstance(stored, pl.Struct) and isinstance(wanted, pl.Struct):
        fields = pl.Schema(wanted.to_schema())
        return value.struct.with_fields(
            _emptied(pl.field(name), own, fields[name]).alias(name)
            for name, own in pl.Schema(stored.to_schema()).items()
        )
    if isinstance(stored, pl.List) and isinstance(wanted, pl.List):
        return value.list.eval(_emptied(pl.element(), stored.inner, wanted.inner))  # type: ignore[arg-type]
    return pl.when(value.is_not_null()).then(pl.lit(None, wanted))
