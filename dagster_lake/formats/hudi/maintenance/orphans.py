"""Find the files that no commit names."""

from collections.abc import Sequence
from datetime import datetime

from dagster_lake.formats.hudi.metadata.file_groups import FileName, parse_name
from dagster_lake.formats.hudi.snapshot.history import History
from dagster_lake.formats.hudi.write import claims, rollback


def orphaned_files(history: History, paths: Sequence[str], before: datetime, *, dry_run: bool) -> list[str]:
    timeline = history.whole_timeline()
    dead = {each.time for each in rollback.abandoned(timeline, before)}
    if dead and not dry_run:
        claims.roll_back(history, lambda now: rollback.abandoned(now, before))
        dead -= {each.time for each in history.whole_timeline().instants}  # Those came back to life.
    known = {each.time for each in (*timeline.instants, *timeline.archived)}
    groups = history.replayed(timeline, timeline.head).groups.values() if timeline.head else ()
    live = {path for group in groups for path in group.paths}

    def is_orphan(file: FileName) -> bool:
        # What is older than the timeline was committed, as far as anyone can tell.
        is_stray = (
            bool(timeline.unbroken) and file.time > timeline.unbroken[0].time and file.time not in known
        )
        return file.path not in live and (is_stray or file.time in dead)

    return [file.path for file in filter(None, map(parse_name, paths)) if is_orphan(file)]
