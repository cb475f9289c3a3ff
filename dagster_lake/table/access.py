"""A table's folder together with its format: what every operation needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from dagster_lake.formats.registry import DEFAULT_FORMAT, detect_format, format_named
from dagster_lake.model.errors import TableNotFoundError
from dagster_lake.model.format import TableFormat, TableState
from dagster_lake.storage.store import Location, Store


@dataclass(frozen=True)
class Access:
    store: Store
    format: TableFormat

    @classmethod
    def at(
        cls, uri: Location, storage_options: Mapping[str, Any] | None = None, new_format: str = DEFAULT_FORMAT
    ) -> Self:
        """The table in that folder, or else the one of `new_format` that a write would create."""
        store, create = Store(uri, storage_options), format_named(new_format)
        return cls(store, detect_format(store) or create(store))

    @property
    def uri(self) -> str:
        return self.store.uri

    def head(self) -> TableState:
        if (state := self.format.latest()) is None:
            raise self.missing()
        return state

    def missing(self) -> TableNotFoundError:
        return TableNotFoundError(
            "there is no table here. Check the location, or create the table.", self.uri
        )
