"""Compaction and expiry as assets."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import dagster as dg

from dagster_lake.model.errors import UnsupportedError, error_context
from dagster_lake.model.table_metadata import MIRROR_OF
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.execution.progress import reporting_progress
from dagster_lake.orchestration.execution.reporting import VERSION, count
from dagster_lake.orchestration.maintenance.policy import Policy, compaction_rule
from dagster_lake.orchestration.maintenance.tables import COMPACTION, EXPIRY, MaintainedTable
from dagster_lake.table.api.table import Table
from dagster_lake.table.maintenance.compaction import compact
from dagster_lake.table.maintenance.expire import lapse_warning
from dagster_lake.table.maintenance.orphans import stored_files
from dagster_lake.table.metadata.handle import TableHandle

MAINTENANCE_TAG = "lake/upkeep"
"""The tag of maintenance assets."""

_Work = Callable[[Table, MaintainedTable, dg.AssetExecutionContext], dict[str, Any]]


def maintenance_assets(maintained: MaintainedTable, group: str) -> list[dg.AssetsDefinition]:
    packs = f"Packs the small and partly dead files of `{maintained.name}`."
    deletes = f"Deletes the old versions of `{maintained.name}` that nothing holds, and orphaned files."
    return [
        _asset(maintained, COMPACTION, packs, _compact, [], group),
        _asset(maintained, EXPIRY, deletes, _expire, [maintained.key(COMPACTION)], group),
    ]


def _compact(table: Table, maintained: MaintainedTable, context: dg.AssetExecutionContext) -> dict[str, Any]:
    if MIRROR_OF in table.properties:
        return {"lake/skipped": "A mirror follows the compactions of its source."}
    before = table.snapshot().files()["size"].to_list()
    result = compact(table._handle, compaction_rule(maintained.policy), maintained.workers(context.resources))
    counts = ("files_removed", "files_added", "bytes_removed", "bytes_added", "masks_folded", "files_left")
    return {
        VERSION: str(result.version),
        **_sizes(before, table.snapshot().files()["size"].to_list()),
        **{f"lake/{each}": count(getattr(result, each)) for each in counts},
    }


def _expire(table: Table, maintained: MaintainedTable, context: dg.AssetExecutionContext) -> dict[str, Any]:
    if not table._handle.store.can_list():
        return {"lake/skipped": "Its storage neither lists nor deletes files, and cleans up by itself."}
    policy, log = maintained.policy, context.log
    before = [entry.size for entry in stored_files(table._handle)]
    result, orphans = table.expire(policy["older_than"], policy["keep_last"], force=policy["force"]), []
    if policy["orphans_older_than"] is not None:
        try:
            orphans = table.remove_orphans(policy["orphans_older_than"], force=policy["force"])
        except UnsupportedError as error:
            log.warning("Orphans were left in place. %s", error)
    for hold in table.holds():
        if hold.is_lapsing:
            log.warning(lapse_warning(hold))
    return {
        **_sizes(before, [entry.size for entry in stored_files(table._handle)]),
        "lake/oldest_version": str(result.oldest_version),
        "lake/versions_expired": result.versions_expired,
        "lake/files_deleted": len(result.files_deleted),
        "lake/orphans_deleted": len(orphans),
        "lake/held_by": ", ".join(result.held_by) or "nobody",
        "lake/still_stored": " ".join(result.still_stored) or "nothing",
    }


def _sizes(before: Collection[int], after: Collection[int]) -> dict[str, Any]:
    return {
        "lake/files_before": len(before),
        "lake/files_after": len(after),
        "lake/bytes_before": count(sum(before)),
        "lake/bytes_after": count(sum(after)),
    }


def _asset(
    maintained: MaintainedTable,
    suffix: str,
    description: str,
    work: _Work,
    after: list[dg.AssetKey],
    group: str,
) -> dg.AssetsDefinition:
    @dg.asset(
        key=maintained.key(suffix),
        deps=[maintained.spec.key, *after],
        description=description,
        group_name=group,
        kinds=maintained.spec.kinds,
        tags={MAINTENANCE_TAG: ""},
        required_resource_keys={maintained.resource_key},
    )
    def maintenance(context: dg.AssetExecutionContext) -> dg.MaterializeResult:  # type: ignore[type-arg]
        step = Step(context.op_execution_context)
        if (table := maintained.find_if_any(context.resources, step.known_assets)) is None:
            context.log.warning(f"{maintained.name} has no table yet.")
            return dg.MaterializeResult(metadata={"lake/skipped": "There is no table yet."})

        def work_on(handle: TableHandle, policy: Policy) -> dict[str, Any]:
            with reporting_progress(step, f"The {suffix}", handle), error_context(handle.name):
                return work(Table(handle), replace(maintained, policy=policy), context)

        metadata = work_on(table.handle, maintained.policy)
        if quarantine := maintained.quarantine(table, context.resources, step.known_assets, context.log):
            told = ", ".join(f"{name}={value}" for name, value in work_on(*quarantine).items())
            context.log.info(f"The {suffix} of the quarantine table {quarantine[0].name}: {told}")
        return dg.MaterializeResult(metadata=metadata)

    return maintenance
