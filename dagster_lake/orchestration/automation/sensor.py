"""A sensor that starts downstream work when a table's rows change."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from dagster_lake.model.digest import digest
from dagster_lake.model.errors import GapError, InputError, MissingFileError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.model.stored import StoredRecord
from dagster_lake.orchestration.assets.sources import observed, was_put_back
from dagster_lake.orchestration.automation.waiting import Waiting, sort_out
from dagster_lake.orchestration.compat.asset_graph import AssetGraph
from dagster_lake.orchestration.compat.step import UNFINISHED
from dagster_lake.orchestration.config.dagster_arguments import AssetName, key_of
from dagster_lake.orchestration.config.locations import AssetTable, asset_table, find_table
from dagster_lake.orchestration.config.partitions import Partitioning
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.orchestration.config.tags import RunTags
from dagster_lake.orchestration.execution import reporting
from dagster_lake.orchestration.maintenance.assets import MAINTENANCE_TAG
from dagster_lake.orchestration.maintenance.tables import lake_in
from dagster_lake.table.changes.affected_partitions import touched_keys
from dagster_lake.table.metadata.history import commit_identity

_DATA_VERSION_TAGS = "dagster/data_version", "dagster/data_version_is_user_provided"

_Due = dict[dg.AssetKey, set[str | None]]
"""The partitions to run, or None for an asset that has none."""


class _Seen(StoredRecord):
    table_id: str
    version: int
    data_version: str
    children: list[str]
    identity: int | None = None
    """Of the commit of `version`."""
    waiting: dict[str, Waiting] = Field(default_factory=dict)
    """By child."""


class _Cursor(StoredRecord):
    tables: dict[str, _Seen]
    waiting: dict[str, list[str]]
    """By asset, the partitions that are due once they exist and their inputs can be read. "" for none."""
    held: dict[str, list[str | None]]
    """Those that are due once other runs have finished."""


def build_lake_sensor(
    sources: Iterable[AssetName],
    target: Iterable[AssetName] | dg.AssetSelection | None = None,
    *,
    name: str = "lake_sensor",
    minimum_interval_seconds: int = 30,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.RUNNING,
    run_tags: Mapping[str, str] | None = None,
    resource_key: str = "lake",
) -> dg.SensorDefinition:
    """Define a sensor that watches tables, and runs what depends on them when their rows change.

    It records each change as an observation. A partitioned asset is run for only the partitions that the
    changes touch.

    Args:
        sources: The tables to watch, such as those of `lake_source`.
        target: The assets that it may run. By default all downstream, except for maintenance and for assets
            with an automation condition, which follow the observations by themselves.
        name: Each sensor needs its own.
        minimum_interval_seconds: The least time between two looks at the tables.
        default_status: Whether the sensor starts switched on.
        run_tags: Tags for the runs.
        resource_key: The key under which the definitions hold the `LakeResource`.

    Example::

        payments = lake_source("payments", uri="s3://finance/payments")
        sensor = build_lake_sensor([payments])
    """
    if isinstance(sources, str | dg.AssetsDefinition) or not (keys := [key_of(each) for each in sources]):
        raise InputError("A lake sensor needs tables to watch. Give a list of them as `sources`.")
    tags = RunTags.of(run_tags or {})
    selection: dg.AssetSelection
    if target is None:
        selection = dg.AssetSelection.assets(*keys).downstream(include_self=False) - dg.AssetSelection.tag(
            MAINTENANCE_TAG, ""
        )
    elif isinstance(target, dg.AssetSelection):
        selection = target
    else:
        groups = (each.keys if isinstance(each, dg.AssetsDefinition) else [key_of(each)] for each in target)
        selection = dg.AssetSelection.assets(*(key for group in groups for key in group))

    @dg.sensor(
        name=name,
        asset_selection=selection,
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
        required_resource_keys={resource_key},
        description=f"Starts runs when the rows of {', '.join(key.to_user_string() for key in keys)} change.",
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        # Two runs of one asset at once would have one of them fail, and its changes wait for the next.
        if context.instance.get_runs(
            dg.RunsFilter(tags={"dagster/sensor_name": name}, statuses=UNFINISHED), limit=1
        ):
            return dg.SensorResult(skip_reason="Its earlier runs have not finished.")
        lake = lake_in(context.resources, resource_key)
        graph = AssetGraph(context, selection, skips_automated=target is None)
        # Here and not in the run, which would not be repeated.
        tags.check_assets(graph.names(), is_whole=True)
        with dg.partition_loading_context(dynamic_partitions_store=context.instance):
            return _Tick(context, lake, graph, keys).result(run_tags or {})

    return sensor


class _Tick:
    def __init__(
        self, context: dg.SensorEvaluationContext, lake: Lake, graph: AssetGraph, sources: list[dg.AssetKey]
    ) -> None:
        self._context = context
        self._lake = lake
        self._graph = graph
        self._sources = sources
        self._before = (
            _Cursor.parse(context.cursor, "the sensor's cursor")
            if context.cursor
            else _Cursor(tables={}, waiting={}, held={})
        )
        self._seen = dict(self._before.tables)
        self._observations: list[Any] = []
        self._due: _Due = defaultdict(set)

    def result(self, tags: Mapping[str, str]) -> dg.SensorResult:
        graph, before = self._graph, self._before
        earlier: list[tuple[str, Sequence[str | None]]] = [*before.waiting.items(), *before.held.items()]
        for name, keys in earlier:
            if (key := dg.AssetKey.from_user_string(name)) in graph.targets:
                self._due[key] |= set(keys)
        failures: dict[dg.AssetKey, Exception] = {}
        for key, children in graph.watched(self._sources).items():
            # Work that was held back goes first, or a busy source would hold it back for good.
            if before.held and key in self._sources:
                continue
            try:
                table = find_table(self._lake, key, graph.metadata(key))
                with error_context(table.handle.name):
                    self._look_at(table, children)
            except Exception as error:  # One table in trouble must not stop the work on the others.
                self._context.log.error(f"{key.to_user_string()} cannot be read. {error}", exc_info=True)
                failures[key] = error
        ready, waiting = self._existing(graph.needing(failures))
        if failures.keys() >= set(self._sources) and not ready:
            raise failures[self._sources[0]]
        runs, held = self._runs(ready)
        cursor = _Cursor(tables=self._seen, waiting=waiting, held=held)
        moment = (self._context.cursor, cursor.model_dump_json())
        requests = [
            dg.RunRequest(
                # A tick that is repeated after a crash asks for the same runs.
                run_key=f"{digest(repr([moment, sorted(keys), partition])):x}"
                if self._context.cursor
                else None,
                asset_selection=sorted(keys),
                partition_key=partition,
                tags=tags,
            )
            for (_, partition), keys in runs.items()
        ]
        unread = "".join(f" {key.to_user_string()} cannot be read." for key in failures)
        return dg.SensorResult(
            requests,
            None if requests else f"No rows have changed that need a run.{unread}",
            moment[1],
            asset_events=self._observations,
        )

    def _existing(self, paused: set[dg.AssetKey]) -> tuple[_Due, dict[str, list[str]]]:
        """The runs of `paused` would fail, and a run that failed is not repeated."""
        ready: _Due = defaultdict(set)
        waiting: _Due = defaultdict(set)
        for key, partitions in self._due.items():
            definition = self._graph.partitions(key)
            for partition in partitions:
                if definition is None or (partition and definition.has_partition_key(partition)):
                    for each in self._graph.with_followers(key):
                        (waiting if each in paused else ready)[each].add(partition if definition else None)
                elif partition:
                    waiting[key].add(partition)
        return ready, {
            key.to_user_string(): sorted(each or "" for each in waiting[key]) for key in sorted(waiting)
        }

    def _runs(
        self, ready: _Due
    ) -> tuple[dict[tuple[Any, str | None], set[dg.AssetKey]], dict[str, list[str | None]]]:
        graph, runs, held = self._graph, defaultdict(set), defaultdict(list)
        blocked = graph.held_back(ready)
        # An asset that reads its own earlier partitions takes them in turn, and so do those that follow it.
        in_turn = {
            each: min(ready[key], key=str)
            for key in ready
            if graph.depends_on_itself(key)
            for each in graph.with_followers(key)
        }
        for key, partitions in ready.items():
            for partition in sorted(partitions, key=str):
                if key in blocked or in_turn.get(key, partition) != partition:
                    held[key.to_user_string()].append(partition)
                else:
                    runs[graph.partitions(key), partition].add(key)
        return runs, held

    def _look_at(self, table: AssetTable, children: Sequence[dg.AssetKey]) -> None:
        name = table.key.to_user_string()
        if (state := table.handle.recent()) is None:
            if table.key in self._sources:
                self._context.log.warning(f"There is no table for {name} at {table.handle.name} yet.")
            return
        before, data_version = self._seen.get(name), reporting.data_version(table.handle, state, None)
        gap = None
        if before and before.table_id != state.table_id:
            gap = "it was made anew."
        elif before and was_put_back(table.handle, state, before.version, before.identity):
            gap = "it was put back to an earlier state."
        has_changed = before is None or gap is not None or before.data_version != data_version
        due: _Due = {}
        waiting = {}
        for child in children:
            child_name = child.to_user_string()
            is_new = before is None or child_name not in before.children
            if self._graph.partitions(child) is None:
                due[child] = {None} if has_changed or is_new else set()
                continue
            keys, due[child] = set[str](), set()
            if has_changed or is_new:
                since = before.version if before and not is_new else None
                keys, due[child] = self._changes(table, since, state, child, gap)
            earlier = before.waiting.get(child_name, Waiting()) if before else Waiting()
            all_keys = partial(self._keys, table, None, state, child)
            partitions, left = sort_out(self._graph, table.key, child, earlier, keys, all_keys)
            due[child] |= partitions
            if left != Waiting():
                waiting[child_name] = left
        identity = commit_identity(table.handle, state)
        if has_changed and table.key in self._sources and not self._graph.is_materializable(table.key):
            metadata, shown = observed(table, state, self._context.instance)
            tags = dict(zip(_DATA_VERSION_TAGS, (shown, "true"), strict=True))
            self._observations.append(dg.AssetObservation(table.key, metadata=metadata, tags=tags))
        # Only now that nothing can fail. The version moves on with maintenance too, so that expiry does not
        # overtake it.
        self._seen[name] = _Seen(
            table_id=state.table_id,
            version=state.version,
            data_version=data_version,
            children=[each.to_user_string() for each in children],
            identity=identity,
            waiting=waiting,
        )
        for child in children:
            self._due[child] |= due[child]

    def _changes(
        self, table: AssetTable, since: int | None, state: TableState, child: dg.AssetKey, gap: str | None
    ) -> tuple[set[str], set[str | None]]:
        """The table's keys that have changed, and the child's partitions that are due besides."""
        if gap is None:
            try:
                return self._keys(table, since, state, child), set()
            except (GapError, MissingFileError) as error:
                gap = error.message
        self._context.log.warning(
            f"The changes of {table.key.to_user_string()} are unknown, so all partitions are run: {gap}"
        )
        # Those that have lost all their rows are known only to Dagster.
        return self._keys(table, None, state, child), self._graph.materialized(child)

    def _keys(self, table: AssetTable, since: int | None, state: TableState, child: dg.AssetKey) -> set[str]:
        """Of the table's own partitions if it has any, and otherwise of the child's."""
        graph = self._graph
        upstream, definition = graph.partitions(table.key), graph.partitions(child)
        assert definition is not None
        expr = graph.input_options(child, table.key)["partition_expr"] or table.options["partition_expr"]
        if upstream is None and expr is None:
            expr = asset_table(self._lake, child, graph.metadata(child)).options["partition_expr"]
            if expr is None or not set(Partitioning.of(definition, expr).columns) <= set(
                state.metadata.schema.names
            ):
                self._context.log.warning(
                    f"{table.key.to_user_string()} has changed, but no `partition_expr` tells for which "
                    f"partitions of {child.to_user_string()}, so none is run."
                )
                return set()
        partitioning = Partitioning.of(upstream or definition, expr)
        return touched_keys(table.handle, since, state, partitioning.columns, partitioning.keys_of)
