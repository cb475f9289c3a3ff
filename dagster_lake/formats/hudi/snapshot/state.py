"""The table at one instant."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import compress

import polars as pl

from dagster_lake.formats.hudi.metadata.config import KEY_FIELDS, PARTITION_FIELDS, Config
from dagster_lake.formats.hudi.metadata.file_groups import FileGroup
from dagster_lake.formats.hudi.metadata.schemas import with_meta_fields
from dagster_lake.formats.hudi.metadata.table import check_names_are_stable, table_metadata_of
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot.bounds import Footers, group_bounds
from dagster_lake.formats.hudi.snapshot.replay import Replay
from dagster_lake.formats.hudi.snapshot.slices import HudiSlice
from dagster_lake.model.capabilities import SupportsQueryTypes
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import FieldPath
from dagster_lake.model.statistics import Bounds
from dagster_lake.storage.parallel import ordered_map


class HudiState(SupportsQueryTypes):
    def __init__(self, timeline: Timeline, replay: Replay, footers: Footers) -> None:
        self.store = timeline.store
        self.config = timeline.config
        self.replay = replay
        self.table_id = self.config.table_id
        self.version, self.order, self.records = replay.version, replay.order, replay.records
        self.metadata = table_metadata_of(self.config, replay.schema, replay.settings)
        self.outlives_expiry = str(self.version) in timeline.savepoints
        self.groups = [group for group in replay.groups.values() if group.rows != 0]
        self._footers = footers
        if replay.evolves_on_read:
            check_names_are_stable(self.store)

    @property
    def options(self) -> Config:
        return self.config.overlaid(self.metadata.properties)

    def without_logs(self) -> "HudiState":
        bare = copy(self)
        bare.groups = [each.without_logs() for each in self.groups if each.base]
        bare.groups = [group for group in bare.groups if group.rows != 0]
        return bare

    def with_meta_columns(self) -> "HudiState":
        wide = copy(self)
        wide.metadata = replace(self.metadata, schema=with_meta_fields(self.metadata.schema))
        return wide

    def slice_index(self) -> pl.DataFrame:
        def describe(file_slice: FileSlice) -> tuple[str, int, int | None, int]:
            rows = file_slice.row_count() if file_slice.has_logs else file_slice.rows
            return file_slice.path, file_slice.size, rows, file_slice.dead_rows

        spread = map if all(group.dead is not None for group in self.groups) else ordered_map
        dtypes = {"path": pl.String, "size": pl.Int64, "rows": pl.Int64, "dead_rows": pl.Int64}
        return pl.DataFrame(list(spread(describe, self.slices())), dtypes, orient="row")

    def bounds(self, paths: Sequence[FieldPath]) -> Bounds:
        return group_bounds(
            self._own_config, self.metadata.schema, self.groups, paths, self._footers.measures
        )

    def slices(self, chosen: pl.Series | None = None) -> list[FileSlice]:
        return self.slices_of(self.groups if chosen is None else compress(self.groups, chosen))

    def slices_of(self, groups: Iterable[FileGroup | None]) -> list[FileSlice]:
        schema = self.metadata.schema
        return [
            HudiSlice.of(self.store, self.config, schema, each) for each in groups if each and each.rows != 0
        ]

    @cached_property
    def _own_config(self) -> Config:
        """An overwrite may have changed the partitioning since this version."""
        if self.metadata.partition_by == self.config.names(PARTITION_FIELDS):
            return self.config
        return Config({PARTITION_FIELDS: "", KEY_FIELDS: ""})


def hudi_state(state: TableState) -> HudiState:
    assert isinstance(state, HudiState)
    return state
