"""What the definitions say about the assets of a code location."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg
from dagster_shared.check import CheckError

from dagster_lake.model.errors import InputError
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

    @classmethod
    def of(cls, assets: Sequence[dg.AssetsDefinition]) -> Self:
        return cls(dg.Definitions(assets).resolve_asset_graph())

    def selected(self, text: str) -> tuple[list[dg.AssetSpec], list[dg.AssetSpec]]:
        """The assets of a selection that can be materialized, and those of their children that it lacks."""
        # After a bare key, Dagster's UI takes a + for all that follow, and its parser for only the children.
        spelled = re.sub(r"^(\+?)([\w/-]+)(\+?)$", r'\1key:"\2"\3', text.strip())
        refusal = InputError(
            f"{text!r} is no selection of assets that are computed here. Write it like events+."
        )
        try:
            keys = dg.AssetSelection.from_string(spelled).resolve(self.graph)
        except (dg.DagsterError, CheckError) as error:
            raise refusal from error
        if not (own := set(filter(self.is_materializable, keys))):
            raise refusal
        later = {child for key in own for child in self.graph.get(key).child_keys} - own
        selected, lacking = (
            [self.graph.get(key).to_asset_spec() for key in sorted(each)] for each in (own, later)
        )
        return selected, lacking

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
