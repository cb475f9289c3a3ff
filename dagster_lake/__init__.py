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
    from dagster_lake.orchestration.assets.decorators import lake_asset, lake_view
    from dagster_lake.orchestration.assets.explain import explain_view
    from dagster_lake.orchestration.assets.ingest import build_ingest_asset
    from dagster_lake.orchestration.assets.mirror import build_mirror_asset
    from dagster_lake.orchestration.assets.sources import lake_source
    from dagster_lake.orchestration.automation.conditions import on_new_data
    from dagster_lake.orchestration.automation.sensor import build_lake_sensor
    from dagster_lake.orchestration.components.lake import (
        LakeComponent,
        LakeMaintenanceComponent,
        LakeSourcesComponent,
    )
    from dagster_lake.orchestration.maintenance.definitions import build_maintenance_defs
    from dagster_lake.orchestration.resources.io_manager import LakeIOManager
    from dagster_lake.orchestration.resources.resource import LakeResource
    from dagster_lake.table.api.changes import Changes
    from dagster_lake.table.api.open import convert_table, create_table, open_table
    from dagster_lake.table.api.snapshot import Snapshot
    from dagster_lake.table.api.table import Table
    from dagster_lake.table.write.expectations import Expect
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
    "orchestration.automation.conditions": ["on_new_data"],
    "orchestration.components.lake": ["LakeComponent", "LakeMaintenanceComponent", "LakeSourcesComponent"],
    "orchestration.assets.decorators": ["lake_asset", "lake_view"],
    "orchestration.assets.explain": ["explain_view"],
    "orchestration.assets.ingest": ["build_ingest_asset"],
    "orchestration.resources.io_manager": ["LakeIOManager"],
    "orchestration.maintenance.definitions": ["build_maintenance_defs"],
    "orchestration.assets.mirror": ["build_mirror_asset"],
    "orchestration.resources.resource": ["LakeResource"],
    "orchestration.automation.sensor": ["build_lake_sensor"],
    "orchestration.assets.sources": ["lake_source"],
    "table.api.changes": ["Changes"],
    "table.write.expectations": ["Expect"],
    "table.api.open": ["convert_table", "create_table", "open_table"],
    "table.api.snapshot": ["Snapshot"],
    "table.api.table": ["Table"],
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
