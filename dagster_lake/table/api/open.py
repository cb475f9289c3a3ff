"""Open and create tables."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import pyarrow as pa

from dagster_lake.formats.registry import DEFAULT_FORMAT, catalog_formats, plain_folder
from dagster_lake.model.column_names import names_of
from dagster_lake.model.errors import InputError, TableExistsError, error_context
from dagster_lake.model.keyword_options import showing_options
from dagster_lake.storage.location import Location
from dagster_lake.storage.store import Store
from dagster_lake.table.api.table import Table
from dagster_lake.table.frames.source import table_schema
from dagster_lake.table.interop.add_files import Conversion
from dagster_lake.table.metadata.file_options import FileKeywords, FileOptions
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.spec import RowUpdates, TableSpec
from dagster_lake.table.transaction.commit import CommitOptions, commit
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
        uri: The table's folder or URL. With a `catalog`, its name, as in "sales.orders".
        storage_options: Passed to fsspec, such as a bucket's credentials.
        catalog: The settings of a PyIceberg catalog, or of Unity Catalog.

    Example::

        table = open_table("lake/orders")
    """
    if catalog is None and _is_parquet_file(os.fspath(uri), storage_options):
        raise InputError("it is one Parquet file. Give its folder.", os.fspath(uri))
    handle = _handle(uri, storage_options, catalog, None)
    with error_context(handle.name):
        if handle.format.current() is None:
            if catalog is not None or not (folder := plain_folder(handle.store)).exists():
                raise handle.missing()
            handle = TableHandle(folder)
    return Table(handle)


def convert_table(
    uri: Location,
    format: str = DEFAULT_FORMAT,
    primary_key: str | Sequence[str] | None = None,
    *,
    table_properties: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Table:
    """Turn a folder of plain Parquet files into a table, in place and without copying.

    From then on the table owns the files: its maintenance replaces and deletes them.

    Args:
        uri: The folder or URL.
        format: "delta" or "iceberg".
        primary_key: The columns that identify a row.
        table_properties: Properties of the table's format, as text.
        storage_options: Passed to fsspec, such as a bucket's credentials.

    Example::

        table = convert_table("exports/orders", "iceberg")
    """
    handle = TableHandle.at(uri, storage_options, format)
    with error_context(handle.name):
        if handle.format.latest() is not None:
            raise TableExistsError(f"it is a table already, in the format {handle.format.name}. Open it.")
        folder, key = TableHandle(plain_folder(handle.store)), names_of(primary_key)
        spec = TableSpec(key, row_updates="merge_on_read" if key else None, properties=table_properties or {})
        commit(handle, Conversion(handle, folder, folder.head()), CommitOptions(spec))
    return Table(handle)


@showing_options
def create_table(
    uri: Location,
    schema: pa.Schema | Mapping[str, Any],
    format: str | None = None,
    primary_key: str | Sequence[str] | None = None,
    partition_by: str | Sequence[str] | None = None,
    *,
    sort_by: str | Sequence[str] | None = None,
    row_updates: RowUpdates | None = None,
    table_properties: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    catalog: Mapping[str, str] | None = None,
    location: str | None = None,
    **options: Unpack[FileKeywords],
) -> Table:
    """Create an empty table.

    Args:
        uri: The table's folder or URL. With a `catalog`, its name, as in "sales.orders".
        schema: A Polars or Arrow schema.
        format: "delta", "iceberg" or "hudi". By default "delta", or the one that a `catalog` keeps.
        primary_key: The columns that identify a row.
        partition_by: The columns by which files are partitioned.
        sort_by: The order of the rows in each file, in formats that keep one.
        row_updates: How stored rows are changed. By default "merge_on_read" for a table with a `primary_key`,
            and otherwise "copy_on_write".
        table_properties: Properties of the table's format, as text.
        storage_options: Passed to fsspec, such as a bucket's credentials.
        catalog: The settings of a PyIceberg catalog, or of Unity Catalog.
        location: Where a catalog's table is stored. By default the catalog chooses.

    Example::

        table = create_table("lake/customers", {"id": pl.Int64, "name": pl.String}, primary_key="id")
    """
    handle = _handle(uri, storage_options, catalog, format, location)
    with error_context(handle.name):
        key, properties = names_of(primary_key), table_properties or {}
        files = FileOptions.given(options)
        spec = TableSpec(key, names_of(partition_by), row_updates, properties, names_of(sort_by), files)
        commit(handle, Create(table_schema(schema)), CommitOptions(spec))
    return Table(handle)


def _is_parquet_file(uri: str, storage_options: Mapping[str, Any] | None) -> bool:
    """Spark names its folders so too, and a bucket may hold an empty marker under a folder's name."""
    folder, _, name = uri.rpartition("/")
    if not name.endswith(".parquet") or folder.endswith(":/"):
        return False
    parent = Store(folder or ".", storage_options)
    entry, local = parent.entry(name), parent.local_path(name)
    return entry is not None and (os.path.isfile(local) if local else entry.size > 0)


def _handle(
    uri: Location,
    storage_options: Mapping[str, Any] | None,
    catalog: Mapping[str, str] | None,
    format: str | None,
    location: str | None = None,
) -> TableHandle:
    if catalog is None and location is not None:
        raise InputError("`location` is for a table in a catalog. Give the place as `uri`.", os.fspath(uri))
    if catalog is None:
        return TableHandle.at(uri, storage_options, format or DEFAULT_FORMAT)
    if format not in (None, *(formats := catalog_formats(catalog))):
        raise InputError(
            f"the catalog keeps {' and '.join(formats)} tables, not {format}. Leave one of the two out.",
            os.fspath(uri),
        )
    return TableHandle.in_catalog(catalog, os.fspath(uri).split("."), storage_options, location, format)
