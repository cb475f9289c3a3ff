"""The assets of one step share its `Changes` inputs, although each has its own cursors."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import dagster as dg

from dagster_lake.model.errors import InputError, VersionNotFoundError, error_context
from dagster_lake.model.schema import listed
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.execution.step_state import planning, run_tags, state_of
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.incremental.refresh import ChangeRefresh


def step_refreshes(step: Step) -> Mapping[dg.AssetKey, ChangeRefresh]:
    inputs = state_of(step)
    if inputs.refreshes is None:
        refreshes = _planned(step)
        if not _agree(refreshes):
            # One was committed and another failed. Those behind catch up first, and the others rest.
            for name in inputs.changes:
                inputs.sources[name] = _at_next_cursor(inputs.sources[name], list(refreshes.values()))
            refreshes = _planned(step)
            if not _agree(refreshes):
                raise InputError(
                    f"the assets {listed(key.to_user_string() for key in refreshes)} need different rows "
                    "of their "
                    "inputs. Materialize them apart, or together with the tag lake/full_refresh=true."
                )
            step.context.log.warning(
                "Some of this step's assets lagged, and only catch up. Run it again for the rest."
            )
        inputs.refreshes = refreshes
    return inputs.refreshes


def _planned(step: Step) -> dict[dg.AssetKey, ChangeRefresh]:
    inputs, tags, refreshes = state_of(step), run_tags(step), {}
    for key, target in inputs.followers.items():
        with error_context(target.handle.name), planning(step):
            refreshes[key] = target.change_refresh(
                [inputs.sources[name] for name in inputs.changes], inputs.lookups, tags
            )
    return refreshes


def _agree(refreshes: Mapping[dg.AssetKey, ChangeRefresh]) -> bool:
    starts = [each.start for each in refreshes.values() if each.kind != "unchanged"]
    return all(each == starts[0] for each in starts)


def _at_next_cursor(source: Source, refreshes: Sequence[ChangeRefresh]) -> Source:
    consumed = {version for each in refreshes for version in each.consumed(source)}
    with suppress(VersionNotFoundError):
        states = sorted(
            (source.handle.format.state(each) for each in consumed if each is not None),
            key=lambda each: each.order,
        )
        for state in states[None not in consumed :][:1]:
            if state.order < source.state.order:
                return replace(source, state=state, pinned_by=None)
    return source
