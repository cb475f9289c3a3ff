"""What shared code asks of every table format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import ClassVar, NamedTuple
from uuid import UUID

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Commit, CommitFiles, CommitInfo, FileChanges, Landmark, Records
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.schema import FieldPath
from dagster_lake.model.statistics import Bounds
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.workers import Workers

NO_VERSION = -1
"""The version of a table that exists and has no commit yet."""

TARGET_FILE_SIZE = 128 * 2**20
STAGING_FOLDER = "_lake/drafts"
"""Where rows wait for a format that places them."""


class TableState(ABC):
    """A table at one version. Immutable."""

    table_id: str
    version: int
    order: int
    metadata: TableMetadata
    records: Records
    outlives_expiry = False
    """Whether a tag or a branch keeps this version."""

    def row_count(self) -> int:
        index = self.slice_index()
        uncounted = sum(each.row_count() for each in self.slices(index["rows"].is_null()))
        return int(index["rows"].sum()) + uncounted - int(index["dead_rows"].sum())

    @abstractmethod
    def slice_index(self) -> pl.DataFrame:
        """One row a slice, oldest first: `path`, `size`, `rows` and `dead_rows`."""

    @abstractmethod
    def bounds(self, paths: Sequence[FieldPath]) -> Bounds:
        """The pruning statistics of these fields, row by row with `slice_index`."""

    @abstractmethod
    def slices(self, chosen: pl.Series | None = None) -> list[FileSlice]:
        """The slices whose rows of `slice_index` the mask `chosen` picks."""


@dataclass(frozen=True)
class FileTuning:
    compression: str
    measured: Sequence[FieldPath]
    """The fields to keep statistics for."""
    packed: Sequence[str]
    """Integer columns to store as differences, which decode several times faster."""
    decimals_as_bytes: bool = False
    """Even those that would fit an integer."""
    bloom_filtered: Sequence[FieldPath] = ()
    target_size: int = TARGET_FILE_SIZE


@dataclass(frozen=True)
class RowRules:
    checks: Mapping[str, pl.Expr]
    """Conditions that must be true of each new row, by the words that describe them."""
    generated: Mapping[str, pl.Expr]
    """Columns that are computed from the others."""
    defaults: Mapping[str, pl.Expr] = field(default_factory=dict)
    """For columns that a frame leaves out."""


class SortKey(NamedTuple):
    value: pl.Expr
    descending: bool
    nulls_last: bool


class Retention(NamedTuple):
    """What a table's own properties ask expiry to keep."""

    age: timedelta
    versions: int = 1


@dataclass(frozen=True, kw_only=True)
class WriteFeatures:
    """What only some formats, or some of their tables, ask of a write."""

    append_only: bool = False
    wants_change_files: bool = False
    """Whether a commit that changes stored rows must come with change files."""
    is_clustered_elsewhere: bool = False
    """Whether another engine's clustering owns the order of the rows."""
    revives_files: bool = False
    """Whether a file that was removed may be added again. If not, a restore copies its rows."""
    places_rows: bool = False
    """Whether new files are only staged, and `publish` moves their rows to where their keys belong."""


@dataclass(frozen=True, kw_only=True)
class WriteContext(ABC):
    """Where and how new rows go, and what the table demands of them."""

    metadata: TableMetadata
    """The table as it will be after the commit."""
    is_changed: bool
    """Whether committing this context alters the table, even with no rows."""
    file_schema: pa.Schema
    """The fields that data files hold."""
    partition_values: Mapping[str, pl.Expr]
    tuning: FileTuning
    rules: Callable[[], RowRules]
    """Asked for only when rows are written, since maintenance and deletes do without."""
    sort_keys: Sequence[SortKey] = ()
    """The order of the rows in each file."""
    features: WriteFeatures = field(default_factory=WriteFeatures)
    row_lineage: Sequence[pa.Field]
    """Hidden fields to keep when rows are rewritten. An updated row keeps only ROW_ID."""

    def reads_as(self, stored: pa.DataType, wanted: pa.DataType) -> bool:
        """Whether the format's readers take a file's column of one type for a table's of another."""
        return stored == wanted or pa.types.is_null(stored)

    @abstractmethod
    def new_path(self, partition: Mapping[str, pa.Scalar], name: UUID, *, is_change_file: bool) -> str:
        """Relative to the table's folder. A compaction's files must keep `name` in theirs."""


class TableFormat(ABC):
    """The metadata of one table."""

    name: ClassVar[str]
    icon: ClassVar[str]
    """The format's kind in the Dagster UI."""
    folder: ClassVar[str]
    """Where in the table's folder its metadata is."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether the folder holds a table of this format. It looks the head up, as `latest` does."""

    @abstractmethod
    def latest(self) -> TableState | None:
        """The newest state, asked of storage each time. None if there is no table."""

    @abstractmethod
    def current(self) -> TableState | None:
        """The state that it last found to be the newest, or has since committed."""

    @abstractmethod
    def state(self, version: int) -> TableState:
        """This, and all that follow, look the head up only for a version that they do not know."""

    @abstractmethod
    def version_at(self, timestamp: datetime) -> int:
        """The version that was current at that time."""

    @abstractmethod
    def commits(self, until: TableState) -> Iterator[Commit]:
        """The retained commits that led to `until`, newest first, read as they are asked for."""

    def outline(self, until: TableState, oldest: int | None) -> Iterator[Landmark]:
        """As `commits`, back to the order `oldest`, but from listings alone."""
        for each in self.commits(until):
            if oldest is not None and each.order < oldest:
                return
            yield Landmark(each.version, each.order, partial(getattr, each, "timestamp"))

    @abstractmethod
    def commit_files(self, since: int | None, until: TableState) -> list[CommitFiles]:
        """The commits in (since, until], oldest first. Raises GapError if some are unknown."""

    @abstractmethod
    def write_context(
        self, base: TableState | None, wanted: TableMetadata, *, keeps_files: bool
    ) -> WriteContext:
        """Prepare to write under the `wanted` metadata, or refuse. Writes nothing.

        Fields without a stored name are new. With `keeps_files`, the files of `base` must stay readable.
        """

    @abstractmethod
    def publish(
        self,
        base: TableState | None,
        context: WriteContext,
        changes: FileChanges,
        info: CommitInfo,
        workers: Workers,
    ) -> int | None:
        """Commit on top of exactly `base`, atomically, and return the new version.

        None means that another commit came first. A StorageError means that the outcome is unknown.
        """

    def order_now(self, version: int, stored: int) -> int:
        """The `order` of a version, given what it was. It can change only where a log numbers no commits."""
        return stored

    def post_commit(self, version: int, context: WriteContext) -> None:
        """Do the optional work that follows a commit, such as a checkpoint."""
        return

    @abstractmethod
    def retention(self, state: TableState) -> Retention: ...

    @abstractmethod
    def expire(self, min_retained: TableState, *, force: bool, dry_run: bool) -> Sequence[str]:
        """Delete what only versions before `min_retained` need, by the newest state. Returns data files."""

    def outlasting(self, min_retained: TableState, *, force: bool) -> list[str]:
        """In words, what such an expiry leaves that may hold values of the versions before `min_retained`."""
        return []

    @abstractmethod
    def orphans(self, paths: Sequence[str], before: datetime, *, dry_run: bool) -> Sequence[str]:
        """Which of these files are of the format's kinds and of no version. A read that fails stops it.

        Unless it is a dry run, commits that were left unfinished before that time are rolled back.
        """
