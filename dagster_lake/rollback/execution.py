"""Carry out a rollback, one ordinary commit for each table."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from dagster_lake.model.commit import ROLLBACK
from dagster_lake.model.errors import ConflictError, error_context
from dagster_lake.model.format import NO_VERSION
from dagster_lake.rollback.plan import Plan, Request, Restoration, log_after
from dagster_lake.rollback.point import Member, undone_cursors
from dagster_lake.table.maintenance.restore import Restore
from dagster_lake.table.metadata.holds import DEFAULT_HOLD_AGE, hold_if_writable, holding
from dagster_lake.table.state.kinds import FILE_LOG
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.commit import CommitOptions, commit
from dagster_lake.table.write.quarantine import Quarantine, has_outbox


@dataclass(frozen=True)
class TableRollback:
    table: str
    version: int
    """Its newest."""
    restored_version: int | None
    """None if it did not exist then, and is emptied."""
    is_changed: bool
    """False if it was as wanted already."""
    commits_undone: int
    rows_before: int
    rows_after: int
    excluded_files: Sequence[str]


@dataclass(frozen=True)
class RollbackResult:
    """What was done, or with `dry_run` what would be."""

    tables: Sequence[TableRollback]
    left_out: Sequence[str]
    """Consumers that have had rows which are undone, and that do not go back."""
    warnings: Sequence[str]
    run_id: str | None
    """Of its commits. A rollback to before that run undoes this one."""


def roll_back(
    members: Sequence[Member], request: Request, run_id: str | None, *, dry_run: bool
) -> RollbackResult:
    plan = Plan(members, request)
    if dry_run:
        return _result(plan, [each.course.head.version for each in plan.steps], None)
    if waiting := [each for each in plan.courses.values() if has_outbox(each.handle)]:
        # Those rows would otherwise arrive after the rollback.
        for course in waiting:
            Quarantine(course.handle, course.member.quarantine()).deliver()
        plan = Plan(members, request)
    run_id, due = run_id or str(uuid.uuid4()), [each for each in plan.steps if each.is_due]
    with ExitStack() as holds:
        for step in due:
            _hold(step, holds)
        versions = [_commit(each, run_id) if each.is_due else each.course.head.version for each in plan.steps]
    for step in plan.steps:
        _check_nothing_came_back(plan, step)
    return _result(plan, versions, run_id)


def _hold(step: Restoration, holds: ExitStack) -> None:
    course = step.course
    with error_context(course.handle.name):
        kept = course.head if course.wanted.version == NO_VERSION else course.wanted
        holds.enter_context(holding(course.handle, "rollback", kept))
    for source, state, holders in step.holds:
        with error_context(source.name):
            hold_if_writable(source, holders, state, DEFAULT_HOLD_AGE, is_lasting=True)


def _commit(step: Restoration, run_id: str) -> int:
    def file_log(attempt: Attempt) -> dict[str, int]:
        attempt.state.put(log_after(step.course, step.excluded), FILE_LOG.record)
        return {FILE_LOG.record: attempt.state.files[FILE_LOG.record]}

    handle = replace(step.course.handle, run_id=run_id)
    options = CommitOptions(refresh=ROLLBACK, late_records=[file_log] if step.excluded.height else [])
    with error_context(handle.name):
        return commit(handle, Restore(handle, step.course.wanted), options).version


def _check_nothing_came_back(plan: Plan, step: Restoration) -> None:
    changed = {each.course.head.table_id: each.course for each in plan.steps if each.is_due}
    with error_context((handle := step.course.handle).name):
        if step.is_due and undone_cursors(changed, handle.head()):
            raise ConflictError(
                "a run gave it the undone changes again during the rollback. Stop the runs, and repeat it."
            )


def _result(plan: Plan, versions: Sequence[int], run_id: str | None) -> RollbackResult:
    tables = [
        TableRollback(
            course.member.name,
            version,
            None if course.wanted.version == NO_VERSION else course.wanted.version,
            step.is_due,
            course.depth * step.is_due,
            course.head.row_count(),
            course.wanted.row_count(),
            step.excluded["path"].to_list(),
        )
        for step, version in zip(plan.steps, versions, strict=True)
        for course in [step.course]
    ]
    return RollbackResult(tables[::-1], plan.left_out(), plan.warnings, run_id)
