"""The ways to see a range of commits: all rows, net changes, each commit's changes, or appends alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Literal

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import CommitFiles, Operation
from dagster_lake.model.errors import DamagedTableError, GapError, MissingFileError
from dagster_lake.model.file_slice import Slice
from dagster_lake.model.format import TableState
from dagster_lake.model.predicate import Where, condition
from dagster_lake.model.pruning import matching_slices
from dagster_lake.model.schema import CHANGE_TYPE, STORED_NAME, columns, polars_schema, project
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.table.api.changes import KIND, TIME, VERSION, Feed, labels
from dagster_lake.table.changes.feed import Division, View
from dagster_lake.table.changes.position_delta import Movement, fold
from dagster_lake.table.changes.reader import STEP, ChangeReader, as_kind
from dagster_lake.table.frames.multiset import cancelled, join_on, without
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.metadata.holds import floor_of
from dagster_lake.table.scan.reader import RowMeter, Selection
from dagster_lake.table.scan.scan import scan_slices, scan_state

FeedKind = Literal["net", "all", "appends"]

_NEVER_APPENDS = {Operation.DELETE, Operation.UPDATE, Operation.RESTORE}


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


def narrowed(
    rows: pl.LazyFrame, schema: pa.Schema, names: Sequence[str] | None, where: Where | None
) -> pl.LazyFrame:
    if where is not None:
        rows = rows.filter(condition(where, polars_schema(schema)))
    return rows if names is None else rows.select(columns(project(schema, names).names))


class CommitRange:
    """The commits in (since, until]. Raises GapError unless their changes can be read."""

    def __init__(self, access: Access, since: int | None, until: TableState) -> None:
        self._access = access
        self.until = until
        self.files = access.format.commit_files(since, until)
        if (
            self.files
            and (floor := floor_of(access, until.table_id))
            and self.files[0].commit.order <= floor.order
        ):
            raise GapError(
                f"its history before version {floor.version} has expired. "
                f"Versions {floor.version} to {access.head().version} are available."
            )

    @property
    def changes_rows(self) -> bool:
        return any(files.commit.changes_rows for files in self.files)

    @property
    def rewrites_files(self) -> bool:
        """Whether some commit may have copied rows that it did not change."""
        return any(
            {piece.path for piece in files.removed} - {piece.path for piece in files.added}
            for files in self.files
            if files.commit.changes_rows
        )

    def feed(
        self,
        kind: FeedKind,
        names: Sequence[str] | None = None,
        where: Where | None = None,
        meter: RowMeter | None = None,
        *,
        exact_upserts: bool = False,
        repeats_returns: bool = False,
    ) -> Feed:
        definition = self.until.definition
        reader = ChangeReader(
            self._access.name,
            definition,
            definition.schema.names if names is None else project(definition.schema, names).names,
            None if where is None else condition(where, polars_schema(definition.schema)),
            [files.commit for files in self.files],
            meter,
            repeats_returns,
        )
        try:
            feed = (
                _NetFeed(reader, fold(self.files), exact_upserts)
                if kind == "net"
                else _CommitFeed(reader, list(_steps(self.files, kind == "appends")), kind == "appends")
            )
        except MissingFileError as error:
            raise GapError(f"its changes cannot be read: {error.message}") from error
        self._check_present(feed.slices)
        return feed

    def _check_present(self, slices: Sequence[Slice]) -> None:
        """Now, and not halfway through a read, so that the caller can still choose to rebuild."""
        paths = pl.Series([piece.path for piece in slices], dtype=pl.String).unique(maintain_order=True)
        former = paths.filter(~paths.is_in(self.until.slice_index()["path"].implode())).to_list()
        for path, exists in zip(
            former, ordered_map(self._access.store.exists, former, self._access.store.lanes), strict=True
        ):
            if not exists:
                raise GapError(f"its changes need {path}, which was vacuumed. Start from a newer version.")


class JoinedFeed(Feed):
    """The changes of several groups of partitions."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = feeds
        self.is_full = all(feed.is_full for feed in feeds)

    @property
    def labelled_reads(self) -> Sequence[Sequence[str]]:  # type: ignore[override]
        return [names for feed in self._feeds for names in feed.labelled_reads]

    def labelled(self) -> pl.LazyFrame:
        return pl.concat(feed.labelled() for feed in self._feeds)

    def upserts(self) -> pl.LazyFrame:
        return pl.concat(feed.upserts() for feed in self._feeds)

    def deletes(self) -> pl.LazyFrame:
        return pl.concat(feed.deletes() for feed in self._feeds)

    def of_kind(self, *kinds: str) -> pl.LazyFrame:
        return pl.concat(feed.of_kind(*kinds) for feed in self._feeds)

    def divisions(self, view: View) -> list[Division]:
        return [division for feed in self._feeds for division in feed.divisions(view)]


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


class _NetFeed(Feed):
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
        return [Division(selections, lambda chosen: _NetFeed(reader, part(chosen), exact), meet_on, carried)]

    @cached_property
    def _net(self) -> pl.DataFrame:
        return self._reader.net(self._movement)

    @cached_property
    def _dated_net(self) -> pl.DataFrame:
        return self._reader.net(self._movement, exact_steps=True)


_Step = tuple[int, CommitFiles, Movement]


def _steps(commits: Sequence[CommitFiles], appends_only: bool) -> Iterator[_Step]:
    for step, files in enumerate(commits):
        if appends_only and (not files.added or files.commit.operation in _NEVER_APPENDS):
            continue
        movement = Movement() if files.feed else fold([files], step)
        if movement.born or files.feed or not appends_only:
            yield step, replace(files, added=(), removed=()), movement


class _CommitFeed(Feed):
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
                return _CommitFeed(reader, [(step, own, Movement())], appends_only)
            return _CommitFeed(reader, [(step, files, part(chosen))], appends_only)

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
