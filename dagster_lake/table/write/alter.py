"""Change a table's columns, constraints or properties. No data file is rewritten."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
from pyarrow import types

from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.errors import InputError, SchemaError, by_rewriting
from dagster_lake.model.schema import FieldPath, listed, map_fields, walk
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import children, shape, type_name, widens, with_children
from dagster_lake.table.metadata.file_options import after_renaming
from dagster_lake.table.metadata.schema_merge import new_fields
from dagster_lake.table.metadata.spec import check_properties
from dagster_lake.table.transaction.attempt import Attempt, Write

ColumnName = str | Sequence[str]
"""A column, or the path to a nested field: through `element` in a list, `key` or `value` in a map."""

_Change = Callable[[TableMetadata], TableMetadata]


class Alter(Write):
    def __init__(self, change: _Change) -> None:
        self._change = change

    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        return self._change(existing)

    def file_changes(self, attempt: Attempt) -> FileChanges:
        return FileChanges(Operation.ALTER)


def add_columns(table: TableMetadata, schema: pa.Schema, inside: ColumnName) -> TableMetadata:
    # Stored rows have no value for them.
    fields = new_fields(map_fields(schema, lambda field: field.with_nullable(True)))

    def extended(struct: pa.Field) -> pa.Field:
        if not types.is_struct(struct.type):
            raise SchemaError(f"{struct.name!r} is {type_name(struct.type)}. Add fields inside a struct.")
        if taken := [field.name for field in fields if field.name in struct.type.names]:
            raise SchemaError(f"it has the column {listed(taken)} already. Choose another name.")
        return struct.with_type(pa.struct([*struct.type, *fields]))

    return _edited(table, _path(table, inside) if inside else (), extended)


def rename_column(table: TableMetadata, column: ColumnName, name: str) -> TableMetadata:
    path = _named_path(table, column)

    def renamed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name if (each,) == path else each for each in names)

    return replace(
        after_renaming(
            table, _edited(table, path, lambda field: field.with_name(name)), path, (*path[:-1], name)
        ),
        primary_key=renamed(table.primary_key),
        partition_by=renamed(table.partition_by),
        generated=renamed(table.generated),
    )


def drop_column(table: TableMetadata, column: ColumnName) -> TableMetadata:
    path = _named_path(table, column)
    for role, names in (("primary key", table.primary_key), ("partitioning", table.partition_by)):
        if path[0] in names:
            raise SchemaError(
                f"{path[0]!r} is part of its {role}, so it cannot be dropped. Copy to a new table."
            )
    generated = tuple(name for name in table.generated if (name,) != path)
    return replace(
        after_renaming(table, _edited(table, path, lambda _: None), path, None), generated=generated
    )


def widen_column(table: TableMetadata, column: ColumnName, dtype: pa.DataType) -> TableMetadata:
    path = _path(table, column)

    def widened(field: pa.Field) -> pa.Field:
        if shape(field.type) != "leaf" or not widens(field.type, dtype):
            raise SchemaError(
                f"column {'.'.join(path)!r} is {type_name(field.type)}, which does not widen to "
                f"{type_name(dtype)}. {by_rewriting('cast(...)')}"
            )
        return field.with_type(dtype)

    return _edited(table, path, widened)


def add_constraint(table: TableMetadata, name: str, condition: str) -> TableMetadata:
    if not name.isidentifier() or not isinstance(condition, str):
        raise InputError(
            "a constraint has a name of letters, digits and underscores, and a condition in SQL text."
        )
    if table.constraints.get(name.lower(), condition) != condition:
        raise InputError(f"it has another constraint named {name!r}. Drop that first.")
    return replace(table, constraints={**table.constraints, name.lower(): condition})


def drop_constraint(table: TableMetadata, name: str) -> TableMetadata:
    kept = {known: text for known, text in table.constraints.items() if known.lower() != name.lower()}
    if len(kept) == len(table.constraints):
        raise InputError(f"it has no constraint {name!r}. Its constraints are: {listed(kept) or 'none'}.")
    return replace(table, constraints=kept)


def set_properties(table: TableMetadata, properties: Mapping[str, str | None]) -> TableMetadata:
    merged = {key: value for key, value in {**table.properties, **properties}.items() if value is not None}
    check_properties(merged)
    return replace(table, properties=merged)


def _path(table: TableMetadata, column: ColumnName) -> FieldPath:
    """`"a.b"` is the column of that name if there is one, and otherwise the field `b` of `a`."""
    paths = [path for path, _ in walk(table.schema)]
    for path in [(column,), tuple(column.split("."))] if isinstance(column, str) else [tuple(column)]:
        if path in paths:
            return path
    raise SchemaError(
        f"there is no column {column!r}. Choose from {listed('.'.join(path) for path in paths)}."
    )


def _named_path(table: TableMetadata, column: ColumnName) -> FieldPath:
    path = _path(table, column)
    if len(path) > 1 and not types.is_struct(dict(walk(table.schema))[path[:-1]].type):
        raise SchemaError(f"{'.'.join(path)!r} is part of a list or a map, not a column. Name the column.")
    return path


def _edited(
    table: TableMetadata, path: FieldPath, change: Callable[[pa.Field], pa.Field | None]
) -> TableMetadata:
    def edit(field: pa.Field, rest: FieldPath) -> pa.Field | None:
        if not rest:
            return change(field)
        inner = (edit(child, rest[1:]) if child.name == rest[0] else child for child in children(field.type))
        if not (kept := [child for child in inner if child is not None]):
            raise SchemaError(
                f"{rest[0]!r} is the last column there, so it cannot be dropped. Add another first."
            )
        return field.with_type(with_children(field.type, kept))

    root = edit(pa.field("", pa.struct(table.schema)), path)
    assert root is not None
    return replace(table, schema=pa.schema(root.type))
