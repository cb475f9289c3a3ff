"""Asset checks by partition, which Dagster has as a preview, and not in all releases."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import dagster as dg
from dagster_shared.record import copy

from dagster_lake.orchestration.compat.step import Step

_HAS_PARTITIONS = "partitions_def" in inspect.signature(dg.AssetCheckSpec).parameters


def check_spec(asset: dg.AssetsDefinition, name: str, description: str) -> dg.AssetCheckSpec:
    partitions: dict[str, Any] = {"partitions_def": asset.partitions_def} if _HAS_PARTITIONS else {}
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        return dg.AssetCheckSpec(name, asset=asset.key, description=description, **partitions)


def for_each_partition(step: Step, key: dg.AssetKey, result: dg.AssetCheckResult) -> Iterator[Any]:
    """Dagster files the result of a run over several partitions under none of them."""
    yield result
    if _HAS_PARTITIONS and (own := step.partitions()) and not step.context.has_partition_key:
        evaluation = result.to_asset_check_evaluation(step.context.get_step_execution_context())
        for partition in own[1]:
            yield copy(evaluation, partition=partition)
