"""Turn file changes into an instant on the timeline."""

import secrets
from collections.abc import Iterable, Sequence
from operator import methodcaller

from dagster_lake.formats.hudi.metadata.config import (
    CONFIG,
    META,
    METADATA_ENABLED,
    TABLE_ID,
    TYPE,
    read_config,
    replace_file,
)
from dagster_lake.formats.hudi.metadata.facts import FACTS, CommitFacts, LogFacts
from dagster_lake.formats.hudi.metadata.file_groups import group_key
from dagster_lake.formats.hudi.metadata.instants import CLUSTERING, COMPACTION, REPLACE_COMMIT, Instant
from dagster_lake.formats.hudi.metadata.table import settings_of
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.formats.hudi.snapshot.history import History
from dagster_lake.formats.hudi.snapshot.slices import HudiSlice, hudi_slice
from dagster_lake.formats.hudi.snapshot.state import HudiState
from dagster_lake.formats.hudi.write.actions import Action, action_of, planned_groups
from dagster_lake.formats.hudi.write.claims import complete_write, roll_back_unless_kept, settled_timeline
from dagster_lake.formats.hudi.write.context import HudiWriteContext
from dagster_lake.formats.hudi.write.evolution import wants_no_metadata_table
from dagster_lake.formats.hudi.write.file_writer import FileWriter, Written
from dagster_lake.formats.hudi.write.lock import TableLock
from dagster_lake.formats.hudi.write.placement import Change, Job, Placement, placing_jobs
from dagster_lake.formats.hudi.write.rollback import our_heartbeats
from dagster_lake.formats.hudi.write.transitions import Pending, announced
from dagster_lake.model.commit import CommitInfo, FileChanges, Operation
from dagster_lake.model.errors import ConflictError, MissingFileError
from dagster_lake.model.format import NO_VERSION
from dagster_lake.model.workers import Workers
from dagster_lake.storage.parallel import started

_FEW_RECORDS = 16
_FEWEST_LOGS, _BYTES_A_READ = 6, 2**15
_QUICK_BYTES = 16 * 2**20
"""A commit that writes more lets go of the lock meanwhile."""


