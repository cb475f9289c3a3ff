"""Find stored rows, by a condition or by their values."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.expressions import among, can_be_listed, has_node
from dagster_lake.model.file_slice import Slice
from dagster_lake.model.format import TableState
from dagster_lake.model.pruning import matching_slices, slices_holding
from dagster_lake.model.schema import column, columns, polars_schema, project
from dagster_lake.model.workers import Workers
from dagster_lake.storage.bitmaps import as_bitmap
from dagster_lake.storage.plain_reader import POSITION
from dagster_lake.storage.store import Store
from dagster_lake.table.scan.executor import SLICE, live_rows, selected_rows
from dagster_lake.table.scan.key_index import candidates
from dagster_lake.table.scan.reader import (
    Selection,
    collect,
    in_lumps,
    lazy_frame,
    read_selections,
    shares_of,
)

PLACE = {SLICE: pl.UInt32(), POSITION: pl.UInt32()}

Places = dict[Slice, BitMap]


def rows_where(state: TableState, schema: pa.Schema, predicate: pl.Expr, workers: Workers) -> Places:
    slices = matching_slices(state, predicate)
    read = schema if has_node(predicate, "Selector") else project(schema, predicate.meta.root_names())

    def search(share: Sequence[Selection]) -> dict[str, BitMap]:
        places, pieces = dict[str, BitMap](), [each.slice for each in share]
        for frame in read_placed(share, read):
            found = frame.filter(frame.drop(*PLACE).with_columns(_lake_match=predicate)["_lake_match"])
            for piece, positions in places_of(found, pieces).items():
                places.setdefault(piece.path, BitMap()).update(positions)
        return places

    if not predicate.meta.root_names() and predicate.meta.eq(pl.lit(True)):
        return {piece: piece.live_positions() for piece in slices}
    parts = workers.map(search, shares_of(workers, [Selection(piece) for piece in slices]))
    found = {path: positions for places in parts for path, positions in places.items()}
    return {piece: found[piece.path] for piece in slices if piece.path in found}


def read_placed(selections: Sequence[Selection], schema: pa.Schema) -> Iterator[pl.DataFrame]:
    return read_selections(_numbered(selections), schema, with_positions=True)


def _numbered(selections: Sequence[Selection]) -> Iterator[Selection]:
    return (
        Selection(each.slice, each.positions, {SLICE: pl.lit(index, pl.UInt32)})
        for index, each in enumerate(selections)
    )


def read_placed_at(found: pl.DataFrame, slices: Sequence[Slice], schema: pa.Schema) -> Iterator[pl.DataFrame]:
    places = places_of(found, slices)
    return read_placed([Selection(piece, places.get(piece, BitMap())) for piece in slices], schema)


def places_of(found: pl.DataFrame, slices: Sequence[Slice]) -> Places:
    ordered = found.select(*PLACE).sort(SLICE)
    runs = zip(*np.unique(ordered[SLICE].to_numpy(), return_index=True, return_counts=True), strict=True)
    positions = ordered[POSITION]
    return {slices[number]: as_bitmap(positions.slice(start, count)) for number, start, count in runs}


def by_path(found: pl.DataFrame, slices: Sequence[Slice]) -> dict[str, pl.DataFrame]:
    return {slices[part[SLICE][0]].path: part for part in found.sort(*PLACE).partition_by(SLICE)}


def selections_of(places: Places) -> list[Selection]:
    return [Selection(piece, positions) for piece, positions in places.items()]


def _searched(
    selections: Sequence[Selection], schema: pa.Schema, keys: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    if any(each.positions is not None for each in selections):
        return in_lumps(selected_rows(_numbered(selections), schema, with_positions=True))
    # The column with the most values rules out the most rows.
    best = max(keys, key=lambda values: values.n_unique() if can_be_listed(values) else -1)
    hint = among(column(best.name), best) if can_be_listed(best) else None
    return live_rows([each.slice for each in selections], schema, hint, placed=True)


class KeyFinder:
    """Finds the stored rows with some keys. After a conflict it reads only the slices that changed."""

    def __init__(self) -> None:
        self._schema = pa.schema([])
        self._numbers: dict[tuple[str, str | None], int] = {}
        """Of the slices that were searched. They are the SLICE of `_found`."""
        self._found: list[pl.DataFrame] = []

    def find(
        self, store: Store, state: TableState, keys: pl.DataFrame, schema: pa.Schema
    ) -> tuple[list[Slice], pl.DataFrame]:
        """The rows' places and their columns in `schema`. The keys must be the same on every call."""
        if not schema.equals(self._schema, check_metadata=True):
            self._schema, self._numbers, self._found = schema, {}, []
        slices = slices_holding(state, keys) if keys.height else []
        names = [(piece.path, piece.mask_id) for piece in slices]
        if fresh := {
            name: each for name, each in zip(names, slices, strict=True) if name not in self._numbers
        }:
            selections, first = (
                candidates(store, state.definition, [*fresh.values()], keys),
                len(self._numbers),
            )
            stored = lazy_frame(
                "", {**polars_schema(schema), **PLACE}, lambda *_: _searched(selections, schema, keys)
            )
            found = stored.join(keys.lazy(), on=columns(keys.columns), how="semi", nulls_equal=True)
            self._found.append(found.with_columns(pl.col(SLICE) + first).collect())
            self._numbers |= {name: number for number, name in enumerate(fresh, first)}
        rows = collect(self._found, schema, **PLACE)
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
