"""All the definitions that keep tables fast and small."""

from collections.abc import Iterable
from typing import Any

import dagster as dg

from dagster_lake.orchestration.maintenance.assets import upkeep_assets
from dagster_lake.orchestration.maintenance.health_checks import health_checks_of
from dagster_lake.orchestration.maintenance.policy import Policies, kept_tables
from dagster_lake.orchestration.maintenance.restore_job import restore_job
from dagster_lake.orchestration.maintenance.sensor import upkeep_sensor
from dagster_lake.orchestration.resources.resource import AssetName


def build_maintenance_defs(
    assets: Iterable[AssetName],
    cron_schedule: str | None = None,
    *,
    when_needed: bool = False,
    policies: Policies = (),
    health_checks: bool = True,
    name: str = "lake_maintenance",
    resource_key: str = "lake",
    execution_timezone: str | None = None,
    **policy: Any,
) -> dg.Definitions:
    """For each table, the assets `<table>_compaction` and `<table>_expiry`, and checks of its health.

    The job `<name>` runs them all, and the job `<name>_restore` restores a table.

    Args:
        assets: The tables, by their definitions or their keys.
        cron_schedule: When to run the job. The schedule starts switched on. None makes no schedule.
        when_needed: Add a sensor that runs a table's upkeep once it passes one of the `max_` settings.
        policies: Settings for some of the tables, by asset or by selection. A later entry wins.
        name: The name of the job and of the assets' group. Each call needs its own.
        resource_key: The key under which the definitions hold the `LakeResource`.
        policy: Settings for all tables. For `Table.compact`: `target_size`, `zorder_by`, `purge`,
            `max_bytes` and `on_spark`. For expiry: `older_than`, `keep_last`, `force`, `orphans_older_than`.
            For the sensor and the checks: `max_small_files`, `max_dead_share`, `max_old_versions`, `max_lag`.

    Example::

        upkeep = build_maintenance_defs(
            [orders, revenue], cron_schedule="0 3 * * *", policies={orders: {"purge": True}}
        )
    """
    tables = kept_tables(assets, policy, policies, resource_key)
    upkeep = [asset for kept in tables for asset in upkeep_assets(kept, name)]
    checks = [health_checks_of(kept) for kept in tables] if health_checks else []
    job = dg.define_asset_job(
        name,
        selection=dg.AssetSelection.assets(*upkeep) | dg.AssetSelection.checks(*checks),
        description="Compacts tables and expires their old versions.",
    )
    timing: dict[str, Any] = {"cron_schedule": cron_schedule, "execution_timezone": execution_timezone}
    running = dg.DefaultScheduleStatus.RUNNING
    return dg.Definitions(
        assets=upkeep,
        asset_checks=checks,
        jobs=[job, restore_job(tables, f"{name}_restore", resource_key)],
        schedules=[dg.ScheduleDefinition(job=job, default_status=running, **timing)] if cron_schedule else [],
        sensors=[upkeep_sensor(tables, job, resource_key)] if when_needed else [],
    )
