"""A range of commits, checked for gaps, from which a change feed is made."""

from collections.abc import Sequence
from typing import Literal

import polars as pl

from dagster_lake.model.errors import GapError, MissingFileError
from dagster_lake.model.file_slice import Slice
from dagster_lake.model.format import TableState
from dagster_lake.model.predicate import Where, condition
from dagster_lake.model.schema import polars_schema, project
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.table.changes.commit_feed import CommitFeed, steps_of
from dagster_lake.table.changes.feed import Feed
from dagster_lake.table.changes.net_feed import NetFeed
from dagster_lake.table.changes.position_delta import fold
from dagster_lake.table.changes.reader import ChangeReader
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.metadata.holds import floor_of
from dagster_lake.table.scan.reader import RowMeter

FeedKind = Literal["net", "all", "appends"]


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
                NetFeed(reader, fold(self.files), exact_upserts)
                if kind == "net"
                else CommitFeed(reader, list(steps_of(self.files, kind == "appends")), kind == "appends")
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
