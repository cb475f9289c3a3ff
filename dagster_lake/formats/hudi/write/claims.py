"""Let only one commit follow a version, whatever becomes of the lock.

A writer claims the version, and then completes its instant. Nobody does that for it: readers have seen the
table without its rows, so the next writer rolls it back. But it may only have stalled, and complete late. So
the next writer challenges it and then looks at the timeline, while it completes and then looks for a
challenge. One of the two sees the other, and a verdict settles it.
"""

import uuid
from collections.abc import Callable, Sequence

from dagster_lake.formats.hudi.metadata import verdicts
from dagster_lake.formats.hudi.metadata.instants import Instant, completed_name
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot.history import History
from dagster_lake.formats.hudi.write.lock import TableLock
from dagster_lake.formats.hudi.write.rollback import roll_back_under_lock
from dagster_lake.formats.hudi.write.transitions import Pending
from dagster_lake.model.errors import StorageError
from dagster_lake.model.stored import StoredRecord
from dagster_lake.storage.store import Store

_CLAIMS = "_lake/claims"


class _Claim(StoredRecord):
    time: str


def complete_write(history: History, timeline: Timeline, pending: Pending, content: bytes) -> bool:
    """Under the lock, on the head of `timeline`. False if another writer came first."""
    store, completion = history.store, timeline.next_time(pending.time)
    pending.may_complete = True
    if not (claims := _claim(store, timeline.version, pending.time)):
        pending.may_complete = False
        return False
    if _can_complete(pending.time, completion, timeline.version, now := history.timeline()):
        name = completed_name(pending.time, completion, pending.action)
        if _completes(pending, path := f"{timeline.config.timeline_folder}/{name}", content):
            pending.claims = claims
            history.completed(now, name)
            return True
        store.delete([path])
    else:
        verdicts.is_kept(store, pending.time, has_completed=False)  # It frees the version for the next claim.
    pending.may_complete = False
    return False


def _completes(pending: Pending, path: str, content: bytes) -> bool:
    store, time = pending.store, pending.time
    try:
        store.put_if_absent(path, content)
        return not verdicts.is_challenged(store, time) or verdicts.is_kept(store, time, has_completed=True)
    except StorageError:
        # The timeline cannot tell how it ended, since it shows a dropped instant until that is rolled back.
        if verdicts.is_kept(store, time, has_completed=store.exists(path)):
            return True
        pending.may_complete = False
        raise


def settled_timeline(history: History, *, whole: bool = False) -> Timeline:
    """Under the lock: the timeline, once no claim on it is open."""
    store = history.store
    names = [name for name in store.names(_CLAIMS) if not name.startswith(".")]
    look = history.whole_timeline if whole or names else history.timeline
    timeline = look()
    store.delete(timeline.revoked)
    for name in names:
        path = f"{_CLAIMS}/{name}"
        if (text := store.read_if_any(path)) is None:
            continue
        time = _Claim.parse(text, path).time
        is_open = timeline.find(int(time)) is None and name.partition("_")[0] == str(timeline.version)
        if is_open or verdicts.is_challenged(store, time):
            roll_back_unless_kept(history, [time])
            timeline = look()
        if name.partition("_")[0] != str(timeline.version):
            store.delete([path])
    return timeline


def roll_back(history: History, choose: Callable[[Timeline], Sequence[Instant]]) -> None:
    with TableLock(history.store, uuid.uuid4().hex):
        chosen = choose(timeline := settled_timeline(history, whole=True))
        writes = timeline.unfinished_writes
        roll_back_unless_kept(history, [each.time for each in chosen if each in writes])
        roll_back_under_lock(history, [each for each in chosen if each not in writes])


def roll_back_unless_kept(history: History, times: Sequence[str]) -> None:
    """Under the lock. Their writers may be alive, and complete meanwhile."""
    store = history.store
    for time in times:
        verdicts.challenge(store, time)
    timeline = history.whole_timeline()
    kept = {
        time for time in times if verdicts.is_kept(store, time, has_completed=bool(timeline.find(int(time))))
    }
    roll_back_under_lock(history, [each for each in timeline.instants if each.time in {*times} - kept])


def _claim(store: Store, version: int, time: str) -> list[str]:
    """The claims on the version, of which ours is the last. Empty if another one stands.

    A dropped claim stays until the version is past, or a writer that had stalled could delete its successor.
    """
    paths, text = [f"{_CLAIMS}/{version}"], _Claim(time=time).model_dump_json().encode()
    while (held := store.claim(paths[-1], text)) != text:
        if held is None or not verdicts.dropped(store, [earlier := _Claim.parse(held, paths[-1]).time]):
            return []
        paths.append(f"{_CLAIMS}/{version}_{earlier}")
    return paths


def _can_complete(time: str, completion: str, base: int, timeline: Timeline) -> bool:
    """Not if Hudi has rolled it back, or has planned a compaction that its completion time would precede."""
    is_inflight = any((each.time, each.state) == (time, "inflight") for each in timeline.pending)
    return is_inflight and timeline.version == base and timeline.latest_time < completion
