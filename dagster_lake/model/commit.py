"""Commits as history tells them, and the file changes that become commits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

import polars as pl
import pyarrow as pa
from pydantic import SerializerFunctionWrapHandler, model_serializer
from pyroaring import BitMap

from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.stored import StoredRecord, stored_as

Records = Mapping[str, int]
"""Named numbers that a commit stores with its rows, and that stay until a later commit changes them."""

ExternalChanges = Literal["none", "edited", "replaced", "unknown"]
"""What other writes have done to a table's rows since a refresh last moved its cursors."""

Mark = tuple[int, ...]
"""Of an audit that passed: the version and the identity of the commit that it referred to, if any."""

ROLLBACK = "rollback"
"""The `refresh` of a restore that is part of a rollback."""


class Operation(StrEnum):
    CREATE = "create"
    APPEND = "append"
    OVERWRITE = "overwrite"
    REPLACE_WHERE = "replace_where"
    MERGE = "merge"
    DELETE = "delete"
    UPDATE = "update"
    RESTORE = "restore"
    COMPACT = "compact"
    ALTER = "alter"
    OTHER = "other"


class CommitInfo(StoredRecord):
    """What this package says about a commit of its own."""

    id: str
    write_id: str | None = None
    """The same for all attempts at one write."""
    run_id: str | None = None
    restored: int | None = None
    """The version to which a restore went back."""
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    refresh: str | None = None
    audited: Mapping[str, Mark] | None = None
    """By a digest of its meaning, each audit that the table passes at this commit."""
    # These two sum up the history before the commit, so that nobody has to read further back.
    rows_as_of: int | None = None
    """For a commit that changes no rows, the last version that did."""
    external_changes: Annotated[ExternalChanges, stored_as("drift")] = "none"

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, object]:
        """Those that the first release wrote are always there."""
        later = ("run_id", "restored", "audited")
        return {key: value for key, value in serialize(self).items() if value is not None or key not in later}


@dataclass(frozen=True)
class Commit:
    version: int
    order: int
    """Grows along the history. Versions need not."""
    timestamp: datetime
    """Grows along the history too, whatever the writers' clocks said."""
    operation: Operation
    changes_rows: bool
    is_first: bool
    records: Records
    """Those that the commit set."""
    info: CommitInfo | None
    signature: str | None = None
    """Tells it from another commit of the same version, in a format that can use a number twice."""
    restored: int | None = None
    """The version to which another engine's restore went back, if it says so."""
    is_operation_guessed: bool = False
    """From its files. A delete that touched them all then passes for an overwrite."""

    @property
    def went_back_to(self) -> int | None:
        """The version whose rows it restored, if it says so."""
        if self.info:
            return self.info.restored
        return self.restored if self.restored is not None and self.restored < self.version else None

    @property
    def run_id(self) -> str | None:
        """Earlier releases stored only that of a write's first attempt."""
        return (self.info.run_id or self._first_run_id) if self.info else None

    def is_of_run(self, run_id: str) -> bool:
        """Or of a re-execution that finished the run's work."""
        return run_id in (self.run_id, self._first_run_id)

    @property
    def _first_run_id(self) -> str | None:
        return self.info.write_id.partition("/")[0] if self.info and self.info.write_id else None


@dataclass(frozen=True)
class Landmark:
    """A commit's place in history."""

    version: int
    order: int
    timestamp: Callable[[], datetime]
    """It may take a request."""


@dataclass(frozen=True)
class Unfinished:
    """A commit that was announced and has not landed. No reader sees its rows."""

    version: int
    timestamp: datetime
    operation: Operation
    state: str


@dataclass(frozen=True)
class CommitFiles:
    """The slices that one commit changed. One whose mask changed is both removed and added."""

    commit: Commit
    added: Sequence[FileSlice]
    removed: Sequence[FileSlice]
    change_files: Sequence[FileSlice] | None = None
    """The writer's own change files, whose rows have a `_change_type` column.

    Empty where the writer keeps a feed but the added and removed slices say it all. None where it keeps none.
    """


@dataclass(frozen=True)
class NewFile:
    path: str
    size: int
    rows: int
    partition: Mapping[str, pa.Scalar]
    statistics: pl.DataFrame
    """One row, with `statistic(...)` columns."""
    dead: BitMap = field(default_factory=BitMap)
    """Only a file that is taken over from another table has dead rows from the start."""


@dataclass
class RowPlacement:
    """The part of a commit that only a format with `places_rows` reads."""

    rewritten: list[tuple[FileSlice, BitMap]] = field(default_factory=list)
    """Slices to write anew, without these positions."""
    seen: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    """By path, what was read of the rows to delete, with their positions. It can save reading them again."""
    repacked: list[tuple[list[FileSlice], list[NewFile]]] = field(default_factory=list)
    """For a compaction: which of the added files hold the rows of which removed slices."""
    reorders: bool = False
    """Whether a compaction sorted or clustered some of them."""


@dataclass
class FileChanges:
    """One commit's worth of changes."""

    operation: Operation
    added: list[NewFile] = field(default_factory=list)
    removed: list[FileSlice] = field(default_factory=list)
    masked: list[tuple[FileSlice, BitMap]] = field(default_factory=list)
    """Slices that stay, each with all of its dead positions, old and new."""
    placement: RowPlacement = field(default_factory=RowPlacement)
    revived: list[FileSlice] = field(default_factory=list)
    """Slices of an earlier version that return."""
    change_files: list[NewFile] = field(default_factory=list)
    records: dict[str, int | None] = field(default_factory=dict)
    """None removes a record."""
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    external_changes: ExternalChanges | None = None
    """Given by a write that sets the rows and the cursors together."""
    restored: int | None = None

    @property
    def changes_files(self) -> bool:
        return bool(self.added or self.removed or self.masked or self.placement.rewritten or self.revived)

    @property
    def changes_rows(self) -> bool:
        return self.changes_files and self.operation is not Operation.COMPACT
