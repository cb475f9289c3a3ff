"""Refresh a table from the changes of its sources, exactly once."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Literal, Self, cast

from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.errors import ConflictError, GapError, InputError, VersionNotFoundError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.model.stopwatch import phase
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.changes.feed import ChangeFeed, JoinedFeed
from dagster_lake.table.changes.snapshot_feed import full_feed
from dagster_lake.table.incremental.cursors import Cursors, in_step
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.state.following import lost
from dagster_lake.table.state.state import State
from dagster_lake.table.transaction.attempt import Attempt, Write, WriteResult
from dagster_lake.table.transaction.commit import CommitOptions, result_of
from dagster_lake.table.transaction.idempotency import WriteIdentity, find_earlier_attempt
from dagster_lake.table.transaction.partitions import check_no_row_is_stranded
from dagster_lake.table.transaction.progress import ProgressMovedError, commit_with_progress

RefreshKind = Literal["incremental", "full", "unchanged"]

NOTHING_NEW = "No input has changed since the last refresh."

_ONLY_A_REBUILD = " Only a rebuild keeps late events from undoing the deletes that an overwrite forgot."

_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class Outcome:
    result: WriteResult
    kind: RefreshKind
    reason: str

    @classmethod
    def unchanged(cls, state: TableState, reason: str) -> Self:
        return cls(WriteResult(state.version, False), "unchanged", reason)


@dataclass(frozen=True)
class RefreshPolicy:
    max_hold_age: timedelta
    reason_to_rebuild: str | None
    allows_full: bool
    rebuild_on_gap: bool
    is_sequenced: bool
    appends: bool


@dataclass(frozen=True)
class _Plan:
    feeds: dict[str, ChangeFeed]
    kind: RefreshKind
    reason: str
    since: Sequence[int | None] = ()
    logs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By input, the versions that it is given, oldest first."""


class ChangeRefresh:
    """Decides what each `Changes` input holds, then commits the result with the cursors."""

    def __init__(
        self, target: TableHandle, sources: Sequence[Source], policy: RefreshPolicy, scope: Scope | None
    ) -> None:
        self._target = target
        self._scope = scope
        self.base = base = target.recent()
        groups = [scope] if policy.reason_to_rebuild else in_step(base, scope)
        if len(groups) > 1 and (shared := [each.name for each in sources if not each.matches_target]):
            raise InputError(
                f"the run's partitions have consumed different versions of the input {shared[0]!r}, whose "
                "rows cannot be told apart by partition. "
                "Run them one by one, or with the tag lake/full_refresh=true."
            )
        self._parts = [
            _Part(
                target,
                base,
                [
                    replace(each, scope=each.scope.only(group.keys))
                    if len(groups) > 1 and group and each.scope
                    else each
                    for each in sources
                ],
                policy,
                group,
            )
            for group in groups
        ]

    @property
    def kind(self) -> RefreshKind:
        kinds = {part.plan.kind for part in self._parts}
        return kinds.pop() if len(kinds) == 1 else "incremental"

    @property
    def rebuilt(self) -> Scope | None:
        """The partitions whose rows the result replaces."""
        full = [part.cursors.scope for part in self._parts if part.plan.kind == "full"]
        keys = [key for scope in full if scope for key in scope.keys]
        return self._scope.only(keys) if self._scope and keys else None

    @property
    def start(self) -> object:
        """Equal for targets whose inputs hold the same rows."""
        return [
            (part.plan.kind, part.cursors.scope and part.cursors.scope.keys, part.plan.since)
            for part in self._parts
        ]

    def consumed(self, source: Source) -> set[int | None]:
        return {part.cursors.stored.get(source.cursor_name) for part in self._parts}

    def log(self, name: str) -> Sequence[int]:
        """The versions that an input is given, oldest first. All partitions' end at its pin."""
        return max((part.plan.logs.get(name, ()) for part in self._parts), key=len)

    def feed(self, name: str) -> ChangeFeed:
        feeds = [part.plan.feeds[name] for part in self._parts]
        return feeds[0] if len(feeds) == 1 else JoinedFeed(feeds)

    def commit(self, write: Write, options: CommitOptions) -> Outcome:
        cursors = [part.cursors for part in self._parts]

        def records(attempt: Attempt) -> dict[str, int | None]:
            try:
                pairs = [pair for each in cursors for pair in each.records(attempt).items()]
            except ProgressMovedError as error:
                error.covers_ours &= len(cursors) == 1  # It speaks of only one group of partitions.
                raise
            return dict(sorted(pairs, key=lambda pair: pair[1] is not None))  # One part may drop another's.

        plans = [part.plan for part in self._parts]
        reasons = dict.fromkeys(
            plan.reason for plan in plans if self.kind == "unchanged" or plan.kind != "unchanged"
        )
        return commit_refresh(
            self._target, cursors, write, replace(options, records=records), self.kind, " ".join(reasons)
        )


