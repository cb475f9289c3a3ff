"""Delta Lake behind the format interface."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property, partial

from dagster_lake.formats.catalogs.access import Settings
from dagster_lake.formats.catalogs.directory import Directory, Registration
from dagster_lake.formats.delta.maintenance import expire
from dagster_lake.formats.delta.maintenance.orphans import unnamed_files
from dagster_lake.formats.delta.metadata.listing import LOG, Listing
from dagster_lake.formats.delta.metadata.schemas import serialize_schema
from dagster_lake.formats.delta.metadata.table import FILE_RETENTION, LOG_RETENTION
from dagster_lake.formats.delta.snapshot.changed_files import changed_files
from dagster_lake.formats.delta.snapshot.checkpoints import write_checkpoint
from dagster_lake.formats.delta.snapshot.log import Log
from dagster_lake.formats.delta.snapshot.state import delta_state
from dagster_lake.formats.delta.write.add_files import for_added_files
from dagster_lake.formats.delta.write.context import (
    CHECKPOINT_INTERVAL,
    DeltaWriteContext,
    delta_write_context,
)
from dagster_lake.formats.delta.write.publish import publish
from dagster_lake.formats.located import LocatedFormat
from dagster_lake.model.capabilities import SupportsAddFiles
from dagster_lake.model.commit import Commit, CommitFiles, CommitInfo, FileChanges, Landmark
from dagster_lake.model.errors import (
    DamagedTableError,
    MissingFileError,
    TableExistsError,
    TableNotFoundError,
    UnsupportedError,
    VersionNotFoundError,
)
from dagster_lake.model.format import Retention, TableState, WriteContext
from dagster_lake.model.schema import plain
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.workers import Workers
from dagster_lake.storage.parallel import read_ahead
from dagster_lake.storage.store import Store


class DeltaFormat(LocatedFormat, SupportsAddFiles):
    name = "delta"
    icon = "deltalake"
    folder = LOG

    def __init__(self, store: Store) -> None:
        self._log = Log(store)

    @property
    def store(self) -> Store:
        return self._log.store

    def exists(self) -> bool:
        return self._log.refresh().head is not None

    def latest(self) -> TableState | None:
        return self._log.latest()

    def current(self) -> TableState | None:
        return self._log.current()

    def state(self, version: int) -> TableState:
        return self._log.at(version)

    def version_at(self, timestamp: datetime) -> int:
        listing = self._log.listing()
        versions = [version for version in listing.commits if version >= listing.oldest]
        # A copied table's file times may be later than the in-commit times that follow them.
        if versions and (since := self._log.state(listing, versions[-1]).native.timestamps_since) in versions:
            index = versions.index(since)
            is_stamped = self._log.commit(listing, since).timestamp <= timestamp
            versions = versions[index:] if is_stamped or not index else versions[:index]
        index = bisect_right(versions, timestamp, key=lambda at: self._log.commit(listing, at).timestamp)
        if not index:
            raise VersionNotFoundError(
                f"no version is as old as {timestamp.isoformat()}. {listing.available()}"
            )
        return versions[index - 1]

    def commits(self, until: TableState) -> Iterator[Commit]:
        # If one is missing, it has expired since the listing, like all before it.
        with suppress(MissingFileError):
            yield from read_ahead(
                lambda place: self._log.commit(*place), self._versions(until, 0), self.store.io_concurrency
            )

    def outline(self, until: TableState, oldest: int | None) -> Iterator[Landmark]:
        native = delta_state(until).native
        stamped = native.timestamps_since if native.is_on("inCommitTimestamp") else until.version + 1

        def timestamp(listing: Listing, version: int) -> datetime:
            return (
                listing.modified[version]
                if version < stamped
                else self._log.commit(listing, version).timestamp
            )

        for listing, version in self._versions(until, oldest or 0):
            yield Landmark(version, version, partial(timestamp, listing, version))

    def _versions(self, until: TableState, oldest: int) -> Iterator[tuple[Listing, int]]:
        """Newest first, each with a listing that has it."""
        listing = self._log.seen(until.version)
        for version in range(until.version, oldest - 1, -1):
            if version < listing.start:
                listing = self._log.listing(oldest)
            if version not in listing.commits:
                return
            yield listing, version

    def commit_files(self, since: int | None, until: TableState) -> list[CommitFiles]:
        return changed_files(self._log, -1 if since is None else since, delta_state(until))

    def write_context(
        self, base: TableState | None, wanted: TableMetadata, *, keeps_files: bool
    ) -> WriteContext:
        return delta_write_context(delta_state(base) if base else None, wanted, keeps_files=keeps_files)

    def publish(
        self,
        base: TableState | None,
        context: WriteContext,
        changes: FileChanges,
        info: CommitInfo,
        workers: Workers,
    ) -> int | None:
        assert isinstance(context, DeltaWriteContext)
        return publish(self._log, delta_state(base) if base else None, context, changes, info)

    def for_added_files(
        self, base: TableState | None, foreign: TableMetadata, hidden: Sequence[str], *, keeps_files: bool
    ) -> TableMetadata:
        return for_added_files(base.metadata if base else None, foreign)

    def post_commit(self, version: int, context: WriteContext) -> None:
        assert isinstance(context, DeltaWriteContext)
        is_due = version and version % context.native.number(CHECKPOINT_INTERVAL, 10, least=1) == 0
        if is_due and (written := write_checkpoint(self._log.at(version), is_newest=True)):
            self._log.wrote(*written)

    def retention(self, state: TableState) -> Retention:
        return Retention(delta_state(state).native.duration(FILE_RETENTION) or timedelta(0))

    def expire(self, min_retained: TableState, *, force: bool, dry_run: bool) -> Sequence[str]:
        oldest, head = delta_state(min_retained), self._log.latest()
        assert head is not None
        # The files go first, since the log is how a second try finds them.
        deleted = self.store.purge(expire.expired_files(self._log, oldest, head), dry_run=dry_run)
        if not dry_run:
            expire.drop_history(self._log, oldest, head, force=force)
        return deleted

    def outlasting(self, min_retained: TableState, *, force: bool) -> list[str]:
        listing, head = self._log.listing(), delta_state(self.latest() or min_retained)
        start = expire.log_start(listing, delta_state(min_retained), head, force=force)
        if (start := max(start, min(listing.commits, default=start))) >= min_retained.version:
            return []
        return [f"The log of versions {start} to {min_retained.version - 1}, which {LOG_RETENTION} keeps."]

    def orphans(self, paths: Sequence[str], before: datetime, *, dry_run: bool) -> Sequence[str]:
        return unnamed_files(self._log, paths)


class NamedDeltaFormat(DeltaFormat):
    """In a catalog that says where it is."""

    def __init__(
        self,
        directory: Directory,
        found: Registration | None,
        location: str | None,
        storage_options: Settings,
    ) -> None:
        """`location` is for a new table."""
        self.catalog_name = directory.label
        self._directory, self._found, self._location = directory, found, location
        self._storage_options = storage_options

    @cached_property
    def _log(self) -> Log:  # type: ignore[override]
        if (location := self._found.location if self._found else self._location) is None:
            raise TableNotFoundError(
                "the catalog has no such table. Check the name. To create it, give the resource a `root`, "
                "or `create_table` a `location`.",
                self.catalog_name,
            )
        return Log(self._directory.store(location, self._found, self._storage_options))

    def latest(self) -> TableState | None:
        if (found := self._directory.find()) != self._found:  # The name may have been dropped or used again.
            self._found = delta_registration(self._directory, found) if found else None
            vars(self).pop("_log", None)
        return self._checked(super().latest()) if self._found else None

    def current(self) -> TableState | None:
        return self._checked(super().current()) if self._found else None

    def write_context(
        self, base: TableState | None, wanted: TableMetadata, *, keeps_files: bool
    ) -> WriteContext:
        if self._found and self._found.is_managed:
            raise UnsupportedError(
                "it is managed by its catalog, so we only read it. Write an external table."
            )
        return super().write_context(base, wanted, keeps_files=keeps_files)

    def publish(
        self,
        base: TableState | None,
        context: WriteContext,
        changes: FileChanges,
        info: CommitInfo,
        workers: Workers,
    ) -> int | None:
        if base is not None:
            return super().publish(base, context, changes, info, workers)
        if self._found:
            return None
        # The log comes first, since a catalog may read it. One with no rows is left from a try that failed.
        if self._log.latest() is None:
            super().publish(None, context, changes, info, workers)
        first = self._log.latest()
        if (
            not first
            or first.version > 0
            or first.row_count()
            or not _is_alike(first.metadata, context.metadata)
        ):
            if self._directory.find():
                return None
            raise TableExistsError(
                f"{self.store.uri} holds a table that the catalog does not know. Register it there, "
                "choose another place, or delete the folder if a failed try left it."
            )
        fields = json.loads(serialize_schema(first.metadata.schema))["fields"]
        is_new = self._directory.register(self.store.url, fields, first.metadata.partition_by)
        self.latest()
        return first.version if is_new else None

    def _checked(self, state: TableState | None) -> TableState:
        if state is None:
            raise DamagedTableError(
                f"the catalog has it at {self.store.uri}, which has no Delta log. Correct its entry.",
                self.catalog_name,
            )
        return state


def _is_alike(one: TableMetadata, other: TableMetadata) -> bool:
    has_same_layout = (one.primary_key, one.partition_by) == (other.primary_key, other.partition_by)
    return has_same_layout and plain(one.schema) == plain(other.schema)


def delta_registration(directory: Directory, found: Registration) -> Registration:
    if found.format != DeltaFormat.name or not found.location:
        raise UnsupportedError(
            f"the catalog has it as {found.format}, which cannot be opened through it. Open the table's "
            "folder, or for Iceberg use the catalog's REST endpoint.",
            directory.label,
        )
    return found