class Publication:
    def __init__(
        self,
        history: History,
        base: HudiState | None,
        context: HudiWriteContext,
        changes: FileChanges,
        info: CommitInfo,
        workers: Workers,
    ) -> None:
        self._history = history
        self._store = history.store
        self._base = base
        self._context = context
        self._changes = changes
        self._info = info
        self._workers = workers
        self.has_written = False

    def run(self, *, keeps_lock: bool) -> int | None:
        """With `keeps_lock`, a writer that lost all its work once cannot lose it again."""
        changes = self._changes
        if self._base is None and not self._create():
            return None
        action = action_of(self._base, self._context.config, changes, self._store.url)
        size = sum(file.size for file in changes.added) + sum(
            each.size for each, _ in changes.placement.rewritten
        )
        with TableLock(self._store, self._info.id) as lock:
            if (timeline := self._timeline()) is None:
                return None
            is_enabled = timeline.config.has_metadata_table or timeline.config.flag(METADATA_ENABLED, True)
            if is_enabled and wants_no_metadata_table(self._context.metadata):
                _drop_metadata_table(timeline)
                return None  # The write is made anew, for the table as it now is.
            # Readers must look for log files before there are any.
            if (table_type := self._context.config.text(TYPE)) != timeline.config.text(TYPE):
                replace_file(self._store, CONFIG, timeline.config.overlaid({TYPE: table_type}).content())
            with announced(timeline, action.name, action.plan, action.inflight) as pending:
                if is_slow := size > _QUICK_BYTES and not keeps_lock:
                    lock.release()
                self.has_written = True
                try:
                    written = self._write(action, pending, timeline)
                except MissingFileError:
                    if self._history.timeline().version == timeline.version:
                        raise
                    return None  # The base has expired meanwhile.
                if is_slow:
                    lock.acquire()
                    if (timeline := self._timeline()) is None:
                        return None
                if overtaken := self._overtaken_plans(timeline, action, pending, written):
                    roll_back_unless_kept(self._history, [each.time for each in overtaken])
                    if (timeline := self._timeline()) is None:
                        return None
                if not complete_write(
                    self._history, timeline, pending, self._metadata(action, pending, written)
                ):
                    return None
                released = started(lock.release, self._store.io_concurrency)  # While it cleans up.
            released()
            return int(pending.time)

    def _create(self) -> bool:
        created = self._context.config.overlaid({TABLE_ID: self._info.id})
        if self._store.put_if_absent(CONFIG, created.content()):
            return True
        found = read_config(self._store)
        return found is not None and found.table_id == self._info.id

    def _timeline(self) -> Timeline | None:
        """None unless the table is still the one that the write was made for."""
        timeline, base = settled_timeline(self._history), self._base
        if base is None:
            return timeline if timeline.version == NO_VERSION else None
        config = timeline.config.overlaid({TYPE: base.config.text(TYPE)})
        is_same = config == base.config and base.replay.covered >= {each.time for each in timeline.commits}
        return timeline if is_same and timeline.version == base.version else None

    def _write(self, action: Action, pending: Pending, timeline: Timeline) -> list[Written]:
        store, context, is_remote = self._store, self._context, self._workers.is_remote
        is_compaction = self._changes.operation is Operation.COMPACT

        def run(numbered: tuple[int, Job]) -> list[Written | None]:
            # Two tries of one task must not write to one name.
            writer = FileWriter(
                store, context, pending, numbered[0], secrets.randbelow(2**30) if is_remote else 0
            )
            return numbered[1](Placement(store, context, writer, keeps_commit_times=is_compaction))

        try:
            written = [
                each
                for part in self._workers.map(
                    run, list(enumerate(self._jobs(action, may_fold=not timeline.unfinished_writes)))
                )
                for each in part
                if each
            ]
        finally:
            pending.files += pending.marked() if is_remote else []
        if is_remote:  # Other engines list the folder, and would take a lost try's files for the commit's.
            store.delete(set(pending.files) - {each.stat["path"] for each in written})
        return written

    def _jobs(self, action: Action, *, may_fold: bool) -> Iterable[Job]:
        """A new base file, unlike a log, would conflict with a compaction that is under way."""
        file_changes = self._changes
        if file_changes.placement.repacked:
            return [
                methodcaller("repack", *pair, in_place=action.name == COMPACTION)
                for pair in file_changes.placement.repacked
            ]
        replaced = {group.key for group in action.replaced}
        changes = [
            Change(
                hudi_slice(each),
                dead,
                may_log and not (may_fold and _is_due(hudi_slice(each))),
                file_changes.placement.seen.get(each.path),
            )
            for may_log, pairs in ((True, file_changes.masked), (False, file_changes.placement.rewritten))
            for each, dead in pairs
            if hudi_slice(each).group.key not in replaced
        ]
        taken = replaced | {change.slice.group.key for change in changes}
        staying = [] if self._base is None or action.replaced else self._base.slices()
        others = [each for each in map(hudi_slice, staying) if each.group.key not in taken]
        return placing_jobs(self._context, self._workers, file_changes.added, changes, others)

    def _overtaken_plans(
        self, timeline: Timeline, action: Action, pending: Pending, written: Sequence[Written]
    ) -> list[Instant]:
        """Hudi carries out a plan on the files that it names, whatever was written since. So ours must go."""
        plans = [
            each
            for each in timeline.unfinished_writes
            if each.action in (COMPACTION, CLUSTERING, REPLACE_COMMIT) and each.time != pending.time
        ]
        ours, overtaken = our_heartbeats(self._store) if plans else {}, []
        for plan in plans:
            # Logs beside a compaction go on to its new base file.
            stats = [
                each.stat
                for each in written
                if plan.action != COMPACTION or not isinstance(each.facts, LogFacts)
            ]
            touched = {group_key(stat["partitionPath"], stat["fileId"]) for stat in stats}
            if planned_groups(plan).isdisjoint(touched | {group.key for group in action.replaced}):
                continue
            overtaken.append(plan)
            if plan.time not in ours:
                raise ConflictError(
                    f"another engine has planned the {plan.action} {plan.time} for files that this write "
                    "changes. Nothing was committed: let that engine finish it, then try again."
                )
        return overtaken

    def _metadata(self, action: Action, pending: Pending, written: Sequence[Written]) -> bytes:
        base, changes, settings = self._base, self._changes, settings_of(self._context.metadata)
        files = {each.stat["path"]: each.facts for each in written}
        # All of them now and then, so that the active timeline alone still tells them.
        known = base.records if base else {}
        repeated = known if len(known) <= _FEW_RECORDS or (base and not base.replay.since_checkpoint) else {}
        facts = CommitFacts(
            instant=pending.time,
            info=self._info,
            operation=changes.operation,
            changes_rows=changes.changes_rows,
            is_first=base is None or base.version == NO_VERSION,
            records={**repeated, **changes.records},
            settings=settings,
            base_files={path: each for path, each in files.items() if not isinstance(each, LogFacts)},
            log_files={path: each for path, each in files.items() if isinstance(each, LogFacts)},
        )
        return action.completed(
            (each.stat for each in written), {"schema": self._context.avro, FACTS: facts.model_dump_json()}
        )


def _drop_metadata_table(timeline: Timeline) -> None:
    """In Hudi's order: readers stop using it before its files go."""
    if timeline.config.has_metadata_table and timeline.unfinished_writes:
        raise ConflictError(
            f"the instant {timeline.unfinished_writes[0].time} is unfinished, and its writer may need the "
            "metadata table. Let that engine finish it or roll it back, then try again."
        )
    replace_file(timeline.store, CONFIG, timeline.config.without_metadata_table().content())
    timeline.store.delete_folder(f"{META}/metadata")


def _is_due(file_slice: HudiSlice) -> bool:
    """Whether its logs have cost readers as much as a new base file would. Each write has read all before."""
    logs = len(file_slice.group.logs)
    return logs >= _FEWEST_LOGS and file_slice.size <= logs**2 * _BYTES_A_READ
