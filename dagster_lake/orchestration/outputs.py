"""Commit one of a step's assets, and describe its materialization."""

from typing import Any

import dagster as dg

from dagster_lake.model.errors import InputError, concerning
from dagster_lake.orchestration import reporting
from dagster_lake.orchestration.locations import Lake, update_signpost
from dagster_lake.orchestration.progress import reporting_progress
from dagster_lake.orchestration.refreshes import step_refreshes
from dagster_lake.orchestration.step import Step
from dagster_lake.orchestration.storing import Target, target_of
from dagster_lake.table.refresh import Outcome
from dagster_lake.table.rows import Frame


def store_output(
    lake: Lake, step: Step, spec: dg.AssetSpec, result: Frame, preview_rows: int
) -> tuple[dict[str, Any], str]:
    """The materialization's metadata and data version."""
    target, name = target_of(lake, step, spec), spec.key.to_user_string()
    with concerning(target.access.name):
        # A second write would have the first one's identity, and be taken for its retry.
        if spec.key in step.inputs.stored:
            raise InputError("the step has stored this asset already. Store all of its rows in one call.")
        step.inputs.stored.add(spec.key)
        update_signpost(lake, target)
        with reporting_progress(step, f"Writing {name}", target.access):
            outcome = target.store(step, result, lambda: step_refreshes(step)[spec.key])
        if outcome is None:
            return {reporting.REFRESH: "unchanged", reporting.REASON: "There is no table yet."}, "no table"
        step.context.log.info(f"{name} is at version {outcome.result.version}. {outcome.reason}")
        return _report(step, target, outcome, preview_rows)


def _report(step: Step, target: Target, outcome: Outcome, preview_rows: int) -> tuple[dict[str, Any], str]:
    state, inputs = target.access.format.state(outcome.result.version), step.inputs
    rows_read = sum(source.meter.rows for source in inputs.sources.values())
    versions = {
        inputs.asset_keys[name].to_user_string(): each.state.version for name, each in inputs.sources.items()
    }
    metadata = reporting.write_metadata(outcome, rows_read, versions)
    metadata |= reporting.table_metadata(target.access, target.key, state)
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
    return metadata, reporting.data_version(target.access, state, target.scope)
