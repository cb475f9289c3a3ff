"""Take an instant from requested through inflight to completed."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dagster_lake.formats.hudi.metadata.config import META, checksum_path
from dagster_lake.formats.hudi.metadata.instants import completed_name, pending_name
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot.history import History
from dagster_lake.formats.hudi.write.lock import beating
from dagster_lake.model.stored import StoredRecord
from dagster_lake.storage.best_effort import LEFT_BEHIND, best_effort
from dagster_lake.storage.store import Folder, Store, Upload

MARKERS, HEARTBEATS = f"{META}/.temp", f"{META}/.heartbeat"
OUR_HEARTBEAT = b"dagster-lake"
"""Hudi's own are empty."""

_CLAIMS, _MARKER = "_lake/claims", ".marker.CREATE"


class _Claim(StoredRecord):
    """The right to follow one version, which only one writer can have, whatever becomes of the lock.

    It holds the whole commit, so that the next writer can finish the job of one that died or stalled.
    """

    time: str
    completion: str
    action: str
    content: str


@dataclass
class Pending:
    store: Store
    time: str
    action: str
    files: list[str] = field(default_factory=list)
    may_complete: bool = False

    def create(self, path: str) -> Upload:
        """Hudi's own rollback finds a dead writer's files by their markers."""
        self.files.append(path)
        self.store.create(f"{MARKERS}/{self.time}/{path}{_MARKER}").close()
        return self.store.create(path)

    def marked(self) -> list[str]:
        """The files that any process has begun."""
        root = f"{MARKERS}/{self.time}/"

        def enters(parent: Folder, name: str) -> bool:
            path = f"{parent.child(name)}/"
            return root.startswith(path) or path.startswith(root)

        paths = (folder.child(entry.name) for folder in self.store.walk(enters) for entry in folder.files)
        return [path.removeprefix(root).removesuffix(_MARKER) for path in paths if path.startswith(root)]


@contextmanager
def announced(timeline: Timeline, action: str, plan: bytes, inflight: bytes) -> Iterator[Pending]:
    """Enter under the lock. Unless it may have completed by the end, nothing of it is left."""
    store, time = timeline.store, timeline.next_time()
    # Of two writers that both believe they hold the lock, only one gets this time.
    while not store.put_if_absent(f"{HEARTBEATS}/{time}", OUR_HEARTBEAT):
        time = timeline.next_time(time)
    pending, folder = Pending(store, time, action), timeline.config.timeline_folder
    states = [f"{folder}/{pending_name(time, action, state)}" for state in ("requested", "inflight")]
    is_settled = True
    try:
        with beating(lambda: store.put(f"{HEARTBEATS}/{time}", OUR_HEARTBEAT)):
            for path, content in zip(states, (plan, inflight), strict=True):
                store.put(path, content)
            yield pending
    except BaseException:
        is_settled = not pending.may_complete
        raise
    finally:
        if is_settled:
            with best_effort(LEFT_BEHIND):
                store.delete([] if pending.may_complete else [*pending.files, *states[::-1]])
                forget(store, time)


def forget(store: Store, time: str) -> None:
    """Drop the signs of a running write."""
    store.delete_folder(f"{MARKERS}/{time}")
    store.delete([f"{HEARTBEATS}/{time}"])


def complete_write(history: History, timeline: Timeline, pending: Pending, content: bytes) -> bool:
    """Under the lock, on the head of `timeline`. False if another commit came first."""
    store, path = history.store, f"{_CLAIMS}/{timeline.version}"
    completion = timeline.next_time(pending.time)
    claim = _Claim(
        time=pending.time,
        completion=completion,
        action=pending.action,
        content=base64.b64encode(content).decode(),
    )
    text = claim.model_dump_json().encode()
    pending.may_complete = True
    is_claimed = store.claim(path, text) == text
    now = history.timeline()
    if is_claimed and _can_complete(claim, timeline.version, now):
        _complete(now, claim)
    elif now.find(int(pending.time)) is None:
        pending.may_complete = False
    if is_claimed:
        with best_effort(LEFT_BEHIND):
            store.delete([path])
    return pending.may_complete


def complete_table_service(timeline: Timeline, pending: Pending, content: bytes) -> None:
    """For an action that changes no rows, and so cannot conflict."""
    pending.may_complete = True
    name = completed_name(pending.time, timeline.next_time(pending.time), pending.action)
    timeline.store.put(f"{timeline.config.timeline_folder}/{name}", content)


def settled_timeline(history: History) -> Timeline:
    """Under the lock: the timeline, once any commit that was decided is on it."""
    names = [name for name in history.store.names(_CLAIMS) if not name.startswith(".")]
    timeline = history.timeline()
    for name in names:
        path = f"{_CLAIMS}/{name}"
        if (text := history.store.read_if_any(path)) is not None:
            if _can_complete(claim := _Claim.parse(text, path), int(name), timeline):
                _complete(timeline, claim)
                forget(history.store, claim.time)
                timeline = history.timeline()
            history.store.delete([path])
    return timeline


def delete_with_checksums(store: Store, paths: Sequence[str]) -> None:
    store.purge(paths)
    store.purge([checksum_path(path) for path in paths])


def _can_complete(claim: _Claim, base: int, timeline: Timeline) -> bool:
    """Not if Hudi has rolled it back, or has planned a compaction that its completion time would precede."""
    is_inflight = any((each.time, each.state) == (claim.time, "inflight") for each in timeline.pending)
    return is_inflight and timeline.version == base and timeline.latest_time < claim.completion


def _complete(timeline: Timeline, claim: _Claim) -> None:
    name = completed_name(claim.time, claim.completion, claim.action)
    timeline.store.put_if_absent(f"{timeline.config.timeline_folder}/{name}", base64.b64decode(claim.content))
