"""Holds keep versions from expiry. A minimum retained version tells readers what expiry has claimed.

Expiry publishes its minimum and then reads the holds; a reader writes its hold and then reads the minimums.
Whichever way they interleave, one of the two sees the other.

Where other engines delete what the metadata does not name, each holder has a lasting hold besides.
Its path never changes, so the metadata has to name it only once.
"""

import hashlib
import logging
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, TypeVar

from pydantic import AwareDatetime

from dagster_lake.model.capabilities import SupportsAttachments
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
from dagster_lake.storage.parallel import ordered_map, started
from dagster_lake.storage.store import Names, Store
from dagster_lake.table.metadata.handle import TableHandle

DEFAULT_HOLD_AGE = timedelta(days=30)
_LONG_AGO = datetime.fromtimestamp(0, UTC)
_HOLDS = "_lake/holds"
_LASTING = "_lake/lasting-holds"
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
    _check_held(handle, _put(handle, _by_path([holder], state, max_age)), state)


def hold_if_writable(
    handle: TableHandle,
    holders: Sequence[str],
    state: TableState,
    max_age: timedelta | None,
    *,
    releases_older: bool = False,
    is_retained: bool = False,
    is_lasting: bool = False,
) -> None:
    """`is_retained` says that the version cannot have expired, as when an older hold has kept it.

    `is_lasting` says that it is the oldest that the holders need, which `releases_older` implies.
    """
    store = handle.store
    older = started(partial(_held, store, holders, state.order), store.io_concurrency * releases_older)
    holds = _by_path(holders, state, max_age)
    attached = _attachments(handle) if is_lasting or releases_older else None
    lasting = {} if attached is None else {_lasting_path(each.holder): each for each in holds.values()}
    try:
        # With no expiry to race, the lasting one is enough.
        paths = _put(handle, lasting if lasting and is_retained else holds)
    except AccessDeniedError:
        logging.getLogger(__name__).info("%s is read-only, so nothing keeps it from expiring.", handle.name)
        paths = []
    if not is_retained:
        _check_held(handle, paths, state)
        _put(handle, lasting if paths else {})
    if paths and (unattached := lasting.keys() - (attached or ())):
        with best_effort(f"Another engine's removal of orphans may delete the hold on {handle.name}."):
            _attach(handle, unattached)
    if paths and releases_older:
        store.delete(older())


def release_holds(handle: TableHandle, holders: Sequence[str], before: int | None = None) -> None:
    has_lasting = before is None and _attachments(handle) is not None
    _drop(
        handle, [*_held(handle.store, holders, before), *map(_lasting_path, holders if has_lasting else ())]
    )


def oldest_hold(handle: TableHandle, holder: str) -> Hold | None:
    path = min(_held(handle.store, [holder], None), key=_order_in, default=None)
    if path is None and _lasting_path(holder) in (_attachments(handle) or ()):
        path = _lasting_path(holder)
    text = path and handle.store.read_if_any(path)
    return Hold.parse(text, path) if path and text else None


def _by_path(holders: Sequence[str], state: TableState, max_age: timedelta | None) -> dict[str, Hold]:
    now = datetime.now(UTC)
    return {
        f"{_HOLDS}/{_prefix(holder)}{state.order}.json": Hold(
            table_id=state.table_id,
            version=state.version,
            order=state.order,
            holder=holder,
            lapses_at=None if max_age is None else now + max_age,
            renewed_at=now,
        )
        for holder in holders
    }


def _put(handle: TableHandle, holds: Mapping[str, Hold]) -> list[str]:
    store = handle.store
    store.together(
        *(partial(store.put, path, hold.model_dump_json().encode()) for path, hold in holds.items())
    )
    return list(holds)


def _attachments(handle: TableHandle) -> Collection[str] | None:
    return handle.format.attachments() if isinstance(handle.format, SupportsAttachments) else None


def _attach(handle: TableHandle, paths: Collection[str], detached: Collection[str] = ()) -> None:
    if isinstance(handle.format, SupportsAttachments) and (paths or detached):
        handle.format.attach(paths, detached)


def _drop(handle: TableHandle, paths: Collection[str]) -> None:
    _attach(handle, (), {*paths}.intersection(_attachments(handle) or ()))
    handle.store.delete(paths)


def _lasting_path(holder: str) -> str:
    return f"{_LASTING}/{_prefix(holder)}last.json"


def _check_held(handle: TableHandle, paths: Sequence[str], state: TableState) -> None:
    try:
        check_not_expired(handle, state)
    except VersionNotFoundError:
        handle.store.delete(paths)
        raise


