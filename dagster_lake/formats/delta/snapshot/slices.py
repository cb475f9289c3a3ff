"""A Delta slice: a data file and its deletion vector."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.formats.delta.metadata.actions import Action
from dagster_lake.formats.delta.metadata.deletion_vectors import read_vector, vector_path
from dagster_lake.formats.delta.metadata.partitions import parse_partitions
from dagster_lake.formats.delta.metadata.statistics_reader import ROW_COUNT
from dagster_lake.model.file_slice import Block, FileSlice
from dagster_lake.model.schema import identity
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.parallel import fetched_property
from dagster_lake.storage.parquet_reader import DataFile, StoredSlice
from dagster_lake.storage.row_lineage import with_lineage_defaults
from dagster_lake.storage.store import Store


@dataclass(frozen=True, eq=False)
class DeltaSlice(StoredSlice):
    store: Store
    action: Action
    constants: Mapping[str, pa.Scalar]

    @property
    def io_concurrency(self) -> int:
        return self.store.io_concurrency

    @property
    def dead_rows(self) -> int:
        return (self.action["deletionVector"] or {}).get("cardinality", 0)

    def data_file(self) -> DataFile:
        return DataFile(self.store, self.path, self.size, self.constants)

    def blocks(self, schema: pa.Schema) -> list[Block]:
        blocks = self.data_file().blocks(schema)
        return with_lineage_defaults(
            blocks, schema, self.action["baseRowId"], self.action["defaultRowCommitVersion"]
        )

    def file_constants(self) -> Mapping[str, pa.Scalar]:
        return self.constants

    def companions(self) -> list[tuple[str, str]]:
        vector = self.action["deletionVector"]
        return [("deletion vector", vector_path(vector) or "(in the log)")] if vector else []

    def dead_positions(self) -> BitMap:
        return self._dead

    @fetched_property
    def _dead(self) -> BitMap:
        vector = self.action.get("deletionVector")
        return read_vector(self.store, vector, self.path) if vector else BitMap()


def make_slices(store: Store, files: pl.DataFrame, table: TableMetadata) -> list[FileSlice]:
    """Slices for a frame of file actions, which were written under `table`."""
    if files.is_empty():
        return []
    values = parse_partitions(files, table).to_arrow()
    constants = {identity(table.schema.field(name)): values[name] for name in table.partition_by}
    slices: list[FileSlice] = []
    for index, action in enumerate(files.with_columns(rows=ROW_COUNT).to_dicts()):
        own = {name: column[index] for name, column in constants.items()}
        slices.append(
            DeltaSlice(
                path=action["file"],
                size=action["size"] or 0,
                rows=action["rows"],
                partition=tuple(map(str, own.values())),
                mask_id=action["mask_id"],
                store=store,
                action=action,
                constants=own,
            )
        )
    return slices


def action_of(file_slice: FileSlice) -> Action:
    assert isinstance(file_slice, DeltaSlice)
    return file_slice.action
