"""A table's storage together with its format: what every operation needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dagster_lake.formats.located import LocatedFormat
from dagster_lake.formats.registry import DEFAULT_FORMAT, format_at, format_in
from dagster_lake.model.errors import TableNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.storage.store import Location, Store


@dataclass(frozen=True)
class TableHandle:
    format: LocatedFormat

    @classmethod
    def at(
        cls, uri: Location, storage_options: Mapping[str, Any] | None, new_format: str = DEFAULT_FORMAT
    ) -> Self:
        return cls(format_at(uri, storage_options, new_format))

    @classmethod
    def in_catalog(
        cls,
        catalog: Mapping[str, str],
        name: Sequence[str],
        storage_options: Mapping[str, Any] | None,
        location: str | None = None,
    ) -> Self:
        return cls(format_in(catalog, name, location, storage_options))

    @property
    def store(self) -> Store:
        return self.format.store

    @property
    def name(self) -> str:
        """What messages and holds call the table."""
        return self.format.catalog_name or self.store.uri

    def head(self) -> TableState:
        if (state := self.format.latest()) is None:
            raise self.missing()
        return state

    def missing(self) -> TableNotFoundError:
        return TableNotFoundError(
            "there is no such table. Check the name or location, or create it.", self.name
        )
