"""The one loop that every write goes through.

A write that loses a race is planned again on the winner's version, so writers end as if they had run one
after another.
"""

import logging
import secrets
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count, takewhile

import polars as pl

from dagster_lake.model.capabilities import SupportsRecovery
from dagster_lake.model.commit import Commit, Edit, NewFile, Note, Operation
from dagster_lake.model.errors import (
    CommitUnknownError,
    ConflictError,
    ConstraintError,
    GapError,
    LakeError,
    MissingFileError,
    StorageError,
    UnsupportedError,
)
from dagster_lake.model.format import Layout, TableState
from dagster_lake.model.table_metadata import MIRROR_OF, Definition
from dagster_lake.model.workers import Item, Workers
from dagster_lake.storage.commit_lease import COMMIT_TIMEOUT, CommitLease
from dagster_lake.storage.parallel import THREADS
from dagster_lake.storage.store import Store
from dagster_lake.table.metadata.file_options import has_key_index, tuned
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.metadata.history import drift_from, drift_of, rows_as_of, worse
from dagster_lake.table.metadata.holds import floor_of
from dagster_lake.table.metadata.partition_scope import Scope, for_each
from dagster_lake.table.metadata.spec import Declaration, check_definition
from dagster_lake.table.metadata.state_store import digest, state_path, write_state
from dagster_lake.table.scan.key_index import update_key_index
from dagster_lake.table.transaction.constraints import check_stored_rows
from dagster_lake.table.transaction.file_writer import discard, stage, stage_each
from dagster_lake.table.transaction.idempotency import WriteIdentity, find_earlier_attempt

ROWS = "rows"
"""A partition's record that changes whenever a write to it changes rows."""

_PUBLISH_TRIES, _PUBLISH_PAUSE_SECONDS = 3, 0.2
_TWIN_CLOCK_SKEW = timedelta(seconds=10)


@dataclass(frozen=True)
class WriteResult:
    """What a write did. One that changed nothing has the version that it found."""

    version: int
    committed: bool
    rows_inserted: int = 0
    rows_updated: int = 0
    rows_deleted: int = 0


@dataclass
class Attempt:
    """One try at a write. The files made through it are deleted if it loses."""

    store: Store
    base: TableState | None
    layout: Layout
    workers: Workers = THREADS
    paths: list[str] = field(default_factory=list)

    def stage_each(
        self, read: Callable[[Item], Iterable[pl.DataFrame]], items: Sequence[Item], *, feed: bool = False
    ) -> list[NewFile]:
        """The workers read each item's rows, and write them."""
        files = stage_each(self.workers, self.store, self.layout, read, items, feed=feed)
        self.paths += [file.path for file in files]
        return files

    def stage(self, frames: Iterable[pl.DataFrame]) -> list[NewFile]:
        """In this process."""
        files = stage(self.store, self.layout, frames)
        self.paths += [file.path for file in files]
        return files

    def write_state(self, state: pl.DataFrame) -> int:
        number = write_state(self.store, state)
        self.paths.append(state_path(number))
        return number


class Write(ABC):
    workers: Workers = THREADS
    replaces_rows = False
    only_creates = False
    has_lost_its_source = False
    """True after a failure partway through a stream, which cannot be read again."""
    adopts_files = False
    """Whether the files that it adds are another table's. Only such a write may change a mirror."""

    def prepare(self, base: TableState | None) -> None:
        """Called first in each attempt."""
        return

    def definition(self, existing: Definition) -> Definition:
        """What the table should become."""
        return existing

    def first_definition(self, declaration: Declaration) -> Definition | None:
        """The table that this write creates when there is none, if it can."""
        return None

    @abstractmethod
    def edit(self, attempt: Attempt) -> Edit: ...

    def lasting_files(self) -> Iterable[str]:
        """Files that the write keeps from one attempt to the next."""
        return ()


@dataclass(frozen=True)
class Terms:
    """What a refresh adds to a write."""

    declaration: Declaration | None = None
    """Lets the write create the table."""
    records: Callable[[Attempt], Mapping[str, int | None]] | None = None
    """The records to commit with the rows. Raises if the attempt's base is not one to build on."""
    identity: WriteIdentity | None = None
    refresh: str | None = None
    scope: Scope | None = None
    late_records: Callable[[Attempt], Mapping[str, int | None]] | None = None
    """More records, which are known only once the write has taken all its rows."""


