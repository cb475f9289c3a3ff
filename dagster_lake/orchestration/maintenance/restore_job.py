"""Restoring a table, as a job to launch from the UI."""

from collections.abc import Sequence

import dagster as dg
from pydantic import Field

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.model.schema import listed
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.execution import reporting
from dagster_lake.orchestration.maintenance.tables import MaintainedTable
from dagster_lake.table.maintenance.restore import restore
from dagster_lake.table.metadata.time_travel import resolve_state


class RestoreConfig(dg.Config):
    asset: str = Field(description="The key of the table, as in sales/orders.")
    # Text, since the UI rounds numbers as long as Iceberg's and Hudi's.
    version: str | None = Field(None, description="As `lake/version` shows it, in quotes. Or a tag's name.")
    timestamp: str | None = Field(
        None, description="In place of `version`: a time such as 2025-01-31T09:00:00Z."
    )


def restore_job(tables: Sequence[MaintainedTable], name: str, resource_key: str) -> dg.JobDefinition:
    known = {maintained.name: maintained for maintained in tables}

    @dg.op(name=f"{name}_table", required_resource_keys={resource_key})
    def restore_table(context: dg.OpExecutionContext, config: RestoreConfig) -> None:
        if config.asset not in known:
            raise InputError(f"this job does not keep it. Choose from {listed(known)}.", config.asset)
        maintained = known[config.asset]
        table = maintained.find(context.resources, Step(context).known_assets)
        handle = table.handle
        with error_context(handle.name):
            if handle.format.latest() is None:
                raise table.not_materialized()
            if config.version is None and config.timestamp is None:
                raise InputError("nothing says how far to go back. Give `version` or `timestamp`.")
            wanted = resolve_state(handle, config.version, config.timestamp)
            result = restore(handle, wanted)
            data_version = reporting.data_version(handle, handle.format.state(result.version), None)
        metadata = {
            reporting.VERSION: str(result.version),
            "lake/restored_version": str(wanted.version),
            "lake/rows_inserted": reporting.count(result.rows_inserted),
            "lake/rows_deleted": reporting.count(result.rows_deleted),
        }
        context.log_event(
            dg.AssetMaterialization(
                maintained.spec.key, metadata=metadata, tags={"dagster/data_version": data_version}
            )
        )

    @dg.job(name=name, description="Brings back a table's rows, schema and cursors as of an earlier version.")
    def job() -> None:
        restore_table.alias("restore")()

    return job
