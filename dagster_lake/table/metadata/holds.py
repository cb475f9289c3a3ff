"""Holds keep versions from expiry. Floors tell readers what expiry has claimed.

Expiry publishes its floor and then reads the holds; a reader writes its hold and then reads the floors.
Whichever way they interleave, one of the two sees the other.
"""

import hashlib
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from pydantic import AwareDatetime

from dagster_lake.model.commit import Drift
from dagster_lake.model.errors import (
    AccessDeniedError,
    CommitUnknownError,
    MissingFileError,
    VersionNotFoundError,
)
from dagster_lake.model.format import TableState
from dagster_lake.model.stored import StoredRecord
from dagster_lake.storage.best_effort import best_effort
from dagster_lake.table.metadata.handle import Access

DEFAULT_HOLD_AGE = timedelta(days=30)
_HOLDS = "_lake/holds"
_FLOORS = "_lake/floors"


class _Mark(StoredRecord):
    table_id: str
    version: int
    order: int


class Hold(_Mark):
    """Keeps a version, and all after it, readable."""

    holder: str
    lapses_at: AwareDatetime | None
    renewed_at: AwareDatetime | None = None

    @property
    def is_lapsing(self) -> bool:
        """Whether it is in the last quarter of its life."""
        if self.lapses_at is None:
            return False
        life = self.lapses_at - self.renewed_at if self.renewed_at else DEFAULT_HOLD_AGE
        return self.lapses_at - datetime.now(UTC) < life / 4


class Floor(_Mark):
    drift: Drift
    """Of the floor's version, since the history that would tell is going."""


_Kind = TypeVar("_Kind", bound=_Mark)


def place_hold(access: Access, holder: str, state: TableState, max_age: timedelta | None) -> None:
    """Raises VersionNotFoundError if expiry was first. The holder's other holds stay."""
    now = datetime.now(UTC)
    hold = Hold(
        table_id=state.table_id,
        version=state.version,
        order=state.order,
        holder=holder,
        lapses_at=None if max_age is None else now + max_age,
        renewed_at=now,
    )
    path = f"{_HOLDS}/{_prefix(holder)}{state.order}.json"
    access.store.put(path, hold.model_dump_json().encode())
    try:
        check_not_expired(access, state)
    except VersionNotFoundError:
        access.store.delete([path])
        raise


def hold_if_writable(
    access: Access, holder: str, state: TableState, max_age: timedelta | None, *, releases_older: bool = False
) -> None:
    try:
        place_hold(access, holder, state, max_age)
    except AccessDeniedError:
        logging.getLogger(__name__).info("%s is read-only, so nothing keeps it from expiring.", access.name)
        check_not_expired(access, state)
    else:
        if releases_older:
            release_hold(access, holder, before=state.order)


def release_hold(access: Access, holder: str, before: int | None = None) -> None:
    prefix = _prefix(holder)
    names = [name for name in access.store.names(_HOLDS) if name.startswith(prefix)]
    orders = {name: int(name.removeprefix(prefix).removesuffix(".json")) for name in names}
    access.store.delete(f"{_HOLDS}/{name}" for name in names if before is None or orders[name] < before)


@contextmanager
def holding(access: Access, purpose: str, state: TableState) -> Iterator[None]:
    holder, may_land = f"{purpose} {uuid.uuid4()}", False
    place_hold(access, holder, state, timedelta(days=1))
    try:
        yield
    except CommitUnknownError:
        may_land = True
        raise
    finally:
        if not may_land:
            with best_effort("A hold was left to lapse."):
                release_hold(access, holder)


def active_holds(access: Access, table_id: str) -> list[Hold]:
    now = datetime.now(UTC)
    holds = _read(access, _HOLDS, Hold, table_id).values()
    return [hold for hold in holds if hold.lapses_at is None or hold.lapses_at > now]


def publish_floor(access: Access, name: str, state: TableState, drift: Drift) -> None:
    floor = Floor(table_id=state.table_id, version=state.version, order=state.order, drift=drift)
    access.store.put(f"{_FLOORS}/{name}.json", floor.model_dump_json().encode())


def withdraw_floor(access: Access, name: str) -> None:
    access.store.delete([f"{_FLOORS}/{name}.json"])


def drop_marks_below(access: Access, floor: TableState) -> None:
    """A lapsed hold above the floor stays, since its holder may be renewing it."""
    floors, now = _read(access, _FLOORS, Floor, floor.table_id), datetime.now(UTC)
    holds = _read(access, _HOLDS, Hold, floor.table_id).items()
    lapsed = {path: hold for path, hold in holds if hold.lapses_at and hold.lapses_at <= now}
    access.store.delete(path for path, mark in {**floors, **lapsed}.items() if mark.order < floor.order)


def floor_of(access: Access, table_id: str) -> Floor | None:
    return max(_read(access, _FLOORS, Floor, table_id).values(), key=lambda floor: floor.order, default=None)


def check_not_expired(access: Access, state: TableState) -> None:
    if (
        (floor := floor_of(access, state.table_id))
        and state.order < floor.order
        and not state.outlives_expiry
    ):
        raise VersionNotFoundError(
            f"version {state.version} has expired. "
            f"Versions {floor.version} to {access.head().version} are available."
        )


def _read(access: Access, folder: str, kind: type[_Kind], table_id: str) -> dict[str, _Kind]:
    """Marks left by an earlier table in the same folder do not count."""

    def paths() -> list[str]:
        names = sorted(access.store.names(folder))
        return [f"{folder}/{name}" for name in names if name.endswith(".json") and not name.startswith(".")]

    # A mark moves by a write and then a delete, and one listing can miss both files.
    marks: dict[str, _Kind] = {}
    listed, seen = paths(), None
    while listed != seen:
        for path in set(listed) - marks.keys():
            with suppress(MissingFileError):
                marks[path] = kind.parse(access.store.read(path), path)
        listed, seen = paths(), listed
    return {path: mark for path, mark in marks.items() if mark.table_id == table_id}


def _prefix(holder: str) -> str:
    return f"{hashlib.sha256(holder.encode()).hexdigest()[:32]}-"
