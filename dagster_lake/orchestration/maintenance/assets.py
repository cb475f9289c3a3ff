"""Compaction and expiry as assets."""

from collections.abc import Callable, Collection
from typing import Any

import dagster as dg

from dagster_lake.model.errors import UnsupportedError, concerning
from dagster_lake.model.table_metadata import MIRROR_OF
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.execution.progress import reporting_progress
from dagster_lake.orchestration.execution.reporting import VERSION, count
from dagster_lake.orchestration.maintenance.policy import compaction_rule
from dagster_lake.orchestration.maintenance.tables import KeptTable
from dagster_lake.table.api.table import Table
from dagster_lake.table.maintenance.compaction import compact
from dagster_lake.table.maintenance.expire import lapse_warning
from dagster_lake.table.maintenance.orphans import stored_files

UPKEEP = "lake/upkeep"
"""The tag of upkeep assets."""
COMPACTION, EXPIRY = "compaction", "expiry"

_Work = Callable[[Table, KeptTable, dg.AssetExecutionContext], dict[str, Any]]


def upkeep_assets(kept: KeptTable, group: str) -> list[dg.AssetsDefinition]:
    packs = f"Packs the small and partly dead files of `{kept.name}`."
    deletes = f"Deletes the old versions of `{kept.name}` that nothing holds, and orphaned files."
    return [
        _asset(kept, COMPACTION, packs, _compact, [], group),
        _asset(kept, EXPIRY, deletes, _expire, [kept.key(COMPACTION)], group),
    ]


def _compact(table: Table, kept: KeptTable, context: dg.AssetExecutionContext) -> dict[str, Any]:
    if MIRROR_OF in table.properties:
        return {"lake/skipped": "A mirror follows the compactions of its source."}
    before = table.snapshot().files()["size"].to_list()
    result = compact(table._access, compaction_rule(kept.policy), kept.workers(context.resources))
    counts = ("files_removed", "files_added", "bytes_removed", "bytes_added", "masks_folded", "files_left")
    return {
        VERSION: str(result.version),
        **_sizes(before, table.snapshot().files()["size"].to_list()),
        **{f"lake/{each}": count(getattr(result, each)) for each in counts},
    }


def _expire(table: Table, kept: KeptTable, context: dg.AssetExecutionContext) -> dict[str, Any]:
    policy, log = kept.policy, context.log
    before = [entry.size for entry in stored_files(table._access)]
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
        **_sizes(before, [entry.size for entry in stored_files(table._access)]),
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
    kept: KeptTable, suffix: str, description: str, work: _Work, after: list[dg.AssetKey], group: str
) -> dg.AssetsDefinition:
    @dg.asset(
        key=kept.key(suffix),
        deps=[kept.spec.key, *after],
        description=description,
        group_name=group,
        kinds=kept.spec.kinds,
        tags={UPKEEP: ""},
        required_resource_keys={kept.resource_key},
    )
    def upkeep(context: dg.AssetExecutionContext) -> dg.MaterializeResult:  # type: ignore[type-arg]
        if (table := kept.open_if_any(context.resources)) is None:
            context.log.warning(f"{kept.name} has no table yet.")
            return dg.MaterializeResult(metadata={"lake/skipped": "There is no table yet."})
        progress = reporting_progress(Step(context.op_execution_context), f"The {suffix}", table._access)
        with progress, concerning(table._access.name):
            return dg.MaterializeResult(metadata=work(table, kept, context))

    return upkeep
