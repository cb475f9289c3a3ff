"""Load inputs from tables and commit outputs to them."""

from typing import Any

import dagster as dg
import polars as pl
from pydantic import Field

from dagster_lake.model.errors import InputError, TableNotFoundError, UnsupportedError, concerning
from dagster_lake.orchestration import reporting
from dagster_lake.orchestration.loading import load, wanted_form
from dagster_lake.orchestration.options import VIEW, InputOptions, TableOptions, changes_need_a_mode
from dagster_lake.orchestration.pins import pinned_state
from dagster_lake.orchestration.resource import (
    LakeResource,
    lake_name,
    not_materialized,
    table_access,
    update_signpost,
)
from dagster_lake.orchestration.run_tags import RunTags
from dagster_lake.orchestration.step import Step, current_step
from dagster_lake.orchestration.storing import Target
from dagster_lake.table.changes import Changes, Feed
from dagster_lake.table.cursors import Source
from dagster_lake.table.holds import hold_if_writable
from dagster_lake.table.refresh import Outcome
from dagster_lake.views.refresh import view_input


class LakeIOManager(dg.ConfigurableIOManager):
    """Stores each asset as a table of the lake.

    Example::

        lake = LakeResource(root="lake")
        dg.Definitions(assets=[...], resources={"lake": lake, "io_manager": LakeIOManager(lake=lake)})
    """

    lake: dg.ResourceDependency[LakeResource]
    preview_rows: int = Field(
        5, description="Rows to copy into each materialization. 0 keeps data out of Dagster."
    )

    def load_input(self, context: dg.InputContext) -> Any:
        key, step = _asset_key(context), current_step()
        upstream = context.upstream_output.definition_metadata if context.upstream_output else None
        access = _target(self.lake, key, upstream).access
        with concerning(access.name):
            options = InputOptions.of(context.definition_metadata)
            try:
                state, pinned_by = pinned_state(access, key, options, step)
            except TableNotFoundError:
                raise not_materialized(access, key) from None
            name = context.name if context.has_input_name else key.to_user_string()
            source = Source(
                name,
                access,
                state,
                pinned_by,
                options.columns,
                options.where,
                options.changes,
                options.start_version,
            )
            form = wanted_form(context.dagster_type.typing_type)
            if form is not Changes and (stray := options.model_fields_set & {"changes", "start_version"}):
                raise InputError(f"input {name!r} has `{min(stray)}`, so annotate it as Changes.")
            if step is not None:
                step.inputs.sources[name], step.inputs.asset_keys[name] = source, key
                if options.version is not None or options.timestamp is not None:
                    holder = f"{step.key} in {lake_name(self.lake)} (pin of input {name})"
                    hold_if_writable(access, holder, state, None, releases_older=True)
            if form is Changes:
                return _changes(step, name)
            asset = step.only_asset() if step else None
            return (
                view_input(source)
                if asset and VIEW in asset[0].metadata and form is pl.LazyFrame
                else load(source, form)
            )

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        if obj is None and not context.has_asset_key:
            return
        key, step = _asset_key(context), current_step()
        target = _target(self.lake, key, context.definition_metadata)
        with concerning(target.access.name):
            if step is None:
                raise InputError("an output can be stored only within a run. Use `dg.materialize`.")
            update_signpost(self.lake, key, target.options.uri and target.access.name)
            if outcome := target.store(step, obj):
                context.log.info(
                    f"{key.to_user_string()} is at version {outcome.result.version}. {outcome.reason}"
                )
                context.add_output_metadata(self._report(step, target, outcome))
            else:
                step.set_data_version(key, "no table")
                context.add_output_metadata(
                    {reporting.REFRESH: "unchanged", reporting.REASON: "There is no table yet."}
                )

    def _report(self, step: Step, target: Target, outcome: Outcome) -> dict[str, Any]:
        state, inputs = target.access.format.state(outcome.result.version), step.inputs
        step.set_data_version(target.key, reporting.data_version(target.access, state))
        rows_read = sum(source.meter.rows for source in inputs.sources.values())
        versions = {
            inputs.asset_keys[name].to_user_string(): each.state.version
            for name, each in inputs.sources.items()
        }
        metadata = reporting.write_metadata(outcome, rows_read, versions)
        metadata |= reporting.table_metadata(target.access, target.key, state)
        if self.preview_rows > 0:
            # A refresh with nothing to do reads no data file, not even for this.
            last = step.context.instance.get_latest_materialization_event(target.key)
            shown = (
                last
                and last.asset_materialization
                and last.asset_materialization.metadata.get(reporting.PREVIEW)
            )
            is_current = shown and outcome.kind == "unchanged"
            metadata[reporting.PREVIEW] = shown if is_current else reporting.preview(state, self.preview_rows)
        return metadata


def _asset_key(context: dg.InputContext | dg.OutputContext) -> dg.AssetKey:
    if not context.has_asset_key:
        raise UnsupportedError(
            f"LakeIOManager stores assets, and {context.name!r} is a plain op's value. "
            "Give it another IO manager."
        )
    if context.has_asset_partitions:
        raise UnsupportedError(
            "partitioned assets are not supported. "
            "Leave out `partitions_def`, and use `partition_by` for the layout.",
            context.asset_key.to_user_string(),
        )
    return context.asset_key


def _target(lake: LakeResource, key: dg.AssetKey, metadata: Any) -> Target:
    with concerning(key.to_user_string()):
        options = TableOptions.of(metadata)
        return Target(key, table_access(lake, key, options), options)


def _changes(step: Step | None, name: str) -> Changes:
    asset = step.only_asset() if step else None
    if step is None or asset is None or not isinstance(asset[1], LakeIOManager):
        raise InputError(
            f"input {name!r} is Changes, which needs a step with one asset, stored by LakeIOManager, to keep "
            "its cursor. Annotate it as pl.LazyFrame, or call `changes` on the table."
        )
    target = _target(asset[1].lake, asset[0].key, asset[0].metadata)
    if target.options.mode == "overwrite":
        raise changes_need_a_mode(name, target.access.name)
    inputs, tags = step.inputs, RunTags.of(step.context.run.tags)

    def feed() -> Feed:
        with concerning(target.access.name):
            return target.change_refresh(inputs, tags).feed(name)

    inputs.changes[name] = Changes(feed)
    return inputs.changes[name]
