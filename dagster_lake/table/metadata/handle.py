"""A table's storage together with its format: what every operation needs."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dagster_lake.formats.located import LocatedFormat
from dagster_lake.formats.registry import DEFAULT_FORMAT, format_at, format_in
from dagster_lake.model.digest import digest
from dagster_lake.model.errors import TableNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.storage.location import Location
from dagster_lake.storage.store import Store

RECENT_SECONDS = 5
"""A write that started from an older head would too often be done in vain."""


@dataclass
class _Moment:
    at: float = field(default_factory=time.monotonic)


_last_commit = _Moment()
"""Of this process, to any table."""


@dataclass(frozen=True)
class TableHandle:
    format: LocatedFormat
    catalog: str | None = None
    _look: _Moment = field(default_factory=_Moment, compare=False)
    run_id: str | None = field(default=None, compare=False)
    """What its commits name as their run."""

    @classmethod
    def at(
        cls, uri: Location, storage_options: Mapping[str, Any] | None, new_format: str = DEFAULT_FORMAT
    ) -> Self:
        look = _Moment()
        return cls(format_at(uri, storage_options, new_format), None, look)

    @classmethod
    def in_catalog(
        cls,
        catalog: Mapping[str, str],
        name: Sequence[str],
        storage_options: Mapping[str, Any] | None,
        location: str | None = None,
        new_format: str | None = None,
    ) -> Self:
        found = format_in(catalog, name, location, storage_options or {}, new_format)
        return cls(found, catalog_label(catalog))

    @property
    def store(self) -> Store:
        return self.format.store

    @property
    def name(self) -> str:
        """What messages call the table."""
        return self.format.catalog_name or self.store.uri

    @property
    def full_name(self) -> str:
        """Differs even between the tables that have one name in two catalogs."""
        return f"{self.name} in {self.catalog}" if self.catalog else self.name

    def head(self) -> TableState:
        if (state := self.format.latest()) is None:
            raise self.missing()
        return state

    def recent(self) -> TableState | None:
        """For a step, which looks a head up once: again only after a long time, or after a write by hand."""
        if self._look.at >= max(_last_commit.at, time.monotonic() - RECENT_SECONDS):
            return self.format.current()
        self._look.at = time.monotonic()
        return self.format.latest()

    def recent_head(self) -> TableState:
        if (state := self.recent()) is None:
            raise self.missing()
        return state

    def note_commit(self) -> None:
        _last_commit.at = self._look.at = time.monotonic()

    def missing(self) -> TableNotFoundError:
        return TableNotFoundError(
            "there is no such table. Check the name or location, or create it.", self.name
        )


def catalog_label(catalog: Mapping[str, str]) -> str:
    """Spells out no setting, since a URI can hold a password."""
    uri = re.sub(r"//[^/]*@", "//", catalog.get("uri", ""))  # It must outlast a change of the password.
    others = [catalog.get(key) for key in ("name", "warehouse", "glue.id", "glue.region", "prefix")]
    return f"the catalog {digest(repr([uri, *others])) >> 31:08x}"
