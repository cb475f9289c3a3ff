"""The tables to maintain, each with its policy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from dagster_lake.model.errors import InputError, TableNotFoundError, error_context
from dagster_lake.model.workers import Workers
from dagster_lake.orchestration.config.dagster_arguments import AssetName, key_of
from dagster_lake.orchestration.config.locations import spark_remote
from dagster_lake.orchestration.maintenance.policy import Policies, Policy, parse_policy
from dagster_lake.orchestration.resources.resource import LakeResource
from dagster_lake.storage.parallel import THREADS
from dagster_lake.table.api.table import Table
from dagster_lake.table.spark.executor import Cluster, spark_session


@dataclass(frozen=True)
class MaintainedTable:
    spec: dg.AssetSpec
    policy: Policy
    resource_key: str

    @property
    def name(self) -> str:
        return self.spec.key.to_user_string()

    def key(self, suffix: str) -> dg.AssetKey:
        *prefix, last = self.spec.key.path
        return dg.AssetKey([*prefix, f"{last}_{suffix}"])

    def workers(self, resources: object) -> Workers:
        return (
            Cluster(spark_session(spark_remote(self._lake(resources))))
            if self.policy["on_spark"]
            else THREADS
        )

    def open(self, resources: object) -> Table:
        return self._lake(resources).table(self.spec if self.spec.metadata else self.spec.key)

    def _lake(self, resources: object) -> LakeResource:
        if not isinstance(lake := getattr(resources, self.resource_key), LakeResource):
            raise InputError(
                f"The resource {self.resource_key!r} is no LakeResource. Give its key as `resource_key`."
            )
        return lake

    def open_if_any(self, resources: object) -> Table | None:
        try:
            return self.open(resources)
        except TableNotFoundError:
            return None


def maintained_tables(
    assets: Iterable[AssetName], defaults: Mapping[str, Any], policies: Policies, resource_key: str
) -> list[MaintainedTable]:
    if isinstance(assets, str | dg.AssetsDefinition | dg.AssetSelection):
        raise InputError(
            "Maintenance needs a list of tables as `assets`. A selection of them goes in `policies`."
        )
    parse_policy(defaults)
    specs = {spec.key: spec for asset in assets for spec in _specs(asset)}
    settings = {key: dict(defaults) for key in specs}
    for chosen, overrides in policies.items() if isinstance(policies, Mapping) else policies:
        for key in _selected(chosen, specs):
            settings[key] |= overrides
    tables = []
    for key, spec in specs.items():
        with error_context(key.to_user_string()):
            tables.append(MaintainedTable(spec, parse_policy(settings[key]), resource_key))
    return tables


def _specs(asset: AssetName) -> Iterable[dg.AssetSpec]:
    if isinstance(asset, dg.AssetsDefinition):
        return asset.specs
    if isinstance(asset, dg.SourceAsset):
        return [dg.AssetSpec(asset.key, metadata=asset.raw_metadata, group_name=asset.group_name)]
    return [asset if isinstance(asset, dg.AssetSpec) else dg.AssetSpec(key_of(asset))]


def _selected(
    chosen: AssetName | dg.AssetSelection, specs: Mapping[dg.AssetKey, dg.AssetSpec]
) -> set[dg.AssetKey]:
    refusal = InputError(
        f"The policy for {chosen} matches none of the tables in `assets`. Add one, or drop it."
    )
    try:
        if isinstance(chosen, str) and key_of(chosen) not in specs:
            chosen = dg.AssetSelection.from_string(chosen)
        if isinstance(chosen, dg.AssetSelection):
            keys = chosen.resolve([_as_asset(number, spec) for number, spec in enumerate(specs.values())])
        else:
            keys = {spec.key for spec in _specs(chosen)}
    except dg.DagsterError as error:
        raise refusal from error
    if not (found := specs.keys() & keys):
        raise refusal
    return found


def _as_asset(number: int, spec: dg.AssetSpec) -> dg.AssetsDefinition:
    """A selection passes over specs that nothing materializes."""
    return dg.multi_asset(name=f"table_{number}", specs=[spec])(lambda: None)
