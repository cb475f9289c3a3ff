"""A catalog that only says where a table is. The table's own log decides its commits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dagster_lake.formats.catalogs.access import Settings, catalog_store
from dagster_lake.model.errors import RefusedError
from dagster_lake.storage.clients.paths import scheme_of
from dagster_lake.storage.store import Store

SparkType = str | Mapping[str, Any]
"""In Spark's JSON."""

_SQL_NAMES = {"long": "bigint", "integer": "int", "short": "smallint", "byte": "tinyint"}


class Registration(NamedTuple):
    format: str
    location: str
    id: str = ""
    """By which credentials are asked for. Empty if it has none to give."""
    is_managed: bool = False
    """Then only the catalog's own engines may write it."""


@dataclass(frozen=True)
class Directory(ABC):
    """Of one table."""

    settings: Settings
    name: tuple[str, ...]

    @property
    def label(self) -> str:
        return ".".join(self.name)

    @abstractmethod
    def find(self) -> Registration | None: ...

    @abstractmethod
    def register(
        self, location: str, fields: Sequence[Mapping[str, Any]], partition_by: Sequence[str]
    ) -> bool:
        """As a Delta table. False if the name is taken."""

    @abstractmethod
    def credentials(self, location: str, table: Registration | None) -> Settings:
        """To write if we may, and otherwise to read. With no table, to create one there."""

    def store(self, location: str, table: Registration | None, storage_options: Settings) -> Store:
        given = self.settings
        with suppress(RefusedError):  # Our own credentials may do.
            given = given if scheme_of(location) == "file" else {**given, **self.credentials(location, table)}
        vend = partial(self._renewed, location)
        return catalog_store(location, storage_options, settings=self.settings, given=given, vend=vend)

    def _renewed(self, location: str) -> Settings:
        return {**self.settings, **self.credentials(location, self.find())}


def sql_type(dtype: SparkType) -> str:
    if isinstance(dtype, str):
        return _SQL_NAMES.get(dtype, dtype)
    if dtype["type"] == "array":
        return f"array<{sql_type(dtype['elementType'])}>"
    if dtype["type"] == "map":
        return f"map<{sql_type(dtype['keyType'])},{sql_type(dtype['valueType'])}>"
    fields = (f"{_quoted(each['name'])}:{sql_type(each['type'])}" for each in dtype["fields"])
    return f"struct<{','.join(fields)}>"


def aws_credentials(key: str, secret: str, token: str | None) -> Settings:
    return {"s3.access-key-id": key, "s3.secret-access-key": secret, "s3.session-token": token}


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name.replace('`', '``')}`"
