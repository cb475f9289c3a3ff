"""Find the commit of an earlier attempt at a write, so that a retry does not write twice."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from dagster_lake.model.commit import Commit
from dagster_lake.model.digest import digest
from dagster_lake.model.format import TableState
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import record_name


@dataclass(frozen=True)
class WriteIdentity:
    id: str
    """Shared by every attempt at one write, in whichever process."""
    first_tried: datetime
    partition: str | None = None
    """The first that it writes."""

    @property
    def record(self) -> str:
        """Names the last write, for when its commit has expired from history."""
        return record_name("write", self.partition)


@dataclass(frozen=True)
class EarlierAttempt:
    """What a table's history tells of the other attempts at a write."""

    commit: Commit | None
    has_committed: bool
    """Also true if only the table's records tell of it, because the commit has expired."""
    is_ruled_out: bool = False
    """Whether the history reaches back far enough to show that none has committed."""


def find_earlier_attempt(
    handle: TableHandle, state: TableState, identity: WriteIdentity, clock_skew: timedelta
) -> EarlierAttempt:
    """`clock_skew` is how long before the first attempt a commit may seem to be, and still be searched."""
    is_last_write, oldest = state.records.get(identity.record) == digest(identity.id), None
    for oldest in handle.format.commits(state):
        if oldest.info and oldest.info.write_id == identity.id:
            return EarlierAttempt(oldest, has_committed=True)
        if not is_last_write and oldest.timestamp < identity.first_tried - clock_skew:
            break
    reaches_back = oldest is not None and (oldest.is_first or oldest.timestamp < identity.first_tried)
    return EarlierAttempt(None, is_last_write, is_ruled_out=reaches_back and not is_last_write)
