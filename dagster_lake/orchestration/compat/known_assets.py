"""What the definitions say about the assets of a code location."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg

from dagster_lake.table.write.expectations import Expect

EXPECTATIONS = "_lake_expectations"
"""The attribute of an asset's function that holds them."""


@dataclass(frozen=True)
class KnownAssets:
    graph: Any
    """None if no definitions are in sight."""

    @classmethod
    def of_sensor(cls, context: dg.SensorEvaluationContext) -> Self:
        return cls(context.repository_def.asset_graph if context.repository_def else None)

    def has(self, key: dg.AssetKey) -> bool:
        return self.graph is not None and bool(self.graph.has(key))

    def metadata(self, key: dg.AssetKey) -> Mapping[str, Any]:
        return self.graph.get(key).metadata if self.has(key) else {}

    def is_materializable(self, key: dg.AssetKey) -> bool:
        return self.has(key) and self.graph.get(key).is_materializable

    def materializable(self) -> Iterator[tuple[dg.AssetKey, Mapping[str, Any]]]:
        """Each with its metadata."""
        return ((node.key, node.metadata) for node in self.graph.asset_nodes if node.is_materializable)

    def expectations(self, key: dg.AssetKey) -> Sequence[Expect]:
        return getattr(self._function(key), EXPECTATIONS, ())

    def io_manager_key(self, key: dg.AssetKey) -> str | None:
        """None if the asset says that it gives its IO manager nothing to store."""
        assets = self.graph.get(key).assets_def
        output = assets.node_def.output_def_named(assets.get_output_name_for_asset_key(key))
        returns = getattr(self._function(key), "__annotations__", {}).get("return")
        if output.dagster_type.is_nothing or returns in (dg.MaterializeResult, "dg.MaterializeResult"):
            return None
        return str(assets.get_io_manager_key_for_asset_key(key))

    def storing_resource_keys(self, key: dg.AssetKey) -> set[str]:
        """The asset's resources, if its function calls a `store`. No definition declares that call."""
        code = getattr(inspect.unwrap(self._function(key)), "__code__", None)
        if code is None or "store" not in code.co_names:
            return set()
        return set(self.graph.get(key).assets_def.op.required_resource_keys)

    def _function(self, key: dg.AssetKey) -> Any:
        """None for a graph of ops."""
        compute = getattr(self.graph.get(key).assets_def.node_def, "compute_fn", None)
        return getattr(compute, "decorated_fn", None)
