"""Delete what only old versions need."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from dagster_lake.model.commit import Commit
from dagster_lake.model.errors import InputError, VersionNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.table.access import Access
from dagster_lake.table.holds import active_holds, drop_floors_below, floor_of, publish_floor, withdraw_floor
from dagster_lake.table.provenance import drift_of
from dagster_lake.table.state_files import STATE_FOLDER, state_paths

MINIMUM_AGE = timedelta(hours=1)
"""Readers place no hold for a plain scan, so they need time to finish."""


@dataclass(frozen=True)
class ExpiryResult:
    """What was deleted, or with `dry_run` what would be."""

    oldest_version: int
    versions_expired: int
    files_deleted: Sequence[str]
    held_by: Sequence[str]
    """The holders that kept more versions than the age and count would have."""


def expire(access: Access, older_than: timedelta, keep_last: int, dry_run: bool, force: bool) -> ExpiryResult:
    if not isinstance(older_than, timedelta) or older_than < timedelta(0) or keep_last < 1:
        raise InputError("`older_than` must be a timedelta of zero or more, and `keep_last` at least 1.")
    head = head_to_delete_from(access, older_than, force)
    retention = access.format.retention(head)
    if not force:
        older_than, keep_last = max(older_than, retention.age), max(keep_last, retention.versions)
    cutoff = datetime.now(UTC) - older_than
    marked = floor_of(access, head.table_id)
    commits = [each for each in access.format.commits(head) if marked is None or each.order >= marked.order]
    # A version is old once it was superseded before the cutoff, however long ago it was written.
    current_then = next((i for i, each in enumerate(commits) if each.timestamp <= cutoff), len(commits))
    wanted = commits[max(current_then, keep_last - 1) :]

    floor, held_by = _floor(access, head, wanted)
    if floor is not None and not dry_run:
        claim, claimed = uuid.uuid4().hex, floor
        publish_floor(access, claim, claimed, drift_of(access, claimed))
        floor, late = _floor(access, head, [each for each in wanted if each.order <= claimed.order])
        held_by = sorted({*held_by, *late})
        if floor is not None:
            publish_floor(access, str(floor.order), floor, drift_of(access, floor))
        withdraw_floor(access, claim)
    if floor is None:
        return ExpiryResult(commits[-1].version if commits else head.version, 0, [], held_by)

    # Both read the table again, after the holds: a restore that has finished holds nothing.
    doomed = [
        *access.format.expire(floor, force=force, dry_run=dry_run),
        *access.store.purge(_superseded_state(access, floor, access.head(), cutoff), dry_run=dry_run),
    ]
    if not dry_run:
        drop_floors_below(access, floor)
    return ExpiryResult(floor.version, sum(each.order < floor.order for each in commits), doomed, held_by)


def head_to_delete_from(access: Access, older_than: timedelta, force: bool) -> TableState:
    if older_than < MINIMUM_AGE and not force:
        raise InputError(
            f"older_than={older_than} could delete files under a running reader or writer. "
            "Give an hour or more, or pass force=True."
        )
    head = access.head()
    access.format.layout(head, head.definition, keeps_files=True)  # Refuses a table that we cannot write.
    return head


def _floor(access: Access, head: TableState, wanted: Sequence[Commit]) -> tuple[TableState | None, list[str]]:
    """The oldest version to keep: the newest of `wanted` that no hold is behind."""
    if not wanted:
        return None, []
    holds = [hold for hold in active_holds(access, head.table_id) if hold.order < wanted[0].order]
    held_by = sorted({hold.holder for hold in holds})
    floor = next((each for each in wanted if all(each.order <= hold.order for hold in holds)), None)
    try:
        return (access.format.state(floor.version) if floor else None), held_by
    except VersionNotFoundError:
        return None, held_by  # Another engine has already dropped the history up to there.


def _superseded_state(access: Access, floor: TableState, head: TableState, cutoff: datetime) -> list[str]:
    named = [access.format.state(version) for version in access.format.named_versions().values()]
    needed = {path for state in [floor, *named] for path in state_paths(state.records)}
    for each in access.format.commits(head):
        needed |= state_paths(each.records)
        if each.order <= floor.order:
            # A writer whose file is older than this commit has lost to it, and will write another.
            cutoff = min(cutoff, each.timestamp)
            break
    old = (
        f"{STATE_FOLDER}/{entry.name}" for entry in access.store.list(STATE_FOLDER) if entry.modified < cutoff
    )
    return [path for path in old if path not in needed]
