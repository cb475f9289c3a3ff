"""Which version of an input a step reads."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache

import dagster as dg

from dagster_lake.model.commit import ROLLBACK, Commit
from dagster_lake.model.errors import ConflictError, VersionNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.options import InputOptions
from dagster_lake.orchestration.execution.reporting import VERSION
from dagster_lake.orchestration.execution.step_state import run_tags
from dagster_lake.table.incremental.pinned_source import PinnedBy
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import undoing_commit
from dagster_lake.table.metadata.time_travel import resolve_state

_PAGE = 50


def pinned_state(
    handle: TableHandle, key: dg.AssetKey, options: InputOptions, step: Step | None
) -> tuple[TableState, PinnedBy]:
    """The state to read, and who chose it."""
    head = handle.recent_head()
    if options["version"] is not None or options["timestamp"] is not None:
        return resolve_state(handle, options["version"], options["timestamp"], head), "user"
    if step is None:
        return head, None
    tags = run_tags(step)
    if (version := tags.versions.get(key.to_user_string())) is not None:
        return resolve_state(handle, version, None, head), "user"
    if event := _upstream_event(step, key):
        if (recorded := _version_of(event)) is not None:
            state = resolve_state(handle, recorded, None, head)
            restore = None if state is head else undoing_commit(handle, head, recorded)
            if restore and restore.info and restore.info.refresh == ROLLBACK:
                raise ConflictError(
                    f"this run's version of it, {recorded}, was rolled back. Launch a new run."
                )
            return state, "upstream"
        # It wrote the table by hand.
        return _newest(handle, lambda commit: commit.timestamp.timestamp() <= event.timestamp), "upstream"
    if tags.as_of:
        return resolve_state(handle, None, tags.as_of, head), "user"
    return _at_start(handle, key, step), None


def _at_start(handle: TableHandle, key: dg.AssetKey, step: Step) -> TableState:
    started = step.started

    @cache
    def known() -> set[int | None]:
        """The table's clock may run ahead of Dagster's. What Dagster knew of by then was there by then."""
        instance, earlier = (
            step.context.instance,
            dg.AssetRecordsFilter(key, before_timestamp=started.timestamp()),
        )
        fetches = instance.fetch_materializations, instance.fetch_observations
        return {_version_of(record) for fetch in fetches for record in fetch(earlier, limit=1).records}

    return _newest(handle, lambda commit: commit.timestamp <= started or commit.version in known())


def _newest(handle: TableHandle, was_there: Callable[[Commit], bool]) -> TableState:
    """Along the head's own history, so that a version which was rolled back is never chosen."""
    head = handle.recent_head()
    commit = next(filter(was_there, handle.format.commits(head)), None)
    with suppress(VersionNotFoundError):
        return (
            head
            if commit is None or commit.version == head.version
            else resolve_state(handle, commit.version, None, head)
        )
    return head  # It has expired since.


def _upstream_event(step: Step, key: dg.AssetKey) -> dg.EventLogRecord | None:
    """The upstream's last in this run, or else in the nearest run that this one re-executes."""
    runs, events = step.runs(), dict[str, dg.EventLogRecord]()
    for record in _events_since(step, key, runs[-1][1]) if runs else ():
        events.setdefault(record.run_id, record)
        if record.run_id == step.context.run_id:
            break
    return next((events[run.run_id] for run, _ in runs if run.run_id in events), None)


def _events_since(step: Step, key: dg.AssetKey, since: datetime) -> Iterator[dg.EventLogRecord]:
    instance, wanted = (
        step.context.instance,
        dg.AssetRecordsFilter(key, after_timestamp=since.timestamp() - 60),
    )
    for fetch in (instance.fetch_materializations, instance.fetch_observations):
        cursor, has_more = None, True
        while has_more:
            page = fetch(wanted, limit=_PAGE, cursor=cursor)
            cursor, has_more = page.cursor, page.has_more
            yield from (
                each for each in page.records if each.asset_materialization or _version_of(each) is not None
            )


def _version_of(record: dg.EventLogRecord) -> int | None:
    event = record.asset_materialization or record.asset_observation
    version = event.metadata.get(VERSION) if event else None
    return None if version is None else int(str(version.value))
