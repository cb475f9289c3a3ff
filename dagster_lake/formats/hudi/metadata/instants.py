"""Instants: the actions on a table's timeline, and their times."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from dagster_lake.formats.hudi.metadata.config import damaged

Json = dict[str, Any]

COMMIT, DELTA_COMMIT, REPLACE_COMMIT = "commit", "deltacommit", "replacecommit"
COMPACTION, CLUSTERING, LOG_COMPACTION = "compaction", "clustering", "logcompaction"
CLEAN, ROLLBACK, SAVEPOINT = "clean", "rollback", "savepoint"
WRITES = (COMMIT, DELTA_COMMIT, REPLACE_COMMIT)
COMPLETES_AS = {COMPACTION: COMMIT, CLUSTERING: REPLACE_COMMIT, LOG_COMPACTION: DELTA_COMMIT}

INSTANT_FILE = re.compile(r"(\d{14,17})(?:_(\d+))?(?:\.(?!inflight)([a-z]+))?(?:\.(requested|inflight))?")


@dataclass(frozen=True)
class Instant:
    time: str
    """When it was requested. For a write this is the version."""
    action: str
    state: str
    completion: str
    """Empty until it completes."""
    metadata: Callable[[], Json] = field(compare=False)
    """The outcome, or until there is one, the plan."""
    files: tuple[str, ...] = field(default=(), compare=False)
    """Those in the active timeline, requested first."""

    @property
    def version(self) -> int:
        return int(self.time)

    @property
    def order(self) -> int:
        return int(self.completion.ljust(17, "0"))


def pending_name(time: str, action: str, state: str) -> str:
    return f"{time}.inflight" if (action, state) == (COMMIT, "inflight") else f"{time}.{action}.{state}"


def completed_name(time: str, completion: str, action: str) -> str:
    return f"{time}_{completion}.{COMPLETES_AS.get(action, action)}"


def moment_of(time: str, zone: tzinfo | None) -> datetime:
    """With no zone, the time is this machine's local one, as Hudi takes it."""
    try:
        moment = datetime.strptime(time.ljust(17, "0"), "%Y%m%d%H%M%S%f")
    except ValueError as error:
        raise damaged(f"the instant {time}", "it is no time") from error
    return moment.replace(tzinfo=zone).astimezone(UTC)


def time_of(moment: datetime, zone: tzinfo | None) -> str:
    return moment.astimezone(zone).strftime("%Y%m%d%H%M%S%f")[:17]


def time_after(latest: str, zone: tzinfo | None) -> str:
    """Now, unless clocks differ so that now is not later."""
    now = time_of(datetime.now(UTC), zone)
    return now if now > latest else time_of(moment_of(latest, UTC) + timedelta(milliseconds=1), UTC)
