"""Delta Lake behind the format interface."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from dagster_lake.formats.delta.maintenance import expire
from dagster_lake.formats.delta.metadata.listing import LOG
from dagster_lake.formats.delta.snapshot.changed_files import changed_files
from dagster_lake.formats.delta.snapshot.checkpoints import FILE_RETENTION, write_checkpoint
from dagster_lake.formats.delta.snapshot.log import Log
from dagster_lake.formats.delta.snapshot.state import delta_state
from dagster_lake.formats.delta.write.add_files import adopted
from dagster_lake.formats.delta.write.context import CHECKPOINT_INTERVAL, DeltaLayout, delta_layout
from dagster_lake.formats.delta.write.publish import publish
from dagster_lake.formats.located import LocatedFormat
from dagster_lake.model.capabilities import SupportsAddFiles
from dagster_lake.model.commit import Commit, CommitFiles, Edit, Note
from dagster_lake.model.errors import MissingFileError, VersionNotFoundError
from dagster_lake.model.format import Layout, Retention, TableState
from dagster_lake.model.table_metadata import Definition
from dagster_lake.model.workers import Workers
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
        return self._log.recent().head is not None

    def latest(self) -> TableState | None:
        return self._log.latest()

    def state(self, version: int) -> TableState:
        return self._log.state(self._log.recent(version), version)

    def version_at(self, timestamp: datetime) -> int:
        listing = self._log.listing()
        versions = [version for version in listing.commits if version >= listing.oldest]
        # A copied table's file times may be later than the in-commit times that follow them.
        if (
            versions
            and (since := self._log.state(listing, versions[-1]).metadata.timestamps_since) in versions
        ):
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
        listing, version = self._log.recent(until.version), until.version
        while (
            version in (listing := self._log.listing() if 0 <= version < listing.start else listing).commits
        ):
            try:
                yield self._log.commit(listing, version)
            except MissingFileError:
                return  # It has expired since the listing, like all before it.
            version -= 1

    def commit_files(self, since: int | None, until: TableState) -> list[CommitFiles]:
        return changed_files(self._log, -1 if since is None else since, delta_state(until))

    def layout(self, base: TableState | None, wanted: Definition, *, keeps_files: bool) -> Layout:
        return delta_layout(delta_state(base) if base else None, wanted, keeps_files=keeps_files)

    def publish(
        self, base: TableState | None, layout: Layout, edit: Edit, note: Note, workers: Workers
    ) -> int | None:
        assert isinstance(layout, DeltaLayout)
        return publish(self._log, delta_state(base) if base else None, layout, edit, note)

    def adopted(
        self, base: TableState | None, foreign: Definition, hidden: Sequence[str], *, keeps_files: bool
    ) -> Definition:
        return adopted(base.definition if base else None, foreign)

    def tidy(self, version: int, layout: Layout) -> None:
        assert isinstance(layout, DeltaLayout)
        if version and version % layout.metadata.number(CHECKPOINT_INTERVAL, 10, least=1) == 0:
            write_checkpoint(self._log.state(self._log.recent(version), version), is_newest=True)

    def retention(self, state: TableState) -> Retention:
        return Retention(delta_state(state).metadata.duration(FILE_RETENTION) or timedelta(0))

    def expire(self, floor: TableState, *, force: bool, dry_run: bool) -> Sequence[str]:
        oldest, head = delta_state(floor), self._log.latest()
        assert head is not None
        # The files go first, since the log is how a second try finds them.
        deleted = self.store.purge(expire.expired_files(self._log, oldest, head), dry_run=dry_run)
        if not dry_run:
            expire.drop_history(self._log, oldest, head, force=force)
        return deleted

    def outlasting(self, floor: TableState, *, force: bool) -> list[str]:
        listing, head = self._log.listing(), delta_state(self.latest() or floor)
        start = expire.log_start(listing, delta_state(floor), head, force=force)
        if (start := max(start, min(listing.commits, default=start))) >= floor.version:
            return []
        return [f"The log of versions {start} to {floor.version - 1}, which {expire.LOG_RETENTION} keeps."]

    def orphans(self, paths: Sequence[str], before: datetime, *, dry_run: bool) -> Sequence[str]:
        return expire.unnamed_files(self._log, paths)
