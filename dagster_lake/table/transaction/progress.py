"""Commit rows together with a record of progress, such as a cursor, unless another run has done so."""

from dagster_lake.model.errors import ConflictError
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.transaction.attempt import Write, WriteResult
from dagster_lake.table.transaction.commit import CommitOptions, commit


class ProgressMovedError(ConflictError):
    """Raised in an attempt that finds other progress in the table than its run started from."""

    def __init__(self, *, covers_ours: bool) -> None:
        super().__init__("another run refreshed it meanwhile, so this one committed nothing. Run it again.")
        self.covers_ours = covers_ours


def commit_with_progress(handle: TableHandle, write: Write, options: CommitOptions) -> WriteResult | None:
    """None if another run has already done all that this write would."""
    try:
        return commit(handle, write, options)
    except ProgressMovedError as error:
        if not error.covers_ours:
            raise
        return None
