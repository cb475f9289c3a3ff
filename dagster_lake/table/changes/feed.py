"""A feed taken apart, so that other machines can each work out a part of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.file_slice import Block, Slice
from dagster_lake.model.schema import columns
from dagster_lake.table.scan.reader import Selection

if TYPE_CHECKING:
    from dagster_lake.table.api.changes import Feed

View = Literal["labelled", "upserts", "deletes"]


@dataclass(frozen=True)
class Division:
    selections: Sequence[Selection]
    feed_of: Callable[[Mapping[int, Selection]], "Feed"]
    """The feed of only these rows, by the number of the selection that they are from. It is small."""
    meet_on: Sequence[str] = ()
    """Rows that are equal in these columns must be in one part."""
    carried: pa.Schema | None = None
    """The columns that the feed reads of such rows."""


@dataclass(frozen=True, eq=False)
class HeldSlice(Slice):
    """Rows that are in memory."""

    frame: pl.DataFrame

    @classmethod
    def of(cls, path: str, frame: pl.DataFrame) -> "HeldSlice":
        return cls(path, 0, frame.height, None, None, frame)

    @property
    def lanes(self) -> int:
        return 0

    @property
    def dead_rows(self) -> int:
        return 0

    def blocks(self, schema: pa.Schema) -> list[Block]:
        return [Block(0, self.frame.height, self.frame.select(columns(schema.names)).to_arrow)]

    def dead_positions(self) -> BitMap:
        return BitMap()
