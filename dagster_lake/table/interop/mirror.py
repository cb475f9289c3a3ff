"""Keep a table of another format over a source's data files."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta

from dagster_lake.model.capabilities import named_versions, schema_id_of, schema_with_id
from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.errors import (
    AccessDeniedError,
    InputError,
    UnsupportedError,
    VersionNotFoundError,
    error_context,
)
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import identity, walk
from dagster_lake.model.table_metadata import MIRROR_OF, TableMetadata
from dagster_lake.storage.best_effort import after_commit
from dagster_lake.table.incremental.pinned_source import Source, is_behind
from dagster_lake.table.incremental.refresh import NOTHING_NEW, Outcome, RefreshKind
from dagster_lake.table.interop.add_files import AddFiles, by_url
from dagster_lake.table.maintenance.expire import MINIMUM_AGE, ExpiryPlan, expire, retained_commits
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import external_changes_of, rows_as_of
from dagster_lake.table.metadata.holds import (
    hold_if_writable,
    holding,
    oldest_hold,
    release_holds,
)
from dagster_lake.table.metadata.time_travel import resolve_state
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.transaction.mirror_guards import check_may_be_marked
from dagster_lake.table.transaction.progress import ProgressMovedError, commit_with_progress


def refresh_mirror(
    target: TableHandle, source: Source, options: CommitOptions, *, may_go_back: bool
) -> Outcome:
    before = target.recent()
    _check_pair(target, before, source.handle)
    with error_context(source.handle.name):
        write = _Mirroring(target, source, may_go_back)
    kind: RefreshKind = "incremental" if before and source.cursor_name in before.records else "full"
    with ExitStack() as run:
        # Another run may move the mirror's lasting hold before this one has committed.
        with error_context(source.handle.name), suppress(AccessDeniedError):
            if not (before and before.records.get(source.cursor_name) == source.state.version):
                run.enter_context(holding(source.handle, "mirror run", source.state))
        try:
            result = commit_with_progress(
                target, write, replace(options, records=write.records, refresh=kind)
            )
        except (InputError, UnsupportedError):
            if write.is_holding and not _is_mirror(target.format.latest()):
                release_holds(source.handle, [_holder(target)])
            raise
        with after_commit("its old versions and its hold on the source stay"):
            if (result and result.committed) or not _is_settled(target, source):
                _let_go(target, source, before)
    if result is None:
        return Outcome.unchanged(target.head(), NOTHING_NEW)
    if not result.committed:
        return Outcome(result, "unchanged", NOTHING_NEW)
    return Outcome(result, kind, "It lists the files of its source. No row was copied.")


def _is_mirror(head: TableState | None) -> bool:
    return head is not None and MIRROR_OF in head.metadata.properties


def _is_settled(target: TableHandle, source: Source) -> bool:
    """Whether no version is due to expire, and its oldest hold is on a version that it still shows."""
    if ExpiryPlan(target, head := target.recent_head(), MINIMUM_AGE, 1, force=False).expired:
        return False
    held = oldest_hold(source.handle, _holder(target))
    return held is not None and held.version in _versions_shown(target, head, source)


def _let_go(target: TableHandle, source: Source, before: TableState | None) -> None:
    """Each version that the mirror keeps needs the source's files, so it keeps few."""
    head = target.recent_head()
    is_outdated = before is not None and not _columns(before) <= _columns(head)
    expire(target, timedelta(0) if is_outdated else MINIMUM_AGE, 1, dry_run=False, force=is_outdated)
    shown, versions = [source.state], _versions_shown(target, head, source)
    with error_context(source.handle.name):
        newest = source.handle.head()
        for version in versions:
            with suppress(VersionNotFoundError):  # Another engine has expired it.
                shown.append(resolve_state(source.handle, version, None, newest))
        oldest = min(shown, key=lambda state: state.order)
        hold_if_writable(source.handle, [_holder(target)], oldest, None, releases_older=True)


def _versions_shown(target: TableHandle, head: TableState, source: Source) -> set[int]:
    """Of the source."""
    tagged = map(target.format.state, named_versions(target.format).values())
    records = [*(each.records for each in retained_commits(target, head)), *(each.records for each in tagged)]
    return {each[source.cursor_name] for each in records if source.cursor_name in each}


