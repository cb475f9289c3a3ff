"""Rolling tables back together, as a job to launch from the UI."""

from collections.abc import Sequence
from dataclasses import asdict

import dagster as dg
import polars as pl
from pydantic import Field

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.orchestration.compat.known_assets import KnownAssets
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.locations import find_own_table
from dagster_lake.orchestration.execution import reporting
from dagster_lake.orchestration.execution.rollback import roll_back_assets
from dagster_lake.orchestration.maintenance.assets import MAINTENANCE_TAG
from dagster_lake.orchestration.maintenance.tables import MaintainedTable, as_assets, lake_in
from dagster_lake.rollback.execution import RollbackResult


class RollbackConfig(dg.Config):
    assets: str = Field(description="A selection, such as events+ for that asset and all that follow it.")
    before_run: str | None = Field(None, description="The id of the first run to undo.")
    to: str | None = Field(None, description="In place of `before_run`: a time such as 2025-01-31T09:00:00Z.")
    exclude_files: list[str] = Field([], description="Paths or patterns that later ingests leave out.")
    exclude_loaded_files: bool = Field(False, description="Leave out the run's files, or all since the time.")
    dry_run: bool = Field(False, description="Only show the plan.")


def rollback_job(tables: Sequence[MaintainedTable], name: str, resource_key: str) -> dg.JobDefinition:
    @dg.op(name=f"{name}_tables", required_resource_keys={resource_key})
    def roll_back(context: dg.OpExecutionContext, config: RollbackConfig) -> None:
        if config.exclude_files and config.exclude_loaded_files:
            raise InputError("Give `exclude_files` or `exclude_loaded_files`, and not both.")
        lake, step = lake_in(context.resources, resource_key), Step(context)
        known = step.known_assets
        if not any(known.materializable()):
            known = KnownAssets.of(as_assets(each.spec for each in tables))
        specs, later = known.selected(config.assets)
        unselected = {
            find_own_table(lake, each.key, each.metadata).handle.full_name: each.key.to_user_string()
            for each in later
            if MAINTENANCE_TAG not in each.tags
        }
        result = roll_back_assets(
            lake,
            step,
            specs,
            config.before_run,
            config.to,
            config.exclude_loaded_files or config.exclude_files,
            dry_run=config.dry_run,
        )
        _report(
            context,
            result,
            [*unselected.values(), *(each for each in result.left_out if each not in unselected)],
        )
        metadata = {each.key.to_user_string(): each.metadata for each in specs}
        for each in () if config.dry_run else result.tables:
            if each.is_changed:
                key = dg.AssetKey.from_user_string(each.table)
                handle = find_own_table(lake, key, metadata.get(each.table, {})).handle
                with error_context(handle.name):
                    data_version = reporting.data_version(handle, handle.format.state(each.version), None)
                told = {
                    reporting.VERSION: str(each.version),
                    "lake/restored_version": str(each.restored_version),
                }
                context.log_event(
                    dg.AssetMaterialization(key, metadata=told, tags={"dagster/data_version": data_version})
                )

    @dg.job(name=name, description="Takes a selection of tables back to before a run, or to a time.")
    def job() -> None:
        roll_back.alias("rollback")()

    return job


def _report(context: dg.OpExecutionContext, result: RollbackResult, consumers: Sequence[str]) -> None:
    for text in result.warnings:
        context.log.warning(text)
    if left_out := ", ".join(consumers):
        context.log.warning(f"These consumers do not go back, and may keep what is undone: {left_out}.")
    plan = pl.DataFrame(
        [{name: str(value) for name, value in asdict(each).items()} for each in result.tables]
    )
    context.add_output_metadata(
        {"lake/plan": reporting.markdown(plan.columns, [plan]), "lake/left_out": left_out or "nobody"}
    )
