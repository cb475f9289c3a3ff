"""The asset graph as a sensor needs it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import dagster as dg

from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.config.options import InputOptions
from dagster_lake.orchestration.config.partitions import PartitionsDef
from dagster_lake.orchestration.config.table_options import parse_input_options
from dagster_lake.orchestration.config.validation import plain_values


class AssetGraph:
    def __init__(
        self, context: dg.SensorEvaluationContext, selection: dg.AssetSelection, *, skips_automated: bool
    ) -> None:
        if context.repository_def is None:
            raise InputError(
                "The sensor needs the asset graph. Give `build_sensor_context` your `definitions`."
            )
        self._instance = context.instance
        self._graph = graph = context.repository_def.asset_graph
        self.targets = {
            key
            for key in selection.resolve(graph)
            if graph.get(key).is_materializable
            and not (skips_automated and graph.get(key).automation_condition)
        }

    def names(self) -> set[str]:
        return {key.to_user_string() for key in self._graph.get_all_asset_keys()}

    def metadata(self, key: dg.AssetKey) -> Mapping[str, Any]:
        return self._graph.get(key).metadata

    def partitions(self, key: dg.AssetKey) -> PartitionsDef | None:
        return self._graph.get(key).partitions_def

    def is_materializable(self, key: dg.AssetKey) -> bool:
        return self._graph.get(key).is_materializable

    def materialized(self, key: dg.AssetKey) -> set[str | None]:
        """Its partitions, or None if it has none."""
        return {*self._instance.get_materialized_partitions(key)} if self.partitions(key) else {None}

    def input_options(self, child: dg.AssetKey, parent: dg.AssetKey) -> InputOptions:
        assets = self._graph.get(child).assets_def
        name = assets.input_names_by_node_key.get(parent)
        return parse_input_options(assets.node_def.input_def_named(name).metadata if name else None)

    def child_partitions(self, parent: dg.AssetKey, partition: str, child: dg.AssetKey) -> Sequence[str]:
        return self._graph.get_child_partition_keys_of_parent(partition, parent, child)

    def watched(self, sources: Sequence[dg.AssetKey]) -> dict[dg.AssetKey, list[dg.AssetKey]]:
        """The tables to watch, each with the targets to run when it changes.

        A run has one partition. Where the partitions change on the way down, the table before is watched too,
        and the rest follows on a later tick.
        """
        found = {}
        for key in sorted(dg.AssetSelection.assets(*sources).downstream().resolve(self._graph)):
            children = sorted(self._graph.get(key).child_keys & self.targets)
            if key in self.targets and key not in sources:
                children = [child for child in children if not self._shares_runs(key, child)]
            if children or key in sources:
                found[key] = children
        return found

    def with_followers(self, key: dg.AssetKey) -> set[dg.AssetKey]:
        """The asset, and all that can be brought up to date in the same run."""
        found, fresh = set[dg.AssetKey](), {key}
        while fresh:
            found |= fresh
            fresh = {each for parent in fresh for each in self._followers(parent)} - found
        return found

    def needing(self, tables: Collection[dg.AssetKey]) -> set[dg.AssetKey]:
        """The targets that read one of the tables, and all that run with or after those."""
        found, fresh = set[dg.AssetKey](), set(tables)
        while fresh:
            children = {each for key in fresh for each in self._graph.get(key).child_keys - {key}}
            together = (self._graph.get(each).execution_set_asset_keys for each in children & self.targets)
            fresh = {each for keys in together for each in keys} - found
            found |= fresh
        return found

    def depends_on_itself(self, key: dg.AssetKey) -> bool:
        return self._graph.get(key).has_self_dependency

    def held_back(self, due: Collection[dg.AssetKey]) -> set[dg.AssetKey]:
        """The assets that must wait, because something upstream is due in another run."""
        affected, held = set(due), set[dg.AssetKey]()
        for key in self._graph.toposorted_asset_keys:
            node = self._graph.get(key)
            if parents := (node.parent_keys & affected) - node.execution_set_asset_keys - {key}:
                affected |= {key} & self.targets
                if any(each in held or not self._shares_runs(each, key) for each in parents):
                    held |= {key, *node.execution_set_asset_keys}
        return held

    def _followers(self, key: dg.AssetKey) -> Iterable[dg.AssetKey]:
        node = self._graph.get(key)
        return [
            *node.execution_set_asset_keys,
            *(each for each in node.child_keys & self.targets if self._shares_runs(key, each)),
        ]

    def _shares_runs(self, parent: dg.AssetKey, child: dg.AssetKey) -> bool:
        definition = self.partitions(parent)
        if definition is None or definition != self.partitions(child):
            return definition == self.partitions(child)
        # A merge can take a key out of another partition, which only the table's changes show.
        if parent == child or plain_values(self.metadata(parent)).get("mode") == "merge":
            return False
        mapping = self._graph.get_partition_mapping(child, parent)
        return mapping in (dg.IdentityPartitionMapping(), dg.TimeWindowPartitionMapping())
