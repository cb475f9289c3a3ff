"""An input with commits that a view has yet to apply, and the bytes that reading it takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from dagster_lake.model.commit import Operation
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.model.schema import project, struct_leaves
from dagster_lake.model.statistics import statistic
from dagster_lake.storage.bitmaps import as_numbers
from dagster_lake.storage.parquet_footer import column_share
from dagster_lake.storage.parquet_reader import data_file_of
from dagster_lake.storage.parquet_writer import ROW_GROUP_ROWS
from dagster_lake.storage.plain_reader import is_sparse
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.changes.position_delta import MovedRows
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.metadata.file_options import indexed_columns
from dagster_lake.table.scan.shared_scan import is_worth_keeping

CHANGED_ROW_BYTES = 100
"""What a step's work on a changed row counts as."""
_CACHED_VALUE_BYTES = 64


@dataclass(frozen=True)
class PendingInput:
    source: Source
    names: Sequence[str]
    commits: CommitRange
    _known_bounds: dict[str, pl.DataFrame | None] = field(default_factory=dict)

    @cached_property
    def known_changes(self) -> int:
        """At least about how many rows changed. Another engine's rewrite may be a copy of all but a few."""
        known = 0
        for files in self.commits.files:
            if info := files.commit.info:
                known += info.inserted + info.deleted + 2 * info.updated
            elif files.commit.operation in (Operation.APPEND, Operation.OVERWRITE):
                known += sum(each.rows or 0 for each in (*files.added, *files.removed))
        return known

    @cached_property
    def slices(self) -> list[FileSlice]:
        return matching_slices(self.commits.until, self.source.condition)

    @cached_property
    def rows(self) -> int:
        if self.source.condition is None:
            return self.commits.until.row_count()
        return sum(each.row_count() - each.dead_rows for each in self.slices)

    @cached_property
    def moved(self) -> list[MovedRows]:
        """Those in other partitions than it reads are left out, where their files are still there to tell."""
        delta, state = self.commits.position_delta, self.commits.until
        others = set(state.slice_index()["path"]) - {each.path for each in self.slices}
        return [each for each in (*delta.added, *delta.removed) if each.slice.path not in others]

    @cached_property
    def _column_share(self) -> float:
        largest = max(self.slices, key=lambda each: each.size, default=None)
        file, schema = largest and data_file_of(largest), self.commits.until.metadata.schema
        return column_share(file, project(schema, self.names)) if file else len(self.names) / len(schema)

    @cached_property
    def scan_bytes(self) -> float:
        return sum(each.size for each in self.slices) * self._column_share

    def change_bytes(self, changed: int) -> float:
        """To read the changed rows, and to cancel those that a rewrite only copied."""

        def touched(moved: MovedRows) -> float:
            file_slice, count = moved.slice, len(moved.positions)
            if self.source.handle.store.cache and is_sparse(file_slice, count):
                return self._cached_bytes(count)
            groups = np.count_nonzero(np.diff(as_numbers(moved.positions) // ROW_GROUP_ROWS)) + 1
            return (
                file_slice.size
                * self._column_share
                * min(1, groups * ROW_GROUP_ROWS / file_slice.row_count())
            )

        copied = max(0, sum(len(each.positions) for each in self.moved) - changed)
        return sum(map(touched, self.moved)) + copied * CHANGED_ROW_BYTES

    def lookup_bytes(self, share: float, key: str | None, bounds: pl.DataFrame | None) -> float:
        """To find that share of its rows, by a key whose values lie within some `bounds`."""
        if self.source.handle.store.cache:
            return min(self.scan_bytes, self._cached_bytes(share * self.rows))
        if key and [key] == list(indexed_columns(self.commits.until.metadata)):
            return self.scan_bytes * min(1, share * ROW_GROUP_ROWS)
        own = self._bounds(key) if key and bounds is not None else None
        if own is None or bounds is None or bounds.is_empty() or own.schema != bounds.schema:
            return self.scan_bytes
        lows, highs = bounds["low"].sort(), bounds["high"].sort()
        overlaps = lows.search_sorted(own["high"], "right") > highs.search_sorted(own["low"], "left")
        return min(self.scan_bytes, int(own["size"].filter(overlaps).sum()) * self._column_share)

    def changed_bounds(self, key: str) -> pl.DataFrame | None:
        """Of the files that have its changed rows. None if one is unknown."""
        bounds, paths = self._bounds(key), {each.slice.path for each in self.moved}
        own = None if bounds is None else bounds.filter(pl.col("path").is_in(paths))
        return own if own is not None and own.height == len(paths) else None

    @cached_property
    def is_read_once(self) -> bool:
        schema = project(self.commits.until.metadata.schema, self.names)
        return is_worth_keeping(self.rows, schema, is_local=self.source.handle.store.is_local)

    def _bounds(self, key: str) -> pl.DataFrame | None:
        if key not in self._known_bounds:
            self._known_bounds[key] = self._read_bounds(key)
        return self._known_bounds[key]

    def _read_bounds(self, key: str) -> pl.DataFrame | None:
        state = self.commits.until
        if (key,) not in dict(struct_leaves(state.metadata.schema)):
            return None
        found = state.bounds([(key,)]).frame
        ends = {"low": found[statistic("min", (key,))], "high": found[statistic("max", (key,))]}
        return (
            None
            if any(each.has_nulls() for each in ends.values())
            else state.slice_index().with_columns(**ends)
        )

    def _cached_bytes(self, rows: float) -> float:
        return rows * len(self.names) * _CACHED_VALUE_BYTES
