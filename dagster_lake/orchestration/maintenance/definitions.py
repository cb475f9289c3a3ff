"""All the definitions that keep tables fast and small."""

from collections.abc import Iterable
from typing import Annotated, Any, Unpack

import dagster as dg
from typing_extensions import TypedDict

from dagster_lake.model.keyword_options import Default, options_of, showing_options
from dagster_lake.orchestration.config.dagster_arguments import AssetName
from dagster_lake.orchestration.maintenance.assets import maintenance_assets
from dagster_lake.orchestration.maintenance.health_checks import health_checks_of
from dagster_lake.orchestration.maintenance.policy import Policies, Policy
from dagster_lake.orchestration.maintenance.restore_job import restore_job
from dagster_lake.orchestration.maintenance.rollback_job import rollback_job
from dagster_lake.orchestration.maintenance.sensor import maintenance_sensor
from dagster_lake.orchestration.maintenance.tables import maintained_tables


class JobOptions(TypedDict, total=False):
    execution_timezone: str | None
    """The time zone of `cron_schedule`."""
    when_needed: Annotated[bool, Default(False)]
    """Whether to add a sensor that maintains a table once it passes one of the `max_` settings."""
    health_checks: Annotated[bool, Default(True)]
    """Whether to add asset checks that warn of small files, deleted rows and lagging consumers."""
    name: Annotated[str, Default("lake_maintenance")]
    """The name of the job and of the assets' group. Each set of definitions needs its own."""
    resource_key: Annotated[str, Default("lake")]
    """The key under which the definitions hold the `LakeResource`."""


class MaintenanceOptions(JobOptions, Policy):
    pass


@showing_options
def build_maintenance_defs(
    assets: Iterable[AssetName],
    cron_schedule: str | None = None,
    *,
    policies: Policies = (),
    **options: Unpack[MaintenanceOptions],
) -> dg.Definitions:
    """Define the assets `<table>_compaction` and `<table>_expiry` for each table, and checks of its health.

    The job `<name>` runs them all. `<name>_restore` restores a table, and `<name>_rollback` several together.

    Args:
        assets: The tables, by their definitions or their keys.
        cron_schedule: When to run the job. The schedule starts switched on. None makes no schedule.
        policies: Other settings for some of the tables, by asset or by selection. A later entry wins.

    Example::

        maintenance = build_maintenance_defs(
            ["orders", "revenue"], cron_schedule="0 3 * * *", policies={"orders": {"purge": True}}
        )
    """
    own: dict[str, Any] = {
        name: options.get(name, each.default) for name, each in options_of(JobOptions).items()
    }
    name, resource_key = own["name"], own["resource_key"]
    policy = {setting: value for setting, value in options.items() if setting not in own}
    tables = maintained_tables(assets, policy, policies, resource_key)
    maintenance = [asset for maintained in tables for asset in maintenance_assets(maintained, name)]
    checks = [health_checks_of(maintained) for maintained in tables] if own["health_checks"] else []
    job = dg.define_asset_job(
        name,
        selection=dg.AssetSelection.assets(*maintenance) | dg.AssetSelection.checks(*checks),
        description="Compacts tables and expires their old versions.",
    )
    timing: dict[str, Any] = {"cron_schedule": cron_schedule, "execution_timezone": own["execution_timezone"]}
    running = dg.DefaultScheduleStatus.RUNNING
    return dg.Definitions(
        assets=maintenance,
        asset_checks=checks,
        jobs=[
            job,
            restore_job(tables, f"{name}_restore", resource_key),
            rollback_job(tables, f"{name}_rollback", resource_key),
        ],
        schedules=[dg.ScheduleDefinition(job=job, default_status=running, **timing)] if cron_schedule else [],
        sensors=[maintenance_sensor(tables, job, resource_key)] if own["when_needed"] else [],
    )
