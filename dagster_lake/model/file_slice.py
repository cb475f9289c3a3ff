"""A slice is a data file plus whatever masks or overrides its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyroaring import BitMap


@dataclass(frozen=True)
class Block:
    """A run of a slice's rows, dead ones included, that is small enough to read at once."""

    offset: int
    rows: int
    read: Callable[[], pa.Table]
    size: Callable[[], int] | None = None
    """How many stored bytes that reads, if it is known."""


@dataclass(frozen=True)
class PlainFile:
    """A local Parquet file that holds the wanted columns just as the table has them."""

    path: str
    rows: int
    stored_names: Mapping[str, str]
    constants: Mapping[str, pa.Scalar]
    groups: Sequence[tuple[int, int]]
    """For each row group, its rows and the stored bytes of the wanted columns."""
    rest: Sequence[Block] = ()
    """The slice's rows after the file's."""


@dataclass(frozen=True, eq=False)
class FileSlice(ABC):
    """Rows have positions, which never change while the slice's `path` is in the table.

    A format whose updates are logged beside the file numbers the logged rows after the file's own, and
    counts the overridden ones as dead. Slices can be pickled, so any worker can read one.
    """

    path: str
    size: int
    rows: int | None
    """Dead rows included. None where the writer left the count out."""
    partition: Hashable
    """Equal for slices that may be compacted into one file."""
    mask_id: str | None
    """Equal for slices of one path that have the same dead rows."""

    @property
    @abstractmethod
    def dead_rows(self) -> int: ...

    @property
    @abstractmethod
    def io_concurrency(self) -> int:
        """How many requests its storage takes at once."""

    @property
    def has_logs(self) -> bool:
        """Whether some of its changes are told by value and not by position, until it is compacted."""
        return False

    @abstractmethod
    def blocks(self, schema: pa.Schema) -> list[Block]:
        """The rows, with the fields of `schema`, which may be that of another version."""

    def plain_file(self, schema: pa.Schema) -> PlainFile | None:
        """For a faster reader than `blocks`, if that would give the same."""
        return None

    def file_constants(self) -> Mapping[str, pa.Scalar]:
        """By field identity, the values that metadata gives. Refuses unless the rest is one Parquet file."""
        return {}

    def companions(self) -> list[tuple[str, str]]:
        """The kind and path of each file that masks or overrides its rows."""
        return []

    @abstractmethod
    def dead_positions(self) -> BitMap: ...

    def row_count(self) -> int:
        return sum(block.rows for block in self.blocks(pa.schema([]))) if self.rows is None else self.rows

    def live_positions(self) -> BitMap:
        return self.dead_positions().flip(0, self.row_count())
