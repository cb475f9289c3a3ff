"""Give an asset's audits what they need of the run: its waivers, and the tables that they refer to."""

from collections.abc import Collection, Sequence
from functools import cache, partial

import dagster as dg

from dagster_lake.audits.auditor import Auditor
from dagster_lake.model.errors import error_context
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.audits import Audit
from dagster_lake.orchestration.config.locations import find_table
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.orchestration.config.table_options import parse_input_options
from dagster_lake.orchestration.config.tags import WAIVE_AUDITS
from dagster_lake.orchestration.execution.step_state import run_tags, state_of
from dagster_lake.orchestration.execution.target import Target, lookups_of
from dagster_lake.orchestration.execution.versions import pinned_state
from dagster_lake.table.transaction.proposal import Proposal


def auditor_for(lake: Lake, step: Step, target: Target, audits: Sequence[Audit]) -> Auditor:
    key = target.key.to_user_string()
    waived = run_tags(step).waived_audits(target.key, [each.name for each in audits])

    def waiver(names: Collection[str]) -> str:
        return f"{WAIVE_AUDITS}={','.join(f'{key}:{name}' for name in names)}"

    return Auditor(
        key,
        {each.name: each._rule for each in audits},
        {each.name for each in audits if each.on_violation == "fail"} - waived,
        target.scope,
        cache(partial(_pinned, lake, step)),
        waiver,
    )


def _pinned(lake: Lake, step: Step, name: str) -> Proposal:
    key, inputs = dg.AssetKey.from_user_string(name), state_of(step)
    for input, source in inputs.sources.items():
        if inputs.asset_keys[input] == key:
            return Proposal.unchanged(source.handle, source.state)
    table = find_table(lake, key, step.known_assets.metadata(key), lookups_of(step))
    with error_context(table.handle.name):
        if table.handle.recent() is None:
            raise table.not_materialized()
        return Proposal.unchanged(
            table.handle, pinned_state(table.handle, key, parse_input_options({}), step)[0]
        )
