"""Holds keep versions from expiry. Floors tell readers what expiry has claimed.

Expiry publishes its floor and then reads the holds; a reader writes its hold and then reads the floors.
Whichever way they interleave, one of the two sees the other.
"""

import errno
import hashlib
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from dagster_lake.model.errors import MissingFileError, StorageError, VersionNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.model.stored import StoredRecord
from dagster_lake.table.access import Access

_HOLDS = "_lake/holds"
_FLOORS = "_lake/floors"


class _Mark(StoredRecord):
    table_id: str
    version: int
    order: int


class Hold(_Mark):
    """Keeps a version, and all after it, readable."""

    holder: str
    lapses_at: datetime | None


_Kind = TypeVar("_Kind", bound=_Mark)


def place_hold(access: Access, holder: str, state: TableState, max_age: timedelta | None) -> None:
    """Replaces the holder's earlier hold. Raises VersionNotFoundError if expiry was first."""
    lapses_at = None if max_age is None else datetime.now(UTC) + max_age
    hold = Hold(
        table_id=state.table_id, version=state.version, order=state.order, holder=holder, lapses_at=lapses_at
    )
    access.store.put(_hold_path(holder), hold.model_dump_json().encode())
    try:
        check_not_expired(access, state)
    except VersionNotFoundError:
        release_hold(access, holder)
        raise


def hold_if_writable(access: Access, holder: str, state: TableState, max_age: timedelta | None) -> None:
    try:
        place_hold(access, holder, state, max_age)
    except StorageError as error:
        cause = error.__cause__
        if not isinstance(cause, PermissionError) and getattr(cause, "errno", None) != errno.EROFS:
            raise
        logging.getLogger(__name__).info("%s is read-only, so nothing keeps it from expiring.", access.uri)
        check_not_expired(access, state)


def release_hold(access: Access, holder: str) -> None:
    access.store.delete([_hold_path(holder)])


@contextmanager
def holding(access: Access, purpose: str, state: TableState) -> Iterator[None]:
    holder = f"{purpose} {uuid.uuid4()}"
    place_hold(access, holder, state, timedelta(days=1))
    yield
    # Not after a failure: the commit may yet land. The hold lapses by itself.
    release_hold(access, holder)


def active_holds(access: Access, table_id: str) -> list[Hold]:
    now = datetime.now(UTC)
    holds = _read(access, _HOLDS, Hold, table_id).values()
    return [hold for hold in holds if hold.lapses_at is None or hold.lapses_at > now]


def publish_floor(access: Access, name: str, state: TableState) -> None:
    floor = _Mark(table_id=state.table_id, version=state.version, order=state.order)
    access.store.put(f"{_FLOORS}/{name}.json", floor.model_dump_json().encode())


def withdraw_floor(access: Access, name: str) -> None:
    access.store.delete([f"{_FLOORS}/{name}.json"])


def drop_floors_below(access: Access, state: TableState) -> None:
    floors = _read(access, _FLOORS, _Mark, state.table_id)
    access.store.delete(path for path, floor in floors.items() if floor.order < state.order)


def floor_of(access: Access, table_id: str) -> _Mark | None:
    return max(_read(access, _FLOORS, _Mark, table_id).values(), key=lambda floor: floor.order, default=None)


def check_not_expired(access: Access, state: TableState) -> None:
    if (floor := floor_of(access, state.table_id)) and state.order < floor.order:
        raise VersionNotFoundError(
            f"version {state.version} has expired. "
            f"Versions {floor.version} to {access.head().version} are available."
        )


def _read(access: Access, folder: str, kind: type[_Kind], table_id: str) -> dict[str, _Kind]:
    """Marks left by an earlier table in the same folder do not count."""
    marks = {}
    for entry in access.store.list(folder):
        if entry.name.endswith(".json") and not entry.name.startswith("."):
            path = f"{folder}/{entry.name}"
            try:
                marks[path] = kind.parse(access.store.read(path), path)
            except MissingFileError:
                # It went since the listing, perhaps in favour of one that the listing missed.
                return _read(access, folder, kind, table_id)
    return {path: mark for path, mark in marks.items() if mark.table_id == table_id}


def _hold_path(holder: str) -> str:
    return f"{_HOLDS}/{hashlib.sha256(holder.encode()).hexdigest()[:32]}.json"
