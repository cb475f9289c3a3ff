"""Publish one attempt, and find out how it ended if storage does not say."""

import time
from itertools import takewhile

from dagster_lake.model.capabilities import SupportsRecovery
from dagster_lake.model.commit import Commit, CommitInfo, FileChanges
from dagster_lake.model.errors import CommitUnknownError, RefusedError, StorageError
from dagster_lake.model.format import TableState
from dagster_lake.storage.best_effort import after_commit
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import min_retained_version
from dagster_lake.table.transaction.attempt import Attempt

_PUBLISH_TRIES, _PUBLISH_PAUSE_SECONDS = 3, 0.2


def publish(handle: TableHandle, attempt: Attempt, changes: FileChanges, info: CommitInfo) -> int | None:
    """The version, or None if another commit came first."""
    failure: Exception | None = None
    for pause in range(_PUBLISH_TRIES):
        time.sleep(pause * _PUBLISH_PAUSE_SECONDS)
        has_lost, refusal = False, None
        try:
            if (
                version := handle.format.publish(
                    attempt.base, attempt.context, changes, info, attempt.workers
                )
            ) is not None:
                return version
            has_lost = True
        except StorageError as error:
            refusal = error if isinstance(error, RefusedError) and failure is None else None
            failure = error
        try:
            later = _commits_after(handle, attempt.base)
            may_be_expired = failure is not None and _is_expired(handle, attempt.base)
        except StorageError as error:
            failure = error
            continue
        for each in later:
            if each.info and each.info.id == info.id:
                with after_commit("its second step failed"):
                    recover(handle)
                return each.version
        if may_be_expired:
            break
        if refusal:
            raise refusal
        # After a failure, only another commit proves that the request still on its way cannot land.
        if later or (has_lost and failure is None):
            return None
    raise CommitUnknownError(
        f"storage failed while commit {info.id} was published, so it may or may not land ({failure}). "
        "Nothing was deleted. Look at `history()` before writing the same rows again."
    ) from failure


def recover(handle: TableHandle) -> None:
    if isinstance(handle.format, SupportsRecovery):
        handle.format.recover()


def _commits_after(handle: TableHandle, base: TableState | None) -> list[Commit]:
    head = handle.format.latest()
    commits = handle.format.commits(head) if head else ()
    return list(takewhile(lambda each: base is None or each.order > base.order, commits))


def _is_expired(handle: TableHandle, base: TableState | None) -> bool:
    """Then history may have forgotten the commit that came next."""
    return bool(
        base
        and (min_retained := min_retained_version(handle, base.table_id))
        and min_retained.order > base.order
    )
