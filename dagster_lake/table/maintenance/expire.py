"""Delete what only old versions need."""

import logging
import time
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile

from dagster_lake.model.capabilities import named_versions
from dagster_lake.model.commit import Commit, Landmark
from dagster_lake.model.errors import DamagedTableError, InputError, VersionNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.model.state_paths import STATE_FOLDER, state_paths
from dagster_lake.storage.store import Names
from dagster_lake.table.incremental.refresh import NoRows
from dagster_lake.table.maintenance.purge import still_stored
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import external_changes_of
from dagster_lake.table.metadata.holds import (
    Hold,
    active_holds,
    drop_marks_below,
    min_retained_version,
    publish_min_retained,
    withdraw_min_retained,
)
from dagster_lake.table.scan.key_index import outdated_segments
from dagster_lake.table.state.following import state_after_other_engines
from dagster_lake.table.state.state import State
from dagster_lake.table.transaction.commit import commit, current_write_context

MINIMUM_AGE = timedelta(hours=1)
"""Readers place no hold for a plain scan, so they need time to finish."""
_PAUSES = (0, 0.05, 0.2, 0.5)


@dataclass(frozen=True)
class ExpiryResult:
    """What was deleted, or with `dry_run` what would be."""

    oldest_version: int
    versions_expired: int
    files_deleted: Sequence[str]
    held_by: Sequence[str]
    """The holders that kept more versions than the age and count would have."""
    still_stored: Sequence[str] = ()
    """In words, each place where deleted or replaced values may be left, and what keeps it."""


class ExpiryPlan:
    """How far the age, the count and the holds let an expiry go."""

    def __init__(
        self, handle: TableHandle, head: TableState, older_than: timedelta, keep_last: int, force: bool
    ) -> None:
        """It reads no commit, so that a sensor can afford it."""
        self.head = head
        retention = handle.format.retention(head)
        age = older_than if force else max(older_than, retention.age)
        count = keep_last if force else max(keep_last, retention.versions)
        self.cutoff = datetime.now(UTC) - age
        floor = min_retained_version(handle, head.table_id)
        self.commits = list(handle.format.outline(head, floor.order if floor else None))
        # A version is old once it was superseded before the cutoff, however long ago it was written.
        # With no age at all, so is one whose successor's time runs ahead of our clock.
        current_then = (
            bisect_left(self.commits, True, key=lambda each: each.timestamp() <= self.cutoff) if age else 0
        )
        self.unexpired = max(current_then + 1, count)
        option, is_given = (
            ("`older_than`", age == older_than)
            if current_then >= count
            else ("`keep_last`", count == keep_last)
        )
        self.reason = option if is_given else "the table's own retention"
        self.wanted = self.commits[self.unexpired - 1 :]
        self.oldest_kept, self.held_by = _oldest_kept(handle, head, self.wanted)

    @property
    def expired(self) -> list[Landmark]:
        return [each for each in self.commits if self.oldest_kept and each.order < self.oldest_kept.order]


def expire(
    handle: TableHandle, older_than: timedelta, keep_last: int, dry_run: bool, force: bool
) -> ExpiryResult:
    head = head_to_delete_from(handle, _checked(older_than, keep_last), force)
    handle.store.list(STATE_FOLDER, Names(enough=1))  # Refuses a store that cannot list or delete.
    if not dry_run and state_after_other_engines(handle, head) != State.of(handle.store, head):
        commit(handle, NoRows())  # It stores that state, before the history that tells it is gone.

    def attempt() -> ExpiryResult:
        plan = ExpiryPlan(
            handle, head_to_delete_from(handle, older_than, force), older_than, keep_last, force
        )
        return _expire(handle, plan, dry_run, force)

    for pause in _PAUSES:
        # Another expiry may delete what this one is reading. What is really missing stays so.
        with suppress(DamagedTableError, VersionNotFoundError):
            return attempt()
        time.sleep(pause)
    return attempt()


def _checked(older_than: timedelta, keep_last: int) -> timedelta:
    if not isinstance(older_than, timedelta) or older_than < timedelta(0) or keep_last < 1:
        raise InputError("`older_than` must be a timedelta of zero or more, and `keep_last` at least 1.")
    return older_than


