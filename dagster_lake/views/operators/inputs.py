"""One input of a refresh, whose rows are read once however many steps need them."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl

from dagster_lake.model.errors import error_context
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.model.schema import polars_schema, project
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.frames.multiset import WEIGHT, weighted
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.scan.reader import Selection
from dagster_lake.table.scan.scan import scan_selections
from dagster_lake.table.scan.search import candidates
from dagster_lake.table.scan.shared_scan import SharedScan, is_worth_keeping
from dagster_lake.table.scan.spool import Spool
from dagster_lake.views.plan.trees import col


class InputRows:
    def __init__(self, source: Source, names: Sequence[str], commits: CommitRange | None = None) -> None:
        """It is read at the end of `commits`, which may be past its pin. A full refresh has none."""
        self.source, self._names, self._where = source, names, source.condition
        self.state = commits.until if commits else source.state
        schema = self.state.metadata.schema
        self._read = project(
            schema, [*names, *(() if self._where is None else self._where.meta.root_names())]
        )
        self._shared = SharedScan()
        self._slices: dict[str, FileSlice] = {}
        self._new_slices: set[str] = set()
        self.change = self._new_rows = Spool({**polars_schema(project(schema, names)), WEIGHT: pl.Int64()})
        if commits and commits.changes_rows:
            with error_context(source.handle.name):
                self.change, self._new_slices, self._new_rows = commits.difference(
                    names, self._where, source.meter
                )

    @cached_property
    def row_count(self) -> int:
        return self.state.row_count()

    @property
    def is_worth_keeping(self) -> bool:
        return is_worth_keeping(self.row_count, self._read, is_local=self.source.handle.store.is_local)

    def rows(self, keys: pl.DataFrame | None = None, *, is_needed_again: bool = False) -> pl.LazyFrame:
        """With `keys`, at least the rows that have their values."""
        source, table = self.source, self.state.metadata
        if is_needed_again:
            self._shared.share(self._read.names)

        def unread(predicate: pl.Expr | None) -> list[Selection]:
            # A slice remembers its dead rows.
            slices = [
                self._slices.setdefault(each.path, each)
                for each in matching_slices(self.state, predicate)
                if each.path not in self._new_slices
            ]
            if keys is None or not keys.width:
                return list(map(Selection, slices))
            return candidates(source.handle.store, table, slices, keys)

        scan = scan_selections(source.handle.name, table.schema, unread, source.meter, self._shared)
        parts = [weighted(scan if self._where is None else scan.filter(self._where))]
        parts += [self._new_rows.lazy()] if self._new_rows else []
        return pl.concat(each.select(*map(col, self._names), WEIGHT) for each in parts)
