"""A Spark frame as the rows of a write. Executors write the files, and the driver hears only about those."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from inspect import signature
from itertools import chain
from operator import and_
from typing import Any, Self

import polars as pl
import pyarrow as pa

from dagster_lake.model.file_slice import Slice
from dagster_lake.model.format import DRAFTS, TableState
from dagster_lake.model.pruning import matching_slices
from dagster_lake.model.schema import COMMIT_TIMESTAMP, column, columns, project
from dagster_lake.model.workers import Result
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.multiset import join_on
from dagster_lake.table.frames.source import Batch, Rows, RowValidator, frame_schema
from dagster_lake.table.frames.spill import packed_frame, unpacked_frame
from dagster_lake.table.merge.base import KeyedPlan, KeyedSource
from dagster_lake.table.scan.executor import SLICE, live_rows
from dagster_lake.table.scan.lookup import PLACE
from dagster_lake.table.scan.reader import collect, in_lumps
from dagster_lake.table.spark.executor import (
    RESULTS,
    Batches,
    Cluster,
    Parcel,
    SparkFrame,
    as_result,
    by_bucket,
)
from dagster_lake.table.transaction.constraints import typed
from dagster_lake.table.transaction.file_writer import discarded_on_error
from dagster_lake.table.transaction.row_delta import WrittenChanges
from dagster_lake.table.write.expectations import Gate

BUCKET_BYTES = 128 * 2**20
"""Of source rows and stored keys that one task holds in memory."""
_STORED = -1
"""The tag of stored keys. A source's rows have their draft's number, which keeps them in order."""
_KEY_BYTES = 24


@dataclass(frozen=True, kw_only=True)
class SparkRows(Rows):
    frame: SparkFrame
    workers: Cluster
    gate: Gate | None = None

    @classmethod
    def of_spark(cls, frame: SparkFrame) -> Self:
        from pyspark.sql.pandas.types import to_arrow_schema  # Spark is optional.

        # Spark 4.1 takes UTC for granted, and 4.2 must be told.
        zone = {"timezone": "UTC"} if "timezone" in signature(to_arrow_schema).parameters else {}
        schema = frame_schema(to_arrow_schema(frame.schema, **zone))
        return cls(schema, iter(()), frame=frame, workers=Cluster(frame.sparkSession))

    def consumed(
        self, work: Callable[[Iterator[Batch]], Result], *, may_split: bool = False
    ) -> Iterator[Result]:
        schema, blank = self.schema, self.gate and self.gate.for_worker()

        def task(batches: Batches) -> Batches:
            named = (pa.Table.from_batches([each]).rename_columns(schema.names) for each in batches)
            rows, gate = in_lumps(typed(named, schema)), blank and blank.for_worker()
            yield as_result((work(gate.judged(rows, schema) if gate else rows), gate))

        # `mapInArrow` takes a dot in a name for a nested field.
        numbered = self.frame.toDF(*(f"c{number}" for number in range(len(schema))))
        results = self.workers.results(self.workers.run(numbered, task, RESULTS))
        yield from (result for result, _ in results)  # First, so that their files can be deleted.
        if self.gate:
            self.gate.add_up(gate for _, gate in results)

    def through(self, gate: RowValidator) -> Rows:
        assert isinstance(gate, Gate)
        return replace(self, gate=gate)

    def keyed_source(self) -> KeyedSource:
        return _SparkSource(self)


@dataclass(frozen=True)
class _Draft:
    path: str
    size: int
    """In memory."""
    ends: dict[str, tuple[Any, Any]]
    """The least and the greatest value of some key columns, as a file's statistics have them."""


