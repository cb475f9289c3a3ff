"""Lakehouse tables as Dagster assets."""

from importlib import import_module
from typing import TYPE_CHECKING

from dagster_lake.model.errors import (
    CommitUnknownError,
    ConflictError,
    ConstraintError,
    DamagedTableError,
    GapError,
    InputError,
    LakeError,
    SchemaError,
    StorageError,
    TableExistsError,
    TableNotFoundError,
    UnsupportedError,
    VersionNotFoundError,
)
from dagster_lake.table.changes import Changes
from dagster_lake.table.expectations import Expect
from dagster_lake.table.opening import create_table, open_table
from dagster_lake.table.snapshot import Snapshot
from dagster_lake.table.table import Table
from dagster_lake.views.recording import union

if TYPE_CHECKING:
    from dagster_lake.orchestration.automation import on_new_data
    from dagster_lake.orchestration.components import (
        LakeComponent,
        LakeMaintenanceComponent,
        LakeSourcesComponent,
    )
    from dagster_lake.orchestration.decorators import lake_asset, lake_view
    from dagster_lake.orchestration.explaining import explain_view
    from dagster_lake.orchestration.io_manager import LakeIOManager
    from dagster_lake.orchestration.maintenance import build_maintenance_defs
    from dagster_lake.orchestration.resource import LakeResource
    from dagster_lake.orchestration.sensor import build_lake_sensor
    from dagster_lake.orchestration.sources import lake_source

__all__ = [
    "Changes",
    "CommitUnknownError",
    "ConflictError",
    "ConstraintError",
    "DamagedTableError",
    "Expect",
    "GapError",
    "InputError",
    "LakeComponent",
    "LakeError",
    "LakeIOManager",
    "LakeMaintenanceComponent",
    "LakeResource",
    "LakeSourcesComponent",
    "SchemaError",
    "Snapshot",
    "StorageError",
    "Table",
    "TableExistsError",
    "TableNotFoundError",
    "UnsupportedError",
    "VersionNotFoundError",
    "build_lake_sensor",
    "build_maintenance_defs",
    "create_table",
    "explain_view",
    "lake_asset",
    "lake_source",
    "lake_view",
    "on_new_data",
    "open_table",
    "union",
]

# Imported on first use, so that the table layer works without loading Dagster.
_ORCHESTRATION = {
    "LakeComponent": "components",
    "LakeIOManager": "io_manager",
    "LakeMaintenanceComponent": "components",
    "LakeResource": "resource",
    "LakeSourcesComponent": "components",
    "build_lake_sensor": "sensor",
    "build_maintenance_defs": "maintenance",
    "explain_view": "explaining",
    "lake_asset": "decorators",
    "lake_source": "sources",
    "lake_view": "decorators",
    "on_new_data": "automation",
}

if not TYPE_CHECKING:

    def __dir__() -> list[str]:
        """`dg` finds components by it."""
        return __all__

    def __getattr__(name: str) -> object:
        if name not in _ORCHESTRATION:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.orchestration.{_ORCHESTRATION[name]}"), name)
