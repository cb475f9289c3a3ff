"""Tables that others write, for `defs.yaml`."""

from typing import Any

import dagster as dg
from pydantic import Field

from dagster_lake.orchestration.assets.sources import lake_source
from dagster_lake.orchestration.automation.sensor import build_lake_sensor
from dagster_lake.orchestration.components.fields import fields_from
from dagster_lake.orchestration.components.scaffolding import scaffolded
from dagster_lake.orchestration.config.options import SourceOptions

_SourceFields: Any = fields_from(SourceOptions, uri=str | None, partition_expr=str | dict[str, str] | None)


class _Source(dg.Model, dg.Resolvable, _SourceFields):
    key: str = Field(description='The asset key, as in "finance/payments".')
    description: str | None = None
    group_name: str | None = None


@scaffolded(tables=[{"key": "outside_table", "uri": "path/to/table"}], watch=False)
class LakeSourcesComponent(dg.Component, dg.Model, dg.Resolvable):
    """Tables that others write, and a sensor that starts downstream work when their rows change.

    Example::

        type: dagster_lake.LakeSourcesComponent
        attributes:
          tables:
            - {key: finance/payments, uri: "s3://finance/payments"}
    """

    tables: list[_Source] = Field(description="The tables, each with the options of `lake_source`.")
    watch: bool = Field(default=True, description="Whether to add the sensor.")
    sensor_name: str = Field(default="lake_sensor", description="Each sensor needs its own.")
    minimum_interval_seconds: int = Field(default=30, description="The least time between two looks.")
    resource_key: str = Field(default="lake", description="The key of the `LakeResource`.")
    io_manager_key: str | None = Field(
        default=None, description="The key of the `LakeIOManager`, if it is not the default one."
    )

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
