"""The table that a step writes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import dagster as dg

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.locations import (
    AssetTable,
    Lookups,
    asset_table,
    begin_reading_pointer,
    default_row_updates,
)
from dagster_lake.orchestration.config.partitions import Partitioning
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.orchestration.config.table_options import table_spec
from dagster_lake.orchestration.config.tags import RunTags
from dagster_lake.orchestration.execution.clashes import check_table_is_its_own
from dagster_lake.orchestration.execution.moved_lookups import why_to_rebuild
from dagster_lake.table.frames.source import Frame
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.incremental.refresh import ChangeRefresh, RefreshPolicy
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.metadata.spec import RowUpdates, TableSpec
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.transaction.mirror_guards import check_may_be_marked
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.views.refresh import ViewPolicy, ViewRefresh


@dataclass(frozen=True)
class Target(AssetTable):
    """The table that a step writes."""

    scope: Scope | None
    is_in_development: bool = False
    """Its inputs have no holds and can move, so it rebuilds at a gap."""
    default_row_updates: RowUpdates | None = None

    @property
    def spec(self) -> TableSpec:
        return replace(
            table_spec(self.options),
            prefers_partition_by=self.scope.columns if self.scope else (),
            default_row_updates=self.default_row_updates,
        )

    @property
    def rebuilds_on_gap(self) -> bool:
        return self.is_in_development or self.options["on_gap"] == "rebuild"

    def change_refresh(
        self, sources: Sequence[Source], lookups: Sequence[Source], tags: RunTags
    ) -> ChangeRefresh:
        options, reason = self.options, why_to_rebuild(self.handle.recent(), lookups, self.scope)
        if tags.asks_full_refresh(self.key) and options["allow_full_refresh"]:
            reason = "A full refresh was asked for."
        policy = RefreshPolicy(
            max_hold_age=options["max_hold_age"],
            reason_to_rebuild=reason,
            allows_full=options["allow_full_refresh"],
            rebuild_on_gap=self.rebuilds_on_gap,
            is_sequenced=bool(options["sequence_by"]),
            appends=options["mode"] == "append",
        )
        return ChangeRefresh(self.handle, sources, policy, self.scope)

    def view_refresh(
        self,
        sources: Sequence[Source],
        result: Frame,
        commit_options: CommitOptions,
        validator: ExpectationValidator,
        *,
        force_full: bool,
        is_dry_run: bool = False,
    ) -> ViewRefresh:
        check_may_be_marked(self.handle.recent(), self.spec.properties)  # Before a source is held.
        options = self.options
        policy = ViewPolicy(
            None if is_dry_run else options["max_hold_age"],
            force_full,
            options["incremental"] == "require",
            options["schema_mode"] or "overwrite",
        )
        return ViewRefresh(self.handle, sources, result, policy, commit_options, validator)


def lookups_of(step: Step | None) -> Lookups:
    return step.remembered("lookups", partial(new_lookups, step)) if step else Lookups()


def new_lookups(step: Step | None) -> Lookups:
    return Lookups(step.context.run_id if step else None)


def own_target(step: Step) -> tuple[Lake, Target]:
    """Of an asset that we build."""
    [spec] = step.outputs()
    if (lake := getattr(step.io_manager_of(spec.key), "lake", None)) is None:
        raise InputError("it must be stored by LakeIOManager. Give it that.", spec.key.to_user_string())
    return lake, target_of(lake, step, spec)


def target_of(lake: Lake, step: Step, spec: dg.AssetSpec) -> Target:
    with error_context(spec.key.to_user_string()):
        begin_reading_pointer(lake, spec.key, lookups_of(step))
    table = asset_table(lake, spec.key, spec.metadata, lookups_of(step))
    with error_context(table.handle.name):
        check_table_is_its_own(lake, step, spec)
    target = Target(
        **vars(table),
        scope=None,
        is_in_development=bool(lake.defer_to),
        default_row_updates=default_row_updates(lake),
    )
    if spec.partitions_def is None:
        return target
    with error_context(table.handle.name):
        partitioning = Partitioning.of(spec.partitions_def, table.options["partition_expr"])
        if (own := step.partitions()) is None:
            raise InputError("the asset is partitioned, and the run has no partition. Give it one.")
    return replace(target, scope=partitioning.scope(own[1]))
