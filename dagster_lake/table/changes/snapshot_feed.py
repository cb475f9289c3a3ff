"""All the rows of a version, as a feed of inserts."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

import polars as pl

from dagster_lake.model.format import TableState
from dagster_lake.model.predicate import Where, condition
from dagster_lake.model.pruning import matching_slices
from dagster_lake.model.schema import polars_schema
from dagster_lake.table.changes.feed import Division, Feed, View, labels
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.scan.reader import RowMeter, Selection
from dagster_lake.table.scan.scan import narrowed, scan_slices, scan_state


def full_feed(
    access: Access,
    state: TableState,
    names: Sequence[str] | None,
    where: Where | None,
    meter: RowMeter | None,
) -> Feed:
    newest = next(access.format.commits(state), None)
    return snapshot_feed(access.name, state, names, where, meter, newest.timestamp if newest else None)


def snapshot_feed(
    uri: str,
    state: TableState,
    names: Sequence[str] | None,
    where: Where | None,
    meter: RowMeter | None,
    time: datetime | None = None,
) -> Feed:
    schema, constants = state.definition.schema, labels("insert", state.version, time)
    predicate = None if where is None else condition(where, polars_schema(schema))

    def feed_of(chosen: Mapping[int, Selection]) -> Feed:
        rows = scan_slices(uri, schema, lambda _: [each.slice for each in chosen.values()], None)
        return _FullFeed(narrowed(rows, schema, names, predicate), constants, list)

    def divide() -> list[Division]:
        return [Division([Selection(piece) for piece in matching_slices(state, predicate)], feed_of)]

    return _FullFeed(narrowed(scan_state(uri, state, meter), schema, names, predicate), constants, divide)


class _FullFeed(Feed):
    is_full = True

    def __init__(
        self, rows: pl.LazyFrame, constants: dict[str, pl.Expr], divide: Callable[[], list[Division]]
    ) -> None:
        self._rows = rows
        self._constants = constants
        self._divide = divide

    def divisions(self, view: View) -> list[Division]:
        return [] if view == "deletes" else self._divide()

    def labelled(self) -> pl.LazyFrame:
        return self._rows.with_columns(**self._constants)

    def upserts(self) -> pl.LazyFrame:
        return self._rows

    def deletes(self) -> pl.LazyFrame:
        return self._rows.clear()
