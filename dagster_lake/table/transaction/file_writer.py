"""Write a stream of rows into data files that no commit names yet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from uuid import UUID, uuid4

import polars as pl
import pyarrow as pa

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.commit import NewFile
from dagster_lake.model.format import WriteContext
from dagster_lake.model.schema import CHANGE_TYPE
from dagster_lake.model.workers import Item, Workers
from dagster_lake.storage.best_effort import LEFT_BEHIND, best_effort
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_writer import ROW_GROUP_ROWS, ParquetFileWriter, SmallFiles, check_writable
from dagster_lake.storage.store import Store

_ROW_GROUP_BYTES = 64 * 2**20
_BUFFER_BYTES = 256 * 2**20
_OPEN_FILES = 64
_FEWEST_GROUP_ROWS = 100
_SMALL_FILE_BYTES, _FILES_A_TASK = 2**18, 32


@dataclass
class _Partition:
    values: dict[str, pa.Scalar]
    waiting: list[pl.DataFrame] = field(default_factory=list)
    rows: int = 0
    bytes: int = 0
    writer: ParquetFileWriter | None = None
    files: list[NewFile] = field(default_factory=list)


def stage(
    store: Store,
    context: WriteContext,
    frames: Iterable[pl.DataFrame],
    *,
    is_change_file: bool = False,
    new_name: Callable[[], UUID] = uuid4,
) -> list[NewFile]:
    """Unless sorted, rows keep their order within a partition. If anything fails, no file is left."""
    staging = _Staging(store, context, is_change_file, new_name)
    try:
        for frame in frames:
            staging.write(frame)
        return staging.finish()
    except BaseException:
        staging.abandon()
        raise


def stage_each(
    workers: Workers,
    store: Store,
    context: WriteContext,
    read: Callable[[Item], Iterable[pl.DataFrame]],
    items: Sequence[Item],
    *,
    is_change_file: bool = False,
) -> list[NewFile]:
    parts = workers.map(lambda item: stage(store, context, read(item), is_change_file=is_change_file), items)
    return [file for files in parts for file in files]


class _Staging:
    def __init__(
        self, store: Store, context: WriteContext, is_change_file: bool, new_name: Callable[[], UUID]
    ) -> None:
        self._store = store
        self._context = context
        self._is_change_file = is_change_file
        self._new_name = new_name
        self._stored_bytes_a_row: float | None = None
        self._partitions: dict[tuple[str, ...], _Partition] = {}
        self._paths: list[str] = []

    def write(self, frame: pl.DataFrame) -> None:
        if frame.is_empty():
            return
        check_writable(self._context.tuning)
        bytes_a_row = frame.estimated_size() / frame.height
        for partition, rows in self._split(frame):
            for part in rows.iter_slices(ROW_GROUP_ROWS):
                partition.waiting.append(part)
                partition.rows += part.height
                partition.bytes += int(part.height * bytes_a_row)
                is_group = partition.rows >= ROW_GROUP_ROWS * 0.75 or partition.bytes >= _ROW_GROUP_BYTES
                if is_group and not self._context.sort_keys:  # Sorted rows wait until memory is full.
                    self._flush(partition)
            self._limit_open_files(partition)
        fullest = sorted(self._partitions.values(), key=lambda partition: partition.bytes)
        buffered = sum(partition.bytes for partition in fullest)
        while buffered > _BUFFER_BYTES:
            partition = fullest.pop()
            buffered -= partition.bytes
            self._flush(partition)
            self._limit_open_files(partition)

    def finish(self) -> list[NewFile]:
        def finish_partition(partition: _Partition) -> None:
            self._flush(partition)
            self._close(partition)

        most = min(_SMALL_FILE_BYTES, self._context.tuning.target_size // 2)
        small = [each for each in self._partitions.values() if not each.writer and 0 < each.bytes < most]
        if len(small) > 1 and not self._context.sort_keys:
            self._write_small(small)
        due = (each for each in self._partitions.values() if each.waiting or each.writer)
        list(ordered_map(finish_partition, due, self._store.io_concurrency or None))
        return [file for partition in self._partitions.values() for file in partition.files]

    def _write_small(self, partitions: Sequence[_Partition]) -> None:
        rows = pl.concat([part for each in partitions for part in each.waiting], how="diagonal", rechunk=True)
        files = SmallFiles(self._schema(rows), self._context.tuning, rows, [each.rows for each in partitions])
        numbers = batched_by_size(range(len(partitions)), lambda _: 1, _FILES_A_TASK)
        contents = chain.from_iterable(ordered_map(lambda some: list(map(files.encoded, some)), numbers))
        written = {}
        for number, (partition, content) in enumerate(zip(partitions, contents, strict=True)):
            written[path := self._new_path(partition)] = content
            partition.files.append(files.described(number, path, len(content), partition.values))
            partition.waiting = []
        self._store.put_new(written)

    def abandon(self) -> None:
        for partition in self._partitions.values():
            if partition.writer:
                partition.writer.abandon()
        discard(self._store, self._paths)

    def _split(self, frame: pl.DataFrame) -> Iterator[tuple[_Partition, pl.DataFrame]]:
        if not self._context.partition_values:
            yield self._partitions.setdefault((), _Partition({})), frame
            return
        named = {
            f"_lake_partition_{i}": value for i, value in enumerate(self._context.partition_values.values())
        }
        frame = frame.with_columns(**named)
        # Floats by their spelling too, since Polars would put -0.0 with 0.0.
        signs = {
            f"{name}_text": pl.col(name).cast(pl.String) for name in named if frame.schema[name].is_float()
        }
        frame, keys = frame.with_columns(**signs), [*named, *signs]
        firsts = frame.select(keys).unique(maintain_order=True).select(list(named)).to_arrow()
        parts = frame.partition_by(keys, maintain_order=True, include_key=False)
        for index, part in enumerate(parts):
            values = dict(
                zip(self._context.partition_values, (each[index] for each in firsts.columns), strict=True)
            )
            # Python has no `repr` for a date beyond the year 9999.
            key = tuple(repr(each.value if each.type == pa.date32() else each) for each in values.values())
            yield self._partitions.setdefault(key, _Partition(values)), part

    def _flush(self, partition: _Partition) -> None:
        if not partition.waiting:
            return
        rows = pl.concat(partition.waiting, how="diagonal")
        partition.waiting, partition.rows, partition.bytes = [], 0, 0
        if not self._context.sort_keys:
            self._write(partition, rows)
            return
        values, descending, nulls_last = map(list, zip(*self._context.sort_keys, strict=True))
        for part in rows.sort(
            values, descending=descending, nulls_last=nulls_last, maintain_order=True
        ).iter_slices(ROW_GROUP_ROWS):
            self._write(partition, part)
        self._close(partition)

    def _write(self, partition: _Partition, rows: pl.DataFrame) -> None:
        """A file ends with a row group, so its last one is cut to what the target leaves room for."""
        # A staged file shrinks a little when it is placed, since its row groups are joined.
        target = self._context.tuning.target_size * (1.04 if self._context.features.places_rows else 1)
        while rows.height:
            before = partition.writer.size if partition.writer else 0
            bytes_a_row = self._stored_bytes_a_row or rows.estimated_size() / rows.height
            room = max(_FEWEST_GROUP_ROWS, int((target * 1.02 - before) / max(bytes_a_row, 0.01)))
            part, rows = rows.head(room), rows.slice(room)
            writer = partition.writer = partition.writer or self._open(partition, part)
            writer.write(part)
            self._stored_bytes_a_row = (writer.size - before) / part.height
            if writer.size >= target:
                self._close(partition)

    def _open(self, partition: _Partition, rows: pl.DataFrame) -> ParquetFileWriter:
        return ParquetFileWriter(
            self._store.create(self._new_path(partition)), self._schema(rows), self._context.tuning, rows
        )

    def _new_path(self, partition: _Partition) -> str:
        self._paths.append(
            path := self._context.new_path(
                partition.values, self._new_name(), is_change_file=self._is_change_file
            )
        )
        return path

    def _schema(self, rows: pl.DataFrame) -> pa.Schema:
        extra = [pa.field(CHANGE_TYPE, pa.string())] if self._is_change_file else self._context.row_lineage
        return pa.schema([*self._context.file_schema, *(each for each in extra if each.name in rows.columns)])

    def _close(self, partition: _Partition) -> None:
        if partition.writer is not None:
            partition.files.append(partition.writer.finish(partition.values))
            partition.writer = None

    def _limit_open_files(self, newest: _Partition) -> None:
        if newest.writer and sum(each.writer is not None for each in self._partitions.values()) > _OPEN_FILES:
            self._close(newest)


def discard(store: Store, paths: Iterable[str]) -> None:
    """Delete files that no commit names."""
    with best_effort(LEFT_BEHIND):
        store.delete(paths)


@contextmanager
def discarded_on_error(store: Store, paths: Iterable[str]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        discard(store, paths)
        raise
