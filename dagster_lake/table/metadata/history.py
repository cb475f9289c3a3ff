"""What history says about a table's rows. Our own commits sum up what came before, so walks are short."""

from dagster_lake.model.commit import Drift, Operation
from dagster_lake.model.format import TableState
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.metadata.holds import floor_of

_SEVERITY: list[Drift] = ["none", "edited", "unknown", "replaced"]


def rows_as_of(access: Access, state: TableState) -> int:
    """The last version, up to `state`, that added or removed rows."""
    version = state.version
    for commit in access.format.commits(state):
        version = commit.version
        if commit.changes_rows:
            break
        if commit.note and commit.note.rows_as_of is not None:
            return commit.note.rows_as_of
    return version


def drift_of(access: Access, state: TableState) -> Drift:
    """What other writes have done to the rows since the cursors last moved."""
    drift: Drift = "none"
    if not state.records:
        return drift
    oldest = state.order
    for commit in access.format.commits(state):
        if commit.note:
            return worse(drift, commit.note.drift)
        if commit.changes_rows:
            drift = worse(drift, drift_from(commit.operation))
        oldest = commit.order
    floor = floor_of(access, state.table_id)
    return worse(drift, floor.drift if floor and oldest <= floor.order <= state.order else "unknown")


def drift_from(operation: Operation) -> Drift:
    return "replaced" if operation in (Operation.OVERWRITE, Operation.RESTORE) else "edited"


def worse(one: Drift, other: Drift) -> Drift:
    return max(one, other, key=_SEVERITY.index)
