"""Commit what a step returned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import dagster as dg

from dagster_lake.model.errors import InputError, concerning
from dagster_lake.orchestration.compat.step import Inputs, Step
from dagster_lake.orchestration.config.locations import AssetTable, Lake, asset_table
from dagster_lake.orchestration.config.partitions import Partitioning
from dagster_lake.orchestration.config.tags import RunTags
from dagster_lake.orchestration.execution.idempotency import write_identity
from dagster_lake.table.api.changes import overlooked
from dagster_lake.table.frames.source import Frame, Rows
from dagster_lake.table.incremental.cursors import Source
from dagster_lake.table.incremental.refresh import (
    ChangeRefresh,
    NoRows,
    Outcome,
    RefreshKind,
    RefreshPolicy,
    earlier_outcome,
)
from dagster_lake.table.merge.scd2 import HistoryMerge
from dagster_lake.table.merge.upsert import Merge
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.transaction.commit import Terms, Write, WriteResult, commit
from dagster_lake.table.write.append import Append, ReplaceWhere
from dagster_lake.table.write.expectations import Gate
from dagster_lake.table.write.quarantine import Quarantine
from dagster_lake.views.refresh import ViewPolicy, ViewRefresh


@dataclass(frozen=True)
class OwnRefresh:
    """Returned in place of rows by the assets that we build, which know what they have done before."""

    run: Callable[[Terms, Gate], Outcome | None]


@dataclass(frozen=True)
class Target(AssetTable):
    """The table that a step writes."""

    scope: Scope | None

    def change_refresh(self, sources: Sequence[Source], tags: RunTags) -> ChangeRefresh:
        options = self.options
        policy = RefreshPolicy(
            max_hold_age=options.max_hold_age,
            force_full=tags.full_refresh and options.allow_full_refresh,
            rebuild_on_gap=options.on_gap == "rebuild",
            is_sequenced=options.sequence_by is not None,
            appends=options.mode == "append",
        )
        return ChangeRefresh(self.access, sources, policy, self.scope)

    def view_refresh(
        self, sources: Sequence[Source], result: Frame, terms: Terms, gate: Gate, *, force_full: bool
    ) -> ViewRefresh:
        options = self.options
        policy = ViewPolicy(
            options.max_hold_age, force_full, options.view == "require", options.schema_mode or "overwrite"
        )
        return ViewRefresh(self.access, sources, result, policy, terms, gate)

    def store(
        self,
        step: Step,
        result: Frame,
        planned: Callable[[], ChangeRefresh],
        gate: Gate,
        quarantine: Quarantine | None,
    ) -> Outcome | None:
        """None if nothing was written and there is no table."""
        options, inputs, tags = self.options, step.inputs, RunTags.of(step.context.run.tags)
        follows_changes = self.key in inputs.followers
        is_repeatable = follows_changes or options.mode == "overwrite" or isinstance(result, OwnRefresh)
        identity, is_retry = write_identity(step, self.key, self.scope, is_repeatable=is_repeatable)
        if is_retry and (earlier := earlier_outcome(self.access, identity, is_repeatable=is_repeatable)):
            return earlier
        if result is None:
            if (head := self.access.format.latest()) is None:
                return None
            return Outcome(
                WriteResult(head.version, False),
                "unchanged",
                "The function returned None, so nothing was written or consumed.",
            )

        declaration = replace(
            options.declaration, prefers_partition_by=self.scope.columns if self.scope else ()
        )
        terms = Terms(declaration, identity=identity, scope=self.scope)
        if quarantine:
            terms = replace(terms, late_records=lambda attempt: quarantine.records(attempt, gate.quarantined))
        if isinstance(result, OwnRefresh):
            return result.run(terms, gate)
        if options.view:
            view = self.view_refresh(
                list(inputs.sources.values()), result, terms, gate, force_full=tags.full_refresh
            )
            inputs.origins = view.origins()
            return view.run()
        if not follows_changes:
            return self._store_whole(result, gate, terms)
        if tags.full_refresh and not options.allow_full_refresh:
            step.context.log.warning(
                f"{self.key.to_user_string()} has allow_full_refresh=False, and keeps its rows."
            )
        refresh = planned()
        if refresh.kind == "unchanged":
            return refresh.commit(NoRows(), terms)
        by_commit = any(inputs.sources[name].kind == "all" for name in inputs.changes)
        write = self._write(
            result,
            gate,
            refresh.rebuilt if self.scope else refresh.kind == "full",
            by_commit=by_commit,
        )
        self._check_nothing_overlooked(inputs)
        return refresh.commit(write, terms)

    def _store_whole(self, result: Frame, gate: Gate, terms: Terms) -> Outcome:
        overwrites = self.options.mode == "overwrite"
        kind: RefreshKind = "full" if overwrites else "incremental"
        written = commit(
            self.access,
            self._write(result, gate, overwrites and (self.scope or True)),
            replace(terms, refresh=kind),
        )
        if not written.committed:
            return Outcome(written, "unchanged", "The function's rows changed nothing.")
        done = {
            "overwrite": f"replaced the {'partition' if self.scope else 'table'}'s",
            "append": "were appended",
            "merge": "were merged in",
            "scd2": "were added to the history",
        }
        return Outcome(written, kind, f"The function's rows {done[self.options.mode]}.")

    def _write(
        self, result: Frame, gate: Gate, replaces: Scope | bool | None, *, by_commit: bool = False
    ) -> Write:
        """`replaces` is some partitions, or whether it is the whole table."""
        replaces_rows, replaced = replaces is True, replaces if isinstance(replaces, Scope) else None
        schema_mode = self.options.schema_mode or "strict"
        if schema_mode == "overwrite" and not replaces_rows:
            schema_mode = "strict"  # The schema can be replaced only along with the rows.
        rows = gate.checked(Rows.of(result))
        if self.options.mode == "scd2":
            return HistoryMerge(rows, self.options.history_rule, schema_mode, replaces_rows=replaces_rows)
        if self.options.mode == "merge":
            return Merge(
                rows,
                replace(self.options.merge_rule, by_commit=by_commit),
                schema_mode,
                replaces_rows=replaces_rows,
                within=self.scope,
                replaced=replaced,
            )
        if replaced:
            return ReplaceWhere(rows, replaced, schema_mode, within=self.scope)
        return Append(rows, schema_mode, replaces_rows=replaces_rows, within=self.scope)

    def _check_nothing_overlooked(self, inputs: Inputs) -> None:
        appends = self.options.mode == "append"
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


def own_target(step: Step) -> tuple[Lake, Target]:
    """Of an asset that we build."""
    [spec] = step.outputs()
    if (lake := getattr(step.io_manager_of(spec.key), "lake", None)) is None:
        raise InputError("it must be stored by LakeIOManager. Give it that.", spec.key.to_user_string())
    return lake, target_of(lake, step, spec)


def target_of(lake: Lake, step: Step, spec: dg.AssetSpec) -> Target:
    table = asset_table(lake, spec.key, spec.metadata)
    if spec.partitions_def is None:
        return Target(**vars(table), scope=None)
    with concerning(table.access.name):
        partitioning = Partitioning.of(spec.partitions_def, table.options.partition_expr)
        if (own := step.partitions()) is None:
            raise InputError("the asset is partitioned, and the run has no partition. Give it one.")
    return Target(**vars(table), scope=partitioning.scope(own[1]))
