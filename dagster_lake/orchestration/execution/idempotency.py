"""Tell a retry of a write from a new write."""

from itertools import pairwise

import dagster as dg

from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.execution.step_state import state_of
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.transaction.idempotency import WriteIdentity

_AUTOMATIC_RETRY = "dagster/retry_number"
_FROM_FAILURE = "dagster/is_resume_retry"


def write_identity(
    step: Step, key: dg.AssetKey, scope: Scope | None, *, is_repeatable: bool
) -> tuple[WriteIdentity, bool]:
    """The identity of the step's write, and whether an earlier attempt may have made it.

    `is_repeatable` says that a second write could not double any row.
    """
    runs = step.runs()
    origin, started = runs[0]
    is_asked_anew = False
    for (run, _), (parent, created) in pairwise(runs):
        is_automatic = int(run.tags.get(_AUTOMATIC_RETRY, 0)) > int(parent.tags.get(_AUTOMATIC_RETRY, 0))
        is_asked_anew |= not is_automatic and run.tags.get(_FROM_FAILURE) != "true"
        events = _step_events(step, parent)
        if is_asked_anew and dg.DagsterEventType.STEP_SUCCESS in events:
            break
        if events or not is_asked_anew:
            origin, started, is_asked_anew = parent, created, False
    # If the upstream has written again since the first attempt, such a step has new work to do.
    sources = state_of(step).sources.values() if is_repeatable else ()
    pins = sorted(f"{each.name}={each.state.version}" for each in sources if each.pinned_by == "upstream")
    is_retry = step.context.retry_number > 0 or origin.run_id != step.context.run_id
    return WriteIdentity(
        "/".join([origin.run_id, *key.path, *pins]), started, scope.keys[0] if scope else None
    ), is_retry


def _step_events(step: Step, run: dg.DagsterRun) -> set[dg.DagsterEventType]:
    wanted = {dg.DagsterEventType.STEP_START, dg.DagsterEventType.STEP_SUCCESS}
    records = step.context.instance.get_records_for_run(run.run_id, of_type=wanted).records
    return {record.event_type for record in records if record.event_log_entry.step_key == step.key}
