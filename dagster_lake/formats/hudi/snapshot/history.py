"""Read a table's timeline and states, keeping what cannot change."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import dropwhile, islice

from dagster_lake.formats.hudi.metadata.avro import decode_metadata
from dagster_lake.formats.hudi.metadata.config import TABLE_ID, read_config
from dagster_lake.formats.hudi.metadata.instants import Instant, Json
from dagster_lake.formats.hudi.metadata.listing import cleaned_files
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot.checkpoints import checkpoint_versions, read_checkpoint
from dagster_lake.formats.hudi.snapshot.replay import Replay, state_before
from dagster_lake.model.errors import MissingFileError, TableNotFoundError, VersionNotFoundError
from dagster_lake.model.format import NO_VERSION
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Store

_KEPT_STATES, _KEPT_COMMITS = 4, 256


class History:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._metadata = lru_cache(_KEPT_COMMITS)(self._read)
        self._states: dict[tuple[str, Instant], Replay] = {}

    def __reduce__(self) -> tuple[type, tuple[Store]]:
        return History, (self.store,)

    def timeline_if_any(self) -> Timeline | None:
        config = read_config(self.store)
        return Timeline(self.store, config, self._metadata) if config else None

    def timeline(self) -> Timeline:
        if (timeline := self.timeline_if_any()) is None:
            raise TableNotFoundError(
                "its hoodie.properties is gone. Check the location, or create the table."
            )
        return timeline

    def retained(self, timeline: Timeline, version: int) -> Replay:
        """Raises VersionNotFoundError unless every file of the version is still there."""
        commit = timeline.find(version)
        if commit is None and version != NO_VERSION:
            raise VersionNotFoundError(f"there is no version {version}. {available(timeline)}")
        replay = self.replayed(timeline, commit) if commit else state_before(timeline, timeline.all_commits)
        gone = (
            cleaned_files(timeline.cleans_after(commit.time)) if commit and commit != timeline.head else set()
        )
        has_lost_files = gone and any(
            path in gone for group in replay.groups.values() for path in group.paths
        )
        if has_lost_files or (commit is None and replay.groups):
            raise VersionNotFoundError(f"version {version} was cleaned. {available(timeline)}")
        return replay

    def replayed(self, timeline: Timeline, commit: Instant) -> Replay:
        key = timeline.config.table_id, commit
        if (replay := self._states.get(key)) is None or not _is_complete(replay, timeline):
            start, commits = self._start(timeline, commit)
            replay = start.copy()
            for each, _ in zip(
                commits,
                ordered_map(lambda each: each.metadata(), commits, self.store.io_concurrency),
                strict=True,
            ):
                replay.apply(each)
            replay.covered = frozenset(each.time for each in timeline.commits if each.order <= commit.order)
            self._states = dict([*list(self._states.items())[1 - _KEPT_STATES :], (key, replay)])
        return replay

    def _start(self, timeline: Timeline, commit: Instant) -> tuple[Replay, Sequence[Instant]]:
        """The nearest state that is at hand, and the commits from there."""
        saved, states = cache(partial(checkpoint_versions, self.store)), self._states
        commits: list[Instant] = []
        # A state in memory is usually one commit back, which saves the listing.
        for each in islice(dropwhile(lambda each: each != commit, reversed(timeline.unbroken)), 1, 2):
            if (found := states.get((timeline.config.table_id, each))) and _is_complete(found, timeline):
                return found, [commit]
        for each in dropwhile(lambda each: each != commit, timeline.newest_first()):
            found = states.get((timeline.config.table_id, each))
            if found is None and each.version in saved():
                with suppress(MissingFileError):
                    found = read_checkpoint(self.store, each.version)
            if found and _is_complete(found, timeline):
                return found, commits[::-1]
            commits.append(each)
            # Records of ours can be in any commit, so a table we have written is followed into its archive.
            if [each] == timeline.unbroken[:1] and not (TABLE_ID in timeline.config.values or saved()):
                return state_before(timeline, timeline.unbroken), commits[::-1]
        return state_before(timeline, timeline.all_commits), commits[::-1]

    def _read(self, path: str) -> Json:
        return decode_metadata(self.store.read_immutable(path), path)


def _is_complete(replay: Replay, timeline: Timeline) -> bool:
    return all(each.time in replay.covered for each in timeline.commits if each.order <= replay.order)


def available(timeline: Timeline) -> str:
    if timeline.head is None:
        return "It has no version yet."
    cleans = (each.metadata().get("earliestCommitToRetain") for each in timeline.cleans_after(""))
    oldest = max([timeline.all_commits[0].time, *filter(None, cleans)])
    return f"Versions {oldest} to {timeline.version} are available."
