"""What history says about a table's rows. Our own commits sum up what came before, so walks are short."""

from contextlib import suppress

from dagster_lake.model.commit import Commit, ExternalChanges, Operation
from dagster_lake.model.digest import digest
from dagster_lake.model.errors import VersionNotFoundError
from dagster_lake.model.format import NO_VERSION, TableState
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import min_retained_version

_SEVERITY: list[ExternalChanges] = ["none", "edited", "unknown", "replaced"]


def rows_as_of(handle: TableHandle, state: TableState) -> int:
    """The last version, up to `state`, that added or removed rows."""
    version = state.version
    for commit in handle.format.commits(state):
        version = commit.version
        if commit.changes_rows:
            break
        if commit.info and commit.info.rows_as_of is not None:
            return commit.info.rows_as_of
    return version


def origin_of_rows(handle: TableHandle, version: int) -> int:
    """As `rows_as_of`, but through restores. Versions that have the same origin have the same rows."""
    with suppress(VersionNotFoundError):
        while version != NO_VERSION:
            for commit in handle.format.commits(handle.format.state(version)):
                if (earlier := commit.went_back_to) is not None:
                    version = earlier
                    break
                version = commit.version
                if commit.changes_rows:
                    return version
            else:
                break
    return version


def undoing_commit(handle: TableHandle, head: TableState, version: int) -> Commit | None:
    """The restore by which that version is undone, as of `head`."""
    restore = None
    for commit in handle.format.commits(head):
        if restore and restore.went_back_to == commit.version:
            restore = None
        if commit.version == version:
            return restore
        if restore is None and commit.went_back_to is not None:
            restore = commit
    return None


def commit_identity(handle: TableHandle, state: TableState) -> int | None:
    """Differs between two commits that had one version. None if the version alone tells, or nothing does."""
    commit = next(handle.format.commits(state), None)
    return digest(commit.signature) if commit and commit.signature else None


def external_changes_of(handle: TableHandle, state: TableState) -> ExternalChanges:
    """What other writes have done to the rows since the cursors last moved."""
    external_changes: ExternalChanges = "none"
    if not state.records:
        return external_changes
    oldest = state.order
    for commit in handle.format.commits(state):
        if commit.info:
            return worse(external_changes, commit.info.external_changes)
        if commit.changes_rows:
            external_changes = worse(external_changes, external_changes_from(commit.operation))
        oldest = commit.order
    min_retained = min_retained_version(handle, state.table_id)
    return worse(
        external_changes,
        min_retained.external_changes
        if min_retained and oldest <= min_retained.order <= state.order
        else "unknown",
    )


def external_changes_from(operation: Operation) -> ExternalChanges:
    return "replaced" if operation in (Operation.OVERWRITE, Operation.RESTORE) else "edited"


def worse(one: ExternalChanges, other: ExternalChanges) -> ExternalChanges:
    return max(one, other, key=_SEVERITY.index)
