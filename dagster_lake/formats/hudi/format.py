"""Apache Hudi behind the format interface."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from itertools import dropwhile, takewhile

from dagster_lake.formats.hudi.maintenance import expire
from dagster_lake.formats.hudi.maintenance.orphans import orphaned_files
from dagster_lake.formats.hudi.metadata.config import CONFIG, META, replace_file
from dagster_lake.formats.hudi.metadata.instants import Instant
from dagster_lake.formats.hudi.metadata.operations import commit_of, unfinished_of
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot import checkpoints
from dagster_lake.formats.hudi.snapshot.bounds import Footers
from dagster_lake.formats.hudi.snapshot.history import History, available
from dagster_lake.formats.hudi.snapshot.replay import Replay
from dagster_lake.formats.hudi.snapshot.state import HudiState, hudi_state
from dagster_lake.formats.hudi.write import claims, rollback
from dagster_lake.formats.hudi.write.context import HudiWriteContext, hudi_write_context, whole_number
from dagster_lake.formats.hudi.write.evolution import (
    check_no_metadata_table,
    fitted_config,
    wants_no_metadata_table,
)
from dagster_lake.formats.hudi.write.lock import TableLock
from dagster_lake.formats.hudi.write.publish import Publication
from dagster_lake.formats.located import LocatedFormat
from dagster_lake.model.capabilities import SupportsPendingCommits
from dagster_lake.model.commit import Commit, CommitFiles, CommitInfo, FileChanges, Landmark, Unfinished
from dagster_lake.model.errors import GapError, MissingFileError, VersionNotFoundError
from dagster_lake.model.format import NO_VERSION, Retention, TableState, WriteContext
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.workers import Workers
from dagster_lake.storage.parallel import read_ahead
from dagster_lake.storage.store import Store


class HudiFormat(LocatedFormat, SupportsPendingCommits):
    name = "hudi"
    icon = "hudi"
    folder = META

    def __init__(self, store: Store) -> None:
        self._history = History(store)
        self._footers = Footers(store)
        self._beaten: str | None = None
        """The commit that last wrote its files in vain."""

    @property
    def store(self) -> Store:
        return self._history.store

    def exists(self) -> bool:
        return self._history.timeline_if_any() is not None

    def latest(self) -> TableState | None:
        return self._head_of(self._history.timeline_if_any())

    def current(self) -> TableState | None:
        return self._head_of(self._history.seen_if_any())

    def _head_of(self, timeline: Timeline | None) -> TableState | None:
        if timeline is None:
            return None
        head = timeline.head
        return HudiState(
            timeline, self._history.replayed(timeline, head) if head else Replay(), self._footers
        )

    def state(self, version: int) -> TableState:
        def state_in(timeline: Timeline) -> TableState:
            return HudiState(
                timeline.reaching(version), self._history.retained(timeline, version), self._footers
            )

        try:
            return state_in(self._history.seen(version))
        except (MissingFileError, VersionNotFoundError):  # Instants may have completed, or been archived.
            return state_in(self._history.timeline())

    def version_at(self, timestamp: datetime) -> int:
        timeline = self._history.seen()
        for commit in timeline.newest_first():
            if timeline.moment(commit.completion) <= timestamp:
                return commit.version
        raise VersionNotFoundError(f"no version is as old as {timestamp.isoformat()}. {available(timeline)}")

    def commits(self, until: TableState) -> Iterator[Commit]:
        timeline = self._history.seen(until.version)
        # If one is missing, it has expired since the listing, like all before it.
        with suppress(MissingFileError):
            yield from read_ahead(
                partial(commit_of, timeline), _leading_to(timeline, until), self.store.io_concurrency
            )

    def outline(self, until: TableState, oldest: int | None) -> Iterator[Landmark]:
        for each in _leading_to(timeline := self._history.seen(until.version), until):
            if oldest is None or each.order >= oldest:
                yield Landmark(each.version, each.order, partial(timeline.moment, each.completion))
            if oldest is not None and each.order <= oldest:
                return

    def unfinished(self) -> list[Unfinished]:
        timeline = self._history.whole_timeline()
        return [unfinished_of(timeline, each) for each in reversed(timeline.unfinished_writes)]

    def commit_files(self, since: int | None, until: TableState) -> list[CommitFiles]:
        since = NO_VERSION if since is None else since
        if since == until.version:
            return []
        timeline = self._history.seen(max(since, until.version))
        try:
            return self._commit_files(timeline, since, until)
        except MissingFileError:  # Instants may have been archived since the listing.
            return self._commit_files(self._history.timeline(), since, until)

    def _commit_files(self, timeline: Timeline, since: int, until: TableState) -> list[CommitFiles]:
        try:
            replay = self._history.retained(timeline, since).copy()
        except VersionNotFoundError as error:
            raise GapError(f"its changes since then cannot be known: {error.message}") from error
        if replay.order > until.order or timeline.find(until.version) is None:
            raise GapError(f"version {since} does not lead to version {until.version}. {available(timeline)}")
        later = list(takewhile(lambda each: each.version != since, _leading_to(timeline, until)))
        state, files = hudi_state(until), []
        for instant in self._history.read(later[::-1]):
            before = replay.apply(instant)
            added = state.slices_of(replay.groups.get(key) for key in before)
            files.append(CommitFiles(commit_of(timeline, instant), added, state.slices_of(before.values())))
        return files

    def write_context(
        self, base: TableState | None, wanted: TableMetadata, *, keeps_files: bool
    ) -> WriteContext:
        name = self.store.uri.rpartition("/")[2]
        return hudi_write_context(hudi_state(base) if base else None, name, wanted, keeps_files=keeps_files)

    def publish(
        self,
        base: TableState | None,
        context: WriteContext,
        changes: FileChanges,
        info: CommitInfo,
        workers: Workers,
    ) -> int | None:
        assert isinstance(context, HudiWriteContext)
        publication = Publication(
            self._history, hudi_state(base) if base else None, context, changes, info, workers
        )
        version = publication.run(keeps_lock=self._beaten == info.id)
        if version is None and publication.has_written:
            self._beaten = info.id
        return version

    def post_commit(self, version: int, context: WriteContext) -> None:
        timeline = self._history.seen(version)
        if commit := timeline.find(version):
            replay = self._history.replayed(timeline, commit)
            if replay.since_checkpoint is None or replay.since_checkpoint >= checkpoints.INTERVAL:
                self._history.save(timeline, replay)
                replay.since_checkpoint = 0
        if fitted_config(timeline.config, context.metadata) != timeline.config:
            self._follow_with_config()
        if rollback.overtaken(timeline):
            claims.roll_back(self._history, rollback.overtaken)

    def _follow_with_config(self) -> None:
        """`hoodie.properties` cannot change along with a commit. If this fails, the next one does it."""
        with TableLock(self.store, uuid.uuid4().hex):
            if head := self.latest():
                config = fitted_config(hudi_state(head).config, head.metadata)
                replace_file(self.store, CONFIG, config.content())

    def retention(self, state: TableState) -> Retention:
        if wants_no_metadata_table(state.metadata):  # A write would drop it, but an expiry makes none.
            check_no_metadata_table(hudi_state(state).config)
        options = hudi_state(state).options
        hours = whole_number(options, "hoodie.clean.hours.retained", 0)
        return Retention(timedelta(hours=hours), whole_number(options, "hoodie.clean.commits.retained", 1))

    def expire(self, min_retained: TableState, *, force: bool, dry_run: bool) -> Sequence[str]:
        oldest = hudi_state(min_retained)
        files = expire.superseded_files(self._history, oldest)
        if not dry_run:
            if files:
                expire.clean(self._history, oldest, files)
            expire.archive(self._history, oldest, hudi_state(self.latest() or min_retained).options)
        return [file.path for file in files]

    def outlasting(self, min_retained: TableState, *, force: bool) -> list[str]:
        older = (
            time for time in self._history.whole_timeline().savepoints if int(time) < min_retained.version
        )
        return [f"Version {time}, which a savepoint keeps." for time in sorted(older)]

    def orphans(self, paths: Sequence[str], before: datetime, *, dry_run: bool) -> Sequence[str]:
        return orphaned_files(self._history, paths, before, dry_run=dry_run)


def _leading_to(timeline: Timeline, until: TableState) -> Iterator[Instant]:
    """Newest first."""
    return dropwhile(lambda each: each.version != until.version, timeline.newest_first())
