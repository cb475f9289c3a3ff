"""What a write gives the commit loop, and what each attempt gives the write."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import FileChanges, NewFile
from dagster_lake.model.format import TableState, WriteContext
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.workers import Item, Workers
from dagster_lake.storage.parallel import THREADS
from dagster_lake.storage.store import Store
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.state.state import State
from dagster_lake.table.transaction.file_writer import stage, stage_each


@dataclass(frozen=True)
class WriteResult:
    """What a write did. One that changed nothing has the version that it found."""

    version: int
    committed: bool
    rows_inserted: int = 0
    rows_updated: int = 0
    rows_deleted: int = 0


@dataclass
class Attempt:
    """One try at a write. The files made through it are deleted if it loses."""

    store: Store
    base: TableState | None
    context: WriteContext
    workers: Workers = THREADS
    paths: list[str] = field(default_factory=list)
    state: State = field(init=False)
    """What is put in it is committed with the rows."""

    def __post_init__(self) -> None:
        schema = self.context.metadata.schema
        self.state = State.of(self.store, self.base) if self.base else State(self.store, schema, {})
        self.state.written = self.paths

    def stage_each(
        self,
        read: Callable[[Item], Iterable[pl.DataFrame]],
        items: Sequence[Item],
        *,
        is_change_file: bool = False,
    ) -> list[NewFile]:
        """The workers read each item's rows, and write them."""
        files = stage_each(self.workers, self.store, self.context, read, items, is_change_file=is_change_file)
        self.paths += [file.path for file in files]
        return files

    def stage(self, frames: Iterable[pl.DataFrame]) -> list[NewFile]:
        """In this process."""
        files = stage(self.store, self.context, frames)
        self.paths += [file.path for file in files]
        return files


class Write(ABC):
    workers: Workers = THREADS
    replaces_rows = False
    only_creates = False
    is_mostly_idle = False
    """Whether it seldom has anything to commit."""
    has_lost_its_source = False
    """True after a failure partway through a stream, which cannot be read again."""
    adds_foreign_files = False
    """Whether the files that it adds are another table's. Only such a write may change a mirror."""

    def prepare(self, base: TableState | None) -> None:
        """Called first in each attempt."""
        return

    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        """What the table should become."""
        return existing

    def initial_metadata(self, spec: TableSpec) -> TableMetadata | None:
        """The table that this write creates when there is none, if it can."""
        return None

    def replaced_rows(self, schema: pa.Schema) -> pl.Expr | Scope | bool:
        """The stored rows that it replaces without looking at them, and whose state goes with them."""
        return self.replaces_rows

    @abstractmethod
    def file_changes(self, attempt: Attempt) -> FileChanges: ...

    def lasting_files(self) -> Iterable[str]:
        """Files that the write keeps from one attempt to the next."""
        return ()
