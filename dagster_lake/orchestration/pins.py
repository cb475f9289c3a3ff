"""Which version of its table an input reads."""

import dagster as dg

from dagster_lake.model.format import TableState
from dagster_lake.orchestration.options import InputOptions
from dagster_lake.orchestration.reporting import VERSION
from dagster_lake.orchestration.run_tags import RunTags
from dagster_lake.orchestration.step import Step
from dagster_lake.table.access import Access
from dagster_lake.table.cursors import PinnedBy
from dagster_lake.table.snapshot import resolve_state

_PAGE = 50


def pinned_state(
    access: Access, key: dg.AssetKey, options: InputOptions, step: Step | None
) -> tuple[TableState, PinnedBy]:
    """The state to read, and who chose it."""
    if options.version is not None or options.timestamp is not None:
        return resolve_state(access, options.version, options.timestamp), "user"
    if step is None:
        return access.head(), None
    tags = RunTags.of(step.context.run.tags)
    if (version := tags.versions.get(key.to_user_string())) is not None:
        return resolve_state(access, version, None), "user"
    if (committed := _committed_upstream(step, key)) is not None:
        return resolve_state(access, committed, None), "upstream"
    return resolve_state(access, None, tags.as_of), "user" if tags.as_of else None


def _committed_upstream(step: Step, key: dg.AssetKey) -> int | None:
    """The version that this run, or the nearest one that it re-executes, left the upstream at."""
    runs = step.runs()
    versions: dict[str, int] = {}
    wanted = dg.AssetRecordsFilter(key, after_timestamp=runs[-1][1].timestamp() - 60 if runs else None)
    cursor, has_more = None, bool(runs)
    while has_more and step.context.run_id not in versions:
        page = step.context.instance.fetch_materializations(wanted, limit=_PAGE, cursor=cursor)
        cursor, has_more = page.cursor, page.has_more
        for record in page.records:
            if record.asset_materialization and (
                version := record.asset_materialization.metadata.get(VERSION)
            ):
                versions.setdefault(record.run_id, int(str(version.value)))
    return next((versions[run.run_id] for run, _ in runs if run.run_id in versions), None)
