"""Cursors: which version of each source a target has consumed. They are records of the target's commits."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial

from dagster_lake.model.capabilities import schema_id_of, schema_with_id
from dagster_lake.model.commit import ExternalChanges, Operation, Records
from dagster_lake.model.digest import digest
from dagster_lake.model.errors import (
    AccessDeniedError,
    ConflictError,
    GapError,
    VersionNotFoundError,
    error_context,
)
from dagster_lake.model.format import TableState
from dagster_lake.storage.best_effort import after_commit
from dagster_lake.storage.parallel import started
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.incremental.cursor_records import QUERY, holder_name, progress_in, refresh_records_in
from dagster_lake.table.incremental.pinned_source import Source, is_behind
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import external_changes_of, undoing_commit
from dagster_lake.table.metadata.holds import check_not_expired, hold_if_writable, release_holds
from dagster_lake.table.metadata.partition_scope import Scope, by_partition, for_each, keys_of, split_name
from dagster_lake.table.metadata.schema_compat import check_columns_carry_over
from dagster_lake.table.scan.scan import has_rows, scan_state
from dagster_lake.table.transaction.attempt import Attempt, WriteResult
from dagster_lake.table.transaction.progress import ProgressMovedError


class Cursors:
    """A target's cursors, or those of some partitions, as one refresh found them and will leave them."""

    def __init__(
        self,
        target: TableHandle,
        base: TableState | None,
        sources: Sequence[Source],
        max_hold_age: timedelta | None,
        scope: Scope | None,
    ) -> None:
        """With no `max_hold_age`, nothing is held."""
        self.scope = scope
        self._target = target
        self._sources = sources
        self._max_hold_age = max_hold_age
        self._reached = {source.name: source.state for source in sources}
        self._restarted: set[str] = set()
        self._skipping: set[str] = set()
        self._is_full = self._needs_empty = False
        self.base = base
        self._found = self._own(base)
        partitions = by_partition(base.records if base else {})
        self.records_found = [partitions.get(key, {}) for key in keys_of(scope)]
        """Each partition's, even those in which partitions that have consumed the same may differ."""
        self.stored: Records = self._found[0] if all(each == self._found[0] for each in self._found) else {}
        """Empty if the partitions differ."""
        self.external_changes: ExternalChanges = (
            external_changes_of(target, self.base) if self.base else "none"
        )

    def restart(self, source: Source) -> bool:
        """Put the source's `start_version` in place of a cursor that cannot be trusted, if it may be.

        It acts once, so that one left in the code cannot replay anything at a later gap. It speaks of
        production's table, and so never acts in a development lake.
        """
        if (
            source.start_version is None
            or source.can_move
            or self.stored.get(source.start_name) == source.start_version
        ):
            return False
        self._restarted.add(source.name)
        return True

    def is_restarted(self, source: Source) -> bool:
        return source.name in self._restarted

    @property
    def has_any(self) -> bool:
        return bool(progress_in(self.stored))

    def holds_rows(self, state: TableState | None) -> bool:
        return holds_rows(self._target, state, self.scope)

    def pending(
        self, source: Source, consumed: Sequence[str] | None, *, may_be_restored: bool = True
    ) -> CommitRange:
        """The source's commits that the target has not consumed, held against expiry. Raises GapError."""
        if consumed is not None and source.condition is not None:
            consumed = [*consumed, *source.condition.meta.root_names()]
        with error_context(source.handle.name):
            since = self._position(source)
            until = self._reached[source.name] = since if is_behind(source, since) else source.state
            commits = CommitRange(source.handle, since.version, until, is_retained=not since.outlives_expiry)
            commits.skip_undone(since.version, appends_only=source.mode == "appends")
            if source.mode == "appends":
                self._check_no_append_returns(source, since, commits)
            fields = [each for each in until.metadata.schema if consumed is None or each.name in consumed]
            consumed_schema = schema_with_id(source.state, self.stored.get(source.schema_name))
            check_columns_carry_over(consumed_schema or since.metadata.schema, fields, by_name_too=True)
            if not may_be_restored and any(
                files.commit.operation is Operation.RESTORE and files.commit.changes_rows
                for files in commits.files
            ):
                raise GapError(
                    "it was restored, and `sequence_by` would ignore the older rows that came back. "
                    "To take both back, use `lake.rollback`."
                )
            return commits

    def _check_no_append_returns(self, source: Source, since: TableState, commits: CommitRange) -> None:
        """A restore is no append, so the rows of skipped appends that it brings back would never come."""
        if commits.has_undone:
            self._skipping.add(source.name)
        versions = {each.commit.went_back_to for each in commits.files}
        if any(source.skipped_name in each for each in self.records_found) and any(
            version is not None and undoing_commit(source.handle, since, version) for version in versions
        ):
            raise GapError("a restore has brought back appends that were undone, and may have been skipped.")

    def check_not_moved(self, source: Source) -> None:
        if source.cursor_name in self.stored or not any(
            each.startswith(source.cursor_prefix) for each in self.stored
        ):
            return
        cause = "it was made anew or moved"
        if source.can_move:
            cause = (
                f"the input {source.name!r} now comes from {source.origin}, and has moved or was made anew"
            )
        raise GapError(f"it is not the table that was consumed before: {cause}.", source.handle.name)

    @property
    def is_dry_run(self) -> bool:
        """Outside a run nothing is held, and the inputs' partitions are taken to be what they were."""
        return self._max_hold_age is None

    def is_any_pin_behind(self) -> bool:
        """Whether starting over would undo something that has been consumed."""
        for source in self._sources:
            found = {
                (each.get(source.cursor_name), each.get(source.commit_name)) for each in self.records_found
            }
            for version, identity in found:
                if version is None or version == source.state.version:
                    continue
                with suppress(VersionNotFoundError), error_context(source.handle.name):
                    consumed = source.handle.format.state(version)
                    if source.is_commit(consumed, identity) and is_behind(source, consumed):
                        return True
        return False

    def start_over(self, *, only_if_empty: bool = False) -> None:
        self._is_full, self._needs_empty = True, only_if_empty
        self._reached = {source.name: source.state for source in self._sources}
        for source in self._sources:
            self._hold(source, source.state)

    def records(self, attempt: Attempt) -> Mapping[str, int | None]:
        """What to commit, provided that the cursors are still those that were read."""
        base, current = attempt.base, [progress_in(each) for each in self._own(attempt.base)]
        ours = {source.cursor_name: self._reached[source.name].version for source in self._sources}
        for now, then in zip(current, map(progress_in, self._found), strict=True):
            # Another partition's refresh may have dropped progress that a rebuild does not need.
            if now != then and not (self.scope and self._is_full and now.items() <= then.items()):
                is_covered = all(ours.items() <= each.items() for each in current)
                raise ProgressMovedError(covers_ours=(self._needs_empty or not self._is_full) and is_covered)
        if base and self.base and base.version != self.base.version and not self._is_full:
            external_changes = external_changes_of(self._target, base)
            if external_changes not in (self.external_changes, "none") and (
                external_changes != "edited" or QUERY in current[0]
            ):
                raise ConflictError("another writer changed its rows during the refresh. Run it again.")
        if self._needs_empty and self.holds_rows(base):
            raise ConflictError("another writer added rows during its first refresh. Run it again.")
        own: dict[str, int | None] = {name: None for each in current for name in each} | ours
        for source in self._sources:
            reached = self._reached[source.name]
            own[source.schema_name] = schema_id_of(reached)
            if (
                self._is_full
                or self.is_restarted(source)
                or self.stored.get(source.cursor_name) != reached.version
            ):
                own[source.commit_name] = source.identity_of(reached)
            if self._is_full or source.name in self._skipping:
                own[source.skipped_name] = None if self._is_full else 1
            own[source.keys_name] = self._partitions_digest(source)
            if source.start_version is not None:
                own[source.start_name] = source.start_version
        return {**dict.fromkeys(self._outdated(base)), **for_each(own, self.scope)}

    def settle(self, result: WriteResult) -> None:
        """After the write, let expiry have what is now consumed."""

        def settle(source: Source) -> None:
            reached, committed = self._reached[source.name], self._target.format.state(result.version).records
            if any(
                committed.get(name) != reached.version
                for name in for_each({source.cursor_name: None}, self.scope)
            ):
                return
            if result.committed:
                self._hold(source, reached, releases_older=True, is_retained=True)
            with suppress(AccessDeniedError):
                if not result.committed:  # Its hold was renewed moments ago.
                    release_holds(
                        source.handle, self._holders(source, target.full_name), before=reached.order
                    )
                if target.full_name != target.name:  # Earlier releases left out the catalog.
                    release_holds(source.handle, self._holders(source, target.name), before=reached.order + 1)

        target = self._target
        settled = [started(partial(settle, each), each.handle.store.io_concurrency) for each in self._sources]
        for source, wait in zip(self._sources, settled, strict=True):
            with after_commit(f"its hold on the input {source.name!r} did not move"):
                wait()

    def _position(self, source: Source) -> TableState:
        version = self.stored.get(source.cursor_name)
        if source.name in self._restarted:
            version = source.start_version
        elif self.external_changes == "replaced":
            before = f" Before that it reflected version {version} of the input {source.name!r}."
            raise GapError(
                f"its rows were restored or replaced by another writer.{'' if version is None else before}",
                self._target.name,
            )
        elif (
            version is not None
            and not self.is_dry_run
            and self.stored.get(source.keys_name) != self._partitions_digest(source)
        ):
            raise GapError(
                f"its partitions, or those of the input {source.name!r}, are not what they were.",
                self._target.name,
            )
        if version is None:
            self.check_not_moved(source)
            raise GapError(f"it has rows but no cursor for the input {source.name!r}.", self._target.name)
        try:
            since = source.state if version == source.state.version else source.handle.format.state(version)
            identities = {each.get(source.commit_name) for each in self.records_found}
            if not self.is_restarted(source) and not all(
                source.is_commit(since, each) for each in identities
            ):
                raise GapError(
                    f"its version {version} is not the commit that was consumed, as if the table was put "
                    "back from a backup."
                )
            head = source.handle.format.current()
            self._hold(source, since, is_retained=head is not None and head.version == since.version)
        except VersionNotFoundError as error:
            raise GapError(f"its history at the cursor is gone: {error.message}") from error
        return since

    def _hold(
        self, source: Source, state: TableState, *, releases_older: bool = False, is_retained: bool = False
    ) -> None:
        if self._max_hold_age is None:
            check_not_expired(source.handle, state)
            return
        holders = self._holders(source, self._target.full_name)
        hold_if_writable(
            source.handle,
            holders,
            state,
            self._max_hold_age,
            releases_older=releases_older,
            is_retained=is_retained,
            is_lasting=is_retained,
        )

    def _holders(self, source: Source, target: str) -> list[str]:
        return [holder_name(target, source.name, key) for key in keys_of(self.scope)]

    def _partitions_digest(self, source: Source) -> int | None:
        """Of what decides which of the source's rows a cursor has passed."""
        if self.scope:
            return digest(repr([self.scope.meaning, source.scope and source.scope.columns]))
        return digest(repr([source.scope.meaning, sorted(source.scope.keys)])) if source.scope else None

    def _own(self, state: TableState | None) -> list[dict[str, int]]:
        found = by_partition(state.records if state else {})
        return [refresh_records_in(found.get(key, {})) for key in keys_of(self.scope)]

    def _outdated(self, base: TableState | None) -> list[str]:
        """The other partitions' progress that this commit makes untrustworthy.

        A refresh resets the table's external changes, so their effect on the others must be recorded now.
        """
        if base is None:
            return []
        own, external_changes = (
            set(keys_of(self.scope)),
            external_changes_of(self._target, base) if self.scope else "none",
        )
        return [
            name
            for name in progress_in(base.records)
            for plain, key in [split_name(name)]
            if key not in own
            and (
                key is None
                or self.scope is None
                or external_changes == "replaced"
                or (external_changes != "none" and plain == QUERY)
            )
        ]


def holds_rows(table: TableHandle, state: TableState | None, scope: Scope | None) -> bool:
    if state is None or not state.row_count():
        return False
    if scope is None or not set(scope.columns) <= set(state.metadata.schema.names):
        return True
    return has_rows(scan_state(table.name, state).filter(scope.condition(state.metadata.schema)))


def in_step(base: TableState | None, scope: Scope | None) -> list[Scope | None]:
    """The partitions, in groups that have consumed the same."""
    if scope is None:
        return [None]
    found, groups = by_partition(base.records if base else {}), dict[object, list[str]]()
    for key in scope.keys:
        groups.setdefault(frozenset(refresh_records_in(found.get(key, {})).items()), []).append(key)
    return [scope.only(keys) for keys in groups.values()]
