"""Load inputs from tables and commit outputs to them."""

from typing import TYPE_CHECKING, Any

import dagster as dg

from dagster_lake.model.errors import InputError, UnsupportedError
from dagster_lake.orchestration.compat.step import current_step
from dagster_lake.orchestration.config.locations import find_table
from dagster_lake.orchestration.config.settings import PreviewSettings
from dagster_lake.orchestration.config.table_options import OPTION_NAMES
from dagster_lake.orchestration.config.validation import check_names
from dagster_lake.orchestration.execution.inputs import Upstream, load_input
from dagster_lake.orchestration.execution.outputs import store_output
from dagster_lake.orchestration.execution.step_state import Stored
from dagster_lake.orchestration.execution.target import lookups_of
from dagster_lake.orchestration.execution.type_handlers import wanted_form
from dagster_lake.orchestration.resources.resource import LakeResource
from dagster_lake.table.write.expectations import ExpectationValidator


class LakeIOManager(dg.ConfigurableIOManager, PreviewSettings):
    """Stores each asset as a table of the lake.

    Example::

        lake = LakeResource(root="lake")
        dg.Definitions(resources={"lake": lake, "io_manager": LakeIOManager(lake=lake)})
    """

    lake: dg.ResourceDependency[LakeResource]
    """The lake that holds the tables."""

    if not TYPE_CHECKING:  # Type checkers derive the constructor from the fields.

        def __init__(self, **fields: Any) -> None:
            # Dagster would pass over them, and an append would become an overwrite.
            if misplaced := (fields.keys() & OPTION_NAMES) - type(self).model_fields.keys():
                raise InputError(
                    f"`{min(misplaced)}` is not a setting of LakeIOManager. Give it to each asset."
                )
            check_names(fields, type(self).model_fields, "LakeIOManager setting")
            super().__init__(**fields)

    def load_input(self, context: dg.InputContext) -> Any:
        key = _asset_key(context)
        metadata = context.upstream_output.definition_metadata if context.upstream_output else {}
        upstream = Upstream(find_table(self.lake, key, metadata, lookups_of(current_step())))
        if context.has_asset_partitions:
            upstream = Upstream(upstream.table, context.asset_partitions_def, context.asset_partition_keys)
        name = context.name if context.has_input_name else key.to_user_string()
        form = wanted_form(context.dagster_type.typing_type)
        return load_input(self.lake, current_step(), upstream, name, context.definition_metadata, form)

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        if obj is None and not context.has_asset_key:
            return
        key, step = _asset_key(context), current_step()
        if step is None:
            raise InputError(
                "an output can be stored only within a run. Use `dg.materialize`.", key.to_user_string()
            )
        spec = context.asset_spec.replace_attributes(
            metadata={**context.asset_spec.metadata, **context.definition_metadata}
        )
        metadata, data_version = (
            obj
            if isinstance(obj, Stored)
            else store_output(self.lake, step, spec, obj, self.preview_rows, ExpectationValidator())
        )
        step.set_data_version(key, data_version)
        context.add_output_metadata(metadata)


def _asset_key(context: dg.InputContext | dg.OutputContext) -> dg.AssetKey:
    if not context.has_asset_key:
        raise UnsupportedError(
            f"LakeIOManager stores assets, and {context.name!r} is a plain op's value, as between the ops "
            "of a graph-backed asset. Give it another IO manager, as in dg.Out(io_manager_key=...)."
        )
    return context.asset_key
