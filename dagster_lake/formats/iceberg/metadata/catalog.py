"""A table whose current metadata a PyIceberg catalog keeps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from pyiceberg import exceptions
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.sorting import SortOrder
from pyiceberg.table.update import TableRequirement, TableUpdate

from dagster_lake.formats.catalogs.access import (
    Settings,
    asking,
    catalog_store,
    pyiceberg_catalog,
    undisguised,
)
from dagster_lake.formats.iceberg.metadata.attachments import is_attachment
from dagster_lake.formats.iceberg.metadata.pointers import Pointer
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.model.errors import RefusedError, TableNotFoundError, UnsupportedError
from dagster_lake.storage.best_effort import warn
from dagster_lake.storage.store import Store

_LISTS = {
    "schemas": ("add-schema", "schema"),
    "partition-specs": ("add-spec", "spec"),
    "sort-orders": ("add-sort-order", "sort-order"),
}
_DEFAULTS = {
    "current-schema-id": ("set-current-schema", "schema-id"),
    "default-spec-id": ("set-default-spec", "spec-id"),
    "default-sort-order-id": ("set-default-sort-order", "sort-order-id"),
}


class CatalogPointer(Pointer):
    def __init__(
        self,
        settings: Mapping[str, str],
        name: Sequence[str],
        location: str | None,
        storage_options: Mapping[str, Any],
    ) -> None:
        """`location` is for a new table. None leaves it to the catalog."""
        self._settings = dict(settings)
        self._name = tuple(name) if len(name) > 1 else ("default", *name)
        self._location = location
        self._storage_options = storage_options
        self._table: Table | None = None
        self._seen: IcebergMetadata | None = None
        self._bound: tuple[str, Store] | None = None
        self.label = ".".join(self._name)
        self._asking = partial(asking, self._settings, self.label)
        self._catalog = partial(pyiceberg_catalog, self._settings)

    @property
    def store(self) -> Store:
        if self._bound is None and self.load() is None:
            raise TableNotFoundError(
                "the catalog has no such table. Check the name, or create it.", self.label
            )
        assert self._bound is not None
        return self._bound[1]

    def load(self) -> IcebergMetadata | None:
        self._seen = None
        with self._asking("load it"):
            try:
                self._table = table = self._catalog().load_table(self._name)
            except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
                return None
            location = table.metadata.location
            if self._bound is None or self._bound[0] != location:
                store = catalog_store(
                    location,
                    self._storage_options,
                    settings=self._settings,
                    given=table.io.properties,
                    vend=partial(_vend, self._settings, self._name),
                )
                self._bound = location, store
            self._seen = seen = IcebergMetadata.of(
                undisguised(table.metadata.model_dump(mode="json")), table.metadata_location
            )
            return seen

    def seen(self) -> IcebergMetadata | None:
        return self._seen or self.load()

    def check_writable(self, metadata: IcebergMetadata) -> None:
        with self._asking("connect"):
            is_rest = isinstance(self._catalog(), RestCatalog)
        if metadata.format_version > 2 and not is_rest:  # There PyIceberg would write the metadata file.
            raise UnsupportedError(
                "format version 3 can be written only through a REST catalog, or with none. Use version 2."
            )

    def swap(self, old: IcebergMetadata | None, new: Json) -> bool:
        if old is None:
            return self._create(new)
        self.store.check_writable()
        current = self.load()
        if current is None or current.path != old.path:
            return False
        requirements, updates = _requirements(old, new), list(_updates(old, IcebergMetadata(new)))
        attachments = list(_attachment_updates(old.json, new)) if self.takes_attachments else []
        try:
            return self._commit(requirements, updates + attachments)
        except RefusedError as error:
            if not attachments or not updates:
                raise
            has_won = self._commit(requirements, updates)
            warn(f"Another engine's removal of orphans may delete its state, since {error.message}")
            self.takes_attachments = False
            return has_won

    def _commit(self, requirements: Sequence[Json], updates: Sequence[Json]) -> bool:
        assert self._table is not None
        asked = TypeAdapter(tuple[TableRequirement, ...]).validate_python(requirements)
        steps = TypeAdapter(tuple[TableUpdate, ...]).validate_python(updates)
        with self._asking("commit"):
            try:
                self._catalog().commit_table(self._table, asked, steps)
            except exceptions.CommitFailedException:
                return False
            finally:
                self._seen = None
        return True

    def _create(self, new: Json) -> bool:
        order = next(each for each in new["sort-orders"] if each["order-id"] == new["default-sort-order-id"])
        with self._asking("create it"):
            catalog = self._catalog()
            for depth in range(1, len(self._name)):
                with suppress(exceptions.NamespaceAlreadyExistsError):
                    if not catalog.namespace_exists(self._name[:depth]):
                        catalog.create_namespace(self._name[:depth])
            try:
                catalog.create_table(
                    self._name,
                    Schema.model_validate(new["schemas"][0]),
                    self._location,
                    PartitionSpec.model_validate(new["partition-specs"][0]),
                    SortOrder.model_validate(order),
                    new["properties"] | {"format-version": str(new["format-version"])},
                )
            except exceptions.TableAlreadyExistsError:
                return False
        return True


def _vend(settings: Settings, name: tuple[str, ...]) -> Settings:
    with asking(settings, ".".join(name), "renew its credentials"):
        return pyiceberg_catalog(settings).load_table(name).io.properties


def _requirements(old: IcebergMetadata, new: Json) -> list[Json]:
    refs = dict.fromkeys(["main", *(new.get("refs") or ())]) | {
        n: r["snapshot-id"] for n, r in old.refs.items()
    }
    return [
        {"type": "assert-table-uuid", "uuid": old.json["table-uuid"]},
        {"type": "assert-current-schema-id", "current-schema-id": old.json["current-schema-id"]},
        {"type": "assert-last-assigned-field-id", "last-assigned-field-id": old.json["last-column-id"]},
        {"type": "assert-default-sort-order-id", "default-sort-order-id": old.json["default-sort-order-id"]},
        {"type": "assert-default-spec-id", "default-spec-id": old.json["default-spec-id"]},
        *(
            {"type": "assert-ref-snapshot-id", "ref": name, "snapshot-id": number}
            for name, number in refs.items()
        ),
    ]


def _updates(old: IcebergMetadata, new: IcebergMetadata) -> Iterator[Json]:
    """The steps of the REST protocol that lead from one metadata to the other."""
    if new.format_version > old.format_version:
        yield {"action": "upgrade-format-version", "format-version": new.format_version}
    for (key, (action, member)), (default, (setter, number)) in zip(
        _LISTS.items(), _DEFAULTS.items(), strict=True
    ):
        added = new.json[key][len(old.json[key]) :]
        yield from ({"action": action, member: each} for each in added)
        if new.json[default] != old.json[default]:
            yield {"action": setter, number: -1 if added else new.json[default]}
    yield from (
        {"action": "add-snapshot", "snapshot": new.snapshots[n]}
        for n in new.snapshots.keys() - old.snapshots.keys()
    )
    for name, ref in new.refs.items():
        if old.refs.get(name) != ref:
            yield {"action": "set-snapshot-ref", "ref-name": name, **ref}
    yield from (
        {"action": "remove-snapshot-ref", "ref-name": name} for name in old.refs.keys() - new.refs.keys()
    )
    yield from (
        {"action": "remove-snapshots", "snapshot-ids": [n]}
        for n in old.snapshots.keys() - new.snapshots.keys()
    )
    if changed := {key: value for key, value in new.properties.items() if old.properties.get(key) != value}:
        yield {"action": "set-properties", "updates": changed}
    if removed := old.properties.keys() - new.properties.keys():
        yield {"action": "remove-properties", "removals": sorted(removed)}


def _attachment_updates(old: Json, new: Json) -> Iterator[Json]:
    before, after = (
        {each["snapshot-id"]: each for each in metadata.get("statistics") or () if is_attachment(each)}
        for metadata in (old, new)
    )
    yield from ({"action": "set-statistics", "statistics": after[n]} for n in after.keys() - before.keys())
    yield from ({"action": "remove-statistics", "snapshot-id": n} for n in before.keys() - after.keys())