def _held(store: Store, holders: Sequence[str], before: int | None) -> list[str]:
    """The paths of their holds."""
    prefixes = set(map(_prefix, holders))
    names = store.names_if_listable(_HOLDS, Names(min(prefixes) if len(prefixes) == 1 else ""))
    own = (name for name in names if f"{name.partition('-')[0]}-" in prefixes)
    return [f"{_HOLDS}/{name}" for name in own if before is None or _order_in(name) < before]


def _order_in(name: str) -> int:
    return int(name.partition("-")[2].removesuffix(".json"))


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
                release_holds(handle, [holder])


def active_holds(handle: TableHandle, table_id: str) -> list[Hold]:
    now = datetime.now(UTC)
    oldest_first = sorted(_holds(handle, table_id).values(), key=lambda hold: hold.renewed_at or _LONG_AGO)
    holds = {(hold.holder, hold.order): hold for hold in oldest_first}.values()
    return [hold for hold in holds if hold.lapses_at is None or hold.lapses_at > now]


def _holds(handle: TableHandle, table_id: str) -> dict[str, Hold]:
    def read(path: str) -> dict[str, Hold]:
        text = handle.store.read_if_any(path)
        return {path: Hold.parse(text, path)} if text else {}

    def lasting() -> dict[str, Hold]:
        """The metadata may have lost their names, and a store may be unable to list them."""
        if (attached := _attachments(handle)) is None:
            return {}
        names = (name for name in handle.store.names_if_listable(_LASTING) if not name.startswith("."))
        paths = {
            *(f"{_LASTING}/{name}" for name in names),
            *(each for each in attached if each.startswith(_LASTING)),
        }
        return {
            path: hold
            for each in ordered_map(read, paths, handle.store.io_concurrency)
            for path, hold in each.items()
        }

    # In that order, since a hold moves by a write of the lasting one and then a delete.
    found = _read(handle, _HOLDS, Hold, table_id), lasting()
    return {path: hold for each in found for path, hold in each.items() if hold.table_id == table_id}


def publish_min_retained(
    handle: TableHandle, claim: str | None, state: TableState, external_changes: ExternalChanges
) -> None:
    """With `claim`, it may yet be withdrawn. A file's name sorts after the names that it replaces."""
    min_retained = MinRetainedVersion(
        table_id=state.table_id, version=state.version, order=state.order, external_changes=external_changes
    )
    name = f"claim-{claim}" if claim else f"order-{state.order + 2**63:020}"
    handle.store.put(f"{_MIN_RETAINED}/{name}.json", min_retained.model_dump_json().encode())


def withdraw_min_retained(handle: TableHandle, claim: str) -> None:
    handle.store.delete([f"{_MIN_RETAINED}/claim-{claim}.json"])


def drop_marks_below(handle: TableHandle, min_retained: TableState) -> None:
    """A lapsed hold above the minimum stays, since its holder may be renewing it."""
    marks, now = _read(handle, _MIN_RETAINED, MinRetainedVersion, min_retained.table_id), datetime.now(UTC)
    holds = _holds(handle, min_retained.table_id).items()
    lapsed = {path: hold for path, hold in holds if hold.lapses_at and hold.lapses_at <= now}
    order = handle.format.order_now(min_retained.version, min_retained.order)
    _drop(handle, [path for path, mark in {**marks, **lapsed}.items() if mark.order < order])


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

    store = handle.store

    def paths() -> list[str]:
        names = sorted(store.names_if_listable(folder))
        return [f"{folder}/{name}" for name in names if name.endswith(".json") and not name.startswith(".")]

    def read(path: str) -> dict[str, _Kind]:
        with suppress(MissingFileError):
            return {path: record_class.parse(store.read_immutable(path), path)}
        return {}

    # A mark moves by a write and then a delete, and one listing can miss both files.
    # Not in a bucket that lists by name, if the new file's name comes later.
    is_in_order = folder == _MIN_RETAINED and store.lists_in_order
    marks: dict[str, _Kind] = {}
    listed, seen = paths(), None
    while listed != seen:
        for found in ordered_map(read, set(listed) - marks.keys(), store.io_concurrency):
            marks |= found
        listed, seen = listed if is_in_order and marks.keys() >= set(listed) else paths(), listed
    return {
        path: mark.model_copy(update={"order": handle.format.order_now(mark.version, mark.order)})
        for path, mark in marks.items()
        if mark.table_id == table_id
    }


def _prefix(holder: str) -> str:
    return f"{hashlib.sha256(holder.encode()).hexdigest()[:32]}-"
