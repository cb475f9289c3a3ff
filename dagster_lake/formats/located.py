"""A table format together with the storage of its table."""

from abc import abstractmethod

from dagster_lake.model.format import TableFormat
from dagster_lake.storage.store import Store


class LocatedFormat(TableFormat):
    catalog_name: str | None = None
    """Set for a catalog's table, which has no storage until the catalog has created it."""

    @property
    @abstractmethod
    def store(self) -> Store: ...
