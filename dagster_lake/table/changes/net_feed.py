"""The difference between two versions."""

from collections.abc import Iterator
from functools import cached_property

import polars as pl

from dagster_lake.model.schema import columns
from dagster_lake.table.changes.feed import KIND, TIME, VERSION, Division, Feed, View
from dagster_lake.table.changes.position_delta import Movement
from dagster_lake.table.changes.reader import STEP, ChangeReader, as_kind
from dagster_lake.table.frames.multiset import cancelled, join_on, without


class NetFeed(Feed):
    def __init__(self, reader: ChangeReader, movement: Movement, exact_upserts: bool) -> None:
        self._reader = reader
        self.labelled_reads = reader.labelled_reads
        self._movement = movement
        self._exact_upserts = exact_upserts
        self.slices = [moved.slice for moved in (*movement.born, *movement.died, *movement.passing)]

    def labelled(self) -> pl.LazyFrame:
        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            # Telling who copied a row from who changed it takes a read of the files in between.
            if self._movement.passing and not {VERSION, TIME}.isdisjoint(self.labelled_reads[-1]):
                yield self._dated_net
            elif self._movement.died:
                yield self._net
            else:
                yield from (
                    as_kind(rows, "insert") for rows in self._reader.stream(self._movement.born, names)
                )

        return self._reader.lazy(produce, labelled=True)

    def upserts(self) -> pl.LazyFrame:
        reader, movement = self._reader, self._movement
        if self._exact_upserts and movement.died:
            return super().upserts()

        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            # A new row that was compacted and then removed died in another file than it was born in.
            if movement.born and (
                moved := [each for each in movement.died if each.slice.path in movement.repacked]
            ):
                yield without(
                    reader.gather(movement.born, reader.names),
                    reader.gather(moved, reader.names),
                    reader.names,
                )
            else:
                yield from reader.stream(movement.born, names)

        return reader.lazy(produce, labelled=False)

    def deletes(self) -> pl.LazyFrame:
        reader, movement = self._reader, self._movement

        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            if not movement.died:
                return
            if reader.key:
                # While no key died twice, keys alone tell a delete from an update.
                died = reader.gather(movement.died, [*reader.key, *names])
                if not died.select(columns(reader.key)).is_duplicated().any():
                    gone = join_on(died, reader.gather(movement.born, reader.key), reader.key, "anti")
                    yield reader.dated(as_kind(gone, "delete"), movement, died)
                    return
            yield self._net.filter(pl.col(KIND) == "delete")

        return reader.lazy(produce, labelled=False)

    def of_kind(self, *kinds: str) -> pl.LazyFrame:
        if not self._movement.died and "insert" not in kinds:
            return self.deletes()
        return super().of_kind(*kinds)

    def difference(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        reader, movement = self._reader, self._movement
        if not reader.names:
            return super().difference()
        return cancelled(
            *(reader.gather(side, reader.names).drop(STEP) for side in (movement.died, movement.born))
        )

    def is_empty(self) -> bool:
        born, died = (
            sum(len(each.positions) for each in side) for side in (self._movement.born, self._movement.died)
        )
        if self._reader.where is None and (born != died or not born):
            return born == died
        return super().is_empty()

    def divisions(self, view: View) -> list[Division]:
        reader, movement, exact = self._reader, self._movement, self._exact_upserts
        if view == "deletes" and not movement.died:
            return []
        pairs = bool(movement.died or (movement.passing and view == "labelled"))
        if view == "upserts" and not exact:
            pairs = any(each.slice.path in movement.repacked for each in movement.died)
        selections, part = (movement if pairs else Movement(movement.born)).divided()
        meet_on, carried = (reader.key or reader.names) if pairs else (), reader.fields_for(reader.names)
        return [Division(selections, lambda chosen: NetFeed(reader, part(chosen), exact), meet_on, carried)]

    @cached_property
    def _net(self) -> pl.DataFrame:
        return self._reader.net(self._movement)

    @cached_property
    def _dated_net(self) -> pl.DataFrame:
        return self._reader.net(self._movement, exact_steps=True)
