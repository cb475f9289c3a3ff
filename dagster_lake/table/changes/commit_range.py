"""A range of commits, checked for gaps, from which a change feed is made."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Literal

import polars as pl

from dagster_lake.model.errors import GapError, MissingFileError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.predicate import Where, condition
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import polars_schema, project
from dagster_lake.table.changes.commit_feed import CommitFeed, indexed_commits
from dagster_lake.table.changes.feed import ChangeFeed
from dagster_lake.table.changes.net_feed import NetFeed
from dagster_lake.table.changes.position_delta import PositionDelta, fold
from dagster_lake.table.changes.reader import ChangeReader
from dagster_lake.table.changes.undone import with_undone_as_compactions
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import min_retained_version
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.spool import Spool

ChangeMode = Literal["net", "all", "appends"]


class CommitRange:
    """The commits in (since, until]. Raises GapError unless their changes can be read."""

    def __init__(
        self, handle: TableHandle, since: int | None, until: TableState, *, is_retained: bool = False
    ) -> None:
        """`is_retained` says that `since` was just found not to have expired."""
        self._handle = handle
        self.until = until
        self.has_undone = False
        self.files = handle.format.commit_files(since, until)
        if (
            self.files
            and not is_retained
            and (min_retained := min_retained_version(handle, until.table_id))
            and self.files[0].commit.order <= min_retained.order
        ):
            raise GapError(
                f"its history before version {min_retained.version} has expired. "
                f"Versions {min_retained.version} to {handle.head().version} are available."
            )

    def skip_undone(self, since: int, *, appends_only: bool) -> None:
        """Leave out the commits that a restore among them has undone, and that restore."""
        before = self.files
        self.files = with_undone_as_compactions(self._handle, since, before, appends_only=appends_only)
        self.has_undone = any(now is not then for now, then in zip(self.files, before, strict=True))

    @property
    def changes_rows(self) -> bool:
        return any(files.commit.changes_rows for files in self.files)

    @property
    def rewrites_files(self) -> bool:
        """Whether some commit may have copied rows that it did not change."""
        return self.has_undone or any(
            {each.path for each in files.removed} - {each.path for each in files.added}
            for files in self.files
            if files.commit.changes_rows
        )

    @cached_property
    def position_delta(self) -> PositionDelta:
        with _unless_missing():
            return fold(self.files)

    def difference(
        self, names: Sequence[str], where: Where | None, meter: ReadMeter
    ) -> tuple[Spool, set[str], Spool]:
        """Weighted rows, of which some may cancel. Then the slices that it read whole, and their rows."""
        feed, whole = self.feed("net", names, where, meter), self._new_slices()
        assert isinstance(feed, NetFeed)
        change, rows = feed.difference(whole)
        return change.net() if self.rewrites_files else change.thinned(), whole, rows

    def _new_slices(self) -> set[str]:
        """The paths of those that are live at its end, and whose every row it added."""
        new, older = set[str](), set[str]()
        for files in self.files:
            added, removed = ({each.path for each in side} for side in (files.added, files.removed))
            older |= removed - new if files.commit.changes_rows else added | removed
            new = (new - removed | added) - older
        return new

    def feed(
        self,
        mode: ChangeMode,
        names: Sequence[str] | None = None,
        where: Where | None = None,
        meter: ReadMeter | None = None,
        *,
        exact_upserts: bool = False,
        repeats_returns: bool = False,
    ) -> ChangeFeed:
        metadata = self.until.metadata
        reader = ChangeReader(
            self._handle.name,
            metadata,
            metadata.schema.names if names is None else project(metadata.schema, names).names,
            None if where is None else condition(where, polars_schema(metadata.schema)),
            [files.commit for files in self.files],
            meter,
            repeats_returns,
        )
        if mode == "net":
            feed: NetFeed | CommitFeed = NetFeed(reader, self.position_delta, exact_upserts)
        else:
            with _unless_missing():
                feed = CommitFeed(
                    reader, list(indexed_commits(self.files, mode == "appends")), mode == "appends"
                )
        self._check_present(feed.slices)
        return feed

    def _check_present(self, slices: Sequence[FileSlice]) -> None:
        """Now, and not halfway through a read, so that the caller can still choose to rebuild."""
        paths = pl.Series([each.path for each in slices], dtype=pl.String).unique(maintain_order=True)
        former = paths.filter(~paths.is_in(self.until.slice_index()["path"].implode())).to_list()
        there = set(self._handle.store.existing(former))
        for path in former:
            if path not in there:
                raise GapError(f"its changes need {path}, which was vacuumed. Start from a newer version.")


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except MissingFileError as error:
        raise GapError(f"its changes cannot be read: {error.message}") from error
