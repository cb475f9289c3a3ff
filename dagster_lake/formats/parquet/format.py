"""A plain folder behind the format interface: one version, which is whatever it holds now."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

from dagster_lake.formats.located import LocatedFormat
from dagster_lake.formats.parquet.listing import data_files
from dagster_lake.formats.parquet.state import FolderState
from dagster_lake.model.commit import Commit, CommitFiles, CommitInfo, FileChanges
from dagster_lake.model.errors import GapError, UnsupportedError, VersionNotFoundError
from dagster_lake.model.format import Retention, TableState, WriteContext
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.workers import Workers
from dagster_lake.storage.store import Store

_WAY_OUT = "Make it a table with `convert_table`."
_NO_HISTORY = f"a plain Parquet folder has no history. {_WAY_OUT}"
_READ_ONLY = f"a plain Parquet folder is read-only. {_WAY_OUT}"


class FolderFormat(LocatedFormat):
    name = icon = "parquet"
    folder = ""

    def __init__(self, store: Store, table_signs: Collection[str]) -> None:
        """`table_signs` are the names of the formats' metadata folders."""
        self._store, self._table_signs = store, table_signs

    @property
    def store(self) -> Store:
        return self._store

    def exists(self) -> bool:
        return bool(data_files(self.store, self._table_signs))

    def latest(self) -> TableState | None:
        sizes = data_files(self.store, self._table_signs)
        return FolderState(self.store, sizes) if sizes else None

    def current(self) -> TableState | None:
        return self.latest()

    def state(self, version: int) -> TableState:
        raise VersionNotFoundError(_NO_HISTORY)

    def version_at(self, timestamp: datetime) -> int:
        raise VersionNotFoundError(_NO_HISTORY)

    def commits(self, until: TableState) -> Iterator[Commit]:
        return iter(())

    def commit_files(self, since: int | None, until: TableState) -> list[CommitFiles]:
        raise GapError(_NO_HISTORY)

    def write_context(
        self, base: TableState | None, wanted: TableMetadata, *, keeps_files: bool
    ) -> WriteContext:
        raise UnsupportedError(_READ_ONLY)

    def publish(
        self,
        base: TableState | None,
        context: WriteContext,
        changes: FileChanges,
        info: CommitInfo,
        workers: Workers,
    ) -> int | None:
        raise UnsupportedError(_READ_ONLY)

    def retention(self, state: TableState) -> Retention:
        raise UnsupportedError(_READ_ONLY)

    def expire(self, min_retained: TableState, *, force: bool, dry_run: bool) -> Sequence[str]:
        raise UnsupportedError(_READ_ONLY)

    def orphans(self, paths: Sequence[str], before: datetime, *, dry_run: bool) -> Sequence[str]:
        raise UnsupportedError(_READ_ONLY)
