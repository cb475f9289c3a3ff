"""What only some formats can do. A format, its states and its slices inherit the capabilities they have."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Unfinished
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import TableFormat, TableState
from dagster_lake.model.schema import FieldPath
from dagster_lake.model.statistics import Bounds
from dagster_lake.model.table_metadata import TableMetadata


class SupportsRefs(TableFormat):
    """Versions can have names: tags and branches."""

    @abstractmethod
    def named_versions(self) -> dict[str, int]: ...

    @abstractmethod
    def set_tag(self, name: str, version: int | None) -> None:
        """None drops the tag."""


def named_versions(format: TableFormat) -> dict[str, int]:
    return format.named_versions() if isinstance(format, SupportsRefs) else {}


class SupportsAddFiles(TableFormat):
    """A table can list data files that were written for another."""

    @abstractmethod
    def for_added_files(
        self, base: TableState | None, foreign: TableMetadata, hidden: Sequence[str], *, keeps_files: bool
    ) -> TableMetadata:
        """The metadata under which this format's readers find the columns of `foreign`'s files.

        `hidden` are the columns that those files hold and the table does not have.
        """


class SupportsPendingCommits(TableFormat):
    """A commit is announced before it completes."""

    @abstractmethod
    def unfinished(self) -> list[Unfinished]:
        """Newest first."""


class SupportsRecovery(TableFormat):
    """A commit has a second step, which a crash can leave undone."""

    @abstractmethod
    def recover(self) -> None:
        """Finish that step. It is called by a write that has nothing to publish."""


class SupportsAttachments(TableFormat):
    """Other engines delete the files that its metadata does not name, and it can name ours."""

    @abstractmethod
    def attachments(self) -> Collection[str] | None:
        """As of the last look. None if only other engines have written the table."""

    @abstractmethod
    def attach(self, paths: Collection[str], detached: Collection[str] = ()) -> None:
        """It makes no version."""


class SupportsSchemaIds(TableState):
    """The schema can change without a new version, and has an id of its own."""

    schema_id: int

    @abstractmethod
    def earlier_schema(self, schema_id: int) -> pa.Schema | None: ...


def schema_id_of(state: TableState) -> int | None:
    return state.schema_id if isinstance(state, SupportsSchemaIds) else None


def schema_with_id(state: TableState, schema_id: int | None) -> pa.Schema | None:
    if schema_id is None or not isinstance(state, SupportsSchemaIds):
        return None
    return state.earlier_schema(schema_id)


class ListedFile(NamedTuple):
    depth: int
    kind: str
    path: str
    size: int | None = None
    rows: int | None = None
    dead_rows: int | None = None


def files_of(file_slice: FileSlice, depth: int) -> Iterator[ListedFile]:
    yield ListedFile(
        depth, "data", file_slice.path, file_slice.size, file_slice.row_count(), file_slice.dead_rows
    )
    yield from (ListedFile(depth + 1, kind, path) for kind, path in file_slice.companions())


class SupportsManifests(TableState):
    """Slices are listed in groups, each of which has statistics of its own."""

    @abstractmethod
    def narrowed(self, paths: Sequence[FieldPath], may_match: Callable[[Bounds], pl.Series]) -> TableState:
        """Without the groups that `may_match` rules out by their bounds."""

    @abstractmethod
    def file_tree(self) -> Iterator[ListedFile]: ...


def file_tree(state: TableState) -> Iterator[ListedFile]:
    """The files that make up a version, each after the file that lists it."""
    if isinstance(state, SupportsManifests):
        return state.file_tree()
    return (file for each in state.slices() for file in files_of(each, 0))


class SupportsEqualityDeletes(TableState):
    """Rows can be deleted by their values."""

    @abstractmethod
    def has_idle_deletes(self) -> bool:
        """Whether it lists deleted values that match no row, which any compaction's commit would drop."""


class SupportsQueryTypes(TableState):
    """A version can be read in other ways than as its current rows."""

    @abstractmethod
    def without_logs(self) -> "SupportsQueryTypes":
        """As read-optimized queries see it, which skip the log files."""

    @abstractmethod
    def with_meta_columns(self) -> "SupportsQueryTypes":
        """With the columns that the format adds to each row."""


class SupportsDeleteFiles(FileSlice):
    """A slice's dead rows can be spread over several files, which other slices may share."""

    @property
    @abstractmethod
    def has_scattered_mask(self) -> bool:
        """Whether one file of its own could replace them."""
