"""A table's timeline as one listing found it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property, partial

from dagster_lake.formats.hudi.archive import read_archive
from dagster_lake.formats.hudi.config import TIME_ZONE, Config
from dagster_lake.formats.hudi.instants import (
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
from dagster_lake.model.format import NO_VERSION
from dagster_lake.storage.store import Store

_STATES = ("requested", "inflight", "completed")
_ZONE_STEP, _CLOCK_SLACK = timedelta(minutes=15), timedelta(seconds=30)


class Timeline:
    def __init__(self, store: Store, config: Config, read: Callable[[str], Json]) -> None:
        self.store = store
        self.config = config
        self.zone: tzinfo | None = UTC if config.text(TIME_ZONE).upper() == "UTC" else None
        folder = config.timeline_folder
        modified = {entry.name: entry.modified for entry in store.list(folder)} if config.version < 8 else {}
        found = defaultdict(list)
        for name in modified or store.names(folder):
            if (parts := INSTANT_FILE.fullmatch(name)) and (parts[3] or parts[4]):
                action, state = parts[3] or COMMIT, parts[4] or "completed"
                # A savepoint bears the time of the write that it keeps.
                found[parts[1], action == SAVEPOINT].append((_STATES.index(state), action, parts[2], name))
        self.instants: list[Instant] = []
        for (time, _), files in sorted(found.items()):
            files.sort(key=lambda file: (file[0], file[2] or ""))
            stage, action, completion, _ = files[-1]
            names = [file[3] for file in files]
            paths = tuple(f"{folder}/{name}" for name in names)
            is_done = _STATES[stage] == "completed"
            completion = (completion or _completion(time, names, modified)) if is_done else ""
            metadata = partial(read, paths[-1 if is_done else 0])
            self.instants.append(Instant(time, action, _STATES[stage], completion, metadata, paths))
        self.commits = _commits(self.instants)
        """The completed writes that are still active, in the order of their completion."""
        self.pending = [each for each in self.instants if not each.completion]
        self.savepoints = {each.time for each in self.instants if each.action == SAVEPOINT}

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
        active = {(each.time, each.action) for each in self.instants if each.completion}
        found = {(each.time, each.action): each for each in read_archive(self.store, self.config)}
        return [each for key, each in found.items() if key not in active]

    @cached_property
    def all_commits(self) -> list[Instant]:
        return _commits([*self.archived, *self.commits])

    @cached_property
    def unbroken(self) -> list[Instant]:
        """The active commits with no archived one between them. Archiving may leave savepoints behind."""
        start = next((at for at, each in enumerate(self.commits) if each.time not in self.savepoints), -1)
        return self.commits[start:]

    def newest_first(self) -> Iterator[Instant]:
        """The archive is read only when it is reached."""
        yield from reversed(self.unbroken)
        recent = set(self.unbroken)
        yield from (each for each in reversed(self.all_commits) if each not in recent)

    def find(self, version: int) -> Instant | None:
        return next((each for each in self.newest_first() if each.version == version), None)

    def cleans_after(self, time: str) -> list[Instant]:
        """Unfinished ones too, since they may have deleted some of their files."""
        active = [each for each in self.instants if each.action == CLEAN]
        older = self.archived if active and active[0].time > time else []
        return [each for each in (*older, *active) if each.action == CLEAN and each.time > time]

    def moment(self, time: str) -> datetime:
        return moment_of(time, self.zone)

    def next_time(self, after: str = "") -> str:
        return time_after(max(self.latest_time, after), self.zone)


def _commits(instants: Sequence[Instant]) -> list[Instant]:
    done = (each for each in instants if each.completion and each.action in WRITES)
    return sorted(done, key=lambda each: (each.order, each.time))


def _completion(time: str, names: Sequence[str], modified: Mapping[str, datetime]) -> str:
    """Version 6 records none, so its files' times tell, unless they are those of a copy."""
    if not modified:
        return time
    began, requested = moment_of(time, UTC), modified[names[0]]
    offset = requested - began
    is_original = (
        abs(offset) < timedelta(hours=15) and (offset + _CLOCK_SLACK) % _ZONE_STEP < 2 * _CLOCK_SLACK
    )
    if not is_original:
        return time
    return max(time, time_of(modified[names[-1]] - round(offset / _ZONE_STEP) * _ZONE_STEP, UTC))
