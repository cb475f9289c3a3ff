"""Holds keep versions from expiry. A minimum retained version tells readers what expiry has claimed.

Expiry publishes its minimum and then reads the holds; a reader writes its hold and then reads the minimums.
Whichever way they interleave, one of the two sees the other.
"""

import hashlib
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypeVar

from pydantic import AwareDatetime

from dagster_lake.model.commit import ExternalChanges
from dagster_lake.model.errors import (
    AccessDeniedError,
    CommitUnknownError,
    MissingFileError,
    VersionNotFoundError,
)
from dagster_lake.model.format import TableState
from dagster_lake.model.stored import StoredRecord, stored_as
from dagster_lake.storage.best_effort import best_effort
from dagster_lake.table.metadata.handle import TableHandle

DEFAULT_HOLD_AGE = timedelta(days=30)
_HOLDS = "_lake/holds"
_MIN_RETAINED = "_lake/floors"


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


class MinRetainedVersion(_Mark):
    external_changes: Annotated[ExternalChanges, stored_as("drift")]
    """As of that version, since the history that would tell is going."""


_Kind = TypeVar("_Kind", bound=_Mark)


def place_hold(handle: TableHandle, holder: str, state: TableState, max_age: timedelta | None) -> None:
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
    handle.store.put(path, hold.model_dump_json().encode())
    try:
        check_not_expired(handle, state)
    except VersionNotFoundError:
        handle.store.delete([path])
        raise


def hold_if_writable(
    handle: TableHandle,
    holder: str,
    state: TableState,
    max_age: timedelta | None,
    *,
    releases_older: bool = False,
) -> None:
    try:
        place_hold(handle, holder, state, max_age)
    except AccessDeniedError:
        logging.getLogger(__name__).info("%s is read-only, so nothing keeps it from expiring.", handle.name)
        check_not_expired(handle, state)
    else:
        if releases_older:
            release_hold(handle, holder, before=state.order)


def release_hold(handle: TableHandle, holder: str, before: int | None = None) -> None:
    prefix = _prefix(holder)
    names = [name for name in handle.store.names(_HOLDS) if name.startswith(prefix)]
    orders = {name: int(name.removeprefix(prefix).removesuffix(".json")) for name in names}
    handle.store.delete(f"{_HOLDS}/{name}" for name in names if before is None or orders[name] < before)


@contextmanager
def holding(handle: TableHandle, purpose: str, state: TableState) -> Iterator[None]:
    holder, may_land = f"{purpose} {uuid.uuid4()}", False
    place_hold(handle, holder, state, timedelta(days=1))
    try:
        yield
    except CommitUnknownError:
        may_land = True
        raise
    finally:
        if not may_land:
            with best_effort("A hold was left to lapse."):
                release_hold(handle, holder)


def active_holds(handle: TableHandle, table_id: str) -> list[Hold]:
    now = datetime.now(UTC)
    holds = _read(handle, _HOLDS, Hold, table_id).values()
    return [hold for hold in holds if hold.lapses_at is None or hold.lapses_at > now]


def publish_min_retained(
    handle: TableHandle, name: str, state: TableState, external_changes: ExternalChanges
) -> None:
    min_retained = MinRetainedVersion(
        table_id=state.table_id, version=state.version, order=state.order, external_changes=external_changes
    )
    handle.store.put(f"{_MIN_RETAINED}/{name}.json", min_retained.model_dump_json().encode())


def withdraw_min_retained(handle: TableHandle, name: str) -> None:
    handle.store.delete([f"{_MIN_RETAINED}/{name}.json"])


def drop_marks_below(handle: TableHandle, min_retained: TableState) -> None:
    """A lapsed hold above the minimum stays, since its holder may be renewing it."""
    marks, now = _read(handle, _MIN_RETAINED, MinRetainedVersion, min_retained.table_id), datetime.now(UTC)
    holds = _read(handle, _HOLDS, Hold, min_retained.table_id).items()
    lapsed = {path: hold for path, hold in holds if hold.lapses_at and hold.lapses_at <= now}
    order = handle.format.order_now(min_retained.version, min_retained.order)
    handle.store.delete(path for path, mark in {**marks, **lapsed}.items() if mark.order < order)


def min_retained_version(handle: TableHandle, table_id: str) -> MinRetainedVersion | None:
    return max(
        _read(handle, _MIN_RETAINED, MinRetainedVersion, table_id).values(),
        key=lambda min_retained: min_retained.order,
        default=None,
    )


def check_not_expired(handle: TableHandle, state: TableState) -> None:
    if (
        (min_retained := min_retained_version(handle, state.table_id))
        and state.order < min_retained.order
        and not state.outlives_expiry
    ):
        raise VersionNotFoundError(
            f"version {state.version} has expired. "
            f"Versions {min_retained.version} to {handle.head().version} are available."
        )


def _read(handle: TableHandle, folder: str, record_class: type[_Kind], table_id: str) -> dict[str, _Kind]:
    """Marks left by an earlier table in the same folder do not count."""

    def paths() -> list[str]:
        names = sorted(handle.store.names(folder))
        return [f"{folder}/{name}" for name in names if name.endswith(".json") and not name.startswith(".")]

    # A mark moves by a write and then a delete, and one listing can miss both files.
    marks: dict[str, _Kind] = {}
    listed, seen = paths(), None
    while listed != seen:
        for path in set(listed) - marks.keys():
            with suppress(MissingFileError):
                marks[path] = record_class.parse(handle.store.read(path), path)
        listed, seen = paths(), listed
    return {
        path: mark.model_copy(update={"order": handle.format.order_now(mark.version, mark.order)})
        for path, mark in marks.items()
        if mark.table_id == table_id
    }


def _prefix(holder: str) -> str:
    return f"{hashlib.sha256(holder.encode()).hexdigest()[:32]}-"
