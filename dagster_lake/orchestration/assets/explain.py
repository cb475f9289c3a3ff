"""Say how a view would refresh, without running it."""

import inspect
from collections.abc import Sequence
from typing import Any

import dagster as dg

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.orchestration.compat.known_assets import EXPECTATIONS
from dagster_lake.orchestration.config.locations import asset_table
from dagster_lake.orchestration.config.table_options import VIEW, parse_input_options, table_spec
from dagster_lake.orchestration.execution.target import Target
from dagster_lake.orchestration.resources.resource import LakeResource
from dagster_lake.table.incremental.cursors import Source
from dagster_lake.table.metadata.time_travel import resolve_state
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.views.refresh import view_input


def explain_view(view: dg.AssetsDefinition, lake: LakeResource, **arguments: Any) -> str:
    """Say how a view would refresh now, and why. Only metadata is read.

    Args:
        view: A `lake_view` without partitions.
        lake: The resource that holds its tables.
        arguments: For the parameters of its function that are not tables, such as `config`.

    Example::

        explain_view(revenue, lake)  # "incremental: The changed rows were applied to their groups."
    """
    spec = view.get_asset_spec()
    target = Target(**vars(asset_table(lake, spec.key, spec.metadata)), scope=None)
    with error_context(target.handle.name):
        if VIEW not in spec.metadata or spec.partitions_def:
            raise InputError("only a `lake_view` without partitions can be explained.")
        sources = []
        for each in view.op.input_defs:
            if not each.dagster_type.is_nothing and each.name not in arguments:
                options, handle = (
                    parse_input_options(each.metadata),
                    lake.table(view.keys_by_input_name[each.name])._handle,
                )
                state = resolve_state(handle, options["version"], options["timestamp"])
                sources.append(Source(each.name, handle, state, None, options["columns"], options["where"]))
        function: Any = view.op.compute_fn.decorated_fn  # type: ignore[union-attr]
        expectations: Sequence[Any] = getattr(function, EXPECTATIONS, ())
        try:
            inspect.signature(function).bind(**dict.fromkeys(each.name for each in sources), **arguments)
        except TypeError as error:
            raise InputError(
                f"its function cannot be called: {error}. Pass that to `explain_view` by name."
            ) from error
        result = (function.__wrapped__ if expectations else function)(
            **{each.name: view_input(each) for each in sources}, **arguments
        )
        decision = target.view_refresh(
            sources,
            result,
            CommitOptions(table_spec(target.options)),
            ExpectationValidator(expectations),
            force_full=False,
            is_dry_run=True,
        ).decide()
    return f"{decision.kind}: {decision.reason}"
