"""One input of a refresh, whose rows are read once however many steps need them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import polars as pl
from pyroaring import BitMap

from dagster_lake.model.errors import error_context
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.pruning import matching_slices, slices_holding
from dagster_lake.model.schema import project
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.frames.multiset import WEIGHT, weighted
from dagster_lake.table.incremental.cursors import Source
from dagster_lake.table.metadata.file_options import indexed_columns
from dagster_lake.table.scan.key_index import candidates
from dagster_lake.table.scan.reader import Selection, read_selections
from dagster_lake.table.scan.scan import scan_slices
from dagster_lake.table.scan.shared_scan import SharedScan
from dagster_lake.views.plan.trees import col


class InputRows:
    def __init__(self, source: Source, names: Sequence[str], commits: CommitRange | None = None) -> None:
        """It is read at the end of `commits`, which may be past its pin. A full refresh has none."""
        self.source, self._names, self._where = source, names, source.condition
        self.state = commits.until if commits else source.state
        self.change = pl.DataFrame()
        self._read = list(
            dict.fromkeys([*names, *(() if self._where is None else self._where.meta.root_names())])
        )
        self._shared = SharedScan()
        self._new_slices: set[str] = set()
        self._new_rows: list[pl.LazyFrame] = []
        self._indexed_positions: dict[str, BitMap] = defaultdict(BitMap)
        self._indexed_rows: list[pl.LazyFrame] = []
        if commits:
            with error_context(source.handle.name):
                self.change, self._new_slices, rows = commits.difference(names, self._where, source.meter)
            self._new_rows = [rows.lazy()]

    def rows(self, keys: pl.DataFrame | None = None, *, is_needed_again: bool = False) -> pl.LazyFrame:
        """With `keys`, at least the rows that have their values."""
        if is_needed_again:
            self._shared.share(self._read)
        indexed = set() if keys is None else self._read_by_index(keys)

        def unread(predicate: pl.Expr | None) -> list[FileSlice]:
            return self._without(matching_slices(self.state, predicate), self._new_slices | indexed)

        source = self.source
        scan = scan_slices(source.handle.name, self.state.metadata.schema, unread, source.meter, self._shared)
        parts = [scan, *(self._indexed_rows if indexed else ())]
        parts = [weighted(each if self._where is None else each.filter(self._where)) for each in parts]
        return pl.concat(each.select(*map(col, self._names), WEIGHT) for each in (*parts, *self._new_rows))

    def _read_by_index(self, keys: pl.DataFrame) -> set[str]:
        """The paths of the slices in which the table's key index has found them."""
        table, handle = self.state.metadata, self.source.handle
        if not (key := indexed_columns(table)) or not set(key) <= set(keys.columns):
            return set()
        with error_context(handle.name):
            slices = self._without(slices_holding(self.state, keys), self._new_slices)
            found = {
                each.slice: each.positions - self._indexed_positions[each.slice.path]
                for each in candidates(handle.store, table, slices, keys)
                if each.positions is not None
            }
            selections = [Selection(each, positions) for each, positions in found.items() if positions]
            rows = read_selections(selections, project(table.schema, self._read), meter=self.source.meter)
            self._indexed_rows += (each.lazy() for each in rows)
        for each, positions in found.items():
            self._indexed_positions[each.path] |= positions
        return {each.path for each in found}

    @staticmethod
    def _without(slices: Sequence[FileSlice], paths: Collection[str]) -> list[FileSlice]:
        return [each for each in slices if each.path not in paths]
