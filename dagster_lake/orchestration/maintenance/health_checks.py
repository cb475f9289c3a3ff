"""Asset checks that warn when a table needs maintenance, or one of its consumers needs a run."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import dagster as dg

from dagster_lake.model.errors import error_context
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.maintenance.policy import Policy
from dagster_lake.orchestration.maintenance.tables import EXPIRY, MaintainedTable
from dagster_lake.table.maintenance import health
from dagster_lake.table.maintenance.expire import lapse_warning
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import active_holds
from dagster_lake.table.transaction.commit import current_write_context

_SMALL, _DEAD, _LAG, _LAPSE = "lake_small_files", "lake_dead_rows", "lake_consumer_lag", "lake_holds"


def health_checks_of(maintained: MaintainedTable) -> dg.AssetChecksDefinition:
    policy, key = maintained.policy, maintained.spec.key
    rules = {
        _SMALL: f"At most {policy['max_small_files']:,} small files wait to be packed.",
        _DEAD: f"At most {policy['max_dead_share']:.0%} of the stored rows are dead.",
        _LAG: f"No consumer has left a change waiting for longer than {policy['max_lag']}.",
        _LAPSE: "No consumer's hold is about to lapse.",
    }

    @dg.multi_asset_check(
        name=f"{key.to_python_identifier()}_health",
        specs=[
            dg.AssetCheckSpec(name, asset=key, description=rule, additional_deps=[maintained.key(EXPIRY)])
            for name, rule in rules.items()
        ],
        required_resource_keys={maintained.resource_key},
        can_subset=True,
    )
    def checks(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        findings: dict[str, _Finding] = dict.fromkeys(rules, (True, "There is no table yet.", {}))
        if table := maintained.find_if_any(
            context.resources, Step(context.op_execution_context).known_assets
        ):
            with error_context(table.handle.name):
                findings = _findings(table.handle, policy)
        for check in sorted(context.selected_asset_check_keys):
            passed, description, metadata = findings[check.name]
            yield dg.AssetCheckResult(
                asset_key=key,
                check_name=check.name,
                passed=passed,
                severity=dg.AssetCheckSeverity.WARN,
                description=description,
                metadata=metadata,
            )

    return checks


_Finding = tuple[bool, str, dict[str, Any]]


def _findings(handle: TableHandle, policy: Policy) -> dict[str, _Finding]:
    head = handle.recent_head()
    small = health.small_files(
        head, policy["target_size"] or current_write_context(handle, head).tuning.target_size
    )
    dead = health.dead_share(head)
    holds = health.consumer_holds(active_holds(handle, head.table_id))
    lags = health.lags(handle, head, holds)
    late = [
        f"{lag.holder} is {lag.commits:,} commits and {lag.age / timedelta(hours=1):,.1f} hours behind."
        for lag in lags
        if lag.age > policy["max_lag"]
    ]
    lapsing = [lapse_warning(hold) for hold in holds if hold.is_lapsing]
    return {
        _SMALL: (
            small <= policy["max_small_files"],
            f"{small:,} small files could be packed.",
            {"lake/small_files": small},
        ),
        _DEAD: (
            dead <= policy["max_dead_share"],
            f"{dead:.1%} of the stored rows are dead.",
            {"lake/dead_share": dead},
        ),
        _LAG: (
            not late,
            f"{len(late):,} of {len(holds):,} consumers lag.",
            {
                "lake/commits_behind": max((lag.commits for lag in lags), default=0),
                "lake/hours_behind": max((lag.age / timedelta(hours=1) for lag in lags), default=0.0),
                "lake/lagging": " ".join(late) or "nobody",
            },
        ),
        _LAPSE: (
            not lapsing,
            f"{len(lapsing):,} of {len(holds):,} holds are about to lapse.",
            {"lake/lapsing": " ".join(lapsing) or "none"},
        ),
    }
