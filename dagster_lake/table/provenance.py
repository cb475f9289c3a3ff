"""What history says about a table's rows. Our own commits sum up what came before, so the walks are short."""

from dagster_lake.model.commit import Drift, Operation
from dagster_lake.model.format import TableFormat, TableState

_SEVERITY: list[Drift] = ["none", "edited", "unknown", "replaced"]


def rows_as_of(format: TableFormat, state: TableState) -> int:
    """The last version, up to `state`, that added or removed rows."""
    version = state.version
    for commit in format.commits(state):
        version = commit.version
        if commit.changes_rows:
            break
        if commit.note and commit.note.rows_as_of is not None:
            return commit.note.rows_as_of
    return version


def drift_of(format: TableFormat, state: TableState) -> Drift:
    """What other writes have done to the rows since the cursors last moved."""
    drift: Drift = "none"
    if not state.records:
        return drift
    for commit in format.commits(state):
        if commit.note:
            return worse(drift, commit.note.drift)
        if commit.changes_rows:
            drift = worse(drift, drift_from(commit.operation))
    return worse(drift, "unknown")


def drift_from(operation: Operation) -> Drift:
    return "replaced" if operation in (Operation.OVERWRITE, Operation.RESTORE) else "edited"


def worse(one: Drift, other: Drift) -> Drift:
    return max(one, other, key=_SEVERITY.index)
