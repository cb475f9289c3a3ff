"""Tell a retry of a write from a new write."""

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

import dagster as dg

from dagster_lake.orchestration.step import Step

_AUTOMATIC_RETRY = "dagster/retry_number"


@dataclass(frozen=True)
class WriteIdentity:
    id: str
    """Shared by every attempt at one write: step retries, run retries and re-executions from failure."""
    first_tried: datetime | None
    """None if this is the first attempt."""


def write_identity(step: Step, key: dg.AssetKey, *, is_repeatable: bool) -> WriteIdentity:
    """`is_repeatable` says that a second write could not double any row."""
    runs = step.runs()
    origin, started = runs[0]
    for (run, _), (parent, created) in pairwise(runs):
        events = _step_events(step, parent)
        is_automatic = int(run.tags.get(_AUTOMATIC_RETRY, 0)) > int(parent.tags.get(_AUTOMATIC_RETRY, 0))
        if dg.DagsterEventType.STEP_SUCCESS in events and not is_automatic:
            break  # Someone asked for a step that succeeded to run again.
        if events or parent.parent_run_id is None:
            origin, started = parent, created
    is_retry = step.context.retry_number > 0 or origin.run_id != step.context.run_id
    # If the upstream has written again since the first attempt, such a step has new work to do.
    sources = step.inputs.sources.values() if is_repeatable else ()
    pins = sorted(f"{each.name}={each.state.version}" for each in sources if each.pinned_by == "upstream")
    return WriteIdentity("/".join([origin.run_id, *key.path, *pins]), started if is_retry else None)


def _step_events(step: Step, run: dg.DagsterRun) -> set[dg.DagsterEventType]:
    wanted = {dg.DagsterEventType.STEP_START, dg.DagsterEventType.STEP_SUCCESS}
    records = step.context.instance.get_records_for_run(run.run_id, of_type=wanted).records
    return {record.event_type for record in records if record.event_log_entry.step_key == step.key}
