"""The table at one version."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl

from dagster_lake.formats.delta.metadata.actions import damaged_log
from dagster_lake.formats.delta.metadata.listing import commit_path
from dagster_lake.formats.delta.metadata.partitions import parse_partitions
from dagster_lake.formats.delta.metadata.protocol import Protocol
from dagster_lake.formats.delta.metadata.records import read_records
from dagster_lake.formats.delta.metadata.statistics_reader import ROW_COUNT, read_bounds
from dagster_lake.formats.delta.metadata.table import DeltaMetadata
from dagster_lake.formats.delta.snapshot.replay import Replay
from dagster_lake.formats.delta.snapshot.slices import make_slices
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import FieldPath, is_opaque
from dagster_lake.model.statistics import Bounds, constant_bounds
from dagster_lake.storage.store import Store


class DeltaState(TableState):
    def __init__(self, store: Store, version: int, replay: Replay) -> None:
        if replay.metadata is None or replay.protocol is None:
            raise damaged_log(commit_path(version), "no metadata or protocol comes before it")
        self.store = store
        self.replay = replay
        self.native = DeltaMetadata(replay.metadata, Protocol(replay.protocol))
        self.table_id = replay.metadata["id"]
        self.version = self.order = version
        self.metadata = self.native.table_metadata
        self.records = read_records(replay.transactions.values())

    @cached_property
    def files(self) -> pl.DataFrame:
        # A new deletion vector moves a file to the end of the log, but keeps its time.
        return self.replay.adds.sort("modificationTime", maintain_order=True)

    @cached_property
    def _index(self) -> pl.DataFrame:
        dead = pl.col("deletionVector").struct["cardinality"].fill_null(0)
        return self.files.select(path="file", size="size", rows=ROW_COUNT, dead_rows=dead)

    def slice_index(self) -> pl.DataFrame:
        return self._index.clone()

    def bounds(self, paths: Sequence[FieldPath]) -> Bounds:
        measured = [path for path in paths if path[0] not in self.metadata.partition_by]
        known = [path for path in measured if not is_opaque(self.metadata.schema, path)]
        found = read_bounds(self.files["stats"], self.metadata.schema, known).get_columns() if known else []
        for value in parse_partitions(self.files, self.metadata) if len(measured) < len(paths) else ():
            found += constant_bounds(value)
        return Bounds(pl.DataFrame(found) if found else pl.DataFrame(height=self.files.height))

    def slices(self, chosen: pl.Series | None = None) -> list[FileSlice]:
        files = self.files if chosen is None else self.files.filter(chosen)
        return make_slices(self.store, files, self.metadata)


def delta_state(state: TableState) -> DeltaState:
    assert isinstance(state, DeltaState)
    return state
