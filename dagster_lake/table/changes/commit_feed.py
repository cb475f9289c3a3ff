"""The changes of each commit in turn, or only its appends."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import CommitFiles, Operation
from dagster_lake.model.errors import DamagedTableError
from dagster_lake.model.schema import CHANGE_TYPE, STORED_NAME
from dagster_lake.table.changes.feed import TYPE_LABEL, ChangeFeed, FeedOutput, ScanTask
from dagster_lake.table.changes.position_delta import PositionDelta, fold
from dagster_lake.table.changes.reader import COMMIT_INDEX, ChangeReader, with_change_type
from dagster_lake.table.scan.reader import Selection

_NEVER_APPENDS = {Operation.DELETE, Operation.UPDATE, Operation.RESTORE}


_IndexedCommit = tuple[int, CommitFiles, PositionDelta]


def indexed_commits(commits: Sequence[CommitFiles], appends_only: bool) -> Iterator[_IndexedCommit]:
    for commit_index, files in enumerate(commits):
        if appends_only and (not files.added or files.commit.operation in _NEVER_APPENDS):
            continue
        position_delta = PositionDelta() if files.change_files else fold([files], commit_index)
        if position_delta.added or files.change_files or not appends_only:
            yield commit_index, replace(files, added=(), removed=()), position_delta


class CommitFeed(ChangeFeed):
    def __init__(self, reader: ChangeReader, commits: Sequence[_IndexedCommit], appends_only: bool) -> None:
        self._reader = reader
        self.labelled_reads = reader.labelled_reads
        self._appends_only = appends_only
        self._commits = commits
        self.slices = [
            each
            for _, files, position_delta in commits
            for each in files.change_files
            or [moved.slice for moved in (*position_delta.added, *position_delta.removed)]
        ]

    def scan_tasks(self, output: FeedOutput) -> list[ScanTask]:
        commits = [
            each
            for each in self._commits
            if output != "deletes" or (not self._appends_only and (each[1].change_files or each[2].removed))
        ]
        return [self._scan_task(*each) for each in commits]

    def _scan_task(self, commit_index: int, files: CommitFiles, position_delta: PositionDelta) -> ScanTask:
        reader, appends_only, comparing = (
            self._reader,
            self._appends_only,
            self._comparing(files, position_delta),
        )
        selections, part = position_delta.divided()

        def feed_of(chosen: Mapping[int, Selection]) -> ChangeFeed:
            if files.change_files:
                own = replace(files, change_files=[each.slice for each in chosen.values()])
                return CommitFeed(reader, [(commit_index, own, PositionDelta())], appends_only)
            return CommitFeed(reader, [(commit_index, files, part(chosen))], appends_only)

        if comparing is None:
            return ScanTask([Selection(each) for each in files.change_files or ()] or selections, feed_of)
        return ScanTask(
            selections, feed_of, comparing.key or comparing.names, comparing.fields_for(comparing.names)
        )

    def _comparing(self, files: CommitFiles, position_delta: PositionDelta) -> ChangeReader | None:
        """The reader that tells changed rows from copied ones, if the commit may have both."""
        reader = self._reader
        if not (
            position_delta.added
            and position_delta.removed
            and (files.change_files is None or self._appends_only)
        ):
            return None
        # Only the key tells an insert from an update.
        key = reader.metadata.primary_key if self._appends_only else ()
        return replace(reader, names=list(dict.fromkeys([*reader.names, *key])))

    def labelled(self) -> pl.LazyFrame:
        def produce(names: list[str]) -> Iterator[pl.DataFrame]:
            for commit_index, files, position_delta in self._commits:
                for frame in self._changes(commit_index, files, position_delta, names):
                    yield frame.filter(pl.col(TYPE_LABEL) == "insert") if self._appends_only else frame

        return self._reader.lazy(produce, labelled=True)

    def of_type(self, *change_types: str) -> pl.LazyFrame:
        takes_back = not self._appends_only and any(
            files.change_files or moves.removed for _, files, moves in self._commits
        )
        rows = super().of_type(*change_types)
        return rows if takes_back or "insert" in change_types else rows.clear()

    def _changes(
        self, commit_index: int, files: CommitFiles, position_delta: PositionDelta, names: list[str]
    ) -> Iterator[pl.DataFrame]:
        reader = self._reader
        if files.change_files:
            selections = [
                Selection(each, None, {COMMIT_INDEX: pl.lit(commit_index, pl.Int64)})
                for each in files.change_files
            ]
            change_type = pa.field(TYPE_LABEL, pa.string(), metadata={STORED_NAME: CHANGE_TYPE})
            for frame in reader.read(selections, names, change_type):
                if frame[TYPE_LABEL].has_nulls():
                    raise DamagedTableError(
                        f"a change file of version {files.commit.version} lacks change types."
                    )
                yield frame
        elif comparing := self._comparing(files, position_delta):
            yield from comparing.net(position_delta)
        else:
            yield from (
                with_change_type(rows, "delete") for rows in reader.stream(position_delta.removed, names)
            )
            yield from (
                with_change_type(rows, "insert") for rows in reader.stream(position_delta.added, names)
            )
