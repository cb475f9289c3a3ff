"""The tables to maintain, each with its policy."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from dagster_lake.model.column_names import names_of
from dagster_lake.model.errors import InputError, LakeError, error_context
from dagster_lake.model.workers import Workers
from dagster_lake.orchestration.compat.known_assets import KnownAssets
from dagster_lake.orchestration.compat.step import current_step
from dagster_lake.orchestration.config.dagster_arguments import AssetName, key_of, specs_of
from dagster_lake.orchestration.config.locations import (
    AssetTable,
    find_own_table,
    quarantine_beside,
    quarantine_key,
    spark_remote,
)
from dagster_lake.orchestration.execution.target import new_lookups
from dagster_lake.orchestration.maintenance.policy import Policies, Policy, parse_policy
from dagster_lake.orchestration.resources.resource import LakeResource
from dagster_lake.storage.parallel import THREADS
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.spark.executor import Cluster, spark_session
from dagster_lake.table.state.kinds import OUTBOX
from dagster_lake.table.state.state import State

COMPACTION, EXPIRY = "compaction", "expiry"


@dataclass(frozen=True)
class MaintainedTable:
    spec: dg.AssetSpec
    policy: Policy
    resource_key: str

    @property
    def name(self) -> str:
        return self.spec.key.to_user_string()

    def key(self, suffix: str) -> dg.AssetKey:
        return _step_key(self.spec.key, suffix)

    def workers(self, resources: object) -> Workers:
        return (
            Cluster(spark_session(spark_remote(lake_in(resources, self.resource_key))))
            if self.policy["on_spark"]
            else THREADS
        )

    def find(self, resources: object, known: KnownAssets) -> AssetTable:
        key = self.spec.key
        return find_own_table(
            lake_in(resources, self.resource_key),
            key,
            {**known.metadata(key), **self.spec.metadata},
            new_lookups(current_step()),
        )

    def find_if_any(self, resources: object, known: KnownAssets) -> AssetTable | None:
        table = self.find(resources, known)
        with error_context(table.handle.name):
            return table if table.handle.recent() else None

    def quarantine(
        self, table: AssetTable, resources: object, known: KnownAssets, log: logging.Logger
    ) -> tuple[TableHandle, Policy] | None:
        """Its quarantine table and the policy for that, unless it has none or that is looked after apart."""
        key = quarantine_key(table.key)
        if known.is_materializable(key) or known.has(_step_key(key, EXPIRY)):
            return None
        with error_context(table.handle.name):
            if not State.of(table.handle.store, head := table.handle.recent_head()).records(OUTBOX):
                return None  # It has never quarantined a row.
        try:
            handle = quarantine_beside(lake_in(resources, self.resource_key), table, None).handle
            with error_context(handle.name):
                state = handle.recent()
                receipts = f"delivered/{head.table_id}/"
                if state is None or not any(name.startswith(receipts) for name in state.records):
                    return None
        except LakeError as error:  # What is there may be someone else's, and closed to us.
            log.warning(f"If {self.name} has a quarantine table, it is not maintained. {error}")
            return None
        # It lacks the columns that were null in all of its rows.
        order = [
            each for each in names_of(self.policy["zorder_by"]) or () if each in state.metadata.schema.names
        ]
        return handle, {**self.policy, "zorder_by": order or None}


def lake_in(resources: object, resource_key: str) -> LakeResource:
    if not isinstance(lake := getattr(resources, resource_key), LakeResource):
        raise InputError(f"The resource {resource_key!r} is no LakeResource. Give its key as `resource_key`.")
    return lake


def _step_key(key: dg.AssetKey, suffix: str) -> dg.AssetKey:
    return dg.AssetKey([*key.path[:-1], f"{key.path[-1]}_{suffix}"])


def maintained_tables(
    assets: Iterable[AssetName], defaults: Mapping[str, Any], policies: Policies, resource_key: str
) -> list[MaintainedTable]:
    if isinstance(assets, str | dg.AssetsDefinition | dg.AssetSelection):
        raise InputError(
            "Maintenance needs a list of tables as `assets`. A selection of them goes in `policies`."
        )
    parse_policy(defaults)
    specs = {spec.key: spec for asset in assets for spec in specs_of(asset)}
    settings = {key: dict(defaults) for key in specs}
    for chosen, overrides in policies.items() if isinstance(policies, Mapping) else policies:
        for key in _selected(chosen, specs):
            settings[key] |= overrides
    tables = []
    for key, spec in specs.items():
        with error_context(key.to_user_string()):
            tables.append(MaintainedTable(spec, parse_policy(settings[key]), resource_key))
    return tables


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
            keys = chosen.resolve(as_assets(specs.values()))
        else:
            keys = {spec.key for spec in specs_of(chosen)}
    except dg.DagsterError as error:
        raise refusal from error
    if not (found := specs.keys() & keys):
        raise refusal
    return found


def as_assets(specs: Iterable[dg.AssetSpec]) -> list[dg.AssetsDefinition]:
    """A selection passes over specs that nothing materializes."""
    return [dg.multi_asset(name=f"table_{at}", specs=[spec])(lambda: None) for at, spec in enumerate(specs)]
