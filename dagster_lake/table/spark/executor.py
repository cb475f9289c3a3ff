"""Run our functions as Spark tasks. Spark sees only Arrow batches, so it needs no format's JAR."""

import json
import pickle
import re
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import cloudpickle
import polars as pl
import pyarrow as pa

from dagster_lake.model import errors
from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.errors import ClusterError, LakeError, MissingFileError, StorageError, error_context
from dagster_lake.model.format import STAGING_FOLDER
from dagster_lake.model.workers import Item, Result, Workers
from dagster_lake.storage.redaction import redacted
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.spill import packed_frame, unpacked_frame
from dagster_lake.table.scan.spool import split
from dagster_lake.table.transaction.file_writer import discard

SparkFrame = Any
Batches = Iterator[pa.RecordBatch]
Task = Callable[[Batches], Batches]
ShuffleBlock = tuple[int, int, pl.DataFrame]
"""A bucket, a tag, and rows."""

TASK_BYTES = 64 * 2**20
"""Of storage, which is several times as much in memory."""
RESULTS = "result binary"

_MARK = "dagster-lake error "
_SHUFFLE_BLOCKS = pa.schema(
    {"bucket": pa.int64(), "tag": pa.int64(), "number": pa.int64(), "rows": pa.binary()}
)
"""One without rows is a receipt: its number says how many blocks a task sent to the bucket."""


def spark_session(remote: str | None) -> Any:
    try:
        from pyspark.sql import SparkSession
    except ImportError as error:
        raise ClusterError("Spark is not installed. Install dagster-lake[spark].") from error
    with _as_lake_errors():
        session = (
            SparkSession.builder.remote(remote).getOrCreate() if remote else SparkSession.getActiveSession()
        )
    if session is None:
        raise ClusterError(
            "there is no active Spark session. Start one, or give the LakeResource a `spark_remote`."
        )
    return session


class Cluster(Workers):
    is_remote = True

    def __init__(self, session: Any) -> None:
        self.session = session
        self._probe: tuple[Store, str] | None = None

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        def numbered(pair: tuple[int, Item]) -> Batches:
            yield as_result((pair[0], work(pair[1])))

        found = dict(self.results(self.each(numbered, list(enumerate(items)), RESULTS))) if items else {}
        return [found[number] for number in range(len(items))]

    def splits(self, items: Sequence[Item], size: Callable[[Item], int]) -> list[Sequence[Item]]:
        return list(batched_by_size(items, size, TASK_BYTES, strict=True))

    @contextmanager
    def writing_to(self, store: Store) -> Iterator[None]:
        """An executor with a disk of its own would otherwise write there, and report success."""
        self._probe = store, f"{STAGING_FOLDER}/{uuid.uuid4()}"
        store.put(self._probe[1], b"1")
        try:
            yield
        finally:
            discard(store, [self._probe[1]])
            self._probe = None

    def run(self, frame: SparkFrame, task: Task, schema: Any) -> SparkFrame:
        payload, version, mark = (
            cloudpickle.dumps(partial(_guarded, task, self._probe)),
            pl.__version__,
            _MARK,
        )

        # It is sent as code, so it runs even where this package is missing.
        def on_executor(batches: Any) -> Any:
            try:
                import polars

                import dagster_lake.formats.registry  # noqa: F401  It needs every package that a task does.

                if polars.__version__ != version:
                    raise ImportError(f"it has Polars {polars.__version__}, and the driver {version}")
                work = pickle.loads(payload)
            except ImportError as error:
                cause = f"an executor lacks dagster-lake or a package that it needs ({error})."
                way_out = "Install the driver's versions on every executor."
                raise RuntimeError(mark + json.dumps(["ClusterError", f"{cause} {way_out}", None])) from None
            yield from work(batches)

        return frame.mapInArrow(on_executor, schema)

    def each(self, produce: Callable[[Item], Batches], items: Sequence[Item], schema: Any) -> SparkFrame:
        """One task an item, in order."""
        packed = [cloudpickle.dumps(item) for item in items]

        def task(batches: Batches) -> Batches:
            for batch in batches:
                for number in batch.column(0).to_pylist():
                    yield from produce(pickle.loads(packed[number]))

        return self.run(self.session.range(0, len(items), 1, max(1, len(items))), task, schema)

    def shuffled(
        self,
        scatter: Callable[[Item], Iterable[ShuffleBlock]],
        items: Sequence[Item],
        gather: Callable[[int, list[tuple[int, pl.DataFrame]]], Batches],
        buckets: int,
        schema: Any,
    ) -> SparkFrame:
        """Each bucket's blocks meet in one call, by their tags. Spark moves each as one value."""

        senders = len(items)

        def sent(item: Item) -> Batches:
            counts = [0] * buckets
            for bucket, tag, rows in scatter(item):
                yield pa.record_batch(
                    [[bucket], [tag], [counts[bucket]], [packed_frame(rows)]], _SHUFFLE_BLOCKS
                )
                counts[bucket] += 1
            yield pa.record_batch([range(buckets), [0] * buckets, counts, [None] * buckets], _SHUFFLE_BLOCKS)

        def received(batches: Batches) -> Batches:
            for bucket, blocks in _sorted_out(batches, senders):
                yield from gather(bucket, blocks)

        blocks = self.each(sent, items, "bucket long, tag long, number long, rows binary")
        return self.run(blocks.repartition(buckets, "bucket"), received, schema)

    def has_rows(self, frame: SparkFrame) -> bool:
        with _as_lake_errors():
            return frame.limit(1).count() > 0

    def results(self, frame: SparkFrame) -> list[Any]:
        """Spark keeps one try's output for each task. What other tries wrote is never named by a commit."""
        with _as_lake_errors():
            return [pickle.loads(row[0]) for row in frame.collect()]


