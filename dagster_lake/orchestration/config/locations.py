"""Where an asset's table is."""

import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeVar, cast
from urllib.parse import quote

import dagster as dg
from fsspec.registry import known_implementations

from dagster_lake.formats.registry import DEFAULT_FORMAT, catalog_formats, needs_place
from dagster_lake.model.commit import Commit
from dagster_lake.model.digest import digest
from dagster_lake.model.errors import (
    InputError,
    LakeError,
    TableNotFoundError,
    UnsupportedError,
    error_context,
)
from dagster_lake.model.sizes import parsed_size
from dagster_lake.model.stored import StoredRecord
from dagster_lake.orchestration.config import migration
from dagster_lake.orchestration.config.options import TableOptions
from dagster_lake.orchestration.config.settings import Lake, ReadOnlyLake, production_of
from dagster_lake.orchestration.config.table_options import ParsedTableOptions, parse_table_options
from dagster_lake.orchestration.config.validation import plain_values
from dagster_lake.storage.cache.folder import Cache
from dagster_lake.storage.location import Location
from dagster_lake.storage.parallel import started
from dagster_lake.storage.store import CACHE_OPTION, READ_ONLY_OPTION, Store
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.spec import RowUpdates
from dagster_lake.table.write.quarantine import QUARANTINE_SUFFIX

_Answer = TypeVar("_Answer")

_SMALLEST_CACHE = 2**14
_LOCATING_KEYS = ("uri", "catalog_table")
_LOCATING_KEYS_OF_LAYOUTS = (*_LOCATING_KEYS, "schema", "root_name")


@dataclass(frozen=True)
class AssetTable:
    key: dg.AssetKey
    handle: TableHandle
    options: ParsedTableOptions
    is_elsewhere: bool
    """Than where its key alone would put it."""
    in_production: str | None = field(default=None, kw_only=True)
    """Where else it was looked for."""

    def not_materialized(self) -> TableNotFoundError:
        name = self.key.to_user_string()
        hint = " A quarantine table is made with its first row." if name.endswith(QUARANTINE_SUFFIX) else ""
        hint += f" Production has none at {self.in_production} either." if self.in_production else ""
        return TableNotFoundError(
            f"it does not exist yet. Materialize the asset {name.removesuffix(QUARANTINE_SUFFIX)}.{hint}",
            self.handle.name,
        )


class _LocationPointer(StoredRecord):
    """Left under the root for an asset whose table is elsewhere, so that its key alone finds it."""

    uri: str
    is_catalog_name: bool = False


class Lookups:
    """The tables and pointers that one step has looked up, so that it asks storage about each only once."""

    def __init__(self, run_id: str | None = None) -> None:
        self.run_id = run_id
        self._answers: dict[int, Callable[[], Any]] = {}

    def begin(
        self, question: object, ask: Callable[[], _Answer], io_concurrency: int = 0
    ) -> Callable[[], _Answer]:
        """Gives a call that waits for the answer."""
        if (name := digest(repr(question))) not in self._answers:
            self._answers[name] = started(ask, io_concurrency)
        return self._answers[name]


def find_table(
    lake: Lake, key: dg.AssetKey, metadata: Mapping[str, Any], lookups: Lookups | None = None
) -> AssetTable:
    """An asset's table, for its readers. A development lake that lacks it gives production's, read-only."""
    own = find_own_table(lake, key, metadata, lookups)
    with error_context(own.handle.name):
        if (production := production_of(lake)) is None or own.handle.recent():
            return own
    if (name := key.to_user_string()).endswith(QUARANTINE_SUFFIX):  # It is made only with its first row.
        owner = dg.AssetKey.from_user_string(name.removesuffix(QUARANTINE_SUFFIX))
        if find_own_table(lake, owner, {}, lookups).handle.recent():
            return own
    deferred = find_own_table(production, key, metadata, lookups)
    with error_context(deferred.handle.name):
        return deferred if deferred.handle.recent() else replace(own, in_production=deferred.handle.name)


def find_own_table(
    lake: Lake, key: dg.AssetKey, metadata: Mapping[str, Any], lookups: Lookups | None = None
) -> AssetTable:
    """Where `metadata` says, or else where it was last written.

    A definition that names no place says nothing, since it may be a stand-in for another code location's.
    """
    with error_context(key.to_user_string()):
        lookups = lookups or Lookups()
        usual = partial(asset_table, lake, key, metadata, lookups)
        if place_options(lake, metadata):
            return usual()
        read = begin_reading_pointer(lake, key, lookups)
        with suppress(LakeError):  # It is looked up meanwhile. A failure that matters is met again below.
            usual()
        if (pointer := read()) is None:
            return usual()
        option = "catalog_table" if pointer.is_catalog_name else "uri"
        table = asset_table(lake, key, {**metadata, option: pointer.uri}, lookups)
        return usual() if _is_succeeded(lake, table, lookups) else table


