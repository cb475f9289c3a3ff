"""The difference between two versions."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain

import polars as pl

from dagster_lake.model.schema import columns, polars_schema, project
from dagster_lake.table.changes.feed import (
    TIME_LABEL,
    TYPE_LABEL,
    VERSION_LABEL,
    ChangeFeed,
    FeedOutput,
    ScanTask,
)
from dagster_lake.table.changes.position_delta import MovedRows, PositionDelta
from dagster_lake.table.changes.reader import ChangeReader, in_commit_order, with_change_type
from dagster_lake.table.frames.multiset import WEIGHT, join_on, without
from dagster_lake.table.scan.reader import Selection
from dagster_lake.table.scan.spool import Spool, by_key


class NetFeed(ChangeFeed):
    def __init__(self, reader: ChangeReader, position_delta: PositionDelta, exact_upserts: bool) -> None:
        self._reader = reader
        self.labelled_reads = reader.labelled_reads
        self._position_delta = position_delta
        self._exact_upserts = exact_upserts
        self.slices = [
            moved.slice
            for moved in (*position_delta.added, *position_delta.removed, *position_delta.transient)
        ]

    def labelled(self) -> pl.LazyFrame:
        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            # Telling who copied a row from who changed it takes a read of the files in between.
            if self._position_delta.transient and not {VERSION_LABEL, TIME_LABEL}.isdisjoint(
                self.labelled_reads[-1]
            ):
                yield from self._dated_net
            elif self._position_delta.removed:
                yield from self._net
            else:
                yield from (
                    with_change_type(rows, "insert")
                    for rows in self._reader.stream(self._position_delta.added, names)
                )

        return self._reader.lazy(produce, labelled=True)

    def upserts(self) -> pl.LazyFrame:
        reader, position_delta = self._reader, self._position_delta
        if self._exact_upserts and position_delta.removed:
            return super().upserts()

        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            # A new row that was compacted and then deleted left another file than it was added to.
            if position_delta.added and (
                moved := [
                    each for each in position_delta.removed if each.slice.path in position_delta.repacked
                ]
            ):
                sides = [reader.spooled(each, reader.names) for each in (position_delta.added, moved)]
                kept = (
                    with_change_type(without(added.whole(), removed.whole(), reader.names), "insert")
                    for added, removed in by_key(sides, [reader.key or reader.names] * 2)
                )
                yield from in_commit_order(sides[0].schema, kept)
            else:
                yield from reader.stream(position_delta.added, names)

        return reader.lazy(produce, labelled=False)

    def deletes(self) -> pl.LazyFrame:
        reader, position_delta = self._reader, self._position_delta

        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            if not position_delta.removed:
                return
            gone = self._gone_keys(names) if reader.key else None
            for rows in self._net if gone is None else gone:
                yield rows.filter(pl.col(TYPE_LABEL) == "delete")

        return reader.lazy(produce, labelled=False)

    def _gone_keys(self, names: list[str]) -> Spool | None:
        """Keys alone tell a delete from an update, unless one was removed twice."""
        reader, position_delta, key = self._reader, self._position_delta, self._reader.key
        sides = [
            reader.spooled(position_delta.removed, [*key, *names]),
            reader.spooled(position_delta.added, key),
        ]
        has_twins = False

        def pieces() -> Iterator[pl.DataFrame]:
            nonlocal has_twins
            for removed, added in ((each.whole() for each in piece) for piece in by_key(sides, [key] * 2)):
                if has_twins := removed.select(columns(key)).is_duplicated().any():
                    return
                gone = with_change_type(join_on(removed, added, key, "anti"), "delete")
                yield reader.dated(gone, position_delta, removed)

        rows = in_commit_order({**sides[0].schema, TYPE_LABEL: pl.String()}, pieces())
        return None if has_twins else rows

    def of_type(self, *change_types: str) -> pl.LazyFrame:
        if not self._position_delta.removed and "insert" not in change_types:
            return self.deletes()
        return super().of_type(*change_types)

    def difference(self, whole: Collection[str]) -> tuple[Spool, Spool]:
        """The moved rows with their weights, and the new rows of the slices with the paths `whole`."""
        reader, added = self._reader, self._position_delta.added
        schema = {**polars_schema(project(reader.metadata.schema, reader.names)), WEIGHT: pl.Int64()}

        def rows(moves: Iterable[MovedRows], weight: int) -> Iterator[pl.DataFrame]:
            label = {WEIGHT: pl.lit(weight, pl.Int64)}
            return reader.read((Selection(each.slice, each.positions, label) for each in moves), reader.names)

        of_whole = Spool(schema, rows((each for each in added if each.slice.path in whole), 1))
        others = [each for each in added if each.slice.path not in whole]
        if not others and not self._position_delta.removed:
            return of_whole, of_whole
        return Spool(
            schema, chain(of_whole, rows(others, 1), rows(self._position_delta.removed, -1))
        ), of_whole

    def is_empty(self) -> bool:
        added, removed = (
            sum(len(each.positions) for each in side)
            for side in (self._position_delta.added, self._position_delta.removed)
        )
        if self._reader.where is None and (added != removed or not added):
            return added == removed
        return super().is_empty()

    def scan_tasks(self, output: FeedOutput) -> list[ScanTask]:
        reader, position_delta, exact = self._reader, self._position_delta, self._exact_upserts
        if output == "deletes" and not position_delta.removed:
            return []
        pairs = bool(position_delta.removed or (position_delta.transient and output == "labelled"))
        if output == "upserts" and not exact:
            pairs = any(each.slice.path in position_delta.repacked for each in position_delta.removed)
        selections, part = (position_delta if pairs else PositionDelta(position_delta.added)).divided()
        shuffle_keys, carried = (reader.key or reader.names) if pairs else (), reader.fields_for(reader.names)
        return [
            ScanTask(selections, lambda chosen: NetFeed(reader, part(chosen), exact), shuffle_keys, carried)
        ]

    @cached_property
    def _net(self) -> Spool:
        return self._reader.net(self._position_delta)

    @cached_property
    def _dated_net(self) -> Spool:
        return self._reader.net(self._position_delta, exact_commits=True)
