"""A folder of SQL views, for `defs.yaml`."""

from typing import Any

import dagster as dg
from pydantic import BaseModel, Field

from dagster_lake.model.errors import error_context
from dagster_lake.orchestration.sql.folder import build_sql_views
from dagster_lake.orchestration.sql.yaml_options import python_options

_EXAMPLE = "-- This comment describes the view. The tables in its FROM are assets.\nSELECT 1 AS id\n"


class _Scaffolder(dg.Scaffolder[BaseModel]):
    def scaffold(self, request: dg.ScaffoldRequest[BaseModel]) -> None:
        dg.scaffold_component(request, {"folder": "models"})
        if not (folder := request.target_path / "models").exists():
            folder.mkdir()
            (folder / "my_view.sql").write_text(_EXAMPLE, encoding="utf-8")


@dg.scaffold_with(_Scaffolder)
class LakeSqlViewsComponent(dg.Component, dg.Model, dg.Resolvable):
    """A view for each .sql file in a folder, which is refreshed from the changes of its tables.

    Example::

        type: dagster_lake.LakeSqlViewsComponent
        attributes:
          folder: models
          options:
            group_name: gold
            automation_condition: on_new_data
    """

    folder: str = Field(description="The folder of .sql files, from that of this file.")
    key_prefix: str | None = Field(default=None, description='What all keys start with, as in "marts/sales".')
    options: dict[str, Any] = Field(
        default={}, description="For all files, as a file's comment would set them."
    )

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        folder = context.path / self.folder
        with error_context(str(folder)):
            options = python_options(self.options)
        return dg.Definitions(assets=build_sql_views(folder, key_prefix=self.key_prefix, **options))
