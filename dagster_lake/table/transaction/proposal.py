"""The table as it would be after a commit, read from its stored files and the staged ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.file_slice import Block, FileSlice
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import columns, project
from dagster_lake.storage.parquet_reader import DataFile, StoredSlice
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.scan.lookup import KeyFinder, positions_of
from dagster_lake.table.scan.reader import Selection
from dagster_lake.table.scan.scan import scan_selections
from dagster_lake.table.transaction.row_deletes import staged_file


@dataclass(frozen=True, eq=False)
class _StagedSlice(StoredSlice):
    file: DataFile

    @property
    def dead_rows(self) -> int:
        return 0

    @property
    def io_concurrency(self) -> int:
        return self.file.store.io_concurrency

    def data_file(self) -> DataFile:
        return self.file

    def blocks(self, schema: pa.Schema) -> list[Block]:
        return self.file.blocks(schema)

    def dead_positions(self) -> BitMap:
        return BitMap()


class Proposal:
    def __init__(
        self, handle: TableHandle, base: TableState | None, schema: pa.Schema, changes: FileChanges
    ) -> None:
        self.handle, self.base, self.schema, self.changes = handle, base, schema, changes
        self._staged = [
            Selection(
                _StagedSlice(
                    each.path, each.size, each.rows, None, None, staged_file(handle.store, each, schema)
                )
            )
            for each in changes.added
        ]
        self._masked = [*changes.masked, *changes.placement.rewritten]
        self._dead = {each.path: dead for each, dead in self._masked}
        self._gone = {each.path for each in changes.removed}
        self._kept = None if changes.operation is Operation.OVERWRITE else base

    @classmethod
    def unchanged(cls, handle: TableHandle, state: TableState) -> Self:
        return cls(handle, state, state.metadata.schema, FileChanges(Operation.APPEND))

    def scan(self) -> pl.LazyFrame:
        def matching(predicate: pl.Expr | None) -> list[Selection]:
            if predicate is not None and not self._has_stored(predicate.meta.root_names()):
                predicate = None
            stored = matching_slices(self._kept, predicate) if self._kept else ()
            return [*self._surviving((each, None) for each in stored), *self._staged]

        return scan_selections(self.handle.name, self.schema, matching, None)

    def holding(self, keys: pl.DataFrame) -> pl.LazyFrame:
        """The rows with those values. Stored files that cannot have one are not read."""
        rows = self.scan()
        if self._kept and self._has_stored(keys.columns):
            read = project(self.schema, keys.columns)
            slices, found = KeyFinder().find(self.handle.store, self._kept, keys, read)
            rows = self._read([*self._surviving(positions_of(found, slices).items()), *self._staged])
        return rows.join(keys.lazy(), columns(keys.columns), "semi")

    def added(self) -> pl.LazyFrame:
        """Rows that a rewrite only copies are here, and among the removed."""
        return self._read(self._staged)

    def removed(self) -> pl.LazyFrame:
        masked = (Selection(each, dead - each.dead_positions()) for each, dead in self._masked)
        return self._read([*map(Selection, self.changes.removed), *masked])

    def _surviving(self, stored: Iterable[tuple[FileSlice, BitMap | None]]) -> Iterable[Selection]:
        for each, positions in stored:
            if each.path in self._dead:
                yield Selection(each, (positions or each.live_positions()) - self._dead[each.path])
            elif each.path not in self._gone:
                yield Selection(each, positions)

    def _has_stored(self, names: Sequence[str]) -> bool:
        """Whether the stored statistics of these names are of the same columns."""
        before = self._kept.metadata.schema if self._kept else pa.schema([])
        return all(
            name in before.names and before.field(name).equals(self.schema.field(name), check_metadata=True)
            for name in names
        )

    def _read(self, selections: Sequence[Selection]) -> pl.LazyFrame:
        return scan_selections(self.handle.name, self.schema, lambda _: selections, None)
