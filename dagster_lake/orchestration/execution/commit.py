"""Commit what a step returned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import listed
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.table_options import history_rule, merge_rule
from dagster_lake.orchestration.config.tags import FULL_REFRESH
from dagster_lake.orchestration.execution.code_versions import CodeVersions
from dagster_lake.orchestration.execution.idempotency import write_identity
from dagster_lake.orchestration.execution.moved_lookups import lookup_places, why_to_rebuild
from dagster_lake.orchestration.execution.step_state import StepState, planning, run_tags, state_of
from dagster_lake.orchestration.execution.target import Target
from dagster_lake.storage.best_effort import warn
from dagster_lake.table.api.changes import overlooked
from dagster_lake.table.api.rows import rows_of
from dagster_lake.table.frames.source import Frame
from dagster_lake.table.incremental.refresh import (
    NOTHING_NEW,
    ChangeRefresh,
    NoRows,
    Outcome,
    RefreshKind,
    earlier_outcome,
)
from dagster_lake.table.incremental.source_cursor import CursorRefresh
from dagster_lake.table.merge.scd2 import HistoryMerge
from dagster_lake.table.merge.upsert import Merge
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.transaction.attempt import Write
from dagster_lake.table.transaction.commit import CommitOptions, commit
from dagster_lake.table.write.append import Append, ReplaceWhere
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.table.write.pages import Pages, is_paged
from dagster_lake.table.write.quarantine import Quarantine

_ONLY_LOOKUPS = (
    "Its `Changes` inputs have nothing new. The others are lookups, whose changes start no refresh."
)


@dataclass(frozen=True)
class OwnRefresh:
    """Returned in place of rows by the assets that we build, which know what they have done before."""

    run: Callable[[CommitOptions, ExpectationValidator], Outcome | None]


def commit_result(
    target: Target,
    step: Step,
    result: Frame,
    planned: Callable[[], ChangeRefresh],
    validator: ExpectationValidator,
    quarantine: Quarantine | None,
) -> Outcome | None:
    """None if nothing was written and there is no table."""
    options, inputs = target.options, state_of(step)
    result = Pages(result) if is_paged(result) and not isinstance(result, Pages) else result
    is_asked_in_full = run_tags(step).asks_full_refresh(target.key)
    follows_changes = target.key in inputs.followers or inputs.cursor is not None
    is_repeatable = follows_changes or options["mode"] == "overwrite" or isinstance(result, OwnRefresh)
    identity, is_retry = write_identity(step, target.key, target.scope, is_repeatable=is_repeatable)
    if is_retry and (earlier := earlier_outcome(target.handle, identity, is_repeatable=is_repeatable)):
        return earlier
    if is_asked_in_full and (why := _why_not_in_full(target, result, follows_changes=follows_changes)):
        warn(f"The tag {FULL_REFRESH} replaces none of its rows, because {why}.")
    if (named := run_tags(step).refreshed_assets) and (absent := named - step.computed_in_run()):
        warn(f"The tag {FULL_REFRESH} has no effect on {listed(sorted(absent))}, which the run leaves out.")
    if result is None:
        if (head := target.handle.format.latest()) is None:
            return None
        return Outcome.unchanged(head, "The function returned None, so nothing was written or consumed.")
    commit_options = CommitOptions(
        target.spec,
        identity=identity,
        scope=target.scope,
        late_records=[lambda attempt: quarantine.records(attempt, validator.quarantined, target.scope)]
        if quarantine
        else [],
        gives_up_lost_state=is_asked_in_full,
        judge=inputs.auditor.judge if inputs.auditor else None,
    )
    if isinstance(result, OwnRefresh):
        return result.run(commit_options, validator)
    if options["incremental"]:
        with planning(step):
            sources = list(inputs.sources.values())
            view = target.view_refresh(
                sources, result, commit_options, validator, force_full=is_asked_in_full
            )
            inputs.origins = view.origins()
        return view.run()
    if inputs.cursor:
        return _read_on(target, result, inputs.cursor, validator, commit_options)
    if not follows_changes:
        if isinstance(result, Pages) and _adds_nothing(target, result):
            head = target.handle.recent()
            return Outcome.unchanged(head, "The function gave no page to write.") if head else None
        return _store_whole(target, result, validator, commit_options)
    return _apply_changes(target, step, result, planned(), validator, commit_options)


def _why_not_in_full(target: Target, result: Frame, *, follows_changes: bool) -> str | None:
    if result is None:
        return "its function returned None"
    if target.options["mode"] == "overwrite":
        return None
    if not follows_changes:
        return "it has no `Changes` input or `Cursor` from which a full refresh could compute them again"
    return None if target.options["allow_full_refresh"] else "it has allow_full_refresh=False"


def _apply_changes(
    target: Target,
    step: Step,
    result: Frame,
    refresh: ChangeRefresh,
    validator: ExpectationValidator,
    options: CommitOptions,
) -> Outcome:
    inputs = state_of(step)
    [spec] = (each for each in step.outputs() if each.key == target.key)
    code = CodeVersions(spec.code_version, refresh, target.scope)
    if refresh.kind != "full" and (moved := why_to_rebuild(refresh.base, inputs.lookups, target.scope)):
        raise InputError(f"{moved} Load it before any changes are read, or run a full refresh.")
    if refresh.kind == "unchanged":
        outcome = refresh.commit(NoRows(), options)
        if outcome.reason == NOTHING_NEW and inputs.lookups:
            outcome = replace(outcome, reason=_ONLY_LOOKUPS)
    else:
        logs = [refresh.log(name) for name in inputs.changes if inputs.sources[name].mode == "all"]
        replaces = refresh.rebuilt if target.scope else refresh.kind == "full"
        is_blank = not replaces and isinstance(result, Pages) and _adds_nothing(target, result)
        write = NoRows() if is_blank else _write(target, result, validator, replaces, logs)
        _check_nothing_overlooked(target, inputs)
        options = replace(
            options,
            late_records=[
                *options.late_records,
                lambda attempt: code.records(attempt.base),
                lambda _: lookup_places(inputs.lookups, target.scope),
            ],
            gives_up_lost_state=options.gives_up_lost_state or (bool(replaces) and target.rebuilds_on_gap),
        )
        outcome = refresh.commit(write, options)
    code.warn_if_mixed(refresh.base)
    return outcome


def _read_on(
    target: Target,
    result: Frame,
    refresh: CursorRefresh,
    validator: ExpectationValidator,
    options: CommitOptions,
) -> Outcome | None:
    if refresh.kind == "full":
        write = _write(target, result, validator, target.scope or True)
        return refresh.commit(write, replace(options, gives_up_lost_state=True))
    if isinstance(result, Pages) and (head := target.handle.recent()):
        result.floats = [each.name for each in head.metadata.schema if each.type == "double"]
    if not _adds_nothing(target, result):
        return refresh.commit(_write(target, result, validator, False), options)
    return refresh.commit(NoRows(), options) if target.handle.recent() else None


def _adds_nothing(target: Target, result: Frame) -> bool:
    """Whether it has not even a column, as an empty page of an API, and would not replace rows."""
    if target.options["mode"] == "overwrite" or target.options["delete_missing"]:
        return False
    return isinstance(result, Pages | pl.DataFrame) and not result.schema


def _store_whole(
    target: Target, result: Frame, validator: ExpectationValidator, options: CommitOptions
) -> Outcome:
    overwrites = target.options["mode"] == "overwrite"
    kind: RefreshKind = "full" if overwrites else "incremental"
    written = commit(
        target.handle,
        _write(target, result, validator, overwrites and (target.scope or True)),
        replace(options, refresh=kind),
    )
    if not written.committed:
        return Outcome(written, "unchanged", "The function's rows changed nothing.")
    done = {
        "overwrite": f"replaced the {'partition' if target.scope else 'table'}'s",
        "append": "were appended",
        "merge": "were merged in",
        "scd2": "were added to the history",
    }
    return Outcome(written, kind, f"The function's rows {done[target.options['mode']]}.")


def _write(
    target: Target,
    result: Frame,
    validator: ExpectationValidator,
    replaces: Scope | bool | None,
    logs: Sequence[Sequence[int]] = (),
) -> Write:
    """`replaces` is some partitions, or whether it is the whole table."""
    replaces_rows, replaced = replaces is True, replaces if isinstance(replaces, Scope) else None
    schema_mode = target.options["schema_mode"] or "strict"
    if schema_mode == "overwrite" and not replaces_rows:
        schema_mode = "strict"  # The schema can be replaced only along with the rows.
    rows = validator.checked(rows_of(result))
    if target.options["mode"] == "scd2":
        return HistoryMerge(rows, history_rule(target.options), schema_mode, replaces_rows=replaces_rows)
    if target.options["mode"] == "merge":
        return Merge(
            rows,
            replace(merge_rule(target.options), logs=logs),
            schema_mode,
            replaces_rows=replaces_rows,
            within=target.scope,
            replaced=replaced,
        )
    if replaced:
        return ReplaceWhere(rows, replaced, schema_mode, within=target.scope)
    return Append(rows, schema_mode, replaces_rows=replaces_rows, within=target.scope)


def _check_nothing_overlooked(target: Target, inputs: StepState) -> None:
    appends = target.options["mode"] == "append"
    for name, changes in inputs.changes.items():
        if overlooked(changes, updates_matter=appends):
            raise InputError(
                f"input {name!r} holds {'updates or deletes' if appends else 'deletes'} (in a source "
                "with no key, an update is a delete and an insert), and the asset looked at neither "
                "`.deletes` nor the "
                f"`_change_type` of `.frame`. To apply them, return `{name}.frame` with that column and "
                f'mode="merge". To handle them yourself, read `{name}.deletes`. '
                "To ignore them, give the input "
                'AssetIn(metadata={"changes": "appends"}).'
            )
