"""A table's state, as one commit finds it and leaves it. Every kind is read and written through here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Self

import polars as pl
import pyarrow as pa

from dagster_lake.model.format import TableState
from dagster_lake.model.schema import column, polars_schema
from dagster_lake.model.state_paths import STATE, state_path
from dagster_lake.model.types import storable, widens
from dagster_lake.storage.store import Store
from dagster_lake.table.metadata.state_store import read_state, write_state, write_state_file
from dagster_lake.table.state.columns import as_now, names_by_identity
from dagster_lake.table.state.kinds import StateKind, kind_of


@dataclass
class State:
    store: Store
    schema: pa.Schema
    """The table's, as it will be after the commit."""
    files: dict[str, int]
    """By record, the number of its file."""
    written: list[str] = field(default_factory=list)
    """The paths of the new files."""

    @classmethod
    def of(cls, store: Store, table: TableState) -> Self:
        files = {name: number for name, number in table.records.items() if name.startswith(STATE)}
        return cls(store, table.metadata.schema, files)

    def records(self, kind: StateKind) -> list[str]:
        return [record for record in self.files if kind_of(record) is kind]

    def records_with_table_columns(self) -> list[str]:
        return [record for record in self.files if kind_of(record).has_table_columns]

    def read(self, record: str) -> pl.DataFrame | None:
        """Raises GapError if its file is lost."""
        if record not in self.files:
            return None
        entries, names = read_state(self.store, self.files[record])
        if not kind_of(record).has_table_columns:
            return entries
        # A file that names no identities was written under these names, or `migrate` would have stamped it.
        return as_now(entries, names or dict(names_by_identity(self.schema)), self.schema)

    def recent(
        self, record: str, retention: timedelta, *, arrived: str, sequence: Mapping[str, str]
    ) -> pl.DataFrame | None:
        """The entries that have not lapsed. `sequence` tells whose values some of their columns have."""
        if (entries := self.read(record)) is None:
            return None
        for at, name in sequence.items():
            held = storable(entries.select(at).clear().to_arrow().schema.field(at).type)
            if not widens(held, storable(self.schema.field(name).type)):
                return None  # Another engine has replaced the column, and the old values order nothing.
            entries = entries.with_columns(column(at).cast(polars_schema(self.schema)[name]))
        return entries.filter(pl.col(arrived) > datetime.now(UTC) - retention)

    def put(self, entries: pl.DataFrame, *records: str) -> None:
        """Several records can share a file."""
        self.adopt(self.write(entries, records[0]), *records)

    def put_bytes(self, content: bytes, *records: str) -> None:
        self.adopt(write_state_file(self.store, content), *records)

    def write(self, entries: pl.DataFrame, record: str) -> int:
        names = dict(names_by_identity(self.schema)) if kind_of(record).has_table_columns else None
        return write_state(self.store, entries, names)

    def adopt(self, number: int, *records: str) -> None:
        """Take a new file, which a worker may have written."""
        self.written.append(state_path(number))
        self.files |= dict.fromkeys(records, number)

    def drop(self, records: Iterable[str]) -> None:
        for record in list(records):
            self.files.pop(record, None)