def commit(access: Access, write: Write, terms: Terms | None = None) -> WriteResult:
    terms, commit_id = terms or Terms(), uuid.uuid4().hex
    base = access.format.latest()
    if base is None and access.format.catalog_name:
        # A catalog says where a table's files go, and gives the credentials, only once the table exists.
        layout = _layout(access, None, write, terms)
        created = access.format.publish(None, layout, Edit(Operation.CREATE), Note(id=commit_id), THREADS)
        if created is not None and write.only_creates:
            return WriteResult(created, committed=True)
        base = access.head()
    with write.workers.writing_to(access.store):
        return _try_until_it_lands(access, base, write, terms, commit_id)


def _try_until_it_lands(
    access: Access, base: TableState | None, write: Write, terms: Terms, commit_id: str
) -> WriteResult:
    deadline = time.monotonic() + COMMIT_TIMEOUT
    lease, attempt, keep = CommitLease(access.store), None, set[str]()
    try:
        if base and lease.is_in_demand():
            lease.acquire(0, deadline)
            base = access.format.latest()
        for tries in count():
            started = time.monotonic()
            if twin := _twin(access, base, terms.identity):
                _recover(access)
                return twin
            attempt = Attempt(access.store, base, _layout(access, base, write, terms), write.workers)
            if not access.format.catalog_name:
                access.store.check_exclusive()
            try:
                edit = _plan(attempt, write, terms)
            except (MissingFileError, GapError):
                if write.has_lost_its_source or not _has_moved(access, base):
                    raise  # Otherwise the base was expired under us, which is one more way to lose.
            else:
                if base and not (edit.changes_files or edit.records or attempt.layout.is_changed):
                    _recover(access)
                    return WriteResult(base.version, committed=False)
                if terms.identity:
                    edit.records[terms.identity.record] = digest(terms.identity.id)
                note = _note(access, base, edit, commit_id, terms)
                # From here on the files may be the table's, until we know that they are not.
                added = {file.path for file in edit.added}
                keep = (
                    {*attempt.paths} - added
                    if attempt.layout.features.places_rows
                    else {*attempt.paths, *added}
                )
                if (version := _publish(access, attempt, edit, note)) is not None:
                    lease.release()
                    _tidy(access, version, attempt)
                    return result_of(version, note)
                keep = set()
            discard(access.store, attempt.paths)
            if time.monotonic() > deadline:
                break
            if tries:
                lease.acquire(3 * (time.monotonic() - started), deadline)
            base = access.format.latest()
        raise ConflictError(
            f"other writers won {tries + 1} times in a row. Nothing was committed: try again."
        )
    finally:
        lease.release()
        if attempt:
            discard(
                attempt.store, (path for path in [*attempt.paths, *write.lasting_files()] if path not in keep)
            )


def result_of(version: int, note: Note) -> WriteResult:
    return WriteResult(version, True, note.inserted, note.updated, note.deleted)


def _twin(access: Access, base: TableState | None, identity: WriteIdentity | None) -> WriteResult | None:
    """A worker that was given up for dead can still be running beside its own retry."""
    if base is None or identity is None or identity.record not in base.records:
        return None
    found = find_earlier_attempt(access, base, identity, _TWIN_CLOCK_SKEW).commit
    return result_of(found.version, found.note) if found and found.note else None


def present_layout(access: Access, state: TableState) -> Layout:
    """Refuses a table that we cannot write."""
    return tuned(access.format.layout(state, state.definition, keeps_files=True))


def writable_layout(access: Access, state: TableState) -> Layout:
    """For a dry run, which refuses what the write would."""
    _check_not_a_mirror(state)
    return present_layout(access, state)


def _check_not_a_mirror(state: TableState) -> None:
    if source := state.definition.properties.get(MIRROR_OF):
        raise UnsupportedError(f"it is a mirror, and read-only. Change its source, {source}.")


