"""What a rollback will do to each table, checked before any is changed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import polars as pl

from dagster_lake.model.errors import GapError, InputError, VersionNotFoundError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.model.table_metadata import MIRROR_OF
from dagster_lake.rollback import point
from dagster_lake.rollback.excluded_files import excluded_files, file_log_at, matches
from dagster_lake.rollback.point import Course, Member
from dagster_lake.table.incremental.cursor_records import QUERY, StoredCursor, consumer_of, cursors_in
from dagster_lake.table.maintenance.restore import check_restorable, is_restored
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import active_holds
from dagster_lake.table.metadata.time_travel import resolve_state
from dagster_lake.table.state.kinds import FILE_LOG
from dagster_lake.table.write.quarantine import QUARANTINE_SUFFIX, last_quarantined


@dataclass(frozen=True)
class Request:
    before_run: str | None
    to: datetime | None
    exclude_files: bool | Sequence[str]

    def __post_init__(self) -> None:
        if (self.before_run is None) == (self.to is None):
            raise InputError("A rollback goes to before a run, or to a time. Give one of the two.")


@dataclass(frozen=True)
class Restoration:
    course: Course
    is_due: bool
    excluded: pl.DataFrame
    holds: Sequence[tuple[TableHandle, TableState, list[str]]]
    """The sources' versions that its cursors go back to, each with its holders."""


class Plan:
    def __init__(self, members: Sequence[Member], request: Request) -> None:
        self.warnings: list[str] = []
        listed = {course.head.table_id: course for course in map(Course, members)}
        self._mirrors = [each for each in listed.values() if MIRROR_OF in each.head.metadata.properties]
        self.courses = {id: each for id, each in listed.items() if each not in self._mirrors}
        if not self.courses:
            raise InputError("There is no table to roll back. Name some that exist, and that are no mirrors.")
        self._add_quarantines()
        own = [each for each in self.courses.values() if each.owner is None]
        if request.before_run is not None:
            point.before_run(own, request.before_run)
        elif request.to is not None:
            point.at_time(own, request.to)
        point.make_consistent(self.courses)
        self._add_quarantines()  # One that an earlier rollback emptied shows only at the version wanted.
        point.make_consistent(self.courses)
        self.steps = [self._step(each, request) for each in point.consumers_first(self.courses)]
        paths = [path for each in self.steps for path in each.excluded["path"]]
        if request.exclude_files is True and not paths:
            self.warnings.append("No file is excluded, since none of the undone commits has loaded one.")
        for pattern in () if isinstance(request.exclude_files, bool) else request.exclude_files:
            if not any(matches(path, pattern) for path in paths):
                raise InputError(
                    f"No file loaded since then is called {pattern!r}. Spell it as the file column does."
                )

    def left_out(self) -> list[str]:
        """The consumers that have had rows which are undone, and that do not go back."""
        inside, names = {each.handle.full_name for each in self.courses.values()}, set[str]()
        for course in self.courses.values():
            if orders := [each.order for each in course.undone if each.changes_rows]:
                with error_context(course.handle.name):
                    holds = active_holds(course.handle, course.head.table_id)
                names |= {
                    name
                    for hold in holds
                    if min(orders) <= hold.order and (name := consumer_of(hold.holder)) and name not in inside
                }
        return sorted(names | {each.handle.name for each in self._mirrors})

    def _add_quarantines(self) -> None:
        owners = {each.owner for each in self.courses.values()}
        for owner in [each for each in self.courses.values() if each not in owners]:
            if last_quarantined(owner.head) or last_quarantined(owner.wanted):
                handle = owner.member.quarantine()
                if handle.format.latest():
                    name = owner.member.name + QUARANTINE_SUFFIX
                    course = Course(replace(owner.member, name=name, handle=handle), owner)
                    self.courses[course.head.table_id] = course

    def _step(self, course: Course, request: Request) -> Restoration:
        handle, head = course.handle, course.head
        with error_context(handle.name):
            excluded = excluded_files(course, request.exclude_files, request.before_run)
            is_due = not is_restored(handle, head, course.wanted, [FILE_LOG.record] * bool(excluded.height))
            if excluded.height and not is_due:
                is_due = not file_log_at(course, head).equals(log_after(course, excluded))
            if is_due:
                check_restorable(handle, head, course.wanted)
            return Restoration(course, is_due, excluded, list(self._holds(course)))

    def _holds(self, course: Course) -> Iterator[tuple[TableHandle, TableState, list[str]]]:
        moved = defaultdict[StoredCursor, list[str]](list)
        for each in set(cursors_in(course.wanted.records)) - set(cursors_in(course.head.records)):
            moved[each._replace(partition=None)].append(each.holder(course.handle.full_name))
        for cursor, holders in moved.items():
            if (source := _source(self.courses, course, cursor)) is None:
                self.warnings.append(
                    f"The input {cursor.input!r} of {course.member.name} was not found, so its history was "
                    "neither checked nor held."
                )
                continue
            try:
                yield source, resolve_state(source, cursor.version, None), holders
            except VersionNotFoundError as error:
                if not any(name.startswith(QUERY) for name in course.wanted.records):  # A view can rebuild.
                    raise GapError(
                        f"it could not go on from there, since version {cursor.version} of its input "
                        f"{cursor.input!r} has expired. Nothing was rolled back. Choose a later point, or "
                        "leave it out and give it a full refresh."
                    ) from error


def log_after(course: Course, excluded: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([file_log_at(course, course.wanted).join(excluded, "path", "anti"), excluded]).sort(
        "path"
    )


def _source(courses: Mapping[str, Course], course: Course, cursor: StoredCursor) -> TableHandle | None:
    if cursor.table_id in courses:
        return courses[cursor.table_id].handle
    for handle in course.member.sources(cursor.input):
        with error_context(handle.name):
            if (head := handle.recent()) and head.table_id == cursor.table_id:
                return handle
    return None