class _Part:
    """The table, or partitions that have consumed the same."""

    def __init__(
        self,
        target: TableHandle,
        base: TableState | None,
        sources: Sequence[Source],
        policy: RefreshPolicy,
        scope: Scope | None,
    ) -> None:
        self._target = target
        self._sources = sources
        self._policy = policy
        self.cursors = Cursors(target, base, sources, policy.max_hold_age, scope)

    @cached_property
    def plan(self) -> _Plan:
        cursors = self.cursors
        if self._policy.reason_to_rebuild:
            return self._full(self._policy.reason_to_rebuild)
        empty = f"The {'partition' if cursors.scope else 'table'} was empty, so all input rows were read."
        if (
            cursors.external_changes in ("edited", "replaced")
            and cursors.has_any
            and not cursors.holds_rows(cursors.base)
        ):
            return self._full(empty, only_if_empty=True)
        try:
            pending = {source.name: self._pending(source) for source in self._sources}
            if (
                self._policy.rebuild_on_gap
                and cursors.base
                and lost(State.of(self._target.store, cursors.base))
            ):
                raise GapError("one of its state files is missing or damaged.", self._target.name)
        except GapError as gap:
            if not any(map(cursors.is_restarted, self._sources)) and not cursors.holds_rows(cursors.base):
                return self._full(empty, only_if_empty=True)
            if self._policy.rebuild_on_gap:
                return self._full(f"There was a gap. {gap}")
            if cursors.base and cursors.scope:
                check_no_row_is_stranded(cursors.base, cursors.scope)  # No `start_version` would mend that.
            may_revive = self._policy.is_sequenced and cursors.external_changes == "replaced"
            first = "" if self._policy.allows_full else "removing allow_full_refresh=False and "
            raise GapError(
                f"it cannot go on from its cursor. {gap} Rebuild it by {first}running with the tag "
                "lake/full_refresh=true, or give the input a new `start_version`: the version of the source "
                f"that the table already reflects.{_ONLY_A_REBUILD if may_revive else ''}",
                self._target.name,
            ) from gap
        feeds = {name: feed for name, (feed, _) in pending.items()}
        if cursors.base is None or any(commits.changes_rows for _, commits in pending.values()):
            since = [cursors.stored.get(source.cursor_name) for source in self._sources]
            logs = {
                name: [each.commit.version for each in commits.files]
                for name, (_, commits) in pending.items()
            }
            return _Plan(
                feeds, "incremental", "Only the changes since the last refresh were read.", since, logs
            )
        return _Plan(feeds, "unchanged", NOTHING_NEW)

    def _pending(self, source: Source) -> tuple[ChangeFeed, CommitRange]:
        try:
            return self._from_cursor(source)
        except GapError:
            if not self.cursors.restart(source):
                raise
            return self._from_cursor(source)

    def _from_cursor(self, source: Source) -> tuple[ChangeFeed, CommitRange]:
        commits = self.cursors.pending(source, source.columns, may_be_restored=not self._policy.is_sequenced)
        with error_context(source.handle.name):
            # A repeated row would be appended twice, and a copy of an old row could undo a newer one.
            exact = self._policy.appends or commits.rewrites_files
            # While a key was away, a merge into another partition may have taken it from this one.
            may_be_taken = self.cursors.scope is not None and not self._policy.appends
            feed = commits.feed(
                source.mode,
                source.columns,
                source.condition,
                source.meter,
                exact_upserts=exact,
                repeats_returns=may_be_taken,
            )
        return feed, commits

    def _full(self, reason: str, *, only_if_empty: bool = False) -> _Plan:
        self.cursors.start_over(only_if_empty=only_if_empty)
        feeds = {}
        for source in self._sources:
            with error_context(source.handle.name):
                feeds[source.name] = full_feed(
                    source.handle, source.state, source.columns, source.condition, source.meter
                )
        return _Plan(feeds, "full", reason)


class NoRows(Write):
    """Moves cursors past commits that changed nothing."""

    is_mostly_idle = True

    def file_changes(self, attempt: Attempt) -> FileChanges:
        return FileChanges(Operation.APPEND)


def commit_refresh(
    target: TableHandle,
    cursors: Sequence[Cursors],
    write: Write,
    options: CommitOptions,
    kind: RefreshKind,
    reason: str,
) -> Outcome:
    if (result := commit_with_progress(target, write, replace(options, refresh=kind))) is None:
        return Outcome.unchanged(target.head(), "Another run applied these changes.")
    with phase("committing"):
        for each in cursors:
            each.settle(result)
    return Outcome(result, kind, reason)


def earlier_outcome(target: TableHandle, identity: WriteIdentity, *, is_repeatable: bool) -> Outcome | None:
    """What an earlier attempt at this write committed, if one did."""
    reason = "An earlier attempt had committed this write, so nothing was written again."
    if (head := target.recent()) is None:
        return None
    earlier = find_earlier_attempt(target, head, identity, _CLOCK_SKEW)
    if (found := earlier.commit) and found.info:
        with suppress(VersionNotFoundError):  # A commit can outlast its version's files.
            target.format.state(found.version)
            return Outcome(
                result_of(found.version, found.info), cast(RefreshKind, found.info.refresh), reason
            )
    if earlier.has_committed:
        return Outcome.unchanged(head, reason)
    if is_repeatable or earlier.is_ruled_out:
        return None
    raise ConflictError(
        "its history since this step was first tried has expired, so a retry might write twice. "
        "Check the table, then launch a new run."
    )
