"""Lakehouse tables as Dagster assets."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dagster_lake.model.errors import (
        ClusterError,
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
    from dagster_lake.orchestration.automation import on_new_data
    from dagster_lake.orchestration.components import (
        LakeComponent,
        LakeMaintenanceComponent,
        LakeSourcesComponent,
    )
    from dagster_lake.orchestration.decorators import lake_asset, lake_view
    from dagster_lake.orchestration.explaining import explain_view
    from dagster_lake.orchestration.ingest import build_ingest_asset
    from dagster_lake.orchestration.io_manager import LakeIOManager
    from dagster_lake.orchestration.maintenance import build_maintenance_defs
    from dagster_lake.orchestration.mirror import build_mirror_asset
    from dagster_lake.orchestration.resource import LakeResource
    from dagster_lake.orchestration.sensor import build_lake_sensor
    from dagster_lake.orchestration.sources import lake_source
    from dagster_lake.table.changes import Changes
    from dagster_lake.table.expectations import Expect
    from dagster_lake.table.opening import convert_table, create_table, open_table
    from dagster_lake.table.snapshot import Snapshot
    from dagster_lake.table.table import Table
    from dagster_lake.views.recording import union

# Imported on first use, so that the table layer works without loading Dagster.
_MODULES = {
    "model.errors": [
        "ClusterError",
        "CommitUnknownError",
        "ConflictError",
        "ConstraintError",
        "DamagedTableError",
        "GapError",
        "InputError",
        "LakeError",
        "SchemaError",
        "StorageError",
        "TableExistsError",
        "TableNotFoundError",
        "UnsupportedError",
        "VersionNotFoundError",
    ],
    "orchestration.automation": ["on_new_data"],
    "orchestration.components": ["LakeComponent", "LakeMaintenanceComponent", "LakeSourcesComponent"],
    "orchestration.decorators": ["lake_asset", "lake_view"],
    "orchestration.explaining": ["explain_view"],
    "orchestration.ingest": ["build_ingest_asset"],
    "orchestration.io_manager": ["LakeIOManager"],
    "orchestration.maintenance": ["build_maintenance_defs"],
    "orchestration.mirror": ["build_mirror_asset"],
    "orchestration.resource": ["LakeResource"],
    "orchestration.sensor": ["build_lake_sensor"],
    "orchestration.sources": ["lake_source"],
    "table.changes": ["Changes"],
    "table.expectations": ["Expect"],
    "table.opening": ["convert_table", "create_table", "open_table"],
    "table.snapshot": ["Snapshot"],
    "table.table": ["Table"],
    "views.recording": ["union"],
}

__all__ = [
    "Changes",
    "ClusterError",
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
    "build_ingest_asset",
    "build_lake_sensor",
    "build_maintenance_defs",
    "build_mirror_asset",
    "convert_table",
    "create_table",
    "explain_view",
    "lake_asset",
    "lake_source",
    "lake_view",
    "on_new_data",
    "open_table",
    "union",
]

if not TYPE_CHECKING:

    def __dir__() -> list[str]:
        """`dg` finds components by it."""
        return __all__

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
