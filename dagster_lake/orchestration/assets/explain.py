"""Say how a view would refresh, without running it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.orchestration.compat.known_assets import EXPECTATIONS
from dagster_lake.orchestration.config.locations import AssetTable, asset_table
from dagster_lake.orchestration.config.partitions import Partitioning
from dagster_lake.orchestration.config.table_options import VIEW, parse_input_options
from dagster_lake.orchestration.execution.target import Target
from dagster_lake.orchestration.resources.resource import LakeResource
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import Scope, keys_of
from dagster_lake.table.metadata.time_travel import resolve_state
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.views.refresh import view_input


def explain_view(
    view: dg.AssetsDefinition, lake: LakeResource, *, partition_key: str | None = None, **arguments: Any
) -> str:
    """Say how a view would refresh now and why, and then list the steps of its plan. Only metadata is read.

    Args:
        view: A `lake_view`.
        lake: The resource that holds its tables.
        partition_key: For a view with partitions. The default is the last of their keys.
        arguments: For the parameters of its function that are not tables, such as `config`.

    Example::

        print(explain_view(revenue, lake))  # incremental: The changed rows were applied to their groups. ...
    """
    spec = view.get_asset_spec()
    table = asset_table(lake, spec.key, spec.metadata)
    with error_context(table.handle.name):
        if VIEW not in spec.metadata:
            raise InputError("only a `lake_view` can be explained.")
        target = Target(**vars(table), scope=_scope(spec, table, partition_key))
        sources = [
            _source(each.name, each.metadata, lake.table(view.keys_by_input_name[each.name])._handle)
            for each in view.op.input_defs
            if not each.dagster_type.is_nothing and each.name not in arguments
        ]
        function: Any = view.op.compute_fn.decorated_fn  # type: ignore[union-attr]
        expectations: Sequence[Any] = getattr(function, EXPECTATIONS, ())
        signature = inspect.signature(function)
        if "context" in signature.parameters and "context" not in arguments:
            arguments["context"] = dg.build_asset_context(partition_key=keys_of(target.scope)[0])
        try:
            signature.bind(**dict.fromkeys(each.name for each in sources), **arguments)
        except TypeError as error:
            raise InputError(
                f"its function cannot be called: {error}. Pass that to `explain_view` by name."
            ) from error
        result = (function.__wrapped__ if hasattr(function, EXPECTATIONS) else function)(
            **{each.name: view_input(each) for each in sources}, **arguments
        )
        refresh = target.view_refresh(
            sources,
            result,
            CommitOptions(target.spec, scope=target.scope),
            ExpectationValidator(expectations),
            force_full=False,
            is_dry_run=True,
        )
        decision = refresh.decide()
    partition = [f"This is for the partition {key!r}." for key in keys_of(target.scope) if key is not None]
    return "\n".join([f"{decision.kind}: {decision.reason}", *partition, *refresh.steps()])


def _scope(spec: dg.AssetSpec, table: AssetTable, key: str | None) -> Scope | None:
    definition = spec.partitions_def
    if definition is None:
        if key is not None:
            raise InputError("the view has no partitions. Leave out `partition_key`.")
        return None
    partitioning = Partitioning.of(definition, table.options["partition_expr"])
    parts = (each.definition for each in partitioning.dimensions)
    if not any(
        isinstance(each, dg.DynamicPartitionsDefinition) for each in parts
    ):  # Only an instance has those.
        key = definition.get_last_partition_key() if key is None else key
        if key is not None and not definition.has_partition_key(key):
            raise InputError(f"the view has no partition {key!r}. Give `partition_key` one of its keys.")
    if key is None:
        raise InputError("its last partition is not known. Give `explain_view` a `partition_key`.")
    return partitioning.scope([key])


def _source(name: str, metadata: Mapping[str, Any], handle: TableHandle) -> Source:
    options = parse_input_options(metadata)
    state = resolve_state(handle, options["version"], options["timestamp"])
    return Source(name, handle, state, None, options["columns"], options["where"])
