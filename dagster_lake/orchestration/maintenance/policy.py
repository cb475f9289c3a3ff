"""How each table is to be kept."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import dagster as dg
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dagster_lake.model.errors import InputError, TableNotFoundError, concerning
from dagster_lake.model.workers import Workers
from dagster_lake.orchestration.config.locations import spark_remote
from dagster_lake.orchestration.config.options import check_names
from dagster_lake.orchestration.resources.resource import AssetName, LakeResource, key_of
from dagster_lake.storage.parallel import THREADS
from dagster_lake.table.api.table import Table
from dagster_lake.table.maintenance.compaction_plan import CompactionRule
from dagster_lake.table.maintenance.expire import MINIMUM_AGE
from dagster_lake.table.metadata.spec import names_of
from dagster_lake.table.spark.executor import Cluster, spark_session

Settings = Mapping[str, Any]
Policies = Mapping[Any, Settings] | Iterable[tuple[AssetName | dg.AssetSelection, Settings]]


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    target_size: int | None = Field(None, gt=0)
    zorder_by: str | list[str] | None = None
    purge: bool = False
    max_bytes: int | None = Field(None, gt=0)
    on_spark: bool = False
    older_than: timedelta = Field(timedelta(days=7), ge=timedelta(0))
    keep_last: int = Field(1, gt=0)
    orphans_older_than: timedelta | None = Field(timedelta(days=3), ge=timedelta(0))
    force: bool = False
    max_small_files: int = Field(50, ge=0)
    max_dead_share: float = Field(0.2, ge=0, le=1)
    max_old_versions: int = Field(100, ge=0)
    max_lag: timedelta = timedelta(days=1)

    @classmethod
    def of(cls, settings: Settings) -> "Policy":
        check_names(settings, cls.model_fields, "upkeep setting")
        try:
            policy = cls(**settings)
        except ValidationError as error:
            [first, *_] = error.errors()
            raise InputError(
                f"the upkeep setting `{first['loc'][0]}` is not valid. {first['msg']}."
            ) from error
        for name in ("older_than", "orphans_older_than"):
            if (age := getattr(policy, name)) is not None and age < MINIMUM_AGE and not policy.force:
                raise InputError(f"upkeep needs `{name}` of an hour or more. Give that, or force=True.")
        return policy

    @property
    def compaction(self) -> CompactionRule:
        return CompactionRule(
            self.target_size, zorder_by=names_of(self.zorder_by), purge=self.purge, max_bytes=self.max_bytes
        )


@dataclass(frozen=True)
class KeptTable:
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
            Cluster(spark_session(spark_remote(self._lake(resources)))) if self.policy.on_spark else THREADS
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


def kept_tables(
    assets: Iterable[AssetName], defaults: Settings, policies: Policies, resource_key: str
) -> list[KeptTable]:
    if isinstance(assets, str | dg.AssetsDefinition | dg.AssetSelection):
        raise InputError("Upkeep needs a list of tables as `assets`. A selection of them goes in `policies`.")
    Policy.of(defaults)
    specs = {spec.key: spec for asset in assets for spec in _specs(asset)}
    settings = {key: dict(defaults) for key in specs}
    for chosen, overrides in policies.items() if isinstance(policies, Mapping) else policies:
        for key in _selected(chosen, specs):
            settings[key] |= overrides
    tables = []
    for key, spec in specs.items():
        with concerning(key.to_user_string()):
            tables.append(KeptTable(spec, Policy.of(settings[key]), resource_key))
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
