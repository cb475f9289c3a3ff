"""The running step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import dagster as dg

from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.compat.known_assets import KnownAssets
from dagster_lake.orchestration.config.partitions import PartitionsDef

_Value = TypeVar("_Value")

UNFINISHED = [
    getattr(dg.DagsterRunStatus, name)
    for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
]


@dataclass(frozen=True)
class Step:
    context: dg.OpExecutionContext

    def remembered(self, name: str, make: Callable[[], _Value]) -> _Value:
        """Made once and kept on the context, since in one process one IO manager serves all steps."""
        attributes, name = vars(self.context), f"_lake_{name}"
        return attributes[name] if name in attributes else attributes.setdefault(name, make())

    @property
    def key(self) -> str:
        return self.context.get_step_execution_context().step.key

    @property
    def started(self) -> datetime:
        """When the run did."""
        record = self.context.instance.get_run_record_by_id(self.context.run_id)
        return (
            datetime.fromtimestamp(record.start_time, UTC)
            if record and record.start_time
            else datetime.now(UTC)
        )

    @property
    def is_one_op(self) -> bool:
        return self.context.has_assets_def and isinstance(self.context.assets_def.node_def, dg.OpDefinition)

    def outputs(self) -> list[dg.AssetSpec]:
        """The assets that the step computes in this run."""
        context = self.context
        keys = sorted(context.selected_asset_keys) if context.has_assets_def else []
        return [context.assets_def.get_asset_spec(key) for key in keys]

    def io_manager_of(self, key: dg.AssetKey) -> object:
        return getattr(
            self.context.resources, self.context.assets_def.get_io_manager_key_for_asset_key(key), None
        )

    def partitions(self) -> tuple[PartitionsDef, Sequence[str]] | None:
        """Those that the step computes."""
        context = self.context
        definition = next((spec.partitions_def for spec in self.outputs() if spec.partitions_def), None)
        if definition is None or not (context.has_partition_key or context.has_partition_key_range):
            return None
        return definition, [context.partition_key] if context.has_partition_key else context.partition_keys

    def partitions_read(self, key: dg.AssetKey) -> tuple[PartitionsDef | None, Sequence[str] | None]:
        """Those of an upstream that the partition mapping gives the step."""
        context = self.context
        name = context.assets_def.input_names_by_node_key.get(key) if self.is_one_op else None
        if name is None:
            raise InputError(
                f"the step does not depend on {key.to_user_string()}. Add it to the asset's `deps`."
            )
        definition = context.job_def.asset_layer.get(key).partitions_def
        return (definition, context.asset_partition_keys_for_input(name)) if definition else (None, None)

    def reads_all_partitions(self, upstream: dg.AssetKey) -> bool:
        graph = self.context.job_def.asset_layer.asset_graph
        children = [spec.key for spec in self.outputs() if upstream in graph.get(spec.key).parent_keys]
        return bool(children) and all(
            isinstance(graph.get_partition_mapping(each, upstream), dg.AllPartitionMapping)
            for each in children
        )

    @property
    def known_assets(self) -> KnownAssets:
        """Also those that the run does not select. A job of plain ops that is run in process knows none."""
        if self._repository and not self.context.has_assets_def:
            return KnownAssets(self._repository.asset_graph)
        graph = self.context.job_def.asset_layer.asset_graph
        return KnownAssets(getattr(graph, "source_asset_graph", graph))

    def asset_names(self) -> tuple[set[str], bool]:
        """The keys of the assets in sight, and whether those are all of the code location's."""
        graphs = [self.known_assets.graph, *([self._repository.asset_graph] if self._repository else [])]
        names = {key.to_user_string() for graph in graphs for key in graph.get_all_asset_keys()}
        return names, self._repository is not None

    def computed_in_run(self) -> set[str]:
        """The keys of the run's assets."""
        return {key.to_user_string() for key in self.context.job_def.asset_layer.executable_asset_keys}

    def declared_lake(self, resource_key: str) -> object:
        """The resource, or its `lake` if it has one. A step starts only the resources that it needs."""
        resource = self.context.job_def.resource_defs.get(resource_key)
        declared = getattr(resource and resource.resource_fn, "__self__", None)
        return getattr(declared, "lake", declared)

    @property
    def _repository(self) -> Any:
        # Its `repository_def` is an assertion failure for a job that is run in process.
        return self.context.get_step_execution_context()._execution_data.repository_def

    def runs(self) -> list[tuple[dg.DagsterRun, datetime]]:
        """This run, then the one that it re-executes, and so on, each with its time of creation."""
        return self.remembered("runs", self._fetch_runs)

    def _fetch_runs(self) -> list[tuple[dg.DagsterRun, datetime]]:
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
