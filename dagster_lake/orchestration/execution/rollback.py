"""The tables of some assets, as a rollback needs them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

import dagster as dg

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.dagster_arguments import AssetName, specs_of
from dagster_lake.orchestration.config.locations import (
    AssetTable,
    find_own_table,
    find_table,
    quarantine_beside,
)
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.rollback.execution import RollbackResult, roll_back
from dagster_lake.rollback.plan import Request
from dagster_lake.rollback.point import Member
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.time_travel import parse_timestamp


def roll_back_assets(
    lake: Lake,
    step: Step | None,
    assets: Iterable[AssetName],
    before_run: str | None,
    to: datetime | str | None,
    exclude_files: bool | str | Sequence[str],
    *,
    dry_run: bool,
) -> RollbackResult:
    listed = [] if isinstance(assets, str | dg.AssetsDefinition | dg.AssetSelection) else list(assets)
    if not listed or any(isinstance(each, str) and each.endswith(("+", "*")) for each in listed):
        raise InputError("A rollback needs a list of assets. For a selection, use the rollback job.")
    given = [exclude_files] if isinstance(exclude_files, str | os.PathLike) else exclude_files or False
    patterns = given if isinstance(given, bool) else list(map(os.fspath, given))
    request, members = Request(before_run, None if to is None else parse_timestamp(to), patterns), []
    for asset in listed:
        is_only_named = not isinstance(asset, dg.AssetsDefinition | dg.AssetSpec)  # And maybe misspelt.
        for spec in specs_of(asset):
            metadata = spec.metadata or (step.known_assets.metadata(spec.key) if step else {})
            table = find_own_table(lake, spec.key, metadata)
            with error_context(table.handle.name):
                if table.handle.recent():
                    quarantine, sources = (
                        partial(_quarantine, lake, table),
                        partial(_sources, lake, step, spec),
                    )
                    members.append(Member(spec.key.to_user_string(), table.handle, quarantine, sources))
                elif is_only_named and not find_table(lake, spec.key, metadata).handle.recent():
                    raise table.not_materialized()
    return roll_back(members, request, step.context.run_id if step else None, dry_run=dry_run)


def _quarantine(lake: Lake, table: AssetTable) -> TableHandle:
    return quarantine_beside(lake, table, table.handle.format.name).handle


def _sources(lake: Lake, step: Step | None, spec: dg.AssetSpec, input: str) -> Iterator[TableHandle]:
    for key in [dg.AssetKey.from_user_string(input), *(each.asset_key for each in spec.deps)]:
        with suppress(InputError):  # Not every dependency is a table.
            yield find_table(lake, key, step.known_assets.metadata(key) if step else {}).handle
