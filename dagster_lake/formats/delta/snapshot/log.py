"""Turn the log's files into states and commits, reading each file once where possible."""

import json
import re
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
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Entry, Store

EPOCH = datetime.fromtimestamp(0, UTC)

_CACHED_STATES = 4
_RECENT_VERSIONS = 30


class Log:
    def __init__(self, store: Store) -> None:
        self.store = store
        # Keyed by the whole entry and not the name, so that a table made anew is not taken for the old one.
        self._read = lru_cache(maxsize=32)(partial(_read_actions, store))
        self._checkpoint = lru_cache(maxsize=1)(
            lambda parts: read_checkpoint(store, [each.name for each in parts])
        )
        self._states: dict[Entry, DeltaState] = {}
        self._last_checkpoint: int | None = None
        self._lock = Lock()

    def __reduce__(self) -> tuple[type, tuple[Store]]:
        return Log, (self.store,)

    def listing(self, start: int = 0) -> Listing:
        listing = Listing(self.store, start)
        if listing.commits and listing.first_missing(min(listing.commits), max(listing.commits)) is not None:
            return Listing(self.store, start)  # A listing made while files come and go can skip one.
        return listing

    def recent(self, reaching: int | None = None) -> Listing:
        """Enough to rebuild the head and that version. Its cost does not grow with history."""
        if self._last_checkpoint is None:
            found = re.search(
                rb'"version":\s*(\d{1,19})', self.store.read_if_any(f"{LOG}/_last_checkpoint") or b""
            )
            self._last_checkpoint = int(found[1]) if found else 0
        newest = self._last_checkpoint if reaching is None else min(self._last_checkpoint, reaching)
        listing = self.listing(max(0, newest - _RECENT_VERSIONS))
        is_enough = listing.head is not None and any(
            reaching is None or at <= reaching <= listing.head for at in listing.checkpoints
        )
        if listing.start and not is_enough:
            listing = self.listing()
        self._last_checkpoint = max(listing.checkpoints, default=0)
        return listing

    def state(self, listing: Listing, version: int) -> DeltaState:
        start = listing.start_for(version)
        with self._lock:
            usable = [
                known
                for entry, known in self._states.items()
                if start - 1 <= known.version <= version and entry == listing.commits.get(known.version)
            ]
        if known := max(usable, key=lambda state: state.version, default=None):
            if known.version == version:
                return known
            if known.version + 1 in listing.commits:
                return self._replay(listing, known.replay, known.version, version)
        checkpoint = tuple(listing.checkpoints.get(start, ()))
        return self._replay(listing, self._checkpoint(checkpoint) if checkpoint else Replay(), start, version)

    def latest(self) -> DeltaState | None:
        try:
            return self._latest_in(self.recent())
        except MissingFileError:
            return self._latest_in(self.listing())  # An expiry may have replaced commits by a checkpoint.

    def actions(self, listing: Listing, version: int) -> Actions:
        return self._read(listing.commits[version])

    def commit(self, listing: Listing, version: int) -> Commit:
        actions = self.actions(listing, version)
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

    def _replay(self, listing: Listing, replay: Replay, since: int, version: int) -> DeltaState:
        entries = [listing.commits[at] for at in range(since + 1, version + 1)]
        if entries:
            replay = replay.after(ordered_map(self._read, entries, self.store.io_concurrency))
        state = DeltaState(self.store, version, replay)
        if version in listing.checksums:
            self._verify(state, f"{LOG}/{listing.checksums[version].name}")
        if version in listing.commits:
            with self._lock:
                self._states[listing.commits[version]] = state
                if len(self._states) > _CACHED_STATES:
                    del self._states[next(iter(self._states))]
        return state

    def _verify(self, state: DeltaState, path: str) -> None:
        """Spark's checksum file reveals a commit that was cut at the end of a line."""
        try:
            expected = json.loads(self.store.read(path))["numFiles"]
        except (ValueError, KeyError, TypeError):
            return  # The file is optional, and some writers do not write it atomically.
        if expected != state.replay.adds.height:
            cause = (
                f"the log up to it lists {state.replay.adds.height} data files, and {path} says {expected}"
            )
            raise damaged_log(commit_path(state.version), cause)


def _read_actions(store: Store, entry: Entry) -> Actions:
    """No method, or its cache would keep the log and its states alive until a garbage collection."""
    path = f"{LOG}/{entry.name}"
    return parse_actions(store.read_immutable(path), path)


def commit_info(actions: Actions) -> Action:
    return actions.get("commitInfo", [{}])[0]
