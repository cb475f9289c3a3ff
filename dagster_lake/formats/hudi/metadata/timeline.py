"""A table's timeline as one listing found it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cached_property, partial
from itertools import takewhile

from dagster_lake.formats.hudi.metadata.archive import newest_archived, read_archive
from dagster_lake.formats.hudi.metadata.config import TIME_ZONE, Config
from dagster_lake.formats.hudi.metadata.instants import (
    CLEAN,
    COMMIT,
    COMPLETES_AS,
    INSTANT_FILE,
    SAVEPOINT,
    WRITES,
    Instant,
    Json,
    moment_of,
    time_after,
    time_of,
)
from dagster_lake.formats.hudi.metadata.verdicts import dropped
from dagster_lake.model.format import NO_VERSION
from dagster_lake.storage.store import Store

TAIL_COMMITS = 10
"""A tail has more commits than this, and covers at least `_TAIL_AGE`."""

_TAIL_AGE = timedelta(minutes=1)
_PAGE_NAMES = 1000
_STATES = ("requested", "inflight", "completed")
_REQUESTED, _INFLIGHT, _COMPLETED = range(len(_STATES))
_ZONE_STEP, _CLOCK_SLACK = timedelta(minutes=15), timedelta(seconds=5)


class Timeline:
    def __init__(
        self,
        store: Store,
        config: Config,
        read: Callable[[str], Json],
        start: str = "",
        names: Sequence[str] | None = None,
    ) -> None:
        """With `start`, it is a tail: the files from that commit on, before which all instants had ended."""
        self.store = store
        self.config = config
        self.start = start
        self._read = read
        folder = config.timeline_folder
        modified = {entry.name: entry.modified for entry in store.list(folder)} if config.version < 8 else {}
        found = defaultdict(list)
        self._names = list(modified) or (store.names(folder) if names is None else names)
        for name in self._names:
            if (parts := INSTANT_FILE.fullmatch(name)) and (parts[3] or parts[4]):
                action, state = parts[3] or COMMIT, parts[4] or "completed"
                # A savepoint bears the time of the write that it keeps.
                found[parts[1], action == SAVEPOINT].append((_STATES.index(state), action, parts[2], name))
        self.revoked: list[str] = []
        """The files of writers that stalled, were rolled back, and then completed their instants."""
        bare = [
            time
            for (time, _), files in found.items()
            if {_INFLIGHT, _COMPLETED} & {file[0] for file in files} == {_COMPLETED}
        ]
        for time in dropped(store, bare if config.version >= 9 else ()):
            files = found.pop((time, False), [])
            self.revoked += [f"{folder}/{file[3]}" for file in files if file[0] == _COMPLETED]
            if requested := [file for file in files if file[0] == _REQUESTED]:
                found[time, False] = requested
        self.instants: list[Instant] = []
        shifts = (
            _shifts(
                {
                    time: modified[min(files)[3]]
                    for (time, is_savepoint), files in found.items()
                    if not is_savepoint
                }
            )
            if modified
            else {}
        )
        for (time, _), files in sorted(found.items()):
            files.sort(key=lambda file: (file[0], file[2] or ""))
            stage, action, completion, _ = files[-1]
            names = [file[3] for file in files]
            paths = tuple(f"{folder}/{name}" for name in names)
            is_done = _STATES[stage] == "completed"
            if is_done and time in shifts:
                completion = max(time, time_of(modified[names[-1]] - shifts[time], UTC))
            completion = (completion or time) if is_done else ""
            metadata = partial(read, paths[-1 if is_done else 0])
            self.instants.append(Instant(time, action, _STATES[stage], completion, metadata, paths))
        self.commits = _commits(self.instants)
        """The completed writes that are still active, in the order of their completion."""
        self.pending = [each for each in self.instants if not each.completion]
        self.savepoints = {each.time for each in self.instants if each.action == SAVEPOINT}

    @cached_property
    def _whole(self) -> "Timeline":
        return Timeline(self.store, self.config, self._read)

    @property
    def whole(self) -> "Timeline":
        """That of a tail is listed when it is first needed, and may have newer instants."""
        return self._whole if self.start else self

    def reaching(self, version: int) -> "Timeline":
        return self.whole if self.start and version < int(self.start) else self

    def including(self, name: str) -> "Timeline":
        """With a file that was written since."""
        return Timeline(self.store, self.config, self._read, self.start, [*self._names, name])

    @property
    def is_sound_tail(self) -> bool:
        """Whether archiving has taken none of its commits. It goes oldest first, but passes savepoints."""
        if self.start in self.savepoints or all(each.time != self.start for each in self.commits):
            return False
        # Archiving can overtake a listing that is not made in one go.
        is_one_page = not self.store.is_local and len(self._names) < _PAGE_NAMES
        return is_one_page or newest_archived(self.store, self.config) < self.start

    def tail_start(self) -> str:
        """Where a later listing may start. Writers' clocks are taken to differ by less than it leaves."""
        if self.config.version < 8 or self.config.text(TIME_ZONE).upper() != "UTC" or not self.commits:
            return ""
        limit = time_of(self.moment(self.commits[-1].completion) - _TAIL_AGE, UTC)
        for commit in reversed(self.unbroken[1:-TAIL_COMMITS]):
            earlier = (each for each in self.instants if each.time < commit.time)
            if commit.time < limit and all("" < each.completion < commit.time for each in earlier):
                return commit.time
        return self.start

    @property
    def head(self) -> Instant | None:
        return next(self.newest_first(), None)

    @property
    def version(self) -> int:
        return self.head.version if self.head else NO_VERSION

    @property
    def unfinished_writes(self) -> list[Instant]:
        return [each for each in self.pending if COMPLETES_AS.get(each.action, each.action) in WRITES]

    @property
    def latest_time(self) -> str:
        return max((max(each.time, each.completion) for each in self.instants), default="")

    @cached_property
    def archived(self) -> list[Instant]:
        if self.start:
            return [each for each in (*self.whole.archived, *self.whole.instants) if each.time < self.start]
        if self.config.version >= 8 and not self._has_archive:
            return []
        active = {(each.time, each.action) for each in self.instants if each.completion}
        found = {(each.time, each.action): each for each in read_archive(self.store, self.config)}
        return [each for key, each in found.items() if key not in active]

    @cached_property
    def all_commits(self) -> list[Instant]:
        return _commits([*self.archived, *self.commits])

    @cached_property
    def unbroken(self) -> list[Instant]:
        """The active commits with no archived one between them. Archiving may leave savepoints behind."""
        if self.start:
            return self.commits
        start = next((at for at, each in enumerate(self.commits) if each.time not in self.savepoints), -1)
        archived = newest_archived(self.store, self.config) if self._has_archive else ""
        return list(takewhile(lambda each: each.time > archived, reversed(self.commits[start:])))[::-1]

    @property
    def _has_archive(self) -> bool:
        name = self.config.archive_folder.removeprefix(f"{self.config.timeline_folder}/").partition("/")[0]
        return self.config.version >= 8 and name in self._names

    @cached_property
    def zone(self) -> tzinfo | None:
        """A table may count in its writers' local time. The newest commit's file then tells what that is."""
        if self.config.text(TIME_ZONE).upper() == "UTC":
            return UTC
        newest = self.commits[-1] if self.commits else None
        entry = newest and self.store.entry(newest.files[-1])
        shift = _shift(newest.completion, entry.modified) if newest and entry else None
        return None if shift is None else timezone(-shift)

    def newest_first(self) -> Iterator[Instant]:
        """The archive is read only when it is reached."""
        yield from reversed(self.unbroken)
        if self.start:
            yield from (each for each in self.whole.newest_first() if each.time < self.start)
            return
        recent = set(self.unbroken)
        yield from (each for each in reversed(self.all_commits) if each not in recent)

    def find(self, version: int) -> Instant | None:
        return next((each for each in self.newest_first() if each.version == version), None)

    def is_first(self, commit: Instant) -> bool:
        if self.start:
            return commit.time < self.start and self.whole.is_first(commit)
        return (not commit.files or commit == self.commits[0]) and commit == self.all_commits[0]

    def cleans_after(self, time: str) -> list[Instant]:
        """Unfinished ones too, since they may have deleted some of their files."""
        if time < self.start:
            return self.whole.cleans_after(time)
        active = [each for each in self.instants if each.action == CLEAN]
        older = self.archived if active and not self.start and active[0].time > time else []
        return [each for each in (*older, *active) if each.action == CLEAN and each.time > time]

    def moment(self, time: str) -> datetime:
        return moment_of(time, self.zone)

    def next_time(self, after: str = "") -> str:
        return time_after(max(self.latest_time, after), self.zone)


def _commits(instants: Sequence[Instant]) -> list[Instant]:
    done = (each for each in instants if each.completion and each.action in WRITES)
    return sorted(done, key=lambda each: (each.order, each.time))


def _shift(time: str, modified: datetime) -> timedelta | None:
    """By how much a file is later than its instant taken as UTC, if a time zone explains that."""
    offset = modified - moment_of(time, UTC)
    shift = round(offset / _ZONE_STEP) * _ZONE_STEP
    return shift if abs(shift) < timedelta(hours=15) and abs(offset - shift) < _CLOCK_SLACK else None


def _shifts(requested: Mapping[str, datetime]) -> dict[str, timedelta]:
    """Version 6 records no completion times. Its files' times tell, unless they are those of a copy."""
    shifts = {time: shift for time, at in requested.items() if (shift := _shift(time, at)) is not None}
    moments = [at for _, at in sorted(requested.items())]
    return shifts if len(shifts) == len(requested) and moments == sorted(set(moments)) else {}
