"""What a step remembers between loading its inputs and committing its outputs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dagster as dg

from dagster_lake.audits.auditor import Auditor
from dagster_lake.model.stopwatch import Stopwatch
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.tags import RunTags
from dagster_lake.orchestration.execution.target import Target
from dagster_lake.table.api.changes import Changes
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.incremental.refresh import ChangeRefresh
from dagster_lake.table.incremental.source_cursor import CursorRefresh


class Stored(NamedTuple):
    metadata: dict[str, Any]
    data_version: str


@dataclass
class StepState:
    """What a step has loaded, for its output to commit and report."""

    sources: dict[str, Source] = field(default_factory=dict)
    asset_keys: dict[str, dg.AssetKey] = field(default_factory=dict)
    changes: dict[str, Changes] = field(default_factory=dict)
    followers: dict[dg.AssetKey, Target] = field(default_factory=dict)
    """The assets that consume `changes`."""
    refreshes: Mapping[dg.AssetKey, ChangeRefresh] | None = None
    origins: Mapping[str, set[tuple[str, str]]] = field(default_factory=dict)
    """For a view: by column, the inputs and their columns that it comes from."""
    stored: dict[dg.AssetKey, Stored] = field(default_factory=dict)
    cursor: CursorRefresh | None = None
    auditor: Auditor | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def lookups(self) -> list[Source]:
        """The inputs that are read whole."""
        return [each for name, each in self.sources.items() if name not in self.changes]


def state_of(step: Step) -> StepState:
    return step.remembered("state", StepState)


def planning(step: Step | None) -> AbstractContextManager[None]:
    return state_of(step).stopwatch.phase("planning") if step else nullcontext()


def run_tags(step: Step) -> RunTags:
    def checked() -> RunTags:
        tags = RunTags.of(step.context.run.tags)
        if tags.versions or tags.refreshed_assets or tags.start_cursors:
            known, is_whole = step.asset_names()
            tags.check_assets(known, is_whole=is_whole)
        return tags

    return step.remembered("tags", checked)
