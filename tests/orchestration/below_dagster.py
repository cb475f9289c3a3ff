"""Run assets without Dagster's executor and event log, which take most of the time of a small refresh.

Everything of ours below the IO manager runs as it does in a step. The inputs are read at their newest version
or by the run's tags, there are no retries or check results, and an upstream's partitions are not mapped.
`make test-formats` runs the same tests through Dagster.
"""

import inspect
import logging
import uuid
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import dagster as dg

from dagster_lake.orchestration.compat.known_assets import EXPECTATIONS
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.locations import asset_table
from dagster_lake.orchestration.execution.inputs import Upstream, load_input
from dagster_lake.orchestration.execution.outputs import store_output, validator_for
from dagster_lake.orchestration.execution.type_handlers import wanted_form
from tests.orchestration.harness import Pipeline


class PipelineBelowDagster(Pipeline):
    def _materialize(self, assets, selection, partition, tags):
        """Computes the selected assets in the order given."""
        specs = {spec.key: spec for each in assets for spec in getattr(each, "specs", [each])}
        return [
            self._compute(asset, specs, _Context(asset, assets, selection, self.resources, partition, tags))
            for asset in selection
        ]

    def _compute(self, asset, specs, context):
        step, lake, arguments = Step(context), self.resources["io_manager"].lake, {}
        function = asset.op.compute_fn.decorated_fn
        validator = validator_for(specs[asset.key], getattr(function, EXPECTATIONS, ()))
        function = function.__wrapped__ if validator.expectations else function
        for name, key in asset.keys_by_input_name.items():
            assert specs[key].partitions_def is None, "A partitioned upstream needs Dagster."
            upstream, declared = Upstream(asset_table(lake, key, specs[key].metadata)), asset.op.ins[name]
            form = wanted_form(declared.dagster_type.typing_type)
            arguments[name] = load_input(lake, step, upstream, name, declared.metadata, form)
        if "context" in inspect.signature(function).parameters:
            arguments["context"] = context
        result = function(**arguments)
        result = result.value if isinstance(result, dg.MaterializeResult) else result
        stored = store_output(lake, step, specs[asset.key], result, 0, validator)
        tags = {"dagster/data_version": stored.data_version}
        return dg.AssetMaterialization(asset.key, metadata=stored.metadata, tags=tags)


class _Context:
    """What `Step` asks of an `OpExecutionContext`."""

    has_assets_def, retry_number, log = True, 0, logging.getLogger(__name__)

    def __init__(self, asset, assets, selection, resources, partition, tags):
        self._computed = [each.key for each in selection]
        self.assets_def, self.selected_asset_keys, self._assets = asset, asset.keys, assets
        self.resources = SimpleNamespace(**resources)
        self.run_id = str(uuid.uuid4())
        self.run = dg.DagsterRun("job", self.run_id, tags=tags)
        self.instance = _InstanceWithoutEvents(self.run)
        self.has_partition_key_range = isinstance(partition, tuple)
        self.has_partition_key, self.partition_key = isinstance(partition, str), partition
        if partition:
            ends = partition if self.has_partition_key_range else (partition, partition)
            self.partition_keys = asset.partitions_def.get_partition_keys_in_range(
                dg.PartitionKeyRange(*ends)
            )

    @property
    def op_execution_context(self):
        return self

    @property
    def job_def(self):
        graph = dg.Definitions(self._assets).resolve_asset_graph()
        layer = SimpleNamespace(asset_graph=graph, executable_asset_keys=self._computed)
        return SimpleNamespace(asset_layer=layer)

    def get_step_execution_context(self):
        step = SimpleNamespace(key=self.assets_def.op.name)
        return SimpleNamespace(step=step, _execution_data=SimpleNamespace(repository_def=None))


class _InstanceWithoutEvents:
    def __init__(self, run):
        now = datetime.now(UTC)
        # The times of quick commits run a little ahead of the clock, and the run must see those commits.
        started = (now + timedelta(minutes=1)).timestamp()
        self._record = SimpleNamespace(dagster_run=run, create_timestamp=now, start_time=started)

    def get_run_record_by_id(self, run_id):
        return self._record

    def fetch_materializations(self, *_, **__):
        return SimpleNamespace(records=[], cursor=None, has_more=False)

    fetch_observations = fetch_materializations
