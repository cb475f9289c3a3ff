"""The one loop that every write goes through.

A write that loses a race is planned again on the winner's version, so writers end as if they had run one
after another.
"""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import NamedTuple

from dagster_lake.model.commit import CommitInfo, FileChanges, Mark, Operation
from dagster_lake.model.digest import digest
from dagster_lake.model.errors import (
    ConflictError,
    ConstraintError,
    GapError,
    MissingFileError,
    RefusedError,
)
from dagster_lake.model.format import TableState, WriteContext
from dagster_lake.model.state_paths import STATE, state_path
from dagster_lake.model.stopwatch import phase
from dagster_lake.storage.best_effort import after_commit
from dagster_lake.storage.commit_lease import COMMIT_TIMEOUT, CommitLease
from dagster_lake.storage.parallel import THREADS, started
from dagster_lake.table.metadata.condemned import condemned
from dagster_lake.table.metadata.file_options import indexed_columns, tuned
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import external_changes_from, external_changes_of, rows_as_of, worse
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.metadata.spec import TableSpec, check_metadata
from dagster_lake.table.scan.key_index import update_key_index
from dagster_lake.table.state.following import follow
from dagster_lake.table.transaction.attempt import Attempt, Write, WriteResult
from dagster_lake.table.transaction.constraints import check_stored_rows
from dagster_lake.table.transaction.file_writer import discard
from dagster_lake.table.transaction.idempotency import WriteIdentity, find_earlier_attempt
from dagster_lake.table.transaction.mirror_guards import check_may_be_marked, check_not_a_mirror
from dagster_lake.table.transaction.partitions import check_no_row_is_stranded, partition_records
from dagster_lake.table.transaction.proposal import Proposal
from dagster_lake.table.transaction.publish import publish, recover

_DUPLICATE_CLOCK_SKEW = timedelta(seconds=10)
_LONG_SECONDS = 5
"""A write to a bucket that is quicker saves the requests that check its files."""


class Clearance(NamedTuple):
    """What audits that have passed want the commit to store."""

    marks: Mapping[str, Mark]
    is_news: bool
    """Whether that is worth a commit of its own."""


@dataclass(frozen=True)
class CommitOptions:
    """What a refresh adds to a write."""

    spec: TableSpec | None = None
    """Lets the write create the table."""
    records: Callable[[Attempt], Mapping[str, int | None]] | None = None
    """The records to commit with the rows. Raises if the attempt's base is not one to build on."""
    identity: WriteIdentity | None = None
    refresh: str | None = None
    scope: Scope | None = None
    late_records: Sequence[Callable[[Attempt], Mapping[str, int | None]]] = ()
    """More records, which are known only once the write has taken all its rows."""
    gives_up_lost_state: bool = False
    """Whether to go on without the state files that are missing or damaged."""
    judge: Callable[[Proposal], Clearance] | None = None
    """Raises unless the table may become that."""


def commit(handle: TableHandle, write: Write, options: CommitOptions | None = None) -> WriteResult:
    options, commit_id = options or CommitOptions(), uuid.uuid4().hex
    base = handle.recent() if options.identity else handle.format.latest()
    if base:
        handle.store.check_writable()
    elif handle.format.catalog_name:
        # A catalog says where a table's files go, and gives the credentials, only once the table exists.
        context = _write_context(handle, None, write, options)
        created = handle.format.publish(
            None, context, FileChanges(Operation.CREATE), CommitInfo(id=commit_id), THREADS
        )
        if created is not None and write.only_creates:
            return WriteResult(created, committed=True)
        base = handle.head()
    with write.workers.writing_to(handle.store):
        return _try_until_it_lands(handle, base, write, options, commit_id)


