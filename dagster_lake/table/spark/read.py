"""Snapshots and changes as Spark frames, which executors read from storage themselves."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.errors import UnsupportedError
from dagster_lake.model.schema import columns, walk
from dagster_lake.table.changes.feed import ChangeFeed, FeedOutput, InMemorySlice, ScanTask
from dagster_lake.table.frames.source import frame_schema
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.reader import Selection, in_batches, read_selections
from dagster_lake.table.scan.scan import exact_batches
from dagster_lake.table.spark.executor import Batches, Cluster, ShuffleBlock, SparkFrame, by_bucket

BUCKET_ROWS = 500_000

_Numbered = Sequence[tuple[int, Selection]]


def on_spark(session: Any, feed: ChangeFeed, output: FeedOutput, meter: ReadMeter | None) -> SparkFrame:
    from pyspark.sql.pandas.types import from_arrow_schema  # Spark is optional.

    cluster, scan_tasks = Cluster(session), feed.scan_tasks(output)
    schema = frame_schema(pl.DataFrame(schema=getattr(feed, output)().collect_schema()).to_arrow().schema)
    for path, field in walk(schema):
        if pa.types.is_time(field.type):
            raise UnsupportedError(
                f"Spark has no type for the time {'.'.join(path)!r}. Leave it out, with `columns`."
            )
    spark_schema, rows_of = (
        from_arrow_schema(schema, prefer_timestamp_ntz=True),
        partial(_rows, output, schema),
    )
    if meter:
        meter.add(sum(_row_count(each) for scan_task in scan_tasks for each in scan_task.selections))

    def splits(scan_task: ScanTask) -> list[_Numbered]:
        return cluster.splits(list(enumerate(scan_task.selections)), lambda pair: pair[1].slice.size)

    apart = [
        (each.feed_of, dict(split)) for each in scan_tasks if not each.shuffle_keys for split in splits(each)
    ]
    frame = cluster.each(lambda item: rows_of(*item), apart, spark_schema)
    if not (shuffled := [each for each in scan_tasks if each.shuffle_keys]):
        return frame
    owners, items = list[_Owner](), []
    for each in shuffled:
        count = sum(map(_row_count, each.selections)) // BUCKET_ROWS + 1
        items += [(replace(each, selections=()), len(owners), count, split) for split in splits(each)]
        owners += [_Owner(each.feed_of, [selection.slice.path for selection in each.selections])] * count
    gather = partial(_gather, owners, rows_of)
    return frame.union(
        cluster.shuffled(lambda item: _scatter(*item), items, gather, len(owners), spark_schema)
    )


@dataclass(frozen=True)
class _Owner:
    feed_of: Callable[[Mapping[int, Selection]], ChangeFeed]
    paths: Sequence[str]


def _rows(
    output: FeedOutput,
    schema: pa.Schema,
    feed_of: Callable[[Mapping[int, Selection]], ChangeFeed],
    chosen: Mapping[int, Selection],
) -> Batches:
    return iter(exact_batches(getattr(feed_of(chosen), output)(), schema))


def _scatter(scan_task: ScanTask, first: int, buckets: int, split: _Numbered) -> Iterator[ShuffleBlock]:
    for number, selection in split:
        for frame in in_batches(read_selections([selection], scan_task.carried)):
            parts = by_bucket(frame, frame.select(columns(scan_task.shuffle_keys)), buckets)
            yield from ((first + bucket, number, rows) for bucket, rows in parts)


def _gather(
    owners: Sequence[_Owner],
    rows_of: Callable[..., Batches],
    bucket: int,
    blocks: list[tuple[int, pl.DataFrame]],
) -> Batches:
    owner, frames, chosen = owners[bucket], defaultdict(list), {}
    for number, rows in blocks:
        frames[number].append(rows)
    for number, parts in frames.items():
        rows = pl.concat(parts)
        chosen[number] = Selection(InMemorySlice.of(owner.paths[number], rows), BitMap(range(rows.height)))
    return rows_of(owner.feed_of, chosen)


def _row_count(selection: Selection) -> int:
    file_slice = selection.slice
    return (
        (file_slice.rows or 0) - file_slice.dead_rows
        if selection.positions is None
        else len(selection.positions)
    )
