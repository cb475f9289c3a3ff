"""Tables that others write, as observable source assets."""

import warnings
from typing import Any, Unpack

import dagster as dg

from dagster_lake.formats.registry import format_icon
from dagster_lake.model.errors import InputError, VersionNotFoundError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.model.keyword_options import options_of, showing_options
from dagster_lake.orchestration.config.dagster_arguments import AssetKeyLike, SpecArguments, key_of
from dagster_lake.orchestration.config.locations import AssetTable, find_table
from dagster_lake.orchestration.config.options import SourceOptions
from dagster_lake.orchestration.config.table_options import parse_table_options
from dagster_lake.orchestration.execution import reporting
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import commit_identity

_COMMIT = "lake/commit"


class LakeSourceOptions(SourceOptions, SpecArguments):
    pass


@showing_options
def lake_source(
    key: AssetKeyLike, *, resource_key: str = "lake", **options: Unpack[LakeSourceOptions]
) -> dg.AssetsDefinition:
    """Define an asset for a table that something else writes. Any input can read it.

    Observing the asset reads only the table's metadata. It also takes the arguments of `dg.AssetSpec`, and
    the `io_manager_key` of the `LakeIOManager` if that is not the default one.

    Args:
        key: The asset's key.
        resource_key: The key under which the definitions hold the `LakeResource`.

    Example::

        payments = lake_source("payments", uri="s3://finance/payments", partition_expr="paid_at")
    """
    asset_key, spec = key_of(key), dict[str, Any](options)
    io_manager_key, format = spec.pop("io_manager_key", None), options.get("format")
    with error_context(asset_key.to_user_string()):
        if "partitions_def" in spec:
            raise InputError("an external source has no partitions of its own. Give `partition_expr` alone.")
        given = {name: value for name in options_of(SourceOptions) if (value := spec.pop(name, None))}
        metadata = {**(spec.pop("metadata", None) or {}), **given}
        parse_table_options(metadata)
        kinds = {*(spec.pop("kinds", None) or ()), *([format_icon(format)] if format else [])}
    declared = dg.AssetSpec(asset_key, metadata=metadata, kinds=kinds, **spec)

    def observe(context: dg.AssetExecutionContext) -> dg.ObserveResult:
        table = find_table(getattr(context.resources, resource_key), asset_key, metadata)
        with error_context(table.handle.name):
            shown, data_version = observed(table, table.handle.recent_head(), context.instance)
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


def observed(
    table: AssetTable, state: TableState, instance: dg.DagsterInstance
) -> tuple[dict[str, Any], str]:
    """An observation's metadata and data version."""
    identity = commit_identity(table.handle, state)
    metadata = {
        reporting.VERSION: str(state.version),
        **({} if identity is None else {_COMMIT: str(identity)}),
        **reporting.table_metadata(table.handle, table.key, state, {}),
    }
    data_version = reporting.data_version(table.handle, state, None)
    records = instance.fetch_observations(table.key, limit=1).records
    last = records[0].asset_observation if records else None
    if last is None or last.data_version is None or last.data_version.partition("#")[0] != data_version:
        return metadata, data_version
    # The same version as last time has other rows if the table was put back. Only then is a mark added.
    seen = [
        int(str(last.metadata[name].value)) for name in (reporting.VERSION, _COMMIT) if name in last.metadata
    ]
    if len(seen) == 2 and was_put_back(table.handle, state, *seen):
        return metadata, f"{data_version}#{identity}"
    return metadata, last.data_version


def was_put_back(handle: TableHandle, head: TableState, version: int, identity: int | None) -> bool:
    """Whether `version` is no longer the commit that had `identity`, as in a table from a backup."""
    if identity is None:
        return False
    try:
        state = head if head.version == version else handle.format.state(version)
    except VersionNotFoundError:
        return version > head.version  # Or else it has only expired.
    return commit_identity(handle, state) not in (None, identity)
