"""Take an instant from requested through inflight to completed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dagster_lake.formats.hudi.metadata.config import META
from dagster_lake.formats.hudi.metadata.instants import completed_name, pending_name
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.write.lock import beating
from dagster_lake.storage.best_effort import LEFT_BEHIND, best_effort
from dagster_lake.storage.open_files import Upload
from dagster_lake.storage.store import Folder, Store

MARKERS, HEARTBEATS = f"{META}/.temp", f"{META}/.heartbeat"
OUR_HEARTBEAT = b"dagster-lake"
"""Hudi's own are empty."""

_MARKER = ".marker.CREATE"


@dataclass
class Pending:
    store: Store
    time: str
    action: str
    files: list[str] = field(default_factory=list)
    may_complete: bool = False
    claims: Sequence[str] = ()
    """To delete once it has completed."""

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
                if pending.may_complete and not store.is_local:  # A bucket has no folders to leave behind.
                    markers = (f"{MARKERS}/{time}/{path}{_MARKER}" for path in dict.fromkeys(pending.files))
                    store.delete([*pending.claims, *markers, f"{HEARTBEATS}/{time}"])
                else:
                    for paths in (
                        [pending.claims] if pending.may_complete else [pending.files, states[1:], states[:1]]
                    ):
                        store.delete(paths)
                    forget(store, time)


def forget(store: Store, time: str) -> None:
    """Drop the signs of a running write."""
    store.delete_folder(f"{MARKERS}/{time}")
    store.delete([f"{HEARTBEATS}/{time}"])


def complete_table_service(timeline: Timeline, pending: Pending, content: bytes) -> None:
    """For an action that changes no rows, and so cannot conflict."""
    pending.may_complete = True
    name = completed_name(pending.time, timeline.next_time(pending.time), pending.action)
    timeline.store.put(f"{timeline.config.timeline_folder}/{name}", content)
