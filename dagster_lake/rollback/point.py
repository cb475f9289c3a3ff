"""Which version each table goes back to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from dagster_lake.model.commit import Commit
from dagster_lake.model.errors import InputError, VersionNotFoundError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.table.incremental.cursor_records import StoredCursor, cursors_in
from dagster_lake.table.maintenance.expire import retained_commits
from dagster_lake.table.maintenance.restore import BeforeFirstCommit
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.write.quarantine import last_delivered, last_quarantined


@dataclass(frozen=True)
class Member:
    """A table that is to go back."""

    name: str
    handle: TableHandle
    quarantine: Callable[[], TableHandle]
    """Where its quarantine table would be."""
    sources: Callable[[str], Iterable[TableHandle]]
    """The tables that its input of some name may be."""


class Course:
    """A table's retained commits, newest first, and how many of them are undone."""

    def __init__(self, member: Member, owner: "Course | None" = None) -> None:
        """A quarantine table has an `owner`."""
        self.member, self.handle, self.owner = member, member.handle, owner
        with error_context(self.handle.name):
            self.head = self.wanted = self.handle.head()
            self.commits = retained_commits(self.handle, self.head)
        self._places = {each.version: at for at, each in enumerate(self.commits)}
        self.depth = 0

    @property
    def undone(self) -> Sequence[Commit]:
        return self.commits[: self.depth]

    def undoes(self, version: int) -> bool:
        return self._places.get(version, self.depth) < self.depth

    def go_back(self, depth: int) -> None:
        self.depth, self.wanted = depth, self._state(depth)

    def commits_after(self, time: datetime) -> int:
        return sum(each.timestamp > time for each in self.commits)

    def follow_owner(self) -> bool:
        """Keep just the batches that the owner will have quarantined. True if that moves it."""
        assert self.owner is not None
        mark, before, earlier = last_quarantined(self.owner.wanted), self.depth, len(self.commits)
        for depth in range(len(self.commits)):
            if (receipt := last_delivered(self.owner.head, self._state(depth))) == mark:
                earlier = depth
                break
            earlier = min(earlier, depth) if receipt < mark else earlier
        self.go_back(earlier)
        return self.depth != before

    def _state(self, depth: int) -> TableState:
        with error_context(self.handle.name):
            if depth == 0:
                return self.head
            if depth < len(self.commits):
                return self.handle.format.state(self.commits[depth].version)
            if not (oldest := self.commits[-1]).is_first:
                raise VersionNotFoundError(
                    f"its history has expired up to {oldest.timestamp:%Y-%m-%dT%H:%M:%SZ}, so nothing was "
                    "rolled back. Choose a later point, or leave it out and give it a full refresh."
                )
            return BeforeFirstCommit(self.head)


def before_run(courses: Sequence[Course], run_id: str) -> None:
    """All go back to when it first wrote any, since another run may have taken its rows from there."""
    firsts = {
        course: depths[-1]
        for course in courses
        if (depths := [at for at, each in enumerate(course.commits) if each.is_of_run(run_id)])
    }
    if not firsts:
        raise InputError(
            f"None of the tables has a commit of the run {run_id!r}. Take a whole `run_id` from `history()`, "
            "or give a time."
        )
    time = min(course.commits[at].timestamp for course, at in firsts.items())
    for course in courses:
        course.go_back(max(firsts.get(course, -1) + 1, course.commits_after(time)))


def at_time(courses: Sequence[Course], time: datetime) -> None:
    for course in courses:
        course.go_back(course.commits_after(time))
    if all(isinstance(each.wanted, BeforeFirstCommit) for each in courses):
        raise InputError(f"None of the tables existed at {time.isoformat()}. Give a later time.")


def make_consistent(courses: Mapping[str, Course]) -> None:
    """Clocks differ, and runs overlap. So go further back, until no table has consumed what is undone."""
    has_moved = True
    while has_moved:
        has_moved = False
        for course in courses.values():
            if course.owner:
                has_moved |= course.follow_owner()
            while not course.owner and undone_cursors(courses, course.wanted):
                course.go_back(course.depth + 1)
                has_moved = True


def undone_cursors(courses: Mapping[str, Course], state: TableState) -> list[StoredCursor]:
    """`courses` are by their tables' ids."""
    return [
        each
        for each in cursors_in(state.records)
        if each.table_id in courses and courses[each.table_id].undoes(each.version)
    ]


def consumers_first(courses: Mapping[str, Course]) -> list[Course]:
    """If a rollback in this order is cut short, those that are done only lag behind the others."""
    ordered, seen = list[Course](), set[Course]()

    def visit(course: Course) -> None:
        if course not in seen:
            seen.add(course)
            for cursor in cursors_in(course.head.records):
                if cursor.table_id in courses:
                    visit(courses[cursor.table_id])
            for other in courses.values():
                if other.owner is course:
                    visit(other)
            ordered.append(course)

    for course in courses.values():
        visit(course)
    return ordered[::-1]