def _try_until_it_lands(
    handle: TableHandle, base: TableState | None, write: Write, options: CommitOptions, commit_id: str
) -> WriteResult:
    deadline, began = time.monotonic() + COMMIT_TIMEOUT, time.time()
    lease, attempt, keep = CommitLease(handle.store), None, set[str]()
    try:
        is_in_demand = started(lease.is_in_demand, 0 if write.is_mostly_idle else handle.store.io_concurrency)
        for tries in count():
            since = time.monotonic()
            if duplicate := _duplicate_commit(handle, base, options.identity):
                recover(handle)
                return duplicate
            attempt = Attempt(handle.store, base, _write_context(handle, base, write, options), write.workers)
            if not handle.format.catalog_name:
                handle.store.check_exclusive()
            try:
                changes = _plan(handle, attempt, write, options)
                clearance = Clearance({}, is_news=False)
                if options.judge:
                    clearance = options.judge(
                        Proposal(handle, base, attempt.context.metadata.schema, changes)
                    )
            except (MissingFileError, GapError):
                if write.has_lost_its_source or not _has_moved(handle, base):
                    raise  # Otherwise the base was expired under us, which is one more way to lose.
            else:
                is_changed = changes.changes_files or changes.records or attempt.context.is_changed
                if base and not (is_changed or clearance.is_news):
                    recover(handle)
                    return WriteResult(base.version, committed=False)
                if options.identity:
                    changes.records[options.identity.record] = digest(options.identity.id)
                info = _commit_info(handle, base, changes, commit_id, options, clearance)
                if tries == 0 and base and is_in_demand():
                    lease.acquire(3 * (time.monotonic() - since), deadline)
                    handle.format.latest()  # So that a lost race shows before anything more is written.
                if handle.store.is_local or time.time() - began > _LONG_SECONDS:
                    _check_files_remain(attempt, write, changes)
                # From here on the files may be the table's, until we know that they are not.
                added = {file.path for file in changes.added}
                keep = (
                    {*attempt.paths} - added
                    if attempt.context.features.places_rows
                    else {*attempt.paths, *added}
                )
                try:
                    with phase("committing"):
                        version = publish(handle, attempt, changes, info)
                except RefusedError:
                    keep = set()
                    raise
                except MissingFileError:  # A format that places rows reads the staged files again.
                    _check_files_remain(attempt, write, changes)
                    raise
                if version is not None:
                    handle.note_commit()
                    lease.release()
                    with phase("committing"):
                        _post_commit(handle, version, attempt)
                    return result_of(version, info)
                keep = set()
            discard(handle.store, attempt.paths)
            if time.monotonic() > deadline:
                break
            if tries:
                lease.acquire(3 * (time.monotonic() - since), deadline)
            base = handle.format.latest() if tries else handle.format.current()
        raise ConflictError(
            f"other writers won {tries + 1} times in a row. Nothing was committed: try again."
        )
    finally:
        lease.release()
        if attempt:
            discard(
                attempt.store, (path for path in [*attempt.paths, *write.lasting_files()] if path not in keep)
            )


def result_of(version: int, info: CommitInfo) -> WriteResult:
    return WriteResult(version, True, info.inserted, info.updated, info.deleted)


def _duplicate_commit(
    handle: TableHandle, base: TableState | None, identity: WriteIdentity | None
) -> WriteResult | None:
    """A worker that was given up for dead can still be running beside its own retry."""
    if base is None or identity is None or identity.record not in base.records:
        return None
    found = find_earlier_attempt(handle, base, identity, _DUPLICATE_CLOCK_SKEW).commit
    return result_of(found.version, found.info) if found and found.info else None


def current_write_context(handle: TableHandle, state: TableState) -> WriteContext:
    """Refuses a table that we cannot write."""
    handle.store.check_writable()
    return tuned(handle.format.write_context(state, state.metadata, keeps_files=True))


def checked_write_context(handle: TableHandle, state: TableState) -> WriteContext:
    """For a dry run, which refuses what the write would."""
    check_not_a_mirror(state)
    return current_write_context(handle, state)