def as_result(value: object) -> pa.RecordBatch:
    return pa.record_batch({"result": [cloudpickle.dumps(value)]})


def by_bucket(rows: pl.DataFrame, keys: pl.DataFrame, buckets: int) -> Iterator[tuple[int, pl.DataFrame]]:
    return split(rows, keys.hash_rows() % buckets)


def _sorted_out(batches: Batches, senders: int) -> Iterator[tuple[int, list[tuple[int, pl.DataFrame]]]]:
    """A task may get several buckets, mixed. They wait on its disk, so that memory holds one at a time."""
    places, receipts = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryFile() as disk:
        for bucket, tag, number, rows in (row.values() for batch in batches for row in batch.to_pylist()):
            if rows is None:
                receipts[bucket].append(number)
            else:
                places[bucket].append((tag, number, disk.tell(), disk.write(rows)))
        for bucket in places.keys() | receipts.keys():
            if (len(receipts[bucket]), sum(receipts[bucket])) != (senders, len(places[bucket])):
                raise ClusterError(
                    "this engine's `repartition` did not bring equal keys together. Use Spark."
                )
            blocks = []
            for tag, _, start, size in sorted(places[bucket]):
                disk.seek(start)
                blocks.append((tag, unpacked_frame(disk.read(size))))
            if blocks:
                yield bucket, blocks


def _guarded(task: Task, probe: tuple[Store, str] | None, batches: Batches) -> Batches:
    try:
        if probe and not probe[0].exists(probe[1]):
            raise StorageError("it sees another folder than the driver does.")
        with error_context(""):
            yield from task(batches)
    except LakeError as error:
        if isinstance(error, StorageError | MissingFileError):
            error.message = (
                f"an executor could not reach its storage: {error.message} "
                "Executors need the driver's paths and credentials."
            )
        raise RuntimeError(
            _MARK + json.dumps([type(error).__name__, error.message, error.table or None])
        ) from None


@contextmanager
def _as_lake_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Spark's own, Spark Connect's, or Py4J's.
        if found := re.search(rf"{_MARK}(\[\".*)", str(error)):
            name, message, table = json.JSONDecoder().raw_decode(found[1])[0]
            raise getattr(errors, name, LakeError)(message, table) from None
        words, cause = redacted(error, {})
        raise ClusterError(f"Spark failed, and nothing was committed ({words}). See its logs.") from cause
