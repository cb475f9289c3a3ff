"""Turn the log's files into states and commits, reading each file once where possible."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from threading import Lock

from dagster_lake.formats.delta.metadata.actions import INFO_KEY, Action, Actions, damaged_log, parse_actions
from dagster_lake.formats.delta.metadata.listing import LOG, Listing, commit_path
from dagster_lake.formats.delta.metadata.operations import operation_of, restored_version
from dagster_lake.formats.delta.metadata.records import read_records
from dagster_lake.formats.delta.snapshot.checkpoints import read_checkpoint
from dagster_lake.formats.delta.snapshot.replay import Replay
from dagster_lake.formats.delta.snapshot.state import DeltaState
from dagster_lake.model.commit import Commit, CommitInfo
from dagster_lake.model.errors import MissingFileError
from dagster_lake.storage.parallel import ordered_map, started
from dagster_lake.storage.store import Entry, Store

EPOCH = datetime.fromtimestamp(0, UTC)

_CACHED_STATES = 4
_RECENT_VERSIONS = 10
_HINT = "checkpoint"


class Log:
    def __init__(self, store: Store) -> None:
        self.store = store
        # Keyed by the whole entry and not the name, so that a table made anew is not taken for the old one.
        self._read = lru_cache(maxsize=32)(partial(_read_actions, store))
        self._checkpoint = lru_cache(maxsize=1)(partial(read_checkpoint, store))
        self._states: dict[Entry, DeltaState] = {}
        self._seen: Listing | None = None
        self._lock = Lock()

    def __reduce__(self) -> tuple[type, tuple[Store]]:
        return Log, (self.store,)

    def listing(self, start: int = 0) -> Listing:
        listing = Listing.of(self.store, start)
        if listing.commits and listing.first_missing(min(listing.commits), max(listing.commits)) is not None:
            return Listing.of(self.store, start)  # A listing made while files come and go can skip one.
        return listing

    def refresh(self, reaching: int | None = None) -> Listing:
        """Enough to rebuild the head and that version. Its cost does not grow with history."""
        newest = self._last_checkpoint()
        listing = self.listing(
            max(0, min(newest, newest if reaching is None else reaching) - _RECENT_VERSIONS)
        )
        if listing.start and not (listing.checkpoints and (reaching is None or listing.reaches(reaching))):
            listing = self.listing()
        return self._see(listing)

    def seen(self, reaching: int | None = None) -> Listing:
        """The last listing, if that will do."""
        seen = self._seen
        return seen if seen and (reaching is None or seen.reaches(reaching)) else self.refresh(reaching)

    def wrote(self, path: str, size: int) -> None:
        """Add a file of ours to the last listing."""
        if seen := self._seen:
            self._see(seen.including(self.store.entry_of_written(path, size)))

    def _see(self, listing: Listing) -> Listing:
        self._seen = listing
        self.store.set_hint(_HINT, max(listing.checkpoints, default=0))
        return listing

    def _last_checkpoint(self) -> int:
        if seen := self._seen:
            return max(seen.checkpoints, default=0)
        if (hinted := self.store.hint(_HINT)) is not None:
            return int(hinted)
        found = re.search(
            rb'"version":\s*(\d{1,19})', self.store.read_if_any(f"{LOG}/_last_checkpoint") or b""
        )
        return int(found[1]) if found else 0

    def state(self, listing: Listing, version: int) -> DeltaState:
        start = listing.start_for(version)
        with self._lock:
            usable = [
                known
                for entry, known in self._states.items()
                if start - 1 <= known.version <= version and entry.is_same(listing.commits.get(known.version))
            ]
        if known := max(usable, key=lambda state: state.version, default=None):
            if known.version == version:
                return known
            if known.version + 1 in listing.commits:
                return self._replay(listing, lambda: known.replay, known.version, version)
        parts = tuple(listing.checkpoints.get(start, ()))
        return self._replay(listing, partial(self._checkpoint, parts) if parts else Replay, start, version)

    def at(self, version: int) -> DeltaState:
        try:
            return self.state(self.seen(version), version)
        except MissingFileError:
            return self.state(self.refresh(version), version)  # It may have expired since the listing.

    def latest(self) -> DeltaState | None:
        self.refresh()
        return self.current()

    def current(self) -> DeltaState | None:
        try:
            return self._latest_in(self.seen())
        except MissingFileError:  # An expiry may have replaced commits by a checkpoint.
            return self._latest_in(self._see(self.listing()))

    def actions(self, listing: Listing, version: int) -> Actions:
        return self._read(listing.commits[version])

    def each_actions(self, listing: Listing, versions: Collection[int]) -> Iterator[tuple[int, Actions]]:
        read = ordered_map(partial(self.actions, listing), versions, self.store.io_concurrency)
        return zip(versions, read, strict=True)

    def commit(self, listing: Listing, version: int, actions: Actions | None = None) -> Commit:
        actions = actions or self.actions(listing, version)
        info = commit_info(actions)
        stamped = info.get("inCommitTimestamp")
        files = [*actions.get("add", ()), *actions.get("remove", ())]
        ours = info.get(INFO_KEY)
        return Commit(
            version=version,
            order=version,
            timestamp=listing.modified[version]
            if stamped is None
            else EPOCH + timedelta(milliseconds=stamped),
            operation=operation_of(info),
            changes_rows=any(action.get("dataChange", True) for action in files),
            is_first=version == 0,
            records=read_records(actions.get("txn", ())),
            info=None if ours is None else CommitInfo.parse(json.dumps(ours), commit_path(version)),
            # A table that is put back from a backup counts on from there.
            signature=json.dumps([info, [action.get("path") for action in files[:1]]], sort_keys=True),
            restored=restored_version(info),
        )

    def _latest_in(self, listing: Listing) -> DeltaState | None:
        return None if listing.head is None else self.state(listing, listing.head)

    def _replay(self, listing: Listing, start: Callable[[], Replay], since: int, version: int) -> DeltaState:
        versions, lanes = range(since + 1, version + 1), self.store.io_concurrency
        checksum = f"{LOG}/{listing.checksums[version].name}" if version in listing.checksums else None
        expected = checksum and started(partial(self.store.read_immutable, checksum), lanes)
        first = started(start, lanes)
        later = [actions for _, actions in self.each_actions(listing, versions)]
        state = DeltaState(self.store, version, first().after(later) if later else first())
        if checksum and expected:
            _verify(state, checksum, expected())
        if version in listing.commits:
            with self._lock:
                self._states[listing.commits[version]] = state
                if len(self._states) > _CACHED_STATES:
                    del self._states[next(iter(self._states))]
        return state


def _verify(state: DeltaState, path: str, checksum: bytes) -> None:
    """Spark's checksum file reveals a commit that was cut at the end of a line."""
    try:
        expected = json.loads(checksum)["numFiles"]
    except (ValueError, KeyError, TypeError):
        return  # The file is optional, and some writers do not write it atomically.
    if expected != state.replay.adds.height:
        cause = f"the log up to it lists {state.replay.adds.height} data files, and {path} says {expected}"
        raise damaged_log(commit_path(state.version), cause)


def _read_actions(store: Store, entry: Entry) -> Actions:
    """No method, or its cache would keep the log and its states alive until a garbage collection."""
    path = f"{LOG}/{entry.name}"
    return parse_actions(store.read_immutable(path), path)


def commit_info(actions: Actions) -> Action:
    return actions.get("commitInfo", [{}])[0]
