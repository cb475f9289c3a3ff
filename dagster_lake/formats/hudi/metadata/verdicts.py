"""Whether a commit counts, once another writer has taken its writer for dead. The first verdict is final."""

from collections.abc import Collection

from dagster_lake.storage.store import Store

_VERDICTS, _KEPT, _DROPPED = "_lake/verdicts", b"kept", b"dropped"


def challenge(store: Store, time: str) -> None:
    store.put(f"{_VERDICTS}/{time}.challenged", b"1")


def is_challenged(store: Store, time: str) -> bool:
    return store.exists(f"{_VERDICTS}/{time}.challenged")


def is_kept(store: Store, time: str, *, has_completed: bool) -> bool:
    """Gives the verdict, unless there is one."""
    return store.claim(f"{_VERDICTS}/{time}", _KEPT if has_completed else _DROPPED) == _KEPT


def dropped(store: Store, times: Collection[str]) -> set[str]:
    judged = set(store.names(_VERDICTS)).intersection(times) if times else ()
    return {time for time in judged if store.read_if_any(f"{_VERDICTS}/{time}") == _DROPPED}
