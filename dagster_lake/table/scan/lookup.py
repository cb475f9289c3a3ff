"""Find stored rows, by a condition or by their values."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.expressions import among, can_be_listed, has_node
from dagster_lake.model.filters.pruning import matching_slices, slices_holding
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import column, columns, polars_schema, project
from dagster_lake.model.workers import Workers
from dagster_lake.storage.bitmaps import as_bitmap
from dagster_lake.storage.plain_reader import POSITION
from dagster_lake.storage.store import Store
from dagster_lake.table.scan.executor import SLICE, live_rows_among
from dagster_lake.table.scan.reader import (
    Selection,
    collect,
    fetch_masks,
    in_batches,
    lazy_frame,
    read_selections,
    splits_of,
)
from dagster_lake.table.scan.search import candidates

POSITION_COLUMNS = {SLICE: pl.UInt32(), POSITION: pl.UInt32()}

RowPositions = dict[FileSlice, BitMap]


def rows_where(state: TableState, schema: pa.Schema, predicate: pl.Expr, workers: Workers) -> RowPositions:
    slices = matching_slices(state, predicate)
    read = schema if has_node(predicate, "Selector") else project(schema, predicate.meta.root_names())

    def search(split: Sequence[Selection]) -> dict[str, BitMap]:
        row_positions, file_slices = dict[str, BitMap](), [each.slice for each in split]
        for frame in read_with_positions(split, read):
            found = frame.filter(
                frame.drop(*POSITION_COLUMNS).with_columns(_lake_match=predicate)["_lake_match"]
            )
            for file_slice, positions in positions_of(found, file_slices).items():
                row_positions.setdefault(file_slice.path, BitMap()).update(positions)
        return row_positions

    if not predicate.meta.root_names() and predicate.meta.eq(pl.lit(True)):
        fetch_masks(slices)
        return {each: each.live_positions() for each in slices}
    parts = workers.map(search, splits_of(workers, [Selection(each) for each in slices]))
    found = {path: positions for row_positions in parts for path, positions in row_positions.items()}
    return {each: found[each.path] for each in slices if each.path in found}


def read_with_positions(selections: Sequence[Selection], schema: pa.Schema) -> Iterator[pl.DataFrame]:
    return read_selections(_numbered(selections), schema, with_positions=True)


def _numbered(selections: Sequence[Selection]) -> Iterator[Selection]:
    return (
        Selection(each.slice, each.positions, {SLICE: pl.lit(index, pl.UInt32)})
        for index, each in enumerate(selections)
    )


def read_at_positions(
    found: pl.DataFrame, slices: Sequence[FileSlice], schema: pa.Schema
) -> Iterator[pl.DataFrame]:
    positions = positions_of(found, slices)
    return read_with_positions([Selection(each, positions.get(each, BitMap())) for each in slices], schema)


def positions_of(found: pl.DataFrame, slices: Sequence[FileSlice]) -> RowPositions:
    ordered = found.select(*POSITION_COLUMNS).sort(SLICE)
    runs = zip(*np.unique(ordered[SLICE].to_numpy(), return_index=True, return_counts=True), strict=True)
    positions = ordered[POSITION]
    return {slices[number]: as_bitmap(positions.slice(start, count)) for number, start, count in runs}


def by_path(found: pl.DataFrame, slices: Sequence[FileSlice]) -> dict[str, pl.DataFrame]:
    return {slices[part[SLICE][0]].path: part for part in found.sort(*POSITION_COLUMNS).partition_by(SLICE)}


def selections_of(row_positions: RowPositions) -> list[Selection]:
    return [Selection(each, positions) for each, positions in row_positions.items()]


def _searched(
    selections: Sequence[Selection], schema: pa.Schema, keys: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    # The column with the most values rules out the most rows.
    best = max(keys, key=lambda values: values.n_unique() if can_be_listed(values) else -1)
    hint = among(column(best.name), best) if can_be_listed(best) else None
    return in_batches(live_rows_among(selections, schema, hint, with_positions=True))


class KeyFinder:
    """Finds the stored rows with some keys. After a conflict it reads only the slices that changed."""

    def __init__(self) -> None:
        self._schema = pa.schema([])
        self._numbers: dict[tuple[str, str | None], int] = {}
        """Of the slices that were searched. They are the SLICE of `_found`."""
        self._found: list[pl.DataFrame] = []

    def find(
        self, store: Store, state: TableState, keys: pl.DataFrame, schema: pa.Schema
    ) -> tuple[list[FileSlice], pl.DataFrame]:
        """The rows' positions and their columns in `schema`. The keys must be the same on every call."""
        if not schema.equals(self._schema, check_metadata=True):
            self._schema, self._numbers, self._found = schema, {}, []
        slices = slices_holding(state, keys) if keys.height else []
        names = [(each.path, each.mask_id) for each in slices]
        if fresh := {
            name: each for name, each in zip(names, slices, strict=True) if name not in self._numbers
        }:
            selections, first = (
                candidates(store, state.metadata, [*fresh.values()], keys),
                len(self._numbers),
            )
            stored = lazy_frame(
                "",
                {**polars_schema(schema), **POSITION_COLUMNS},
                lambda *_: _searched(selections, schema, keys),
            )
            found = stored.join(keys.lazy(), on=columns(keys.columns), how="semi", nulls_equal=True)
            self._found.append(found.with_columns(pl.col(SLICE) + first).collect())
            self._numbers |= {name: number for number, name in enumerate(fresh, first)}
        rows = collect(self._found, schema, **POSITION_COLUMNS)
        matched = set(rows[SLICE].unique())
        hits = {
            at: each
            for name, each in zip(names, slices, strict=True)
            if (at := self._numbers[name]) in matched
        }
        renumbered = pl.col(SLICE).replace_strict(
            [*hits], range(len(hits)), default=None, return_dtype=pl.UInt32
        )
        return [*hits.values()], rows.with_columns(renumbered).drop_nulls(SLICE).sort(
            SLICE, maintain_order=True
        )