def _layout(access: Access, base: TableState | None, write: Write, terms: Terms) -> Layout:
    if base and not write.adopts_files:
        _check_not_a_mirror(base)
    write.prepare(base)
    if base is None:
        wanted = write.first_definition(terms.declaration) if terms.declaration else None
        if wanted is None:
            raise access.missing()
    else:
        wanted = write.definition(base.definition)
        if terms.declaration:
            wanted = terms.declaration.over(wanted, replaces_rows=write.replaces_rows)
    check_definition(wanted)
    return tuned(access.format.layout(base, wanted, keeps_files=not write.replaces_rows))


def _plan(attempt: Attempt, write: Write, terms: Terms) -> Edit:
    records = terms.records(attempt) if terms.records else {}
    if attempt.base and not write.replaces_rows:
        check_stored_rows(attempt.base, attempt.layout)
    edit = write.edit(attempt)
    if attempt.layout.features.append_only and edit.changes_rows and (edit.removed or edit.masked):
        raise ConstraintError(
            "it is append-only, and this write changes stored rows. Append, or lift the rule."
        )
    edit.records |= terms.late_records(attempt) if terms.late_records else {}
    if terms.scope and edit.changes_rows:
        edit.records |= for_each({ROWS: secrets.randbits(62)}, terms.scope)
    stored = attempt.base.records if attempt.base else {}
    edit.records = {
        name: value for name, value in {**edit.records, **records}.items() if stored.get(name) != value
    }
    return edit


def _note(access: Access, base: TableState | None, edit: Edit, commit_id: str, terms: Terms) -> Note:
    drift = edit.drift or "none"
    if base and edit.drift is None and terms.records is None:
        drift = worse(drift_of(access, base), drift_from(edit.operation) if edit.changes_rows else "none")
    return Note(
        id=commit_id,
        write_id=terms.identity.id if terms.identity else None,
        inserted=edit.inserted,
        updated=edit.updated,
        deleted=edit.deleted,
        refresh=terms.refresh,
        rows_as_of=rows_as_of(access, base) if base and not edit.changes_rows else None,
        drift=drift,
    )


def _publish(access: Access, attempt: Attempt, edit: Edit, note: Note) -> int | None:
    """The version, or None if another commit came first."""
    failure: Exception | None = None
    for pause in range(_PUBLISH_TRIES):
        time.sleep(pause * _PUBLISH_PAUSE_SECONDS)
        has_lost = False
        try:
            if (
                version := access.format.publish(attempt.base, attempt.layout, edit, note, attempt.workers)
            ) is not None:
                return version
            has_lost = True
        except StorageError as error:
            failure = error
        try:
            later = _commits_after(access, attempt.base)
            may_be_expired = failure is not None and _is_expired(access, attempt.base)
        except StorageError as error:
            failure = error
            continue
        for each in later:
            if each.note and each.note.id == note.id:
                _recover(access)
                return each.version
        if may_be_expired:
            break
        # After a failure, only another commit proves that the request still on its way cannot land.
        if later or (has_lost and failure is None):
            return None
    raise CommitUnknownError(
        f"storage failed while commit {note.id} was published, so it may or may not land ({failure}). "
        "Nothing was deleted. Look at `history()` before writing the same rows again."
    ) from failure


def _recover(access: Access) -> None:
    if isinstance(access.format, SupportsRecovery):
        access.format.mend()


def _commits_after(access: Access, base: TableState | None) -> list[Commit]:
    head = access.format.latest()
    commits = access.format.commits(head) if head else ()
    return list(takewhile(lambda each: base is None or each.order > base.order, commits))


def _is_expired(access: Access, base: TableState | None) -> bool:
    """Then history may have forgotten the commit that came next."""
    return bool(base and (floor := floor_of(access, base.table_id)) and floor.order > base.order)


def _has_moved(access: Access, base: TableState | None) -> bool:
    head = access.format.latest()
    return (head and head.version) != (base and base.version)


def _tidy(access: Access, version: int, attempt: Attempt) -> None:
    try:
        access.format.tidy(version, attempt.layout)
        if has_key_index(attempt.layout.definition):
            update_key_index(access.store, access.head(), attempt.workers)
    except LakeError as error:
        # Raising would invite the caller to write the rows a second time.
        logging.getLogger(__name__).warning(
            "Version %s is committed, but the tidying after it failed. %s", version, error
        )
