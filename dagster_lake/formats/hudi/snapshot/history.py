"""Read a table's timeline and states, keeping what cannot change."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import dropwhile, islice

from dagster_lake.formats.hudi.metadata.avro import decode_metadata
from dagster_lake.formats.hudi.metadata.config import TABLE_ID, Config, read_config
from dagster_lake.formats.hudi.metadata.facts import facts_of
from dagster_lake.formats.hudi.metadata.instants import Instant, Json
from dagster_lake.formats.hudi.metadata.listing import cleaned_files
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot.checkpoints import (
    INTERVAL,
    Newest,
    checkpoint_versions,
    read_checkpoint,
    read_newest,
    write_checkpoint,
    write_newest,
)
from dagster_lake.formats.hudi.snapshot.replay import Replay, state_before
from dagster_lake.model.errors import MissingFileError, TableNotFoundError, VersionNotFoundError
from dagster_lake.model.format import NO_VERSION
from dagster_lake.storage.parallel import ordered_map, started
from dagster_lake.storage.store import Names, Store

_KEPT_STATES, _KEPT_COMMITS, _NAMED_CHECKPOINTS = 4, 256, 3
_HINT = "timeline"


class History:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._metadata = lru_cache(_KEPT_COMMITS)(self._read)
        self._states: dict[tuple[str, Instant], Replay] = {}
        self._seen: Timeline | None = None
        self._folder: str | None
        self._newest: Newest | None
        self._folder, self._newest = store.hint(_HINT) or (None, None)

    def __reduce__(self) -> tuple[type, tuple[Store]]:
        return History, (self.store,)

    def timeline_if_any(self) -> Timeline | None:
        """As it is now. Mostly it is a tail, whose cost does not grow with history."""
        self._seen = None
        store, guess = self.store, (self._folder, self._newest.tail_start if self._newest else "")
        early = started(partial(_names, store, *guess), store.io_concurrency) if self._folder else None
        known = self._newest
        newest = (
            started(partial(read_newest, store), store.io_concurrency) if known is None else lambda: known
        )
        if (config := read_config(store)) is None:
            return None
        own = newest() if newest().table_id == config.table_id else Newest(table_id=config.table_id)
        place = config.timeline_folder, own.tail_start if config.version >= 8 else ""
        names = (
            early() if early and place == guess else _names(store, *place) if config.version >= 8 else None
        )
        timeline = Timeline(store, config, self._metadata, place[1], names)
        if timeline.start and not timeline.is_sound_tail:
            timeline, own = timeline.whole, own.model_copy(update={"tail_start": ""})
        # Then another process has probably written a checkpoint since.
        later = sum(each.version > max(own.versions, default=NO_VERSION) for each in timeline.commits)
        is_behind = known is not None and later > INTERVAL
        self._remember(config, None if is_behind else own)
        self._seen = timeline
        return timeline

    def timeline(self) -> Timeline:
        if (timeline := self.timeline_if_any()) is None:
            raise TableNotFoundError(
                "its hoodie.properties is gone. Check the location, or create the table."
            )
        return timeline

    def whole_timeline(self) -> Timeline:
        """As it is now, with old savepoints and all else that maintenance must know."""
        return self.timeline().whole

    def seen_if_any(self) -> Timeline | None:
        return self._seen or self.timeline_if_any()

    def seen(self, version: int = NO_VERSION) -> Timeline:
        """The last that was listed, if it is new enough for that version."""
        seen = self._seen
        is_enough = seen and version <= max((each.version for each in seen.commits), default=NO_VERSION)
        return seen if seen and is_enough else self.timeline()

    def completed(self, timeline: Timeline, name: str) -> None:
        """A write of ours has added that file to `timeline`."""
        self._seen = timeline.including(name)

    def save(self, timeline: Timeline, replay: Replay) -> None:
        """Write a checkpoint of a state of that timeline."""
        config, known = timeline.config, self._newest or Newest()
        if not timeline.start:
            replay = replace(replay, covered=replay.covered & {each.time for each in timeline.commits})
        write_checkpoint(self.store, config.table_id, replay)
        versions = tuple(sorted({*known.versions, replay.version})[-_NAMED_CHECKPOINTS:])
        start = timeline.tail_start() if TABLE_ID in config.values and not replay.is_shared else ""
        newest = Newest(table_id=config.table_id, tail_start=start, versions=versions)
        write_newest(self.store, newest)
        self._remember(config, newest)

    def _remember(self, config: Config, newest: Newest | None) -> None:
        is_guessable = newest is not None and config.version >= 8
        self._folder, self._newest = config.timeline_folder if is_guessable else None, newest
        self.store.set_hint(_HINT, (self._folder, newest))

    def retained(self, timeline: Timeline, version: int) -> Replay:
        """Raises VersionNotFoundError unless every file of the version is still there."""
        commit = (timeline := timeline.reaching(version)).find(version)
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
        key, timeline = (timeline.config.table_id, commit), timeline.reaching(commit.version)
        if (replay := self._states.get(key)) is None or not _is_complete(replay, timeline):
            if (found := self._near_start(timeline, commit)) is None:
                found = self._far_start(timeline := timeline.whole, commit)
            replay = found[0].copy()
            for each in self.read(found[1]):
                replay.apply(each)
            covered = frozenset(each.time for each in timeline.commits if each.order <= commit.order)
            replay.covered = covered | replay.covered if timeline.start else covered
            self._states = dict([*list(self._states.items())[1 - _KEPT_STATES :], (key, replay)])
        return replay

    def read(self, commits: Sequence[Instant]) -> Iterator[Instant]:
        """Each, once its metadata is at hand."""
        read = ordered_map(lambda each: each.metadata(), commits, self.store.io_concurrency)
        return (each for each, _ in zip(commits, read, strict=True))

    def _near_start(self, timeline: Timeline, commit: Instant) -> tuple[Replay, Sequence[Instant]] | None:
        """A state that is found without a listing, and the commits from there."""
        near = list(islice(dropwhile(lambda each: each != commit, reversed(timeline.unbroken)), 2 * INTERVAL))
        for at, each in enumerate(near):
            if found := self._saved(timeline, each, lambda: self._newest.versions if self._newest else ()):
                return found, near[:at][::-1]
        if len(near) <= INTERVAL and not timeline.start and near[-1:] == timeline.unbroken[:1]:
            commits = list(self.read(near[::-1]))
            if commits and (facts := facts_of(commits[0])) and facts.is_first:
                return Replay(since_checkpoint=0), commits
        return None

    def _far_start(self, timeline: Timeline, commit: Instant) -> tuple[Replay, Sequence[Instant]]:
        versions = cache(partial(checkpoint_versions, self.store))
        commits: list[Instant] = []
        for each in dropwhile(lambda each: each != commit, timeline.newest_first()):
            if found := self._saved(timeline, each, versions):
                return found, commits[::-1]
            commits.append(each)
            # Records of ours can be in any commit, so a table we have written is followed into its archive.
            if [each] == timeline.unbroken[:1] and not (TABLE_ID in timeline.config.values or versions()):
                return state_before(timeline, timeline.unbroken), commits[::-1]
        if not commits:
            raise VersionNotFoundError(f"version {commit.version} has just left it. {available(timeline)}")
        return state_before(timeline, timeline.all_commits), commits[::-1]

    def _saved(
        self, timeline: Timeline, commit: Instant, versions: Callable[[], Collection[int]]
    ) -> Replay | None:
        """The state at that commit, if memory or a checkpoint has it."""
        found = self._states.get((table_id := timeline.config.table_id, commit))
        if found is None and commit.version in versions():
            with suppress(MissingFileError):
                found = read_checkpoint(self.store, table_id, commit.version)
        return found if found and _is_complete(found, timeline) else None

    def _read(self, path: str) -> Json:
        return decode_metadata(self.store.read_immutable(path), path)


def _names(store: Store, folder: str | None, start: str) -> Sequence[str]:
    return store.names(folder or "", Names(after=start) if start else None)


def _is_complete(replay: Replay, timeline: Timeline) -> bool:
    return all(each.time in replay.covered for each in timeline.commits if each.order <= replay.order)


def available(timeline: Timeline) -> str:
    if (timeline := timeline.whole).head is None:
        return "It has no version yet."
    cleans = (each.metadata().get("earliestCommitToRetain") for each in timeline.cleans_after(""))
    oldest = max([timeline.all_commits[0].time, *filter(None, cleans)])
    return f"Versions {oldest} to {timeline.version} are available."
