"""Refuse to write a table that another asset writes too."""

from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.compat.known_assets import KnownAssets
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.locations import lake_name
from dagster_lake.orchestration.config.places import Place, quarantine_places, table_places
from dagster_lake.orchestration.config.settings import Lake


def check_table_is_its_own(lake: Lake, step: Step, spec: dg.AssetSpec) -> None:
    """Only the definitions are asked, so a key that no longer exists has no claim to its old table."""
    known = step.known_assets
    own = list(_claims(lake, known, spec.key, spec.metadata))
    for key, metadata in known.materializable():
        for place, writer in _claims(lake, known, key, metadata) if key != spec.key else ():
            for own_place, own_writer in own:
                if place.is_same_as(own_place) and _is_written(lake, step, key, spec.key):
                    way_out = "Rename one of the assets"
                    if place.kind != "key":
                        way_out += ", or give it a `uri` or `catalog_table` of its own"
                    raise InputError(f"{own_writer} and {writer} have the same {place.kind}. {way_out}.")


def _claims(
    lake: Lake, known: KnownAssets, key: dg.AssetKey, metadata: Mapping[str, Any]
) -> Iterator[tuple[Place, str]]:
    """Each with the words for what is written there."""
    asset = f"the asset {key.to_user_string()}"
    yield from ((place, asset) for place in table_places(lake, key, metadata))
    if any(each.on_violation == "quarantine" for each in known.expectations(key)):
        yield from ((place, f"the quarantine of {asset}") for place in quarantine_places(lake, key, metadata))


def _is_written(lake: Lake, step: Step, key: dg.AssetKey, own_key: dg.AssetKey) -> bool:
    """Whether `lake`, which writes `own_key`, writes `key` too."""
    known = step.known_assets
    writers: list[str | None] = [*known.storing_resource_keys(key)] or [known.io_manager_key(key)]
    # A run's config can change a lake, and then only the resource's key tells that it is the same.
    if (own := known.io_manager_key(own_key)) and own in writers:
        lakes = [getattr(step.io_manager_of(own_key), "lake", None)]
    else:
        lakes = [step.declared_lake(each) for each in writers if each]
    return any(isinstance(each, Lake) and _identity(each) == _identity(lake) for each in lakes)


def _identity(lake: Lake) -> tuple[str, str | None, str | None]:
    return lake_name(lake), lake.layout, lake.namespace
