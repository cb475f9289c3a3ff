"""The formats by name, and the format of a folder or a catalog's table."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dagster_lake.formats.catalogs.directory import Directory
from dagster_lake.formats.catalogs.glue import GlueDirectory
from dagster_lake.formats.delta.format import DeltaFormat, NamedDeltaFormat, delta_registration
from dagster_lake.formats.hudi.format import HudiFormat
from dagster_lake.formats.iceberg.format import IcebergFormat
from dagster_lake.formats.located import LocatedFormat
from dagster_lake.formats.parquet.format import FolderFormat
from dagster_lake.model.capabilities import SupportsAddFiles
from dagster_lake.model.errors import InputError, error_context
from dagster_lake.model.schema import listed
from dagster_lake.storage.location import Location
from dagster_lake.storage.parallel import started
from dagster_lake.storage.store import Store

DEFAULT_FORMAT = DeltaFormat.name
_CATALOG_FORMATS = {"unity": (DeltaFormat.name,), "glue": (IcebergFormat.name, DeltaFormat.name)}

_FORMATS: dict[str, type[DeltaFormat | IcebergFormat | HudiFormat]] = {
    format_class.name: format_class for format_class in (DeltaFormat, IcebergFormat, HudiFormat)
}
_HINT = "format"
METADATA_FOLDERS = {format_class.folder: name for name, format_class in _FORMATS.items()}
"""The format that each is the sign of."""


def format_icon(name: str) -> str:
    check_format(name)
    return _FORMATS[name].icon


def can_list_foreign_files(name: str) -> bool:
    check_format(name)
    return issubclass(_FORMATS[name], SupportsAddFiles)


def check_format(name: str) -> None:
    if name not in _FORMATS:
        raise InputError(f"there is no format {name!r}. Choose from {listed(_FORMATS)}.")


def format_at(uri: Location, storage_options: Mapping[str, Any] | None, new_format: str) -> LocatedFormat:
    """The table at that place, or else the one of `new_format` that a write would create."""
    check_format(new_format)
    if pinned := IcebergFormat.at_file(os.fspath(uri), storage_options):
        return pinned
    store = Store(uri, storage_options)
    with error_context(store.uri):
        if (last := store.hint(_HINT)) and (found := _FORMATS[last](store)).exists():
            return found
        # A folder can have the metadata of several, and the first then counts.
        candidates, likely = [each(store) for each in _FORMATS.values()], list(_FORMATS).index(new_format) + 1
        for group in (candidates[:likely], candidates[likely:]):
            for found, exists in [(each, started(each.exists, store.io_concurrency)) for each in group]:
                if exists():
                    store.set_hint(_HINT, found.name)
                    return found
    store.check_bucket()
    return candidates[likely - 1]


def plain_folder(store: Store) -> LocatedFormat:
    return FolderFormat(store, METADATA_FOLDERS.keys())


def catalog_formats(catalog: Mapping[str, str]) -> Sequence[str]:
    """Those of the tables that it keeps. The first is the default."""
    return _CATALOG_FORMATS.get(catalog.get("type", "").lower(), (IcebergFormat.name,))


def needs_place(new_format: str) -> bool:
    """Whether a catalog must be told where to put a new table."""
    return new_format != IcebergFormat.name


def format_in(
    catalog: Mapping[str, str],
    name: Sequence[str],
    location: str | None,
    storage_options: Mapping[str, Any],
    new_format: str | None,
) -> LocatedFormat:
    """The table of that name, or else the one of `new_format` that a write would create."""
    formats = catalog_formats(catalog)
    if DeltaFormat.name in formats:
        found = (directory := _directory(catalog, name)).find()
        kind = found.format if found else new_format if new_format in formats else formats[0]
        if kind != IcebergFormat.name or kind not in formats:
            found = found and delta_registration(directory, found)
            return NamedDeltaFormat(directory, found, location, storage_options)
    return IcebergFormat.in_catalog(catalog, name, location, storage_options)


def _directory(catalog: Mapping[str, str], name: Sequence[str]) -> Directory:
    if catalog["type"].lower() == "glue":
        return GlueDirectory.of(catalog, name)
    from dagster_lake.formats.catalogs.unity import UnityDirectory  # Its client is an extra.

    return UnityDirectory.of(catalog, name)
