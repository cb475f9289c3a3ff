"""The changes of each commit in turn, or only its appends."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import CommitFiles, Operation
from dagster_lake.model.errors import DamagedTableError
from dagster_lake.model.schema import CHANGE_TYPE, STORED_NAME
from dagster_lake.table.changes.feed import KIND, Division, Feed, View
from dagster_lake.table.changes.position_delta import Movement, fold
from dagster_lake.table.changes.reader import STEP, ChangeReader, as_kind
from dagster_lake.table.scan.reader import Selection

_NEVER_APPENDS = {Operation.DELETE, Operation.UPDATE, Operation.RESTORE}


_Step = tuple[int, CommitFiles, Movement]


def steps_of(commits: Sequence[CommitFiles], appends_only: bool) -> Iterator[_Step]:
    for step, files in enumerate(commits):
        if appends_only and (not files.added or files.commit.operation in _NEVER_APPENDS):
            continue
        movement = Movement() if files.feed else fold([files], step)
        if movement.born or files.feed or not appends_only:
            yield step, replace(files, added=(), removed=()), movement


class CommitFeed(Feed):
    def __init__(self, reader: ChangeReader, steps: Sequence[_Step], appends_only: bool) -> None:
        self._reader = reader
        self.labelled_reads = reader.labelled_reads
        self._appends_only = appends_only
        self._steps = steps
        self.slices = [
            piece
            for _, files, movement in steps
            for piece in files.feed or [moved.slice for moved in (*movement.born, *movement.died)]
        ]

    def divisions(self, view: View) -> list[Division]:
        steps = [
            each
            for each in self._steps
            if view != "deletes" or (not self._appends_only and (each[1].feed or each[2].died))
        ]
        return [self._division(*each) for each in steps]

    def _division(self, step: int, files: CommitFiles, movement: Movement) -> Division:
        reader, appends_only, comparing = self._reader, self._appends_only, self._comparing(files, movement)
        selections, part = movement.divided()

        def feed_of(chosen: Mapping[int, Selection]) -> Feed:
            if files.feed:
                own = replace(files, feed=[each.slice for each in chosen.values()])
                return CommitFeed(reader, [(step, own, Movement())], appends_only)
            return CommitFeed(reader, [(step, files, part(chosen))], appends_only)

        if comparing is None:
            return Division([Selection(piece) for piece in files.feed or ()] or selections, feed_of)
        return Division(
            selections, feed_of, comparing.key or comparing.names, comparing.fields_for(comparing.names)
        )

    def _comparing(self, files: CommitFiles, movement: Movement) -> ChangeReader | None:
        """The reader that tells changed rows from copied ones, if the commit may have both."""
        reader = self._reader
        if not (movement.born and movement.died and (files.feed is None or self._appends_only)):
            return None
        # Only the key tells an insert from an update.
        key = reader.definition.primary_key if self._appends_only else ()
        return replace(reader, names=list(dict.fromkeys([*reader.names, *key])))

    def labelled(self) -> pl.LazyFrame:
        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            for step, files, movement in self._steps:
                for frame in self._changes(step, files, movement, names):
                    yield frame.filter(pl.col(KIND) == "insert") if self._appends_only else frame

        return self._reader.lazy(produce, labelled=True)

    def of_kind(self, *kinds: str) -> pl.LazyFrame:
        takes_back = not self._appends_only and any(
            files.feed or moves.died for _, files, moves in self._steps
        )
        rows = super().of_kind(*kinds)
        return rows if takes_back or "insert" in kinds else rows.clear()

    def _changes(
        self, step: int, files: CommitFiles, movement: Movement, names: list[str]
    ) -> Iterator[pl.DataFrame]:
        reader = self._reader
        if files.feed:
            selections = [Selection(piece, None, {STEP: pl.lit(step, pl.Int64)}) for piece in files.feed]
            kind = pa.field(KIND, pa.string(), metadata={STORED_NAME: CHANGE_TYPE})
            for frame in reader.read(selections, names, kind):
                if frame[KIND].has_nulls():
                    raise DamagedTableError(
                        f"a change file of version {files.commit.version} lacks change types."
                    )
                yield frame
        elif comparing := self._comparing(files, movement):
            yield comparing.net(movement)
        else:
            yield from (as_kind(rows, "delete") for rows in reader.stream(movement.died, names))
            yield from (as_kind(rows, "insert") for rows in reader.stream(movement.born, names))
