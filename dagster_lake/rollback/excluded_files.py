"""The files whose load a rollback undoes, and which later ingests are to leave out."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import polars as pl

from dagster_lake.ingest.file_log import COLUMNS, stored_file_log
from dagster_lake.model.commit import Operation
from dagster_lake.model.format import TableState
from dagster_lake.rollback.point import Course
from dagster_lake.table.state.kinds import FILE_LOG


def excluded_files(course: Course, chosen: bool | Sequence[str], run_id: str | None) -> pl.DataFrame:
    """Entries of the file log. Those of an earlier rollback stay, unless the table gets their rows back."""
    earlier = file_log_at(course, course.head).filter("is_excluded") if course.depth else None
    entries = pl.concat([_chosen_files(course, chosen, run_id), *([] if earlier is None else [earlier])])
    if entries.is_empty():
        return entries
    loaded = file_log_at(course, course.wanted).remove("is_excluded")
    return entries.join(loaded, "path", "anti").unique("path", keep="last").sort("path")


def _chosen_files(course: Course, chosen: bool | Sequence[str], run_id: str | None) -> pl.DataFrame:
    """True chooses the files of the run, or with no run all."""
    loads = (
        each
        for each in course.undone
        if each.operation is Operation.APPEND and each.info and each.info.write_id
        if chosen is not True or run_id is None or each.is_of_run(run_id)
    )
    if not chosen or (last := next(loads, None)) is None:
        return pl.DataFrame(schema=COLUMNS)
    undone = file_log_at(course, course.handle.format.state(last.version))
    if chosen is not True:
        undone = undone.filter(
            pl.Series(
                [any(matches(path, each) for each in chosen) for path in undone["path"]], dtype=pl.Boolean
            )
        )
    # With no size, the next ingest compares the content. The file may have been corrected already.
    return undone.with_columns(size=pl.lit(None, pl.Int64), is_excluded=True, is_changed=False)


def matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatchcase(path.lower(), pattern.lower())


def file_log_at(course: Course, state: TableState) -> pl.DataFrame:
    stored = stored_file_log(course.handle, state) if FILE_LOG.record in state.records else None
    return pl.DataFrame(schema=COLUMNS) if stored is None else stored