class _SparkSource(KeyedSource):
    """The source waits in the table's storage. It and the stored keys then meet in buckets, by hash."""

    def __init__(self, rows: SparkRows) -> None:
        self._rows = rows
        self._drafts: list[_Draft] | None = None

    def merged(self, plan: KeyedPlan, base: TableState | None) -> list[WrittenChanges]:
        rows, cluster = self._rows, self._rows.workers
        if self._drafts is None:
            written = replace(rows, gate=None).consumed(partial(_write_drafts, plan.store, plan.key))
            self._drafts = list(chain.from_iterable(written))
            self.drafts = [draft.path for draft in self._drafts]
        key = project(plan.layout.definition.schema, plan.key)
        slices = matching_slices(base, _within(self._drafts)) if base and self._drafts else []
        size = sum(draft.size for draft in self._drafts)
        size += _KEY_BYTES * len(plan.searched) * sum(piece.rows or piece.size for piece in slices)
        buckets, gate = size // BUCKET_BYTES + 1, rows.gate and rows.gate.for_worker()
        items = [*enumerate(self.drafts), *cluster.shares(list(enumerate(slices)), lambda pair: pair[1].size)]
        gather = partial(_gather, plan, rows.schema, slices, gate, buckets == 1)
        frame = cluster.shuffled(partial(_scatter, plan, key, buckets), items, gather, buckets, RESULTS)
        results = cluster.results(frame) if self._drafts else []
        parts = [part for part, _ in results]
        for part in parts[:1]:
            part.slices = {piece.path: piece for piece in slices}  # Workers leave out what the driver has.
        if rows.gate:
            with discarded_on_error(plan.store, [path for part in parts for path in part.paths]):
                rows.gate.add_up(gate for _, gate in results)
        return parts


def _write_drafts(store: Store, key: Sequence[str], frames: Iterable[Batch]) -> list[_Draft]:
    drafts = []
    for frame in map(pl.DataFrame, frames):
        plain = frame.select(columns(key)).select(pl.selectors.integer() | pl.selectors.string())
        ends = {each.name: (each.min(), each.max()) for each in plain if not each.has_nulls()}
        drafts.append(_Draft(f"{DRAFTS}/{uuid.uuid4()}", int(frame.estimated_size()), ends))
        store.put(drafts[-1].path, packed_frame(frame))
    return drafts


def _within(drafts: Sequence[_Draft]) -> pl.Expr | None:
    spans = [
        column(name).is_between(pl.lit(min(lows)), pl.lit(max(highs)))
        for name in drafts[0].ends
        if all(name in draft.ends for draft in drafts)
        for lows, highs in [zip(*(draft.ends[name] for draft in drafts), strict=True)]
    ]
    return reduce(and_, spans) if spans else None


def _scatter(
    plan: KeyedPlan, key: pa.Schema, buckets: int, item: tuple[int, str] | Sequence[tuple[int, Slice]]
) -> Iterator[Parcel]:
    if isinstance(item, tuple):
        tag, frames = int(item[0]), iter([unpacked_frame(plan.store.read(str(item[1])))])
    else:
        numbers = pl.Series(SLICE, [number for number, _ in item], pl.UInt32)
        placed = live_rows([piece for _, piece in item], plan.searched, None, placed=True)
        tag, frames = _STORED, in_lumps(frame.with_columns(numbers.gather(frame[SLICE])) for frame in placed)
    for frame in frames:
        [keys] = typed([frame], key)
        yield from ((bucket, tag, rows) for bucket, rows in by_bucket(frame, keys, buckets))


def _gather(
    plan: KeyedPlan,
    schema: pa.Schema,
    slices: Sequence[Slice],
    blank: Gate | None,
    is_whole: bool,
    _: int,
    parcels: list[tuple[int, pl.DataFrame]],
) -> Batches:
    if not (frames := [rows for tag, rows in parcels if tag != _STORED]):
        return
    stored = collect((rows for tag, rows in parcels if tag == _STORED), plan.searched, **PLACE)
    gate = blank and blank.for_worker()
    source = collect(gate.judged(frames, schema) if gate else frames, schema)
    if COMMIT_TIMESTAMP in source.columns:  # A merge takes a feed's order from its rows', which Spark loses.
        source = source.sort(COMMIT_TIMESTAMP, maintain_order=True)
    changes = plan.changes(
        source, gate.withheld if gate else (), lambda keys: (slices, join_on(stored, keys, plan.key, "semi"))
    )
    written = replace(plan.written([changes], is_whole=is_whole), slices={})
    if gate:
        gate.withheld = []
    yield as_result((written, gate))
