"""Open and create tables."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from dagster_lake.formats.registry import CATALOG_FORMAT, DEFAULT_FORMAT, plain_folder
from dagster_lake.model.errors import InputError, TableExistsError, concerning
from dagster_lake.storage.store import Location, Store
from dagster_lake.table.api.table import Table
from dagster_lake.table.frames.source import table_schema
from dagster_lake.table.interop.add_files import Conversion
from dagster_lake.table.metadata.file_options import FileOptions
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.metadata.spec import Declaration, RowUpdates, names_of
from dagster_lake.table.transaction.commit import Terms, commit
from dagster_lake.table.write.append import Create


def open_table(
    uri: Location,
    storage_options: Mapping[str, Any] | None = None,
    *,
    catalog: Mapping[str, str] | None = None,
) -> Table:
    """Open the table in a folder, or at an Iceberg metadata file, whichever engine wrote it.

    A folder of plain Parquet files, with or without `column=value` folders, opens as a read-only table.

    Args:
        storage_options: Passed to fsspec.
        catalog: The settings of a PyIceberg catalog. `uri` is then the table's name, as in "sales.orders".
    """
    folder_uri, _, name = os.fspath(uri).rpartition("/")
    if (
        catalog is None
        and name.endswith(".parquet")
        and Store(folder_uri or ".", storage_options).exists(name)
    ):
        raise InputError("it is one Parquet file. Give its folder.", os.fspath(uri))
    access = _access(uri, storage_options, catalog, None)
    with concerning(access.name):
        if access.format.latest() is None:
            if catalog is not None or not (folder := plain_folder(access.store)).exists():
                raise access.missing()
            access = Access(folder)
    return Table(access)


def convert_table(
    uri: Location,
    format: str = DEFAULT_FORMAT,
    primary_key: str | Sequence[str] | None = None,
    *,
    table_properties: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Table:
    """Make a folder of plain Parquet files a "delta" or "iceberg" table, where it is and with no copy.

    From then on the table owns the files: its upkeep replaces and deletes them.
    """
    access = Access.at(uri, storage_options, format)
    with concerning(access.name):
        if access.format.latest() is not None:
            raise TableExistsError(f"it is a table already, in the format {access.format.name}. Open it.")
        folder, key = Access(plain_folder(access.store)), names_of(primary_key)
        declaration = Declaration(
            key, row_updates="merge_on_read" if key else None, properties=table_properties or {}
        )
        commit(access, Conversion(access, folder, folder.head()), Terms(declaration))
    return Table(access)


def create_table(
    uri: Location,
    schema: pa.Schema | Mapping[str, Any],
    format: str | None = None,
    primary_key: str | Sequence[str] | None = None,
    partition_by: str | Sequence[str] | None = None,
    *,
    sort_by: str | Sequence[str] | None = None,
    cluster_by: str | Sequence[str] | None = None,
    bloom_filters: str | Sequence[str] | None = None,
    target_size: int | None = None,
    key_index: bool | None = None,
    row_updates: RowUpdates | None = None,
    table_properties: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    catalog: Mapping[str, str] | None = None,
    location: str | None = None,
) -> Table:
    """Create an empty table from a Polars or Arrow schema.

    `format` is "delta" (the default), "hudi" or "iceberg", which is the format of a `catalog`'s tables. In a
    catalog, `uri` is the table's name, and `location` says where it goes if the catalog is not to choose.
    A table with a `primary_key` defaults to `row_updates="merge_on_read"`, others to `"copy_on_write"`.
    The options of its files are those of `Table.set_layout`.
    """
    access = _access(uri, storage_options, catalog, format, location)
    with concerning(access.name):
        key, properties = names_of(primary_key), table_properties or {}
        files = FileOptions(names_of(cluster_by), names_of(bloom_filters), target_size, key_index)
        declaration = Declaration(
            key, names_of(partition_by), row_updates, properties, names_of(sort_by), files
        )
        commit(access, Create(table_schema(schema)), Terms(declaration))
    return Table(access)


def _access(
    uri: Location,
    storage_options: Mapping[str, Any] | None,
    catalog: Mapping[str, str] | None,
    format: str | None,
    location: str | None = None,
) -> Access:
    if catalog is None and location is not None:
        raise InputError("`location` is for a table in a catalog. Give the place as `uri`.", os.fspath(uri))
    if catalog is None:
        return Access.at(uri, storage_options, format or DEFAULT_FORMAT)
    if format not in (None, CATALOG_FORMAT):
        raise InputError(
            f"a catalog keeps {CATALOG_FORMAT} tables, not {format}. Leave one of the two out.",
            os.fspath(uri),
        )
    return Access.in_catalog(catalog, os.fspath(uri).split("."), storage_options, location)
