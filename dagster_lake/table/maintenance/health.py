"""How a table is doing, from its metadata alone."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile

from dagster_lake.model.format import TableState
from dagster_lake.table.maintenance.compaction_plan import SMALL_SHARE
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import Hold


@dataclass(frozen=True)
class Lag:
    holder: str
    commits: int
    """Those that changed rows and are not consumed."""
    age: timedelta
    """Of the oldest of them."""


def small_files(state: TableState, target_size: int) -> int:
    """How many could be packed together. A partition's only small file cannot."""
    small = state.slices(state.slice_index()["size"] < target_size * SMALL_SHARE)
    return sum(count for count in Counter(each.partition for each in small).values() if count > 1)


def dead_share(state: TableState) -> float:
    dead = int(state.slice_index()["dead_rows"].sum())
    return dead / (dead + state.row_count()) if dead else 0.0


def consumer_holds(holds: list[Hold]) -> list[Hold]:
    """The newest of each holder. A pin stays behind on purpose, and never lapses."""
    ordered = sorted(holds, key=lambda hold: hold.order)
    return list({hold.holder: hold for hold in ordered if hold.lapses_at}.values())


def lags(handle: TableHandle, head: TableState, holds: list[Hold]) -> list[Lag]:
    oldest = min((hold.order for hold in holds), default=head.order)
    later = (
        takewhile(lambda each: each.order > oldest, handle.format.commits(head))
        if oldest < head.order
        else ()
    )
    changes = [each for each in later if each.changes_rows]
    return [
        Lag(hold.holder, len(waiting), datetime.now(UTC) - waiting[-1].timestamp)
        for hold in holds
        if (waiting := [each for each in changes if each.order > hold.order])
    ]
