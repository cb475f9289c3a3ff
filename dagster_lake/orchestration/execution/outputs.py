"""Commit one of a step's assets, and describe its materialization."""

from collections.abc import Sequence
from contextlib import suppress

import dagster as dg

from dagster_lake.model.errors import InputError, LakeError, error_context
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.audits import Audit
from dagster_lake.orchestration.config.locations import quarantine_table, update_location_pointer
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.orchestration.config.table_options import parse_table_options
from dagster_lake.orchestration.execution import reporting
from dagster_lake.orchestration.execution.auditing import auditor_for
from dagster_lake.orchestration.execution.change_inputs import step_refreshes
from dagster_lake.orchestration.execution.commit import commit_result
from dagster_lake.orchestration.execution.progress import reporting_progress
from dagster_lake.orchestration.execution.step_state import Stored, state_of
from dagster_lake.orchestration.execution.target import Target, lookups_of, target_of
from dagster_lake.storage.best_effort import after_commit, collecting_warnings
from dagster_lake.table.frames.source import Frame
from dagster_lake.table.incremental.refresh import NoRows, Outcome
from dagster_lake.table.transaction.commit import CommitOptions, commit
from dagster_lake.table.write.expectations import Expect, ExpectationValidator
from dagster_lake.table.write.quarantine import Quarantine, has_outbox

_NO_TABLE = Stored({reporting.REFRESH: "unchanged", reporting.REASON: "There is no table yet."}, "no table")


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
    audits: Sequence[Audit] = (),
) -> Stored:
    stored = state_of(step).stored
    if spec.key not in stored:
        stored[spec.key] = _store(lake, step, spec, result, preview_rows, validator, audits)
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
    audits: Sequence[Audit],
) -> Stored:
    target, name = target_of(lake, step, spec), spec.key.to_user_string()
    with collecting_warnings() as warnings:
        try:
            with (
                error_context(target.handle.name),
                reporting_progress(step, f"Writing {name}", target.handle),
                state_of(step).stopwatch.running(),
            ):
                state_of(step).auditor = auditor_for(lake, step, target, audits) if audits else None
                outcome = _commit(lake, step, target, result, validator)
            stored = _report(step, target, outcome, preview_rows) if outcome else _NO_TABLE
            # Inputs are read on other threads, whose warnings are not collected.
            handles = (
                [target.handle, *(each.handle for each in state_of(step).sources.values())] if outcome else []
            )
            warnings += filter(None, (each.store.cache.problem for each in handles if each.store.cache))
        finally:
            for text in (texts := list(dict.fromkeys(warnings))):
                step.context.log.warning(f"{name}: {text}")
    return (
        stored._replace(metadata={**stored.metadata, reporting.WARNINGS: "\n".join(texts)})
        if texts
        else stored
    )


def _commit(
    lake: Lake, step: Step, target: Target, result: Frame, validator: ExpectationValidator
) -> Outcome | None:
    # First, so that after a crash readers miss the table instead of reading the one left behind.
    update_location_pointer(lake, target, lookups_of(step))
    quarantines = any(each.on_violation == "quarantine" for each in validator.expectations)
    quarantine = Quarantine(target.handle, quarantine_table(lake, target).handle) if quarantines else None
    if quarantine:
        # After a restore, the commit must find every undone batch there. A failure is met again below.
        with suppress(LakeError):
            quarantine.deliver()
    outcome = commit_result(
        target, step, result, lambda: step_refreshes(step)[target.key], validator, quarantine
    )
    if outcome and (auditor := state_of(step).auditor) and not auditor.verdicts:  # It had nothing to write.
        commit(target.handle, NoRows(), CommitOptions(judge=auditor.judge))
    with after_commit("its quarantined rows wait for the next run"):
        # Rows can still be due from a rule that is gone.
        if outcome and (quarantine or has_outbox(target.handle)):
            (quarantine or Quarantine(target.handle, quarantine_table(lake, target).handle)).deliver()
    return outcome


def _report(step: Step, target: Target, outcome: Outcome, preview_rows: int) -> Stored:
    """Whatever fails here, the version is told, since the next steps are pinned by it."""
    inputs, version = state_of(step), outcome.result.version
    step.context.log.info(f"{target.key.to_user_string()} is at version {version}. {outcome.reason}")
    rows_read = sum(source.meter.rows for source in inputs.sources.values())
    versions = {
        inputs.asset_keys[name].to_user_string(): each.state.version for name, each in inputs.sources.items()
    }
    metadata, data_version = (
        reporting.write_metadata(outcome, rows_read, versions),
        f"{version}@{step.context.run_id}",
    )
    with after_commit("the table could not be described"):
        metadata |= reporting.cost_metadata(inputs.sources, inputs.stopwatch)
        state = target.handle.format.state(version)
        data_version = reporting.data_version(target.handle, state, target.scope)
        column_lineage = {
            name: [dg.TableColumnDep(inputs.asset_keys[each], column) for each, column in sorted(origins)]
            for name, origins in inputs.origins.items()
        }
        metadata |= reporting.table_metadata(target.handle, target.key, state, column_lineage)
        metadata["dagster/row_count"] = reporting.count(state.row_count())
        # A refresh with nothing to do reads no data file, not even for this.
        is_idle = outcome.kind == "unchanged"
        if preview_rows > 0 and not (is_idle and target.scope):
            with after_commit("its rows could not be previewed"):
                shown = _last_preview(step, target, Stored(metadata, data_version)) if is_idle else None
                metadata[reporting.PREVIEW] = shown or reporting.preview(state, preview_rows, target.scope)
    return Stored(metadata, data_version)


def _last_preview(step: Step, target: Target, now: Stored) -> object:
    """Unless the rows or the columns have changed since, as by hand."""
    event = step.context.instance.get_latest_materialization_event(target.key)
    if not event or not (last := event.asset_materialization):
        return None
    columns = last.metadata.get(reporting.COLUMN_SCHEMA)
    is_same = (last.tags or {}).get("dagster/data_version") == now.data_version and (
        columns is not None and columns.value == now.metadata[reporting.COLUMN_SCHEMA]
    )
    return last.metadata.get(reporting.PREVIEW) if is_same else None
