# The public API. Type checkers read this list, and `__init__.py` imports each name on first use.

from dagster_lake.model.errors import ClusterError as ClusterError
from dagster_lake.model.errors import CommitUnknownError as CommitUnknownError
from dagster_lake.model.errors import ConflictError as ConflictError
from dagster_lake.model.errors import ConstraintError as ConstraintError
from dagster_lake.model.errors import DamagedTableError as DamagedTableError
from dagster_lake.model.errors import GapError as GapError
from dagster_lake.model.errors import InputError as InputError
from dagster_lake.model.errors import LakeError as LakeError
from dagster_lake.model.errors import SchemaError as SchemaError
from dagster_lake.model.errors import StorageError as StorageError
from dagster_lake.model.errors import TableExistsError as TableExistsError
from dagster_lake.model.errors import TableNotFoundError as TableNotFoundError
from dagster_lake.model.errors import UnsupportedError as UnsupportedError
from dagster_lake.model.errors import VersionNotFoundError as VersionNotFoundError
from dagster_lake.orchestration.assets.decorators import lake_asset as lake_asset
from dagster_lake.orchestration.assets.decorators import lake_view as lake_view
from dagster_lake.orchestration.assets.explain import explain_view as explain_view
from dagster_lake.orchestration.assets.ingest import build_ingest_asset as build_ingest_asset
from dagster_lake.orchestration.assets.mirror import build_mirror_asset as build_mirror_asset
from dagster_lake.orchestration.assets.sources import lake_source as lake_source
from dagster_lake.orchestration.automation.conditions import on_new_data as on_new_data
from dagster_lake.orchestration.automation.sensor import build_lake_sensor as build_lake_sensor
from dagster_lake.orchestration.components.lake import LakeComponent as LakeComponent
from dagster_lake.orchestration.components.maintenance import (
    LakeMaintenanceComponent as LakeMaintenanceComponent,
)
from dagster_lake.orchestration.components.sources import LakeSourcesComponent as LakeSourcesComponent
from dagster_lake.orchestration.components.sql_views import LakeSqlViewsComponent as LakeSqlViewsComponent
from dagster_lake.orchestration.config.audits import Audit as Audit
from dagster_lake.orchestration.maintenance.definitions import (
    build_maintenance_defs as build_maintenance_defs,
)
from dagster_lake.orchestration.resources.io_manager import LakeIOManager as LakeIOManager
from dagster_lake.orchestration.resources.resource import LakeResource as LakeResource
from dagster_lake.orchestration.sql.folder import build_sql_views as build_sql_views
from dagster_lake.orchestration.sql.view import build_sql_view as build_sql_view
from dagster_lake.table.api.changes import Changes as Changes
from dagster_lake.table.api.open import convert_table as convert_table
from dagster_lake.table.api.open import create_table as create_table
from dagster_lake.table.api.open import open_table as open_table
from dagster_lake.table.api.snapshot import Snapshot as Snapshot
from dagster_lake.table.api.table import Table as Table
from dagster_lake.table.incremental.source_cursor import Cursor as Cursor
from dagster_lake.table.write.expectations import Expect as Expect
from dagster_lake.views.lowering.recording import union as union
