"""The difference between two versions."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

import polars as pl

from dagster_lake.model.schema import columns
from dagster_lake.table.changes.feed import (
    TIME_LABEL,
    TYPE_LABEL,
    VERSION_LABEL,
    ChangeFeed,
    FeedOutput,
    ScanTask,
)
from dagster_lake.table.changes.position_delta import MovedRows, PositionDelta
from dagster_lake.table.changes.reader import COMMIT_INDEX, ChangeReader, with_change_type
from dagster_lake.table.frames.multiset import consolidated, join_on, weighted, without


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
                yield self._dated_net
            elif self._position_delta.removed:
                yield self._net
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
                yield without(
                    reader.gather(position_delta.added, reader.names),
                    reader.gather(moved, reader.names),
                    reader.names,
                )
            else:
                yield from reader.stream(position_delta.added, names)

        return reader.lazy(produce, labelled=False)

    def deletes(self) -> pl.LazyFrame:
        reader, position_delta = self._reader, self._position_delta

        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            if not position_delta.removed:
                return
            if reader.key:
                # While no key was removed twice, keys alone tell a delete from an update.
                removed = reader.gather(position_delta.removed, [*reader.key, *names])
                if not removed.select(columns(reader.key)).is_duplicated().any():
                    gone = join_on(
                        removed, reader.gather(position_delta.added, reader.key), reader.key, "anti"
                    )
                    yield reader.dated(with_change_type(gone, "delete"), position_delta, removed)
                    return
            yield self._net.filter(pl.col(TYPE_LABEL) == "delete")

        return reader.lazy(produce, labelled=False)

    def of_type(self, *change_types: str) -> pl.LazyFrame:
        if not self._position_delta.removed and "insert" not in change_types:
            return self.deletes()
        return super().of_type(*change_types)

    def difference(self, whole: Collection[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The change as weighted rows, and the new rows of the slices with the paths `whole`."""
        reader, added = self._reader, self._position_delta.added

        def rows(moves: Iterable[MovedRows], weight: int) -> pl.DataFrame:
            return weighted(reader.gather(moves, reader.names).lazy(), weight).drop(COMMIT_INDEX).collect()

        of_whole = rows((each for each in added if each.slice.path in whole), 1)
        of_others = rows((each for each in added if each.slice.path not in whole), 1)
        return consolidated(of_whole, of_others, rows(self._position_delta.removed, -1)), of_whole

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
    def _net(self) -> pl.DataFrame:
        return self._reader.net(self._position_delta)

    @cached_property
    def _dated_net(self) -> pl.DataFrame:
        return self._reader.net(self._position_delta, exact_commits=True)
