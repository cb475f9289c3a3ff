"""The resource and the IO manager, for `defs.yaml`."""

import dagster as dg
from pydantic import Field

from dagster_lake.orchestration.components.scaffolding import scaffolded
from dagster_lake.orchestration.config.settings import Lake, PreviewSettings
from dagster_lake.orchestration.resources.io_manager import LakeIOManager
from dagster_lake.orchestration.resources.resource import LakeResource


@scaffolded(root="lake", format="delta")
class LakeComponent(dg.Component, dg.Model, dg.Resolvable, PreviewSettings, Lake):
    """A lake of Delta, Iceberg or Hudi tables: a `LakeResource` and its IO manager.

    Example::

        type: dagster_lake.LakeComponent
        attributes:
          root: s3://company/lake
          storage_secrets: {key: LAKE_KEY, secret: LAKE_SECRET}
    """

    catalog_secrets: dict[str, str] = Field(
        default={}, description="More settings of `catalog`, each as the name of an environment variable."
    )
    storage_secrets: dict[str, str] = Field(
        default={}, description="More `storage_options`, each as the name of an environment variable."
    )
    defer_to: str | None = Field(
        default=None,
        description="Production's root. It makes this a development lake, with the same settings.",
    )
    resource_key: str = Field(default="lake", description="The key to give the `LakeResource`.")
    io_manager_key: str = Field(default="io_manager", description="The key to give the `LakeIOManager`.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        settings = {name: getattr(self, name) for name in Lake.model_fields}
        settings["catalog"] = _from_environment(self.catalog or {}, self.catalog_secrets) or None
        settings["storage_options"] = _from_environment(self.storage_options, self.storage_secrets)
        lake = LakeResource(**settings)
        manager = LakeIOManager(lake=lake, preview_rows=self.preview_rows)
        return dg.Definitions(resources={self.resource_key: lake, self.io_manager_key: manager})


def _from_environment(settings: dict[str, str], variables: dict[str, str]) -> dict[str, str]:
    return {**settings, **{name: dg.EnvVar(variable) for name, variable in variables.items()}}
