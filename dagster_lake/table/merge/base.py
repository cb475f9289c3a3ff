"""What both kinds of merge share: a source, taken some keys at a time, that finds stored rows by key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Protocol, runtime_checkable

import polars as pl
import pyarrow as pa

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.commit import FileChanges
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.predicate import Where, condition
from dagster_lake.model.format import SortKey, TableState, WriteContext
from dagster_lake.model.schema import CHANGE_COLUMNS, column, columns, polars_schema
from dagster_lake.model.state_paths import state_path
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.store import Store
from dagster_lake.table.frames import external_sort
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.metadata.state_store import read_state
from dagster_lake.table.scan.lookup import POSITION_COLUMNS, KeyFinder, RowPositions
from dagster_lake.table.scan.reader import collect
from dagster_lake.table.state.state import State
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.constraints import typed
from dagster_lake.table.transaction.file_writer import discard
from dagster_lake.table.transaction.row_delta import (
    RowChanges,
    WrittenChanges,
    as_file_changes,
    write_changes,
)
from dagster_lake.table.write.append import FrameWrite, clear

Find = Callable[[pl.DataFrame], tuple[Sequence[FileSlice], pl.DataFrame]]
"""Given keys, the stored rows that have them, with their positions."""


@dataclass(frozen=True, kw_only=True)
class KeyedPlan(ABC):
    """One attempt's rules for the rows of a key. It can be sent to any worker."""

    store: Store
    context: WriteContext
    state: State
    key: list[str]
    searched: pa.Schema
    """The columns of stored rows that `find` gives."""
    is_delete: pl.Expr
    may_clear: bool = False
    """Whether rows can go that the source does not name."""

    @abstractmethod
    def changes(self, source: pl.DataFrame, withheld: Sequence[pl.DataFrame], find: Find) -> RowChanges:
        """`source` has all the rows of its keys, in the order in which they came."""

    @abstractmethod
    def state_after(self, state_updates: pl.DataFrame) -> tuple[str, pl.DataFrame]:
        """The record to set, and the content of its file."""

    def written(self, changes: Iterable[RowChanges], *, is_whole: bool) -> WrittenChanges:
        return write_changes(
            self.store, self.context, changes, always_write_change_files=self.may_clear or not is_whole
        )

    def nothing(self, _: pl.DataFrame) -> tuple[Sequence[FileSlice], pl.DataFrame]:
        return [], collect([], self.searched, **POSITION_COLUMNS)


class KeyedSource(ABC):
    """Rows that can be merged more than once, though their frame is evaluated only once."""

    staged_files: Sequence[str] = ()

    @abstractmethod
    def merged(self, plan: KeyedPlan, base: TableState | None) -> list[WrittenChanges]: ...


@runtime_checkable
class RemoteRows(Protocol):
    """Rows that are not in this process, and so bring their own way to be merged."""

    def keyed_source(self) -> KeyedSource: ...


class _LocalSource(KeyedSource):
    """If it outgrows memory it waits on disk, and is merged in the order of its keys."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._finder = rows, KeyFinder()
        self._held: pl.DataFrame | None = None
        self._spill, frames, limit = (
            SpillFile(),
            typed(rows.batches, rows.schema),
            2 * external_sort.MEMORY_BYTES,
        )
        first = next(batched_by_size(frames, pl.DataFrame.estimated_size, limit), [])
        if sum(map(pl.DataFrame.estimated_size, first)) < limit:
            self._held = collect(first, rows.schema)
            return
        for frame in chain((first.pop(0) for _ in range(len(first))), frames):
            self._spill.write(frame)

    def merged(self, plan: KeyedPlan, base: TableState | None) -> list[WrittenChanges]:
        def changes(source: pl.DataFrame, finder: KeyFinder) -> RowChanges:
            find: Find = (
                partial(finder.find, plan.store, base, schema=plan.searched) if base else plan.nothing
            )
            return plan.changes(source, self._rows.withheld(), find)

        if self._held is not None:
            whole = changes(self._held, self._finder)
            return [replace(plan.written([whole], is_whole=True), seen=whole.seen)]
        ordered = external_sort.sorted_frames(
            self._spill, [SortKey(column(name), False, False) for name in plan.key]
        )
        return [
            plan.written(
                (changes(part, KeyFinder()) for part in _whole_keys(ordered, plan.key)), is_whole=False
            )
        ]


def _whole_keys(frames: Iterable[pl.DataFrame], key: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Sorted frames, cut so that no key is in two."""
    rest = None
    for frame in filter(len, frames):
        frame = frame if rest is None else pl.concat([rest, frame])
        is_last = pl.all_horizontal(each.eq_missing(each.last()) for each in columns(key))
        end = frame.select(is_last.arg_true().first()).item()
        yield from [frame.head(end)] if end else []
        rest = frame.slice(end)
    yield from [] if rest is None else [rest]


class KeyedWrite(FrameWrite):
    def __init__(
        self, rows: Rows, delete_when: Where | None, schema_mode: SchemaMode, *, replaces_rows: bool
    ) -> None:
        super().__init__(rows.schema, schema_mode, replaces_rows=replaces_rows)
        dtypes = polars_schema(rows.schema)
        self._is_delete = pl.lit(False) if delete_when is None else condition(delete_when, dtypes)
        self.workers = rows.workers
        self._source = rows.keyed_source() if isinstance(rows, RemoteRows) else _LocalSource(rows)

    def file_changes(self, attempt: Attempt) -> FileChanges:
        base = None if self.replaces_rows else attempt.base
        plan = self._plan(attempt)
        parts = self._source.merged(plan, base)
        attempt.paths += [path for part in parts for path in part.paths]
        changes = as_file_changes(attempt, parts, self._cleared(attempt, parts) if base else None)
        if numbers := [number for part in parts for number in part.states]:
            [(record, number)] = attempt.workers.map(partial(_new_state, plan), [numbers])
            attempt.state.adopt(number, record)
            discard(attempt.store, map(state_path, numbers))
        if self.replaces_rows:
            clear(attempt, changes)
        return changes

    def lasting_files(self) -> Iterable[str]:
        return self._source.staged_files

    @abstractmethod
    def _plan(self, attempt: Attempt) -> KeyedPlan: ...

    def _cleared(self, attempt: Attempt, parts: Sequence[WrittenChanges]) -> RowPositions:
        """The rows that go although the source does not name them."""
        return {}

    def _steering(self) -> Iterable[str]:
        return self._is_delete.meta.root_names()

    def _stored_part(self, existing: TableMetadata | None) -> pa.Schema:
        """Change columns, and steering ones that the table has no column for, are not stored."""
        left_out = set(CHANGE_COLUMNS)
        if existing is not None:
            left_out = left_out.union(self._steering()) - set(existing.schema.names)
        return pa.schema([field for field in self._frame_schema if field.name not in left_out])


def _new_state(plan: KeyedPlan, numbers: Sequence[int]) -> tuple[str, int]:
    record, entries = plan.state_after(pl.concat(read_state(plan.store, number)[0] for number in numbers))
    return record, plan.state.write(entries, record)
