"""The lake, outside tables and upkeep, for `defs.yaml`."""

from datetime import timedelta
from typing import Any

import dagster as dg
from pydantic import BaseModel, Field

from dagster_lake.orchestration.assets.sources import lake_source
from dagster_lake.orchestration.automation.sensor import build_lake_sensor
from dagster_lake.orchestration.maintenance.definitions import build_maintenance_defs
from dagster_lake.orchestration.resources.io_manager import LakeIOManager
from dagster_lake.orchestration.resources.resource import LakeResource


def _scaffolded(**attributes: Any) -> Any:
    """A new `defs.yaml` starts with these attributes, and loads as it stands."""

    class Example(dg.Scaffolder[BaseModel]):
        def scaffold(self, request: dg.ScaffoldRequest[BaseModel]) -> None:
            dg.scaffold_component(request, attributes)

    return dg.scaffold_with(Example)


def _from_environment(settings: dict[str, str], variables: dict[str, str]) -> dict[str, str]:
    return {**settings, **{name: dg.EnvVar(variable) for name, variable in variables.items()}}


@_scaffolded(root="lake", format="delta")
class LakeComponent(dg.Component, dg.Model, dg.Resolvable):
    """A lake of Delta, Iceberg or Hudi tables: a `LakeResource` and its IO manager."""

    root: str | None = Field(None, description="A folder or URL. A table lives at <root>/<asset key parts>.")
    format: str | None = Field(None, description="Of new tables: delta, iceberg or hudi.")
    catalog: dict[str, str] | None = Field(None, description="The settings of a PyIceberg catalog.")
    storage_options: dict[str, str] = Field({}, description="Passed to fsspec.")
    catalog_secrets: dict[str, str] = Field(
        {}, description="More of `catalog`, each as the name of an environment variable."
    )
    storage_secrets: dict[str, str] = Field(
        {}, description="More of `storage_options`, each as the name of an environment variable."
    )
    spark_remote: str | None = Field(None, description="A Spark Connect URL.")
    layout: str | None = Field(None, description="The integration whose tables to use where it put them.")
    namespace: str | None = Field(None, description="With a `layout`: its IO manager's schema or namespace.")
    preview_rows: int = Field(5, description="Rows to copy into each materialization.")
    resource_key: str = "lake"
    io_manager_key: str = "io_manager"

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        lake = LakeResource(
            root=self.root,
            format=self.format,
            catalog=_from_environment(self.catalog or {}, self.catalog_secrets) or None,
            storage_options=_from_environment(self.storage_options, self.storage_secrets),
            spark_remote=self.spark_remote,
            layout=self.layout,
            namespace=self.namespace,
        )
        manager = LakeIOManager(lake=lake, preview_rows=self.preview_rows)
        return dg.Definitions(resources={self.resource_key: lake, self.io_manager_key: manager})


class _Source(dg.Model, dg.Resolvable):
    key: str = Field(description='The asset key, as in "finance/payments".')
    uri: str | None = None
    catalog_table: str | None = None
    format: str | None = None
    partition_expr: str | dict[str, str] | None = None
    description: str | None = None
    group_name: str | None = None


@_scaffolded(tables=[{"key": "outside_table", "uri": "path/to/table"}], watch=False)
class LakeSourcesComponent(dg.Component, dg.Model, dg.Resolvable):
    """Tables that others write, and a sensor that starts downstream work when their rows change."""

    tables: list[_Source]
    watch: bool = Field(True, description="Whether to add the sensor.")
    sensor_name: str = "lake_sensor"
    minimum_interval_seconds: int = 30
    resource_key: str = "lake"
    io_manager_key: str | None = None

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        sources = [
            lake_source(
                **each.model_dump(), resource_key=self.resource_key, io_manager_key=self.io_manager_key
            )
            for each in self.tables
        ]
        timing: dict[str, Any] = {
            "name": self.sensor_name,
            "minimum_interval_seconds": self.minimum_interval_seconds,
        }
        sensors = [build_lake_sensor(sources, resource_key=self.resource_key, **timing)] if self.watch else []
        return dg.Definitions(assets=sources, sensors=sensors)


class _Policy(dg.Model, dg.Resolvable):
    """What is left out has its default."""

    target_size: int | None = Field(None, description="Of compacted files, in bytes.")
    zorder_by: list[str] | None = None
    purge: bool | None = Field(None, description="Whether to rewrite every file that has a dead row.")
    max_bytes: int | None = Field(None, description="The most that one compaction rewrites.")
    on_spark: bool | None = Field(None, description="Whether Spark's executors compact.")
    older_than_days: float | None = Field(
        None, description="Versions that were superseded longer ago expire."
    )
    keep_last: int | None = None
    orphans_older_than_days: float | None = None
    force: bool | None = Field(None, description="Whether to overrule a table's own retention properties.")
    max_small_files: int | None = None
    max_dead_share: float | None = None
    max_old_versions: int | None = None
    max_lag_days: float | None = None

    def settings(self) -> dict[str, Any]:
        given = self.model_dump(include=set(_Policy.model_fields), exclude_none=True)
        return {
            name.removesuffix("_days"): timedelta(days=value) if name.endswith("_days") else value
            for name, value in given.items()
        }


class _TablePolicy(_Policy):
    asset: str = Field(description="The key of one of the tables.")


@_scaffolded(assets=["my_table"], cron_schedule="0 3 * * *")
class LakeMaintenanceComponent(dg.Component, _Policy):
    """Compaction, expiry and health checks of lake tables, with a job and a schedule or a sensor."""

    assets: list[str] = Field(description="The keys of the tables.")
    cron_schedule: str | None = None
    execution_timezone: str | None = None
    when_needed: bool = Field(
        False, description="Whether to add a sensor that runs upkeep as tables need it."
    )
    health_checks: bool = True
    policies: list[_TablePolicy] = Field([], description="Settings for single tables.")
    name: str = "lake_maintenance"
    resource_key: str = "lake"

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_maintenance_defs(
            **self.model_dump(exclude={*_Policy.model_fields, "policies"}),
            policies=[(each.asset, each.settings()) for each in self.policies],
            **self.settings(),
        )