class _Mirroring(AddFiles):
    def __init__(self, target: TableHandle, source: Source, may_go_back: bool) -> None:
        super().__init__(target, source.handle, source.state)
        self._input, self._may_go_back = source, may_go_back
        self._shown: TableState | None = None
        self._shown_schema_id: int | None = None
        self.is_holding = False
        self._masks: dict[str, str | None] = {}

    def prepare(self, base: TableState | None) -> None:
        self._shown = None
        self._shown_schema_id = base.records.get(self._input.schema_name) if base else None
        if base and (version := base.records.get(self._input.cursor_name)) is not None:
            with suppress(VersionNotFoundError):
                shown_state = self._source.format.state(version)
                if self._input.is_commit(shown_state, base.records.get(self._input.commit_name)):
                    self._shown = shown_state
        if self._shown and not self._may_go_back and is_behind(self._input, self._shown):
            raise ProgressMovedError(covers_ours=True)  # The mirror shows a later version already.
        if base and external_changes_of(self._target, base) != "none":
            self._shown = None  # Another engine wrote to it, so every mask is compared.
        shown = by_url(self._source, self._shown) if self._shown else {}
        self._masks = {url: each.mask_id for url, each in shown.items()}
        super().prepare(base)

    def records(self, attempt: Attempt) -> dict[str, int | None]:
        former = attempt.base.records if attempt.base else {}
        stale = (name for name in former if name.startswith(self._input.cursor_prefix))
        own = {
            self._input.cursor_name: self._state.version,
            self._input.schema_name: schema_id_of(self._state),
        }
        if self._shown is None or self._shown.version != self._state.version:
            own[self._input.commit_name] = self._input.identity_of(self._state)
        return {**dict.fromkeys(stale), **own}

    def file_changes(self, attempt: Attempt) -> FileChanges:
        changes, source = super().file_changes(attempt), self._source
        if (
            changes.changes_files
            and self._shown
            and rows_as_of(source, self._shown) == rows_as_of(source, self._state)
        ):
            changes.operation, changes.inserted, changes.deleted = Operation.COMPACT, 0, 0
        if self._shown is None or self._shown.version != self._state.version:
            with error_context(source.name):
                hold_if_writable(source, [_holder(self._target)], self._state, None)
            self.is_holding = True
        return changes

    def _may_keep_files(self, base: TableState) -> bool:
        """A source that was made anew may have other files of the same names."""
        return self._input.cursor_name in base.records and super()._may_keep_files(base)

    def _has_same_columns(self) -> bool:
        if self._shown is None:
            return False
        then = schema_with_id(self._shown, self._shown_schema_id) or self._shown.metadata.schema
        return then.equals(self._state.metadata.schema, check_metadata=True)

    def _may_differ(self, url: str) -> bool:
        return super()._may_differ(url) and self._masks.get(url, "") != self._slices[url].mask_id

    def _properties(self, existing: TableMetadata | None) -> dict[str, str]:
        return super()._properties(existing) | {MIRROR_OF: self._source.name}


def _holder(target: TableHandle) -> str:
    return f"{target.store.uri} (mirror)"


def _check_pair(target: TableHandle, head: TableState | None, source: TableHandle) -> None:
    if target.format.name == source.format.name:
        raise InputError(
            f"the format of its source is {source.format.name} too. Give the mirror another `format`."
        )
    check_may_be_marked(head, {MIRROR_OF: source.name})
    if head is None and target.format.catalog_name:
        return  # It has no place yet.
    if target.store.inside(source.store.url):
        raise InputError(
            f"its source {source.name} lies within it, and its maintenance would reach there. Move it."
        )
    if not target.store.reaches(source.store.url):
        raise InputError(f"its source {source.name} is on another kind of storage. Put the mirror beside it.")


def _columns(state: TableState) -> set[str]:
    """Once one is gone its name may be taken, and older versions would read the wrong column."""
    return {identity(field) for _, field in walk(state.metadata.schema)}
