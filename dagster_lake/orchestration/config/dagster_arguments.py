"""The arguments that we pass on to Dagster, as its own documentation describes them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Annotated, Any

import dagster as dg
from typing_extensions import TypedDict

from dagster_lake.model.keyword_options import Default

AssetKeyLike = str | Sequence[str] | dg.AssetKey
AssetName = AssetKeyLike | dg.AssetSpec | dg.AssetsDefinition | dg.SourceAsset


class _Description(TypedDict, total=False):
    deps: Iterable[AssetName | dg.AssetDep] | None
    description: str | None
    metadata: Mapping[str, Any] | None
    tags: Mapping[str, str] | None
    group_name: str | None
    owners: Sequence[str] | None
    kinds: Set[str] | None
    code_version: str | None
    automation_condition: "dg.AutomationCondition[Any] | None"
    freshness_policy: "dg.FreshnessPolicy | None"
    is_virtual: Annotated[bool, Default(False)]
    io_manager_key: str | None


class SpecArguments(_Description, total=False):
    """Of `dg.AssetSpec`."""

    skippable: Annotated[bool, Default(False)]


class StepArguments(_Description, total=False):
    """Those of `dg.asset` that also suit an asset whose function is ours."""

    config_schema: Any
    required_resource_keys: Set[str] | None
    resource_defs: Mapping[str, object] | None
    hooks: Set[dg.HookDefinition] | None
    io_manager_def: object
    dagster_type: dg.DagsterType | None
    op_tags: Mapping[str, Any] | None
    output_required: Annotated[bool, Default(True)]
    retry_policy: dg.RetryPolicy | None
    check_specs: Sequence[dg.AssetCheckSpec] | None
    pool: str | None
    compute_kind: str | None


class NamelessArguments(StepArguments, total=False):
    """Those of `dg.asset` that suit an asset whose name is given in another way."""

    key_prefix: str | Sequence[str] | None
    ins: Mapping[str, dg.AssetIn] | None
    partitions_def: "dg.PartitionsDefinition[Any] | None"
    backfill_policy: dg.BackfillPolicy | None


class AssetArguments(NamelessArguments, total=False):
    """Of `dg.asset`."""

    name: str | None
    key: AssetKeyLike | None


def key_of(asset: AssetName) -> dg.AssetKey:
    if isinstance(asset, dg.AssetsDefinition | dg.AssetSpec | dg.SourceAsset):
        return asset.key
    return (
        dg.AssetKey.from_user_string(asset) if isinstance(asset, str) else dg.AssetKey.from_coercible(asset)
    )


def specs_of(asset: AssetName) -> Iterable[dg.AssetSpec]:
    if isinstance(asset, dg.AssetsDefinition):
        return asset.specs
    if isinstance(asset, dg.SourceAsset):
        return [dg.AssetSpec(asset.key, metadata=asset.raw_metadata, group_name=asset.group_name)]
    return [asset if isinstance(asset, dg.AssetSpec) else dg.AssetSpec(key_of(asset))]
