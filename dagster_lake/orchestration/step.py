"""The running step. Dagster's calls that are not marked public are made here and nowhere else."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

import dagster as dg

from dagster_lake.table.changes import Changes
from dagster_lake.table.cursors import Source
from dagster_lake.table.refresh import ChangeRefresh


@dataclass
class Inputs:
    """What a step has loaded, for its output to commit and report."""

    sources: dict[str, Source] = field(default_factory=dict)
    asset_keys: dict[str, dg.AssetKey] = field(default_factory=dict)
    changes: dict[str, Changes] = field(default_factory=dict)
    refresh: ChangeRefresh | None = None


# In one process, one IO manager serves all steps, so this cannot live on it.
_INPUTS: WeakKeyDictionary[dg.OpExecutionContext, Inputs] = WeakKeyDictionary()


@dataclass(frozen=True)
class Step:
    context: dg.OpExecutionContext

    @property
    def inputs(self) -> Inputs:
        return _INPUTS.setdefault(self.context, Inputs())

    @property
    def key(self) -> str:
        return self.context.get_step_execution_context().step.key

    def only_asset(self) -> tuple[dg.AssetSpec, object] | None:
        """The asset that the step computes and its IO manager, if it is one op with one asset."""
        context = self.context
        if not context.has_assets_def:
            return None
        assets = context.assets_def
        if len(assets.keys) != 1 or not isinstance(assets.node_def, dg.OpDefinition):
            return None
        if not context.selected_asset_keys:
            return None
        manager = getattr(context.resources, assets.get_io_manager_key_for_asset_key(assets.key), None)
        return assets.get_asset_spec(), manager

    def runs(self) -> list[tuple[dg.DagsterRun, datetime]]:
        """This run, then the one that it re-executes, and so on, each with its time of creation."""
        runs, instance = [], self.context.instance
        run_id: str | None = self.context.run_id
        while run_id and (record := instance.get_run_record_by_id(run_id)):
            runs.append(
                (
                    record.dagster_run,
                    record.create_timestamp.replace(tzinfo=record.create_timestamp.tzinfo or UTC),
                )
            )
            run_id = record.dagster_run.parent_run_id
        return runs

    def set_data_version(self, key: dg.AssetKey, version: str) -> None:
        self.context.set_data_version(key, dg.DataVersion(version))


def current_step() -> Step | None:
    """None outside a run, as under `load_asset_value`."""
    try:
        return Step(dg.OpExecutionContext.get())
    except dg.DagsterInvariantViolationError:
        return None
