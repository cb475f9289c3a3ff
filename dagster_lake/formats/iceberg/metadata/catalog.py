"""A table whose current metadata a PyIceberg catalog keeps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from pydantic import TypeAdapter
from pyiceberg import exceptions
from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.io.fsspec import FsspecFileIO
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.sorting import SortOrder
from pyiceberg.table.update import TableRequirement, TableUpdate

from dagster_lake.formats.iceberg.metadata.pointers import Pointer
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.model.errors import LakeError, StorageError, TableNotFoundError, UnsupportedError
from dagster_lake.storage.redaction import redacted
from dagster_lake.storage.store import Store

_STORAGE_SETTINGS = ("s3.", "adls.", "gcs.", "client.")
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
        self._bound: tuple[object, Store] | None = None
        self.label = ".".join(self._name)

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
            # Vended credentials run out, so the newest are taken up at each load.
            given = {
                key: value for key, value in table.io.properties.items() if key.startswith(_STORAGE_SETTINGS)
            }
            location = table.metadata.location
            if self._bound is None or self._bound[0] != (location, given):
                scheme, _, rest = location.partition("://")
                is_vended = given and rest and scheme != "file"
                vended = (
                    FsspecFileIO(table.io.properties).get_fs(scheme, urlsplit(location).hostname)
                    if is_vended
                    else None
                )
                self._bound = (location, given), Store(location, self._storage_options, vended)
            self._seen = seen = IcebergMetadata.of(
                table.metadata.model_dump(mode="json"), table.metadata_location
            )
            return seen

    def seen(self) -> IcebergMetadata | None:
        return self._seen or self.load()

    def check_writable(self, metadata: IcebergMetadata) -> None:
        if metadata.format_version > 2:
            raise UnsupportedError(
                "format version 3 cannot be written through a PyIceberg catalog. Use version 2."
            )

    def swap(self, old: IcebergMetadata | None, new: Json) -> bool:
        if old is None:
            return self._create(new)
        self.store.check_writable()
        current = self.load()
        if current is None or self._table is None or current.path != old.path:
            return False
        requirements = TypeAdapter(tuple[TableRequirement, ...]).validate_python(_requirements(old, new))
        updates = TypeAdapter(tuple[TableUpdate, ...]).validate_python(
            list(_updates(old, IcebergMetadata(new)))
        )
        with self._asking("commit"):
            try:
                self._catalog().commit_table(self._table, requirements, updates)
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
                    new["properties"],
                )
            except exceptions.TableAlreadyExistsError:
                return False
        return True

    def _catalog(self) -> Catalog:
        return _connect(tuple(sorted(self._settings.items())))

    @contextmanager
    def _asking(self, action: str) -> Iterator[None]:
        try:
            yield
        except LakeError:
            raise
        except Exception as error:  # Each catalog has its own family of errors.
            words, cause = redacted(error, self._settings)
            raise StorageError(
                f"the catalog could not {action} ({words}). Check the catalog's settings.", self.label
            ) from cause


@lru_cache(maxsize=8)
def _connect(settings: tuple[tuple[str, str], ...]) -> Catalog:
    properties = dict(settings)
    return load_catalog(properties.pop("name", "default"), **properties)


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
