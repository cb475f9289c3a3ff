"""Compaction and expiry as assets, with a job and a schedule."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import dagster as dg

from dagster_lake.model.errors import InputError, TableNotFoundError
from dagster_lake.orchestration.progress import reporting_progress
from dagster_lake.orchestration.reporting import VERSION, count
from dagster_lake.orchestration.resource import AssetName, key_of
from dagster_lake.orchestration.step import Step
from dagster_lake.table.expiry import MINIMUM_AGE
from dagster_lake.table.staging import TARGET_FILE_SIZE
from dagster_lake.table.table import Table

UPKEEP = "lake/upkeep"
"""The tag of upkeep assets."""


def build_maintenance_defs(
    assets: Iterable[AssetName],
    cron_schedule: str | None = None,
    *,
    target_size: int = TARGET_FILE_SIZE,
    older_than: timedelta = timedelta(days=7),
    keep_last: int = 1,
    name: str = "lake_maintenance",
    resource_key: str = "lake",
    execution_timezone: str | None = None,
) -> dg.Definitions:
    """For each table, the assets `<table>_compaction` and `<table>_expiry`, and a job that runs them all.

    Args:
        assets: The tables, by their definitions or their keys.
        cron_schedule: When to run the job. The schedule starts switched on. None makes no schedule.
        target_size: As for `Table.compact`.
        older_than: As for `Table.expire`.
        keep_last: As for `Table.expire`.
        name: The name of the job and of the assets' group. Each call needs its own.
        resource_key: The key under which the definitions hold the `LakeResource`.

    Example::

        dg.Definitions.merge(defs, build_maintenance_defs([orders, revenue], cron_schedule="0 3 * * *"))
    """
    if older_than < MINIMUM_AGE or keep_last < 1 or target_size < 1:
        raise InputError(
            "Upkeep needs `older_than` of an hour or more, and `keep_last` and `target_size` above 0."
        )

    def compact(table: Table) -> dict[str, Any]:
        result = table.compact(target_size)
        counts = ("files_removed", "files_added", "bytes_removed", "bytes_added")
        return {
            VERSION: str(result.version),
            **{f"lake/{each}": count(getattr(result, each)) for each in counts},
        }

    def expire(table: Table) -> dict[str, Any]:
        result = table.expire(older_than, keep_last)
        return {
            "lake/oldest_version": str(result.oldest_version),
            "lake/versions_expired": result.versions_expired,
            "lake/files_deleted": len(result.files_deleted),
            "lake/held_by": ", ".join(result.held_by) or "nobody",
        }

    upkeep = []
    for asset in assets:
        for table in _specs(asset):
            summary = f"Packs the small and partly dead files of `{table.key.to_user_string()}`."
            compaction = _upkeep_asset(table, "compaction", summary, compact, [], name, resource_key)
            summary = f"Deletes the old versions of `{table.key.to_user_string()}` that nothing holds."
            upkeep += [
                compaction,
                _upkeep_asset(table, "expiry", summary, expire, [compaction], name, resource_key),
            ]
    job = dg.define_asset_job(
        name, selection=upkeep, description="Compacts tables and expires their old versions."
    )
    schedules = (
        [
            dg.ScheduleDefinition(
                job=job,
                cron_schedule=cron_schedule,
                execution_timezone=execution_timezone,
                default_status=dg.DefaultScheduleStatus.RUNNING,
            )
        ]
        if cron_schedule
        else []
    )
    return dg.Definitions(assets=upkeep, jobs=[job], schedules=schedules)


def _specs(asset: AssetName) -> Iterable[dg.AssetSpec]:
    if isinstance(asset, dg.AssetsDefinition):
        return asset.specs
    return [asset if isinstance(asset, dg.AssetSpec) else dg.AssetSpec(key_of(asset))]


def _upkeep_asset(
    table: dg.AssetSpec,
    suffix: str,
    description: str,
    work: Callable[[Table], dict[str, Any]],
    after: list[dg.AssetsDefinition],
    group: str,
    resource_key: str,
) -> dg.AssetsDefinition:
    @dg.asset(
        key=[*table.key.path[:-1], f"{table.key.path[-1]}_{suffix}"],
        deps=[table.key, *after],
        description=description,
        group_name=group,
        kinds=table.kinds,
        tags={UPKEEP: ""},
        required_resource_keys={resource_key},
    )
    def upkeep(context: dg.AssetExecutionContext) -> dg.MaterializeResult:  # type: ignore[type-arg]
        try:
            opened = getattr(context.resources, resource_key).table(table if table.metadata else table.key)
        except TableNotFoundError as error:
            context.log.warning(str(error))
            return dg.MaterializeResult(metadata={"lake/skipped": "There is no table yet."})
        with reporting_progress(Step(context.op_execution_context), f"The {suffix}", opened._access):
            return dg.MaterializeResult(metadata=work(opened))

    return upkeep
