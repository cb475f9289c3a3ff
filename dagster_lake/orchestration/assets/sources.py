"""Tables that others write, as observable source assets."""

import warnings
from collections.abc import Sequence
from typing import Any

import dagster as dg

from dagster_lake.formats.registry import format_icon
from dagster_lake.model.errors import InputError, concerning
from dagster_lake.model.format import TableState
from dagster_lake.orchestration.config.locations import AssetTable, asset_table
from dagster_lake.orchestration.config.options import TableOptions
from dagster_lake.orchestration.config.partitions import PartitionExpr
from dagster_lake.orchestration.execution import reporting
from dagster_lake.orchestration.resources.resource import key_of
from dagster_lake.storage.store import Location


def lake_source(
    key: str | Sequence[str] | dg.AssetKey,
    *,
    uri: Location | None = None,
    catalog_table: str | None = None,
    format: str | None = None,
    partition_expr: PartitionExpr | None = None,
    resource_key: str = "lake",
    io_manager_key: str | None = None,
    **spec: Any,
) -> dg.AssetsDefinition:
    """A table that something else writes. It can feed any input, and observing it reads only metadata.

    Other arguments go to `dg.AssetSpec`.

    Args:
        uri: Where the table is. With neither this nor `catalog_table`, it is looked for under the root.
        catalog_table: Its name in the resource's catalog, as in "sales.orders".
        format: The format that it must have. Naming it shows its icon.
        partition_expr: The column by which partitioned assets take their share of its rows.
        resource_key: The key under which the definitions hold the `LakeResource`.
        io_manager_key: That of the `LakeIOManager`, if it is not the default one.

    Example::

        payments = lake_source("payments", uri="s3://finance/payments", partition_expr="paid_at")
    """
    asset_key = key_of(key)
    with concerning(asset_key.to_user_string()):
        if "partitions_def" in spec:
            raise InputError("an outside table has no partitions of its own. Give `partition_expr` alone.")
        given = {
            "uri": uri,
            "catalog_table": catalog_table,
            "format": format,
            "partition_expr": partition_expr,
        }
        metadata = {
            **(spec.pop("metadata", None) or {}),
            **{name: value for name, value in given.items() if value},
        }
        TableOptions.of(metadata)
        kinds = {*(spec.pop("kinds", None) or ()), *([format_icon(format)] if format else [])}
    declared = dg.AssetSpec(asset_key, metadata=metadata, kinds=kinds, **spec)

    def observe(context: dg.AssetExecutionContext) -> dg.ObserveResult:
        table = asset_table(getattr(context.resources, resource_key), asset_key, metadata)
        with concerning(table.access.name):
            shown, data_version = observed(table, table.access.head())
        return dg.ObserveResult(
            asset_key=asset_key, metadata=shown, data_version=dg.DataVersion(data_version)
        )

    # The call that Dagster marks as beta is ours, so a user could do nothing about the warning.
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        return dg.multi_observable_source_asset(
            specs=[declared.with_io_manager_key(io_manager_key) if io_manager_key else declared],
            name=asset_key.to_python_identifier(),
            required_resource_keys={resource_key},
        )(observe)


def observed(table: AssetTable, state: TableState) -> tuple[dict[str, Any], str]:
    """An observation's metadata and data version."""
    metadata = {
        reporting.VERSION: str(state.version),
        **reporting.table_metadata(table.access, table.key, state, {}),
    }
    return metadata, reporting.data_version(table.access, state, None)
