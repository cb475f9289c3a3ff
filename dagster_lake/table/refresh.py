"""Refresh a table from the changes of its sources, exactly once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Literal, cast

from dagster_lake.model.commit import Edit, Operation
from dagster_lake.model.errors import ConflictError, GapError, VersionNotFoundError, concerning
from dagster_lake.table.access import Access
from dagster_lake.table.changes import Feed
from dagster_lake.table.commit_loop import (
    LAST_WRITE,
    Attempt,
    Terms,
    Write,
    WriteIdentity,
    WriteResult,
    commit,
    result_of,
)
from dagster_lake.table.cursors import Cursors, CursorsMovedError, Source
from dagster_lake.table.feeds import full_feed
from dagster_lake.table.provenance import commit_of_write
from dagster_lake.table.state_files import digest

RefreshKind = Literal["incremental", "full", "unchanged"]

NOTHING_NEW = "No input has changed since the last refresh."

_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class Outcome:
    result: WriteResult
    kind: RefreshKind
    reason: str


@dataclass(frozen=True)
class RefreshPolicy:
    max_hold_age: timedelta
    force_full: bool
    rebuild_on_gap: bool
    is_sequenced: bool
    appends: bool


@dataclass(frozen=True)
class _Plan:
    feeds: dict[str, Feed]
    kind: RefreshKind
    reason: str


class ChangeRefresh:
    """Decides what each `Changes` input holds, then commits the result with the cursors."""

    def __init__(self, target: Access, sources: Sequence[Source], policy: RefreshPolicy) -> None:
        self._target = target
        self._sources = sources
        self._policy = policy
        self._cursors = Cursors(target, sources, policy.max_hold_age)

    @property
    def kind(self) -> RefreshKind:
        return self._plan.kind

    def feed(self, name: str) -> Feed:
        return self._plan.feeds[name]

    def commit(self, write: Write, terms: Terms) -> Outcome:
        terms = replace(terms, records=self._cursors.records)
        return commit_refresh(self._target, self._cursors, write, terms, self.kind, self._plan.reason)

    @cached_property
    def _plan(self) -> _Plan:
        cursors = self._cursors
        if self._policy.force_full:
            return self._full("A full refresh was asked for.")
        is_empty = cursors.base is None or cursors.base.row_count() == 0
        if is_empty and cursors.drift in ("edited", "replaced") and cursors.has_any:
            return self._full("The table was empty.", only_if_empty=True)
        try:
            feeds = {source.name: self._pending(source) for source in self._sources}
        except GapError as gap:
            if is_empty and not any(map(cursors.is_restarted, self._sources)):
                return self._full("The table was empty.", only_if_empty=True)
            if self._policy.rebuild_on_gap:
                return self._full(f"There was a gap. {gap}")
            raise GapError(
                f"it cannot go on from its cursor. {gap} Rebuild it by running with the tag "
                "lake/full_refresh=true, or give the input a new `start_version`: the version of the source "
                "that the table already reflects.",
                self._target.name,
            ) from gap
        just_feeds = {name: feed for name, (feed, _) in feeds.items()}
        if cursors.base is None or any(has_news for _, has_news in feeds.values()):
            return _Plan(just_feeds, "incremental", "Only the changes since the last refresh were read.")
        return _Plan(just_feeds, "unchanged", NOTHING_NEW)

    def _pending(self, source: Source) -> tuple[Feed, bool]:
        try:
            return self._from_cursor(source)
        except GapError:
            if not self._cursors.restart(source):
                raise
            return self._from_cursor(source)

    def _from_cursor(self, source: Source) -> tuple[Feed, bool]:
        commits = self._cursors.pending(source, source.columns, may_be_restored=not self._policy.is_sequenced)
        with concerning(source.access.name):
            # A repeated row would be appended twice, and a copy of an old row could undo a newer one.
            exact = self._policy.appends or commits.rewrites_files
            feed = commits.feed(
                source.kind, source.columns, source.condition, source.meter, exact_upserts=exact
            )
        return feed, commits.changes_rows

    def _full(self, reason: str, *, only_if_empty: bool = False) -> _Plan:
        self._cursors.start_over(only_if_empty=only_if_empty)
        feeds = {}
        for source in self._sources:
            with concerning(source.access.name):
                feeds[source.name] = full_feed(
                    source.access, source.state, source.columns, source.condition, source.meter
                )
        return _Plan(feeds, "full", reason)


class NoRows(Write):
    """Moves cursors past commits that changed nothing."""

    def edit(self, attempt: Attempt) -> Edit:
        return Edit(Operation.APPEND)


def commit_refresh(
    target: Access, cursors: Cursors, write: Write, terms: Terms, kind: RefreshKind, reason: str
) -> Outcome:
    try:
        result = commit(target, write, replace(terms, refresh=kind))
    except CursorsMovedError as error:
        if not error.covers_ours:
            raise
        return Outcome(
            WriteResult(target.head().version, False), "unchanged", "Another run applied these changes."
        )
    cursors.settle(target.format.state(result.version).records)
    return Outcome(result, kind, reason)


def earlier_outcome(target: Access, identity: WriteIdentity, *, is_repeatable: bool) -> Outcome | None:
    """What an earlier attempt at this write committed, if one did."""
    reason = "An earlier attempt had committed this write, so nothing was written again."
    if (head := target.format.latest()) is None:
        return None
    last = commit_of_write(target, head, identity.id, identity.first_tried - _CLOCK_SKEW)
    note = last.note if last and last.note and last.note.write_id == identity.id else None
    if last and note:
        with suppress(VersionNotFoundError):  # A commit can outlast its version's files.
            target.format.state(last.version)
            return Outcome(result_of(last.version, note), cast(RefreshKind, note.refresh), reason)
    if note or head.records.get(LAST_WRITE) == digest(identity.id):
        return Outcome(WriteResult(head.version, False), "unchanged", reason)
    if is_repeatable or (last and (last.is_first or last.timestamp < identity.first_tried)):
        return None
    raise ConflictError(
        "its history since this step was first tried has expired, so a retry might write twice. "
        "Check the table, then launch a new run."
    )
