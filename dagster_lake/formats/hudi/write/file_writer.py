"""Write the base files and log files of one instant."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count

import numpy as np
import polars as pl
from pyroaring import BitMap

from dagster_lake.formats.hudi.metadata.avro import WRITE_COUNTS
from dagster_lake.formats.hudi.metadata.config import NAME
from dagster_lake.formats.hudi.metadata.facts import FileFacts, LogFacts, Measures
from dagster_lake.formats.hudi.metadata.file_groups import FileGroup, pack_positions
from dagster_lake.formats.hudi.metadata.instants import Json
from dagster_lake.formats.hudi.metadata.listing import PARTITION_MARKER, in_partition
from dagster_lake.formats.hudi.metadata.log_blocks import BlockType, Header, delete_content, join_block
from dagster_lake.formats.hudi.metadata.schemas import (
    COMMIT_TIME,
    FILE_NAME,
    PARTITION_PATH,
    RECORD_KEY,
    SEQUENCE_NUMBER,
    avro_schema,
    with_meta_fields,
)
from dagster_lake.formats.hudi.snapshot.bounds import measures_of
from dagster_lake.formats.hudi.snapshot.slices import HudiSlice
from dagster_lake.formats.hudi.write.context import HudiWriteContext
from dagster_lake.formats.hudi.write.transitions import Pending
from dagster_lake.model.commit import NewFile
from dagster_lake.model.schema import polars_schema
from dagster_lake.storage.parquet_writer import ROW_GROUP_ROWS, ParquetFileWriter, Sink
from dagster_lake.storage.store import Store


@dataclass(frozen=True)
class Written:
    stat: Json
    facts: FileFacts


class FileWriter:
    """Rows come with the meta columns that they keep. A null there marks a row as new."""

    def __init__(
        self, store: Store, context: HudiWriteContext, pending: Pending, task: int, try_: int
    ) -> None:
        self._store = store
        self._context = context
        self._time = pending.time
        self._pending = pending
        self._numbers = count(task << 20)
        self._token = f"{task}-0-{try_}"
        self.schema = with_meta_fields(context.metadata.schema)

    def mark_partition(self, partition: str) -> None:
        depth = len(partition.split("/")) if partition else 0
        marker = f"#partition metadata\ncommitTime={self._time}\npartitionDepth={depth}\n"
        if not any(
            self._store.exists(in_partition(partition, PARTITION_MARKER + end)) for end in ("", ".parquet")
        ):
            self._store.put(in_partition(partition, PARTITION_MARKER), marker.encode())

    def base_file(
        self, partition: str, home: FileGroup | NewFile, frames: Iterable[pl.DataFrame], **counts: int
    ) -> Written | None:
        """The next version of the group, which may be empty. Or a staged file's own group, if it has rows."""
        group = home if isinstance(home, FileGroup) else None
        frames = _in_row_groups(frames)
        first = next(frames, None)
        if first is None and group is None:
            return None
        file_id = home.file_id if isinstance(home, FileGroup) else f"{home.path.rpartition('/')[2]}-0"
        name = f"{file_id}_{self._token}_{self._time}.parquet"
        upload = self._pending.create(path := in_partition(partition, name))
        facts = self._write(upload, partition, name, chain([] if first is None else [first], frames))
        stat = self._stat(path, partition, file_id, upload.size, facts.rows, counts)
        previous = group and group.base
        stat["prevCommit"] = previous.time if previous else "null"
        stat["prevBaseFile"] = previous.path.rpartition("/")[2] if previous else None
        stat["numInserts"] = counts.get("numInserts", 0) if group else facts.rows
        return Written(stat, facts)

    def log_file(
        self, file_slice: HudiSlice, rows: pl.DataFrame, deleted: pl.Series, dead: BitMap
    ) -> Written:
        group = file_slice.group
        facts = FileFacts({}, (), True)
        header = {Header.INSTANT: self._time, Header.SCHEMA: self._avro}
        name = f".{group.file_id}_{self._time}.log.1_{self._token}"
        path = in_partition(group.partition, name)
        content = b""
        if rows.height:
            buffer = _Buffer(path)
            facts = self._write(buffer, group.partition, group.file_id, [rows])
            content += join_block(BlockType.PARQUET, header, buffer.content.getvalue())
        if len(deleted):
            content += join_block(BlockType.DELETE, header, delete_content(deleted, group.partition))
        upload = self._pending.create(path)
        upload.write(content)
        upload.close()
        counts = {"numUpdateWrites": rows.height, "numDeletes": len(deleted)}
        stat = self._stat(path, group.partition, group.file_id, len(content), rows.height, counts)
        base_name = group.base.path.rpartition("/")[2] if group.base else ""
        stat |= {"prevCommit": group.base.time if group.base else self._time, "baseFile": base_name}
        stat |= {"logVersion": 1, "logOffset": 0, "logFiles": [name]}
        killed = pack_positions(dead if group.dead is None else dead - file_slice.dead_positions())
        told = LogFacts(
            **vars(facts),
            follows=group.identity,
            killed=killed,
            tells_all=group.dead is None,
            has_deletes=bool(len(deleted)),
            slice_rows=file_slice.row_count() + rows.height,
        )
        return Written(stat, told)

    @cached_property
    def _avro(self) -> str:
        return avro_schema(self.schema, self._context.config.text(NAME))

    def _write(self, sink: Sink, partition: str, name: str, frames: Iterable[pl.DataFrame]) -> FileFacts:
        tuning, number = self._context.tuning, next(self._numbers)
        empty = pl.DataFrame(schema=polars_schema(self.schema))
        writer, rows, hashes = None, 0, [np.empty(0, np.uint64)]
        blocks = []
        try:
            for frame in chain.from_iterable(each.iter_slices(ROW_GROUP_ROWS) for each in frames):
                own = pl.lit(f"{self._time}_{number}_") + pl.int_range(rows, rows + frame.height).cast(
                    pl.String
                )
                frame = pl.concat([empty, frame], how="diagonal").with_columns(
                    pl.col(COMMIT_TIME).fill_null(self._time),
                    pl.col(SEQUENCE_NUMBER, RECORD_KEY).fill_null(own),
                    pl.lit(partition).alias(PARTITION_PATH),
                    pl.lit(name).alias(FILE_NAME),
                )
                writer = writer or ParquetFileWriter(sink, self.schema, tuning, frame)
                writer.write(frame)
                hashes.append(frame[RECORD_KEY].hash().to_numpy())
                rows += frame.height
                blocks.append(frame.height)
            if writer is None:
                writer = ParquetFileWriter(sink, self.schema, tuning, empty)
            statistics = writer.finish({}).statistics
        except BaseException:
            if writer:
                writer.abandon()
            raise
        measures: Measures = measures_of(statistics, self.schema, tuning.measured) if rows else {}
        return FileFacts(measures, tuple(blocks), pl.Series(np.concatenate(hashes)).n_unique() == rows)

    def _stat(
        self, path: str, partition: str, file_id: str, size: int, rows: int, counts: dict[str, int]
    ) -> Json:
        sizes = {"numWrites": rows, "totalWriteBytes": size, "fileSizeInBytes": size}
        return (
            dict.fromkeys(WRITE_COUNTS, 0)
            | sizes
            | counts
            | {"fileId": file_id, "path": path, "partitionPath": partition}
        )


class _Buffer:
    """A block's length comes before its content, so the content is made in memory."""

    def __init__(self, path: str) -> None:
        self.path, self.size, self.closed, self.content = path, 0, False, io.BytesIO()

    def write(self, data: bytes) -> int:
        self.size += len(data)
        return self.content.write(data)

    def close(self) -> None:
        self.closed = True


def _in_row_groups(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Without frames that are empty, or so small that they would make needless row groups."""
    waiting: list[pl.DataFrame] = []
    for frame in frames:
        waiting += [frame] if frame.height else []
        if sum(map(len, waiting)) >= ROW_GROUP_ROWS // 8:
            yield pl.concat(waiting, how="diagonal")
            waiting = []
    if waiting:
        yield pl.concat(waiting, how="diagonal")
