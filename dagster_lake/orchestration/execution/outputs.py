"""Commit one of a step's assets, and describe its materialization."""

from collections.abc import Sequence
from dataclasses import replace

import dagster as dg

from dagster_lake.model.errors import InputError, SchemaError, error_context
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.locations import quarantine_table, update_location_pointer
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.orchestration.config.table_options import parse_table_options
from dagster_lake.orchestration.execution import reporting
from dagster_lake.orchestration.execution.change_inputs import step_refreshes
from dagster_lake.orchestration.execution.commit import commit_result
from dagster_lake.orchestration.execution.progress import reporting_progress
from dagster_lake.orchestration.execution.step_state import Stored, state_of
from dagster_lake.orchestration.execution.target import Target, target_of
from dagster_lake.table.frames.source import Frame
from dagster_lake.table.incremental.refresh import Outcome
from dagster_lake.table.write.expectations import Expect, ExpectationValidator
from dagster_lake.table.write.quarantine import Quarantine


def validator_for(spec: dg.AssetSpec, expectations: Sequence[Expect]) -> ExpectationValidator:
    with error_context(spec.key.to_user_string()):
        options = parse_table_options(spec.metadata)
    return ExpectationValidator(
        expectations, options["delete_when"], merges=options["mode"] in ("merge", "scd2")
    )


def store_output(
    lake: Lake,
    step: Step,
    spec: dg.AssetSpec,
    result: Frame,
    preview_rows: int,
    validator: ExpectationValidator,
) -> Stored:
    stored = state_of(step).stored
    if spec.key not in stored:
        stored[spec.key] = _store(lake, step, spec, result, preview_rows, validator)
    elif (
        result is not None
    ):  # A second write would have the first one's identity, and be taken for its retry.
        raise InputError(
            "the step has stored this asset already. Store all of its rows in one call.",
            spec.key.to_user_string(),
        )
    return stored[spec.key]


def _store(
    lake: Lake,
    step: Step,
    spec: dg.AssetSpec,
    result: Frame,
    preview_rows: int,
    validator: ExpectationValidator,
) -> Stored:
    target, name = target_of(lake, step, spec), spec.key.to_user_string()
    if (follower := state_of(step).followers.get(spec.key)) and follower.handle.name == target.handle.name:
        target = replace(target, handle=follower.handle)  # It has read the table's metadata already.
    with error_context(target.handle.name):
        update_location_pointer(lake, target)
        quarantines = any(each.on_violation == "quarantine" for each in validator.expectations)
        quarantine = Quarantine(target.handle, quarantine_table(lake, target).handle) if quarantines else None
        with reporting_progress(step, f"Writing {name}", target.handle):
            try:
                outcome = commit_result(
                    target, step, result, lambda: step_refreshes(step)[spec.key], validator, quarantine
                )
            except SchemaError as error:
                if target.scope and 'schema_mode="overwrite"' in error.message:
                    error.message += (
                        " A partition's run cannot do that: do it on `lake.table(key)`, then backfill."
                    )
                raise
            if quarantine:
                quarantine.deliver()
        if outcome is None:
            return Stored(
                {reporting.REFRESH: "unchanged", reporting.REASON: "There is no table yet."}, "no table"
            )
        step.context.log.info(f"{name} is at version {outcome.result.version}. {outcome.reason}")
        return _report(step, target, outcome, preview_rows)


def _report(step: Step, target: Target, outcome: Outcome, preview_rows: int) -> Stored:
    state, inputs = target.handle.format.state(outcome.result.version), state_of(step)
    rows_read = sum(source.meter.rows for source in inputs.sources.values())
    versions = {
        inputs.asset_keys[name].to_user_string(): each.state.version for name, each in inputs.sources.items()
    }
    metadata = reporting.write_metadata(outcome, rows_read, versions)
    column_lineage = {
        name: [dg.TableColumnDep(inputs.asset_keys[each], column) for each, column in sorted(origins)]
        for name, origins in inputs.origins.items()
    }
    metadata |= reporting.table_metadata(target.handle, target.key, state, column_lineage)
    metadata["dagster/row_count"] = reporting.count(state.row_count())
    if preview_rows > 0:
        # A refresh with nothing to do reads no data file, not even for this.
        is_current = outcome.kind == "unchanged" and target.scope is None
        last = step.context.instance.get_latest_materialization_event(target.key) if is_current else None
        shown = (
            last and last.asset_materialization and last.asset_materialization.metadata.get(reporting.PREVIEW)
        )
        if shown or not (target.scope and outcome.kind == "unchanged"):
            metadata[reporting.PREVIEW] = shown or reporting.preview(state, preview_rows, target.scope)
    return Stored(metadata, reporting.data_version(target.handle, state, target.scope))
