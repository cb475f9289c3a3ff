"""What every change feed offers, and how one is divided among Spark's executors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.file_slice import Block, Slice
from dagster_lake.model.schema import columns
from dagster_lake.table.scan.reader import Selection
from dagster_lake.table.scan.scan import has_rows

KIND, VERSION, TIME = "_lake_kind", "_lake_version", "_lake_time"


LABELS = {KIND: pl.String(), VERSION: pl.Int64(), TIME: pl.Datetime("us", "UTC")}
"""The change columns, under names that no column of a table can have."""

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


class Feed(ABC):
    """One way of working out changes."""

    is_full = False
    labelled_reads: Sequence[Sequence[str]] = ()

    @abstractmethod
    def labelled(self) -> pl.LazyFrame:
        """The changed rows, with `LABELS`."""

    def upserts(self) -> pl.LazyFrame:
        return self.of_kind("insert", "update_postimage")

    def deletes(self) -> pl.LazyFrame:
        return self.of_kind("delete")

    def of_kind(self, *kinds: str) -> pl.LazyFrame:
        return self.labelled().filter(pl.col(KIND).is_in(kinds)).drop(*LABELS)

    def difference(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The rows that went and those that came, in any order."""
        went, came = self.of_kind("delete", "update_preimage"), self.of_kind("insert", "update_postimage")
        return went.collect(), came.collect()

    def is_empty(self) -> bool:
        return not has_rows(self.labelled())

    def divisions(self, view: View) -> list[Division]:
        rows = self.labelled().collect()
        return [Division([Selection(HeldSlice.of("", rows))], lambda _: GivenFeed(rows.lazy()))]


def labels(kind: str, version: int, time: datetime | None) -> dict[str, pl.Expr]:
    return {
        name: pl.lit(value, LABELS[name]) for name, value in zip(LABELS, (kind, version, time), strict=True)
    }


class GivenFeed(Feed):
    def __init__(self, rows: pl.LazyFrame) -> None:
        self._rows = rows

    def labelled(self) -> pl.LazyFrame:
        return self._rows


class JoinedFeed(Feed):
    """The changes of several groups of partitions."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = feeds
        self.is_full = all(feed.is_full for feed in feeds)

    @property
    def labelled_reads(self) -> Sequence[Sequence[str]]:  # type: ignore[override]
        return [names for feed in self._feeds for names in feed.labelled_reads]

    def labelled(self) -> pl.LazyFrame:
        return pl.concat(feed.labelled() for feed in self._feeds)

    def upserts(self) -> pl.LazyFrame:
        return pl.concat(feed.upserts() for feed in self._feeds)

    def deletes(self) -> pl.LazyFrame:
        return pl.concat(feed.deletes() for feed in self._feeds)

    def of_kind(self, *kinds: str) -> pl.LazyFrame:
        return pl.concat(feed.of_kind(*kinds) for feed in self._feeds)

    def divisions(self, view: View) -> list[Division]:
        return [division for feed in self._feeds for division in feed.divisions(view)]
