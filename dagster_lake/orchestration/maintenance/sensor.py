"""Start maintenance for the tables that need it, and for no others."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import dagster as dg

from dagster_lake.model.errors import LakeError, error_context
from dagster_lake.orchestration.compat.known_assets import KnownAssets
from dagster_lake.orchestration.compat.step import UNFINISHED
from dagster_lake.orchestration.maintenance.policy import Policy, compaction_rule
from dagster_lake.orchestration.maintenance.tables import COMPACTION, EXPIRY, MaintainedTable
from dagster_lake.table.maintenance import health
from dagster_lake.table.maintenance.compaction_plan import CompactionPlan
from dagster_lake.table.maintenance.expire import ExpiryPlan
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.transaction.commit import current_write_context

_INTERVAL_SECONDS = 300
_OVERDUE = timedelta(days=1)
"""A quiet table never gathers many old versions, and must not keep its few for ever."""


def maintenance_sensor(tables: Sequence[MaintainedTable], job: Any, resource_key: str) -> dg.SensorDefinition:
    @dg.sensor(
        name=f"{job.name}_sensor",
        job=job,
        minimum_interval_seconds=_INTERVAL_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys={resource_key},
        description="Starts maintenance for a table with many small files, dead rows or old versions.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        if context.instance.get_runs(dg.RunsFilter(job_name=job.name, statuses=UNFINISHED), limit=1):
            return dg.SensorResult(skip_reason="Maintenance is running.")
        requests, failures = [], []
        for maintained in tables:
            try:
                requests += _requests(maintained, context)
            except LakeError as error:  # One table in trouble must not stop the maintenance of the others.
                context.log.error(str(error))
                failures.append(error)
        if failures and not requests:
            raise failures[0]
        return dg.SensorResult(requests, None if requests else "No table needs maintenance.")

    return sensor


def _requests(maintained: MaintainedTable, context: dg.SensorEvaluationContext) -> list[dg.RunRequest]:
    known = KnownAssets.of_sensor(context)
    if (table := maintained.find_if_any(context.resources, known)) is None:
        return []
    tables = {"": (table.handle, maintained.policy)}
    if quarantine := maintained.quarantine(table, context.resources, known, context.log):
        tables[" in quarantine"] = quarantine
    reasons, states, compacts = [], [maintained.name], False
    for where, (handle, policy) in tables.items():
        with error_context(handle.name):
            expiry = ExpiryPlan(
                handle, handle.recent_head(), policy["older_than"], policy["keep_last"], policy["force"]
            )
            needs = _why_compact(handle, expiry, policy), _why_expire(expiry, policy)
        reasons += [reason + where for reason in needs if reason]
        states.append(f"{expiry.head.table_id} {expiry.head.version} {len(expiry.expired)}")
        compacts |= needs[0] is not None
    if not reasons:
        return []
    return [
        dg.RunRequest(
            # A run that cannot help is not asked for again until something has changed.
            run_key=" ".join(states),
            asset_selection=[
                maintained.key(step) for step in ([COMPACTION, EXPIRY] if compacts else [EXPIRY])
            ],
            tags={"lake/upkeep_reason": ", ".join(reasons)},
        )
    ]


def _why_compact(handle: TableHandle, expiry: ExpiryPlan, policy: Policy) -> str | None:
    head = expiry.head
    plan = CompactionPlan(head, current_write_context(handle, head), compaction_rule(policy))
    if not plan.groups:
        return None
    if (small := health.small_files(head, plan.target_size)) > policy["max_small_files"]:
        return f"{small} small files"
    return f"{dead:.0%} dead rows" if (dead := health.dead_share(head)) > policy["max_dead_share"] else None


def _why_expire(expiry: ExpiryPlan, policy: Policy) -> str | None:
    if not (old := len(expiry.expired)):
        return None
    is_overdue = expiry.commits[-2].timestamp() < expiry.cutoff - _OVERDUE
    return f"{old} old versions" if old > policy["max_old_versions"] or is_overdue else None
