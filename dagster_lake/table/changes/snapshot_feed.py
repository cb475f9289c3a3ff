"""All the rows of a version, as a feed of inserts."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

import polars as pl

from dagster_lake.model.filters.predicate import Where, condition
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import polars_schema
from dagster_lake.table.changes.feed import ChangeFeed, FeedOutput, ScanTask, labels
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.reader import Selection
from dagster_lake.table.scan.scan import narrowed, scan_selections, scan_state


def full_feed(
    handle: TableHandle,
    state: TableState,
    names: Sequence[str] | None,
    where: Where | None,
    meter: ReadMeter | None,
) -> ChangeFeed:
    newest = next(handle.format.commits(state), None)
    return snapshot_feed(handle.name, state, names, where, meter, newest.timestamp if newest else None)


def snapshot_feed(
    uri: str,
    state: TableState,
    names: Sequence[str] | None,
    where: Where | None,
    meter: ReadMeter | None,
    time: datetime | None = None,
) -> ChangeFeed:
    schema, constants = state.metadata.schema, labels("insert", state.version, time)
    predicate = None if where is None else condition(where, polars_schema(schema))

    def feed_of(chosen: Mapping[int, Selection]) -> ChangeFeed:
        rows = scan_selections(
            uri, schema, lambda _: [Selection(each.slice) for each in chosen.values()], None
        )
        return _FullFeed(narrowed(rows, schema, names, predicate), constants, list)

    def scan_tasks() -> list[ScanTask]:
        return [ScanTask([Selection(each) for each in matching_slices(state, predicate)], feed_of)]

    return _FullFeed(narrowed(scan_state(uri, state, meter), schema, names, predicate), constants, scan_tasks)


class _FullFeed(ChangeFeed):
    is_full = True

    def __init__(
        self, rows: pl.LazyFrame, constants: dict[str, pl.Expr], scan_tasks: Callable[[], list[ScanTask]]
    ) -> None:
        self._rows = rows
        self._constants = constants
        self._scan_tasks = scan_tasks

    def scan_tasks(self, output: FeedOutput) -> list[ScanTask]:
        return [] if output == "deletes" else self._scan_tasks()

    def labelled(self) -> pl.LazyFrame:
        return self._rows.with_columns(**self._constants)

    def upserts(self) -> pl.LazyFrame:
        return self._rows

    def deletes(self) -> pl.LazyFrame:
        return self._rows.clear()
