"""The options that a table is declared with, applied to a new table or to one that exists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import BY_COPYING, InputError, SchemaError, unsupported
from dagster_lake.model.schema import OPAQUE, annotation, check_names, listed, walk
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.table.metadata.file_options import FileOptions

RowUpdates = Literal["merge_on_read", "copy_on_write"]

_RESERVED_PREFIX = "_lake_"
_COARSE_TYPES = (pa.string(), pa.date32(), pa.bool_())


@dataclass(frozen=True)
class TableSpec:
    """None leaves an existing table's setting as it is."""

    primary_key: Sequence[str] | None = None
    partition_by: Sequence[str] | None = None
    row_updates: RowUpdates | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    sort_by: Sequence[str] | None = None
    files: FileOptions = field(default_factory=FileOptions)
    prefers_merge_on_read: bool = False
    """For a new table whose rows will change although it has no key."""
    default_row_updates: RowUpdates | None = None
    """For a new table, whatever it prefers."""
    key_is_derived: bool = False
    prefers_partition_by: Sequence[str] = ()
    """For a new table. Columns with too many values, or that are all it has, are left out."""

    def __post_init__(self) -> None:
        check_row_updates(self.row_updates)
        check_row_updates(self.default_row_updates)
        check_properties(self.properties)

    def new(self, schema: pa.Schema) -> TableMetadata:
        coarse = {
            field.name for field in schema if types.is_integer(field.type) or field.type in _COARSE_TYPES
        }
        partition_by = tuple(name for name in self.prefers_partition_by if name in coarse)
        is_updated = bool(self.primary_key) or self.prefers_merge_on_read
        blank = TableMetadata(
            schema,
            partition_by if len(partition_by) < len(schema) else (),
            merge_on_read=self.default_row_updates == "merge_on_read"
            if self.default_row_updates
            else is_updated,
        )
        return self.over(blank, replaces_rows=True)

    def over(self, existing: TableMetadata, *, replaces_rows: bool) -> TableMetadata:
        key = existing.primary_key if self.primary_key is None else tuple(self.primary_key)
        partition_by = existing.partition_by if self.partition_by is None else tuple(self.partition_by)
        if existing.primary_key not in ((), key) and not replaces_rows:
            raise InputError(
                f"its primary_key is {list(existing.primary_key)}, and {list(key)} was declared. {BY_COPYING}"
            )
        declared = replace(
            existing,
            primary_key=key,
            key_is_derived=existing.key_is_derived if self.primary_key is None else self.key_is_derived,
            partition_by=partition_by,
            sort_by=existing.sort_by if self.sort_by is None else tuple(self.sort_by),
            merge_on_read=self.row_updates == "merge_on_read" if self.row_updates else existing.merge_on_read,
            properties={**existing.properties, **self.properties},
        )
        return self.files.over(declared)


def check_row_updates(given: object) -> None:
    if given not in (None, *get_args(RowUpdates)):
        raise InputError(f"row_updates is {given!r}. Choose from {listed(get_args(RowUpdates))}.")


def check_properties(properties: Mapping[str, str]) -> None:
    for key, value in properties.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise InputError(f"the property {key!r} is not text. Give names and values as strings.")


def check_metadata(metadata: TableMetadata) -> None:
    names = metadata.schema.names
    check_names(metadata.schema)
    check_types_are_known(metadata.schema)
    if not names:
        raise SchemaError("it would have no columns. Give it at least one.")
    if reserved := [name for name in names if name.startswith(_RESERVED_PREFIX)]:
        raise SchemaError(
            f"column names that start with {_RESERVED_PREFIX!r} are reserved. Rename {reserved[0]!r}."
        )
    if unknown := [name for name in metadata.primary_key if name not in names]:
        raise SchemaError(
            f"the primary key needs the column {listed(unknown)}. Its columns are {listed(names)}."
        )


def check_types_are_known(schema: pa.Schema) -> None:
    for path, each in walk(schema):
        if declared := annotation(each, OPAQUE):
            raise unsupported(f"the type {declared} in {'.'.join(path)!r}", "write")