def place_options(lake: Lake, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Those that say where the table is."""
    names = _LOCATING_KEYS_OF_LAYOUTS if lake.layout else _LOCATING_KEYS
    given = _of_lake(lake, metadata)
    return {name: given[name] for name in names if name in given}


def _of_lake(lake: Lake, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A place that an asset names is production's."""
    ignored = _LOCATING_KEYS if lake.defer_to else ()
    return {name: value for name, value in plain_values(metadata).items() if name not in ignored}


def asset_table(
    lake: Lake, key: dg.AssetKey, metadata: Mapping[str, Any] | None, lookups: Lookups | None = None
) -> AssetTable:
    """Where the asset's own definition puts its table."""
    with error_context(key.to_user_string()):
        values = migration.translated(lake.layout, _of_lake(lake, metadata))
        options = parse_table_options(values)
        path, usual = (migration.table_path(lake.layout, lake.namespace, key, each) for each in (values, {}))
        place = [options["format"] or default_format(lake), options["uri"], options["catalog_table"], path]
        question = place, lake.root, lake.catalog, _all_resolved(lake.storage_options), lake.cache_dir
        lookups = lookups or Lookups()
        handle = lookups.begin(
            question, lambda: replace(_handle(lake, path, options), run_id=lookups.run_id)
        )()
        if options["format"] not in (None, handle.format.name):
            raise InputError(
                f"its format is {handle.format.name}, not {options['format']}. Change `format`.", handle.name
            )
        return AssetTable(
            key, handle, options, bool(options["uri"] or options["catalog_table"]) or path != usual
        )


def quarantine_key(key: dg.AssetKey) -> dg.AssetKey:
    return dg.AssetKey([*key.path[:-1], key.path[-1] + QUARANTINE_SUFFIX])


def quarantine_beside(lake: Lake, table: AssetTable, format: str | None) -> AssetTable:
    """The place of its quarantine table. With no `format`, whatever table is there."""
    handle = table.handle
    place = {"catalog_table" if handle.format.catalog_name else "uri": handle.name + QUARANTINE_SUFFIX}
    metadata = {"format": format, **(place if table.is_elsewhere else {})}
    return asset_table(lake, quarantine_key(table.key), metadata, Lookups(handle.run_id))


def quarantine_table(lake: Lake, table: AssetTable) -> AssetTable:
    """Beside the table, and found by its key with `_quarantine` added."""
    found = quarantine_beside(lake, table, table.handle.format.name)
    update_location_pointer(lake, found, Lookups())
    return found


def update_location_pointer(lake: Lake, table: AssetTable, lookups: Lookups) -> None:
    if (place := _pointer_place(lake, table.key)) is None:
        return
    wanted = None
    if table.is_elsewhere:
        is_catalog_name = table.handle.format.catalog_name is not None
        wanted = _LocationPointer(uri=table.handle.name, is_catalog_name=is_catalog_name)
    if begin_reading_pointer(lake, table.key, lookups)() != wanted:
        store, path = place
        if wanted:
            store.put(path, wanted.model_dump_json().encode())
        else:
            store.delete([path])


def begin_reading_pointer(
    lake: Lake, key: dg.AssetKey, lookups: Lookups
) -> Callable[[], _LocationPointer | None]:
    """Gives a call that waits for it."""
    if (place := _pointer_place(lake, key)) is None:
        return lambda: None
    store, path = place

    def read() -> _LocationPointer | None:
        return None if (text := store.read_if_any(path)) is None else _LocationPointer.parse(text, path)

    return lookups.begin(store.url_of(path), read, store.io_concurrency)


def _is_succeeded(lake: Lake, table: AssetTable, lookups: Lookups) -> bool:
    """Whether its key has passed to a source at the usual place, whose writer knows of no pointer.

    That table began after `table` was last written, unlike one that was left behind. And no asset wrote it,
    unlike one that another key maps to.
    """
    written, has_rows = cache(lambda: next(_commits(table.handle), None)), False
    try:
        for commit in _commits(asset_table(lake, table.key, {}, lookups).handle):
            if commit.info and commit.info.write_id:
                return False
            if (last := written()) and commit.timestamp <= last.timestamp:
                return False
            has_rows |= commit.changes_rows
    except LakeError as error:  # The asset may have moved because its usual place is of no use.
        dg.get_dagster_logger().debug(f"{table.key.to_user_string()} is taken to be where it moved. {error}")
        return False
    return has_rows


def _commits(handle: TableHandle) -> Iterator[Commit]:
    """Newest first."""
    with error_context(handle.name):
        if state := handle.recent():
            yield from handle.format.commits(state)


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


def default_format(lake: Lake) -> str:
    if not lake.format and (production := production_of(lake)):
        return default_format(production)
    return _resolved(lake.format or next(iter(formats_in_catalog(lake)), DEFAULT_FORMAT))


def default_row_updates(lake: Lake) -> RowUpdates | None:
    """A spec checks it."""
    return cast(RowUpdates | None, lake.row_updates and _resolved(lake.row_updates))


def uri_under_root(lake: Lake, path: list[str]) -> str | None:
    return None if lake.root is None else "/".join([_resolved(os.fspath(lake.root)).rstrip("/"), *path])


def _handle(lake: Lake, path: list[str], options: TableOptions) -> TableHandle:
    new_format = options["format"] or default_format(lake)
    uri, storage_options = options["uri"], _storage_options(lake)
    if options["catalog_table"] is not None:
        if lake.catalog is None:
            raise InputError("`catalog_table` names a table in a catalog. Give the LakeResource a `catalog`.")
        catalog, name = _all_resolved(lake.catalog), options["catalog_table"].split(".")
        place = uri_under_root(lake, name) if needs_place(new_format) else None
        return TableHandle.in_catalog(catalog, name, storage_options, place, new_format)
    if uri is None and lake.root is not None:
        if any(part in {"", ".", ".."} or {"/", "\\"} & set(part) for part in path):
            raise InputError(f"the asset key {path} cannot be a path under the root. Give the asset a `uri`.")
        uri = uri_under_root(lake, path)
    if production := production_of(lake):
        check_apart(lake, production)
    elif (
        lake.catalog is not None
        and options["uri"] is None
        and (listed := _in_catalog(lake, path, uri, new_format))
    ):
        return listed
    if uri is None:
        raise InputError(
            f"the catalog cannot hold a {new_format} table. Give the resource a `root` or the asset a `uri`."
        )
    return TableHandle.at(uri, storage_options, new_format)


def _in_catalog(lake: Lake, path: list[str], uri: Location | None, new_format: str) -> TableHandle | None:
    """None if its folder under the root is to be used instead.

    `lake.table(key)` does not know the asset's format, so a table that exists decides.
    """
    formats, options = formats_in_catalog(lake), _storage_options(lake)
    location = Store(uri, options).url if uri else None
    in_folder = cache(lambda: TableHandle.at(uri, options).recent() if uri else None)
    try:
        listed = TableHandle.in_catalog(
            _all_resolved(lake.catalog or {}), path, options, location, new_format
        )
    except (InputError, UnsupportedError):  # It can have no such name, or has something else under it.
        if uri and (new_format != formats[0] or in_folder()):
            return None
        raise
    is_placed_by_us = needs_place(listed.format.name)
    if head := listed.recent():
        if not location or folder_name(listed.store.url) == folder_name(location):
            return listed
        if is_placed_by_us:
            return None if in_folder() else listed
        # Only assets leave records. Without any, it may be the folder's successor or a stranger's table.
        if not head.records and (found := in_folder()) and found.records:
            raise InputError(
                f"assets have written the folder {location}, and the catalog has another table of this name, "
                f"at {listed.store.uri}. Choose one: give the asset a `uri` or a `catalog_table`.",
                listed.name,
            )
        return listed
    if new_format not in formats:
        return None
    # A first version with no rows is what a failure to register a new table leaves.
    is_free = (found := in_folder()) is None or (
        is_placed_by_us and found.version == 0 and not found.row_count()
    )
    return listed if is_free else None


def formats_in_catalog(lake: Lake) -> Sequence[str]:
    """It needs none of the catalog's secrets."""
    return () if lake.catalog is None else catalog_formats({"type": _resolved(lake.catalog.get("type", ""))})


def check_apart(lake: Lake, production: Lake) -> None:
    own, other = (each.root and folder_name(_resolved(os.fspath(each.root))) for each in (lake, production))
    if not own or (other and (own.startswith(other) or other.startswith(own))):
        raise InputError(
            "a lake with `defer_to` needs a `root` apart from production's, with neither inside the other."
        )


def folder_name(uri: str) -> str:
    """The same for all spellings. It ends in a slash."""
    protocol, _, path = uri.rpartition("://")
    if protocol in ("", "file", "local"):
        return os.path.join(os.path.realpath(os.path.expanduser(path)), "")
    # s3:// and s3a:// are one file system.
    return f"{known_implementations.get(protocol, {}).get('class', protocol)}://{posixpath.normpath(path)}/"


def _storage_options(lake: Lake) -> dict[str, Any]:
    options: dict[str, Any] = {**_all_resolved(lake.storage_options)}
    if isinstance(lake, ReadOnlyLake):
        options[READ_ONLY_OPTION] = True
    if lake.cache_dir is not None:
        options[CACHE_OPTION] = cache_at(_resolved(os.fspath(lake.cache_dir)), _resolved(lake.cache_size))
    return options


def cache_at(folder: str, size: str) -> Cache:
    if not folder or "://" in folder:
        raise InputError(f"`cache_dir` must be a local folder, not {folder!r}. Correct it, or leave it out.")
    if "$" in folder:
        raise InputError(f"`cache_dir` is {folder!r}, in which no variable is expanded. Use dg.EnvVar, or ~.")
    if (limit := parsed_size(size, "`cache_size` is")) < _SMALLEST_CACHE:
        raise InputError(
            f"`cache_size` is {limit} bytes, too few to be of use. Give it a unit, as in 10 GiB."
        )
    return Cache(folder, limit)


def _pointer_place(lake: Lake, key: dg.AssetKey) -> tuple[Store, str] | None:
    if lake.root is None or lake.defer_to:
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
