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
from dagster_lake.table.changes.feed import Division, Feed, HeldSlice, View
from dagster_lake.table.frames.source import frame_schema
from dagster_lake.table.scan.reader import RowMeter, Selection, in_lumps, read_selections
from dagster_lake.table.scan.scan import exact_batches
from dagster_lake.table.spark.executor import Batches, Cluster, Parcel, SparkFrame, by_bucket

BUCKET_ROWS = 500_000

_Numbered = Sequence[tuple[int, Selection]]


def on_spark(session: Any, feed: Feed, view: View, meter: RowMeter | None) -> SparkFrame:
    from pyspark.sql.pandas.types import from_arrow_schema  # Spark is optional.

    cluster, divisions = Cluster(session), feed.divisions(view)
    schema = frame_schema(pl.DataFrame(schema=getattr(feed, view)().collect_schema()).to_arrow().schema)
    for path, field in walk(schema):
        if pa.types.is_time(field.type):
            raise UnsupportedError(
                f"Spark has no type for the time {'.'.join(path)!r}. Leave it out, with `columns`."
            )
    kinds, rows_of = from_arrow_schema(schema, prefer_timestamp_ntz=True), partial(_rows, view, schema)
    if meter:
        meter.add(sum(_row_count(each) for division in divisions for each in division.selections))

    def shares(division: Division) -> list[_Numbered]:
        return cluster.shares(list(enumerate(division.selections)), lambda pair: pair[1].slice.size)

    apart = [(each.feed_of, dict(share)) for each in divisions if not each.meet_on for share in shares(each)]
    frame = cluster.each(lambda item: rows_of(*item), apart, kinds)
    if not (meeting := [each for each in divisions if each.meet_on]):
        return frame
    owners, items = list[_Owner](), []
    for each in meeting:
        count = sum(map(_row_count, each.selections)) // BUCKET_ROWS + 1
        items += [(replace(each, selections=()), len(owners), count, share) for share in shares(each)]
        owners += [_Owner(each.feed_of, [selection.slice.path for selection in each.selections])] * count
    gather = partial(_gather, owners, rows_of)
    return frame.union(cluster.shuffled(lambda item: _scatter(*item), items, gather, len(owners), kinds))


@dataclass(frozen=True)
class _Owner:
    feed_of: Callable[[Mapping[int, Selection]], Feed]
    paths: Sequence[str]


def _rows(
    view: View,
    schema: pa.Schema,
    feed_of: Callable[[Mapping[int, Selection]], Feed],
    chosen: Mapping[int, Selection],
) -> Batches:
    return iter(exact_batches(getattr(feed_of(chosen), view)(), schema))


def _scatter(division: Division, first: int, buckets: int, share: _Numbered) -> Iterator[Parcel]:
    for number, selection in share:
        for frame in in_lumps(read_selections([selection], division.carried)):
            parts = by_bucket(frame, frame.select(columns(division.meet_on)), buckets)
            yield from ((first + bucket, number, rows) for bucket, rows in parts)


def _gather(
    owners: Sequence[_Owner],
    rows_of: Callable[..., Batches],
    bucket: int,
    parcels: list[tuple[int, pl.DataFrame]],
) -> Batches:
    owner, frames, chosen = owners[bucket], defaultdict(list), {}
    for number, rows in parcels:
        frames[number].append(rows)
    for number, parts in frames.items():
        rows = pl.concat(parts)
        chosen[number] = Selection(HeldSlice.of(owner.paths[number], rows), BitMap(range(rows.height)))
    return rows_of(owner.feed_of, chosen)


def _row_count(selection: Selection) -> int:
    piece = selection.slice
    return (piece.rows or 0) - piece.dead_rows if selection.positions is None else len(selection.positions)
