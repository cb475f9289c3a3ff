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

from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.model.format import STAGING_FOLDER, TableState
from dagster_lake.model.schema import COMMIT_TIMESTAMP, column, columns, project
from dagster_lake.model.workers import Result
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.multiset import join_on
from dagster_lake.table.frames.source import Batch, Rows, RowValidator, frame_schema
from dagster_lake.table.frames.spill import packed_frame, unpacked_frame
from dagster_lake.table.merge.base import KeyedPlan, KeyedSource
from dagster_lake.table.scan.executor import SLICE, live_rows_among
from dagster_lake.table.scan.lookup import POSITION_COLUMNS
from dagster_lake.table.scan.reader import Selection, collect, in_batches
from dagster_lake.table.spark.executor import (
    RESULTS,
    Batches,
    Cluster,
    ShuffleBlock,
    SparkFrame,
    as_result,
    by_bucket,
)
from dagster_lake.table.transaction.constraints import typed
from dagster_lake.table.transaction.file_writer import discarded_on_error
from dagster_lake.table.transaction.row_delta import WrittenChanges
from dagster_lake.table.write.expectations import ExpectationValidator

BUCKET_BYTES = 128 * 2**20
"""Of source rows and stored keys that one task holds in memory."""
_STORED = -1
"""The tag of stored keys. A source's rows have their staged file's number, which keeps them in order."""
_KEY_BYTES = 24


@dataclass(frozen=True, kw_only=True)
class SparkRows(Rows):
    frame: SparkFrame
    workers: Cluster
    validator: ExpectationValidator | None = None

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
        schema, blank = self.schema, self.validator and self.validator.for_worker()

        def task(batches: Batches) -> Batches:
            named = (pa.Table.from_batches([each]).rename_columns(schema.names) for each in batches)
            rows, validator = in_batches(typed(named, schema)), blank and blank.for_worker()
            yield as_result((work(validator.validate(rows, schema) if validator else rows), validator))

        # `mapInArrow` takes a dot in a name for a nested field.
        numbered = self.frame.toDF(*(f"c{number}" for number in range(len(schema))))
        results = self.workers.results(self.workers.run(numbered, task, RESULTS))
        yield from (result for result, _ in results)  # First, so that their files can be deleted.
        if self.validator:
            self.validator.add_up(validator for _, validator in results)

    def through(self, validator: RowValidator) -> Rows:
        assert isinstance(validator, ExpectationValidator)
        return replace(self, validator=validator)

    def keyed_source(self) -> KeyedSource:
        return _SparkSource(self)


@dataclass(frozen=True)
class _StagedFile:
    path: str
    size: int
    """In memory."""
    ends: dict[str, tuple[Any, Any]]
    """The least and the greatest value of some key columns, as a file's statistics have them."""


class _SparkSource(KeyedSource):
    """The source waits in the table's storage. It and the stored keys then meet in buckets, by hash."""

    def __init__(self, rows: SparkRows) -> None:
        self._rows = rows
        self._staged: list[_StagedFile] | None = None

    def merged(self, plan: KeyedPlan, base: TableState | None) -> list[WrittenChanges]:
        rows, cluster = self._rows, self._rows.workers
        if self._staged is None:
            written = replace(rows, validator=None).consumed(partial(_stage_source, plan.store, plan.key))
            self._staged = list(chain.from_iterable(written))
            self.staged_files = [staged.path for staged in self._staged]
        key = project(plan.context.metadata.schema, plan.key)
        slices = matching_slices(base, _within(self._staged)) if base and self._staged else []
        size = sum(staged.size for staged in self._staged)
        size += _KEY_BYTES * len(plan.searched) * sum(each.rows or each.size for each in slices)
        buckets, validator = size // BUCKET_BYTES + 1, rows.validator and rows.validator.for_worker()
        items = [
            *enumerate(self.staged_files),
            *cluster.splits(list(enumerate(slices)), lambda pair: pair[1].size),
        ]
        gather = partial(_gather, plan, rows.schema, slices, validator, buckets == 1)
        frame = cluster.shuffled(partial(_scatter, plan, key, buckets), items, gather, buckets, RESULTS)
        results = cluster.results(frame) if self._staged else []
        parts = [part for part, _ in results]
        for part in parts[:1]:
            part.slices = {each.path: each for each in slices}  # Workers leave out what the driver has.
        if rows.validator:
            with discarded_on_error(plan.store, [path for part in parts for path in part.paths]):
                rows.validator.add_up(validator for _, validator in results)
        return parts


def _stage_source(store: Store, key: Sequence[str], frames: Iterable[Batch]) -> list[_StagedFile]:
    staged_files = []
    for frame in map(pl.DataFrame, frames):
        plain = frame.select(columns(key)).select(pl.selectors.integer() | pl.selectors.string())
        ends = {each.name: (each.min(), each.max()) for each in plain if not each.has_nulls()}
        staged_files.append(
            _StagedFile(f"{STAGING_FOLDER}/{uuid.uuid4()}", int(frame.estimated_size()), ends)
        )
        store.put(staged_files[-1].path, packed_frame(frame))
    return staged_files


def _within(staged_files: Sequence[_StagedFile]) -> pl.Expr | None:
    spans = [
        column(name).is_between(pl.lit(min(lows)), pl.lit(max(highs)))
        for name in staged_files[0].ends
        if all(name in staged.ends for staged in staged_files)
        for lows, highs in [zip(*(staged.ends[name] for staged in staged_files), strict=True)]
    ]
    return reduce(and_, spans) if spans else None


def _scatter(
    plan: KeyedPlan, key: pa.Schema, buckets: int, item: tuple[int, str] | Sequence[tuple[int, FileSlice]]
) -> Iterator[ShuffleBlock]:
    if isinstance(item, tuple):
        tag, frames = int(item[0]), iter([unpacked_frame(plan.store.read(str(item[1])))])
    else:
        numbers = pl.Series(SLICE, [number for number, _ in item], pl.UInt32)
        placed = live_rows_among(
            [Selection(each) for _, each in item], plan.searched, None, with_positions=True
        )
        tag, frames = (
            _STORED,
            in_batches(frame.with_columns(numbers.gather(frame[SLICE])) for frame in placed),
        )
    for frame in frames:
        [keys] = typed([frame], key)
        yield from ((bucket, tag, rows) for bucket, rows in by_bucket(frame, keys, buckets))


def _gather(
    plan: KeyedPlan,
    schema: pa.Schema,
    slices: Sequence[FileSlice],
    blank: ExpectationValidator | None,
    is_whole: bool,
    _: int,
    blocks: list[tuple[int, pl.DataFrame]],
) -> Batches:
    if not (frames := [rows for tag, rows in blocks if tag != _STORED]):
        return
    stored = collect((rows for tag, rows in blocks if tag == _STORED), plan.searched, **POSITION_COLUMNS)
    validator = blank and blank.for_worker()
    source = collect(validator.validate(frames, schema) if validator else frames, schema)
    if COMMIT_TIMESTAMP in source.columns:  # A merge takes a feed's order from its rows', which Spark loses.
        source = source.sort(COMMIT_TIMESTAMP, maintain_order=True)
    changes = plan.changes(
        source,
        validator.withheld if validator else (),
        lambda keys: (slices, join_on(stored, keys, plan.key, "semi")),
    )
    written = replace(plan.written([changes], is_whole=is_whole), slices={})
    if validator:
        validator.withheld = []
    yield as_result((written, validator))
