"""The formats by name, and the format of a folder or a catalog's table."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dagster_lake.formats.delta.format import DeltaFormat
from dagster_lake.formats.hudi.format import HudiFormat
from dagster_lake.formats.iceberg.format import IcebergFormat
from dagster_lake.formats.located import LocatedFormat
from dagster_lake.formats.parquet.format import FolderFormat
from dagster_lake.model.errors import InputError, error_context
from dagster_lake.model.schema import listed
from dagster_lake.storage.parallel import started
from dagster_lake.storage.store import Location, Store

DEFAULT_FORMAT = DeltaFormat.name
CATALOG_FORMAT = IcebergFormat.name
"""The format of the tables that a catalog keeps."""

_FORMATS: dict[str, type[DeltaFormat | IcebergFormat | HudiFormat]] = {
    format_class.name: format_class for format_class in (DeltaFormat, IcebergFormat, HudiFormat)
}
_HINT = "format"
METADATA_FOLDERS = {format_class.folder: name for name, format_class in _FORMATS.items()}
"""The format that each is the sign of."""


def format_icon(name: str) -> str:
    check_format(name)
    return _FORMATS[name].icon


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


def format_in(
    catalog: Mapping[str, str],
    name: Sequence[str],
    location: str | None,
    storage_options: Mapping[str, Any] | None,
) -> LocatedFormat:
    return IcebergFormat.in_catalog(catalog, name, location, storage_options or {})