def _expire(handle: TableHandle, plan: ExpiryPlan, dry_run: bool, force: bool) -> ExpiryResult:
    head = plan.head
    commits = list(islice(handle.format.commits(head), len(plan.commits)))
    min_retained = _state_to_keep(handle, plan)
    if min_retained and not dry_run:
        min_retained = _claim(handle, plan, min_retained)
    kept = commits[: len(plan.commits) - len(plan.expired)]
    holds = active_holds(handle, head.table_id)
    for hold in holds:
        if hold.is_lapsing:
            logging.getLogger(__name__).warning("Table %s: %s", handle.name, lapse_warning(hold))
    places = still_stored(handle, head, kept, plan.unexpired, plan.reason, holds)
    if min_retained is None:
        oldest = kept[-1].version if kept else head.version
        with suppress(VersionNotFoundError):
            places += handle.format.outlasting(handle.format.state(oldest), force=False)
        return ExpiryResult(oldest, 0, [], plan.held_by, places)
    places += handle.format.outlasting(min_retained, force=force)
    spent = _state_of(handle, commits[len(kept) :])
    # Both read the table again, after the holds: a restore that has finished holds nothing.
    to_delete = [
        *handle.format.expire(min_retained, force=force, dry_run=dry_run),
        *handle.store.purge(_superseded_state(handle, min_retained, spent, plan.cutoff), dry_run=dry_run),
        *handle.store.purge(outdated_segments(handle.store, head), dry_run=dry_run),
    ]
    if not dry_run:
        drop_marks_below(handle, min_retained)
        handle.store.drop_emptied_folders(to_delete)
    return ExpiryResult(min_retained.version, len(plan.expired), to_delete, plan.held_by, places)


def retained_commits(handle: TableHandle, head: TableState) -> list[Commit]:
    """Newest first."""
    min_retained = min_retained_version(handle, head.table_id)
    return list(
        takewhile(
            lambda each: min_retained is None or each.order >= min_retained.order, handle.format.commits(head)
        )
    )


def lapse_warning(hold: Hold) -> str:
    return (
        f"The hold of {hold.holder} on version {hold.version} lapses at {hold.lapses_at:%Y-%m-%d %H:%M} UTC. "
        "Run that asset before then, or it may meet a gap."
    )


def _claim(handle: TableHandle, plan: ExpiryPlan, claimed: TableState) -> TableState | None:
    """Publish the minimum retained version, and lower it for the holds that came meanwhile."""
    claim = uuid.uuid4().hex
    publish_min_retained(handle, claim, claimed, external_changes_of(handle, claimed))
    plan.oldest_kept, late = _oldest_kept(
        handle, plan.head, [each for each in plan.wanted if each.order <= claimed.order]
    )
    plan.held_by = sorted({*plan.held_by, *late})
    if min_retained := _state_to_keep(handle, plan):
        publish_min_retained(handle, None, min_retained, external_changes_of(handle, min_retained))
    withdraw_min_retained(handle, claim)
    return min_retained


def head_to_delete_from(handle: TableHandle, older_than: timedelta, force: bool) -> TableState:
    if older_than < MINIMUM_AGE and not force:
        raise InputError(
            f"older_than={older_than} could delete files under a running reader or writer. "
            "Give an hour or more, or pass force=True."
        )
    head = handle.head()
    current_write_context(handle, head)  # Refuses a table that we cannot write.
    return head


def _oldest_kept(
    handle: TableHandle, head: TableState, wanted: Sequence[Landmark]
) -> tuple[Landmark | None, list[str]]:
    """The newest of `wanted` that no hold is behind, and the holders that are behind the first."""
    if not wanted:
        return None, []
    holds = [hold for hold in active_holds(handle, head.table_id) if hold.order < wanted[0].order]
    held = min((hold.order for hold in holds), default=wanted[0].order)
    return next((each for each in wanted if each.order <= held), None), sorted(
        {hold.holder for hold in holds}
    )


def _state_to_keep(handle: TableHandle, plan: ExpiryPlan) -> TableState | None:
    try:
        return handle.format.state(plan.oldest_kept.version) if plan.oldest_kept else None
    except VersionNotFoundError:  # Another engine has already dropped the history up to there.
        plan.oldest_kept = None
        return None


def _state_of(handle: TableHandle, commits: Sequence[Commit]) -> set[str]:
    """The state files of a run of versions, newest first."""
    paths = {path for each in commits for path in state_paths(each.records)}
    with suppress(VersionNotFoundError):
        paths |= state_paths(handle.format.state(commits[-1].version).records) if commits else set()
    return paths


def _superseded_state(
    handle: TableHandle, min_retained: TableState, spent: set[str], cutoff: datetime
) -> list[str]:
    """The `spent` files go whatever their time, which a bucket tells by its own clock and in seconds."""
    named = [handle.format.state(version) for version in named_versions(handle.format).values()]
    needed = {path for state in [min_retained, *named] for path in state_paths(state.records)}
    for each in handle.format.commits(handle.head()):
        needed |= state_paths(each.records)
        if each.order <= min_retained.order:
            # A writer whose file is older than this commit has lost to it, and will write another.
            cutoff = min(cutoff, each.timestamp)
            break
    times = {f"{STATE_FOLDER}/{entry.name}": entry.modified for entry in handle.store.list(STATE_FOLDER)}
    return [path for path in times if path not in needed and (path in spent or times[path] < cutoff)]