def _write_context(
    handle: TableHandle, base: TableState | None, write: Write, options: CommitOptions
) -> WriteContext:
    if base and not write.adds_foreign_files:
        check_not_a_mirror(base)
    write.prepare(base)
    if base is None:
        wanted = write.initial_metadata(options.spec) if options.spec else None
        if wanted is None:
            raise handle.missing()
    else:
        wanted = write.updated_metadata(base.metadata)
        if options.spec:
            wanted = options.spec.over(wanted, replaces_rows=write.replaces_rows)
            check_may_be_marked(base, wanted.properties)
    check_metadata(wanted)
    return tuned(handle.format.write_context(base, wanted, keeps_files=not write.replaces_rows))


def _plan(handle: TableHandle, attempt: Attempt, write: Write, options: CommitOptions) -> FileChanges:
    if base := attempt.base:
        schema = attempt.context.metadata.schema
        if options.scope:
            options.scope.condition(schema)  # A misspelt column is the likelier fault.
            check_no_row_is_stranded(base, options.scope)
        follow(
            attempt.state,
            handle,
            base,
            schema,
            write.replaced_rows(schema),
            is_by_hand=options.identity is None,
            gives_up_lost=options.gives_up_lost_state,
        )
    records = options.records(attempt) if options.records else {}
    if attempt.base and not write.replaces_rows:
        check_stored_rows(attempt.base, attempt.context)
    changes = write.file_changes(attempt)
    if attempt.context.features.append_only and changes.changes_rows and (changes.removed or changes.masked):
        raise ConstraintError(
            "it is append-only, and this write changes stored rows. Append, or lift the rule."
        )
    for late_records in options.late_records:
        changes.records |= late_records(attempt)
    if options.identity:
        changes.records |= partition_records(base, changes, options.scope)
    stored = attempt.base.records if attempt.base else {}
    state = {name: None for name in stored if name.startswith(STATE)} | attempt.state.files
    changes.records = {
        name: value
        for name, value in {**state, **changes.records, **records}.items()
        if stored.get(name) != value
    }
    return changes


def _commit_info(
    handle: TableHandle,
    base: TableState | None,
    changes: FileChanges,
    commit_id: str,
    options: CommitOptions,
    clearance: Clearance,
) -> CommitInfo:
    external_changes = changes.external_changes or "none"
    if base and changes.external_changes is None and options.records is None:
        external_changes = worse(
            external_changes_of(handle, base),
            external_changes_from(changes.operation) if changes.changes_rows else "none",
        )
    return CommitInfo(
        id=commit_id,
        write_id=options.identity.id if options.identity else None,
        run_id=handle.run_id,
        restored=changes.restored,
        inserted=changes.inserted,
        updated=changes.updated,
        deleted=changes.deleted,
        refresh=options.refresh,
        audited=clearance.marks or None,
        rows_as_of=rows_as_of(handle, base) if base and not changes.changes_rows else None,
        external_changes=external_changes,
    )


def _check_files_remain(attempt: Attempt, write: Write, changes: FileChanges) -> None:
    """Until they are committed they look like orphans, and a commit that named a lost one would be damage."""
    store, own = attempt.store, {*attempt.paths, *write.lasting_files()}
    named = [
        *(file.path for file in (*changes.added, *changes.change_files)),
        *map(state_path, attempt.state.files.values()),
    ]
    paths = [path for path in dict.fromkeys(named) if path in own]
    doomed = condemned(store) if paths else set()
    there = set(store.existing(paths)) - doomed
    for path in paths:
        if path not in there:
            raise ConflictError(
                f"its new file {path} was deleted before the write could commit, as by the removal of "
                "orphans or another engine's clean-up. Nothing was committed: write again, and give that "
                "clean-up a minimum age above your longest write."
            )


def _has_moved(handle: TableHandle, base: TableState | None) -> bool:
    head = handle.format.latest()
    return (head and head.version) != (base and base.version)


def _post_commit(handle: TableHandle, version: int, attempt: Attempt) -> None:
    with after_commit(f"the work that follows version {version} failed"):
        handle.format.post_commit(version, attempt.context)
        if indexed_columns(attempt.context.metadata):
            update_key_index(handle.store, handle.recent_head(), attempt.workers)
