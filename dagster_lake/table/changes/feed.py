"""What every change feed offers, and how one is divided among Spark's executors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.file_slice import Block, FileSlice
from dagster_lake.model.schema import columns
from dagster_lake.table.scan.reader import Selection
from dagster_lake.table.scan.scan import has_rows

TYPE_LABEL, VERSION_LABEL, TIME_LABEL = "_lake_kind", "_lake_version", "_lake_time"


LABELS = {TYPE_LABEL: pl.String(), VERSION_LABEL: pl.Int64(), TIME_LABEL: pl.Datetime("us", "UTC")}
"""The change columns, under names that no column of a table can have."""

FeedOutput = Literal["labelled", "upserts", "deletes"]


@dataclass(frozen=True)
class ScanTask:
    selections: Sequence[Selection]
    feed_of: Callable[[Mapping[int, Selection]], "ChangeFeed"]
    """The feed of only these rows, by the number of the selection that they are from. It is small."""
    shuffle_keys: Sequence[str] = ()
    """Rows that are equal in these columns must be in one part."""
    carried: pa.Schema | None = None
    """The columns that the feed reads of such rows."""


@dataclass(frozen=True, eq=False)
class InMemorySlice(FileSlice):
    """Rows that are in memory."""

    frame: pl.DataFrame

    @classmethod
    def of(cls, path: str, frame: pl.DataFrame) -> "InMemorySlice":
        return cls(path, 0, frame.height, None, None, frame)

    @property
    def io_concurrency(self) -> int:
        return 0

    @property
    def dead_rows(self) -> int:
        return 0

    def blocks(self, schema: pa.Schema) -> list[Block]:
        return [Block(0, self.frame.height, self.frame.select(columns(schema.names)).to_arrow)]

    def dead_positions(self) -> BitMap:
        return BitMap()


class ChangeFeed(ABC):
    """One way of working out changes."""

    is_full = False
    labelled_reads: Sequence[Sequence[str]] = ()

    @abstractmethod
    def labelled(self) -> pl.LazyFrame:
        """The changed rows, with `LABELS`."""

    def upserts(self) -> pl.LazyFrame:
        return self.of_type("insert", "update_postimage")

    def deletes(self) -> pl.LazyFrame:
        return self.of_type("delete")

    def of_type(self, *change_types: str) -> pl.LazyFrame:
        return self.labelled().filter(pl.col(TYPE_LABEL).is_in(change_types)).drop(*LABELS)

    def is_empty(self) -> bool:
        return not has_rows(self.labelled())

    def scan_tasks(self, output: FeedOutput) -> list[ScanTask]:
        rows = self.labelled().collect()
        return [ScanTask([Selection(InMemorySlice.of("", rows))], lambda _: GivenFeed(rows.lazy()))]


def labels(change_type: str, version: int, time: datetime | None) -> dict[str, pl.Expr]:
    return {
        name: pl.lit(value, LABELS[name])
        for name, value in zip(LABELS, (change_type, version, time), strict=True)
    }


class GivenFeed(ChangeFeed):
    def __init__(self, rows: pl.LazyFrame) -> None:
        self._rows = rows

    def labelled(self) -> pl.LazyFrame:
        return self._rows


class JoinedFeed(ChangeFeed):
    """The changes of several groups of partitions."""

    def __init__(self, feeds: Sequence[ChangeFeed]) -> None:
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

    def of_type(self, *change_types: str) -> pl.LazyFrame:
        return pl.concat(feed.of_type(*change_types) for feed in self._feeds)

    def scan_tasks(self, output: FeedOutput) -> list[ScanTask]:
        return [scan_task for feed in self._feeds for scan_task in feed.scan_tasks(output)]
