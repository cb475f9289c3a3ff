"""Where an asset's table is."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import dagster as dg

from dagster_lake.formats.registry import CATALOG_FORMAT, DEFAULT_FORMAT
from dagster_lake.model.errors import InputError, MissingFileError, TableNotFoundError, error_context
from dagster_lake.model.stored import StoredRecord
from dagster_lake.orchestration.config import migration
from dagster_lake.orchestration.config.options import TableOptions
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.orchestration.config.table_options import ParsedTableOptions, parse_table_options
from dagster_lake.orchestration.config.validation import plain_values
from dagster_lake.storage.store import Location, Store
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.state_store import digest

_LOCATING_KEYS = {"uri", "catalog_table"}
_LOCATING_KEYS_OF_LAYOUTS = {"schema", "root_name"}


@dataclass(frozen=True)
class AssetTable:
    key: dg.AssetKey
    handle: TableHandle
    options: ParsedTableOptions
    is_elsewhere: bool
    """Than where its key alone would put it."""

    def not_materialized(self) -> TableNotFoundError:
        return TableNotFoundError(
            f"it does not exist yet. Materialize the asset {self.key.to_user_string()}.", self.handle.name
        )


class _LocationPointer(StoredRecord):
    """Left under the root for an asset whose table is elsewhere, so that its key alone finds it."""

    uri: str
    is_catalog_name: bool = False


def find_table(
    lake: Lake, key: dg.AssetKey, metadata: Mapping[str, Any] | None, *, is_declared: bool
) -> AssetTable:
    """An asset's table, for reading. `is_declared` says that `metadata` is from a definition of the asset.

    A definition may be only a stand-in for another code location's, so it counts if its table exists.
    """
    metadata = metadata or {}
    if (_LOCATING_KEYS | (_LOCATING_KEYS_OF_LAYOUTS if lake.layout else set())) & metadata.keys():
        return asset_table(lake, key, metadata)
    if not is_declared:
        return asset_table(lake, key, {**metadata, **_pointed_to(lake, key)})
    table = asset_table(lake, key, metadata)
    with error_context(table.handle.name):
        exists = table.handle.format.latest() is not None
    if exists or not (pointer := _pointed_to(lake, key)):
        return table
    return asset_table(lake, key, {**metadata, **pointer})


def asset_table(lake: Lake, key: dg.AssetKey, metadata: Mapping[str, Any] | None) -> AssetTable:
    """Where the asset's own definition puts its table."""
    with error_context(key.to_user_string()):
        values = migration.translated(lake.layout, plain_values(metadata))
        options = parse_table_options(values)
        path, usual = (migration.table_path(lake.layout, lake.namespace, key, each) for each in (values, {}))
        handle = _handle(lake, path, options)
        if options["format"] not in (None, handle.format.name):
            raise InputError(
                f"its format is {handle.format.name}, not {options['format']}. Change `format`.", handle.name
            )
        return AssetTable(
            key, handle, options, bool(options["uri"] or options["catalog_table"]) or path != usual
        )


def quarantine_table(lake: Lake, table: AssetTable) -> AssetTable:
    """Beside the table, and found by its key with `_quarantine` added."""
    key, handle = dg.AssetKey([*table.key.path[:-1], f"{table.key.path[-1]}_quarantine"]), table.handle
    place = {"catalog_table" if handle.format.catalog_name else "uri": f"{handle.name}_quarantine"}
    found = asset_table(lake, key, {"format": handle.format.name, **(place if table.is_elsewhere else {})})
    update_location_pointer(lake, found)
    return found


def _pointed_to(lake: Lake, key: dg.AssetKey) -> dict[str, str]:
    """The metadata that leads to the table."""
    if place := _pointer_place(lake, key):
        store, path = place
        with suppress(MissingFileError):
            pointer = _LocationPointer.parse(store.read(path), path)
            return {"catalog_table" if pointer.is_catalog_name else "uri": pointer.uri}
    return {}


def update_location_pointer(lake: Lake, table: AssetTable) -> None:
    wanted = [table.handle.name] if table.is_elsewhere else []
    if (place := _pointer_place(lake, table.key)) and list(_pointed_to(lake, table.key).values()) != wanted:
        store, path = place
        if wanted:
            pointer = _LocationPointer(
                uri=wanted[0], is_catalog_name=table.handle.format.catalog_name is not None
            )
            store.put(path, pointer.model_dump_json().encode())
        else:
            store.delete([path])


def lake_store(lake: Lake, place: Location, storage_options: Mapping[str, str] | None = None) -> Store:
    """By default with the lake's credentials."""
    options = lake.storage_options if storage_options is None else storage_options
    return Store(_resolved(place) if isinstance(place, str) else place, _all_resolved(options))


def spark_remote(lake: Lake) -> str | None:
    return lake.spark_remote and _resolved(lake.spark_remote)


def lake_name(lake: Lake) -> str:
    """Tells apart the lakes that share a source."""
    if lake.root is not None:
        return lake_store(lake, lake.root).uri
    catalog = _all_resolved(lake.catalog or {})
    return f"the catalog {digest(repr([catalog.get(key) for key in ('name', 'uri', 'warehouse')])):x}"


def _handle(lake: Lake, path: list[str], options: TableOptions) -> TableHandle:
    default = DEFAULT_FORMAT if lake.catalog is None else CATALOG_FORMAT
    new_format = options["format"] or _resolved(lake.format or default)
    uri, storage_options = options["uri"], _all_resolved(lake.storage_options)
    if options["catalog_table"] is not None:
        if lake.catalog is None:
            raise InputError("`catalog_table` names a table in a catalog. Give the LakeResource a `catalog`.")
        return TableHandle.in_catalog(
            _all_resolved(lake.catalog), options["catalog_table"].split("."), storage_options
        )
    if uri is None and lake.root is not None:
        if any(part in {"", ".", ".."} or {"/", "\\"} & set(part) for part in path):
            raise InputError(f"the asset key {path} cannot be a path under the root. Give the asset a `uri`.")
        uri = "/".join([_resolved(os.fspath(lake.root)).rstrip("/"), *path])
    if lake.catalog is not None and options["uri"] is None:
        location = Store(uri, storage_options).url if uri else None
        listed = TableHandle.in_catalog(_all_resolved(lake.catalog), path, storage_options, location)
        # `lake.table(key)` does not know the asset's format, so a table that exists decides.
        if listed.format.latest() is not None or (
            new_format == CATALOG_FORMAT
            and (uri is None or TableHandle.at(uri, storage_options).format.latest() is None)
        ):
            return listed
    if uri is None:
        raise InputError(
            f"the catalog cannot hold a {new_format} table. Give the resource a `root` or the asset a `uri`."
        )
    return TableHandle.at(uri, storage_options, new_format)


def _pointer_place(lake: Lake, key: dg.AssetKey) -> tuple[Store, str] | None:
    if lake.root is None:
        return None
    return lake_store(lake, lake.root), f"_lake/locations/{quote(key.to_user_string(), safe='')}.json"


def _all_resolved(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: _resolved(value) for name, value in settings.items()}


def _resolved(value: str) -> str:
    """Dagster resolves an EnvVar only within a run."""
    if not isinstance(value, dg.EnvVar):
        return value
    if (found := value.get_value()) is None:
        raise InputError(f"The lake needs the environment variable {value.env_var_name}. Set it.")
    return found
