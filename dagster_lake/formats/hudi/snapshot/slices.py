"""A file slice: the rows of a base file, then those of its log files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.formats.hudi.metadata.config import TYPE, Config, damaged
from dagster_lake.formats.hudi.metadata.file_groups import FileGroup, LogFile, unpack_positions
from dagster_lake.formats.hudi.metadata.log_blocks import (
    BlockType,
    Header,
    LogBlock,
    avro_count,
    avro_records,
    split_blocks,
)
from dagster_lake.formats.hudi.metadata.partitions import dropped_values, partition_values
from dagster_lake.formats.hudi.metadata.schemas import parse_schema
from dagster_lake.formats.hudi.snapshot.log_merge import Merged, Part, merge_logs
from dagster_lake.model.errors import UnsupportedError, unsupported
from dagster_lake.model.file_slice import Block, FileSlice, PlainFile
from dagster_lake.model.reshape import by_stored_field
from dagster_lake.storage.bitmaps import as_bitmap, as_numbers
from dagster_lake.storage.file_columns import FileColumns
from dagster_lake.storage.parallel import fetched_property, ordered_map
from dagster_lake.storage.parquet_reader import (
    DataFile,
    StoredSlice,
    open_parquet,
    parquet_blocks,
)
from dagster_lake.storage.store import Store


@dataclass(frozen=True, eq=False)
class HudiSlice(StoredSlice):
    store: Store
    config: Config
    schema: pa.Schema
    """The table's, at the slice's version."""
    group: FileGroup

    @classmethod
    def of(cls, store: Store, config: Config, schema: pa.Schema, group: FileGroup) -> "HudiSlice":
        size = sum({file.path: file.size for file in (group.base, *group.logs) if file}.values())
        mask_id = group.identity if group.logs else None
        return cls(group.paths[0], size, group.rows, group.partition, mask_id, store, config, schema, group)

    @property
    def has_logs(self) -> bool:
        return bool(self.group.logs)

    @property
    def io_concurrency(self) -> int:
        return self.store.io_concurrency

    @property
    def dead_rows(self) -> int:
        return len(self.dead_positions())

    def dead_positions(self) -> BitMap:
        return self._merged.dead.copy() if self.group.dead is None else unpack_positions(self.group.dead)

    def blocks(self, schema: pa.Schema) -> list[Block]:
        if self.group.is_ours:
            return self._recorded_blocks(schema)
        blocks = self._base_blocks(schema)
        for block in self.log_blocks():
            if block.type != BlockType.DELETE:
                offset = blocks[-1].offset + blocks[-1].rows if blocks else 0
                parts = self._data_blocks(block, offset, schema)
                if _is_partial(block):
                    parts = [self._completed(part, block, schema, list(blocks)) for part in parts]
                blocks += parts
        return blocks

    def data_file(self) -> DataFile | None:
        if self.group.base is None or not self.path.endswith(".parquet"):
            return None
        return DataFile(self.store, self.path, self.group.base.size, self._constants)

    def plain_file(self, schema: pa.Schema) -> PlainFile | None:
        if self.has_logs and not self.group.is_ours:
            return None
        file = super().plain_file(schema)
        if file is None or not self.has_logs:
            return file
        return replace(file, rest=[block for block in self.blocks(schema) if block.offset >= file.rows])

    def file_constants(self) -> Mapping[str, pa.Scalar]:
        if self.has_logs or self.config.text(TYPE) == "MERGE_ON_READ":
            raise UnsupportedError(
                "it is a Hudi merge-on-read table, whose log files no other format can list. "
                'Copy its rows, or mirror a table with row_updates="copy_on_write".'
            )
        values = partition_values(self.config, self.schema, [self.group.partition])
        # Another engine files empty text with the nulls.
        is_exact = self.group.is_ours or self._constants
        return {name: each[0] for name, each in values.items() if is_exact or each[0].is_valid}

    def companions(self) -> list[tuple[str, str]]:
        return [("log", path) for path in self.group.paths[1:]]

    def without_logs(self) -> "HudiSlice":
        return HudiSlice.of(self.store, self.config, self.schema, self.group.without_logs())

    def log_blocks(self, logs: Sequence[LogFile] | None = None) -> list[LogBlock]:
        """The data and delete blocks of committed writes, in order."""
        logs = self.group.logs if logs is None else logs
        read = self.store.read_immutable if self.config.version >= 8 else self.store.read
        paths = list(dict.fromkeys(log.path for log in logs))
        contents = dict(zip(paths, ordered_map(read, paths, self.io_concurrency), strict=True))
        found = {path: list(split_blocks(content, path)) for path, content in contents.items()}
        undone = {
            block.header.get(Header.TARGET_INSTANT)
            for blocks in found.values()
            for block in blocks
            if block.type == BlockType.COMMAND
        }
        valid = []
        for log in logs:
            own = [block for block in found[log.path] if _is_of(block, log)]
            is_corrupt = any(block.type == BlockType.CORRUPT for block in found[log.path])
            # Only version 6 appends to a file, so only there can a corrupt block be a failed writer's.
            if len(contents[log.path]) < log.size or (is_corrupt and self.config.version >= 8):
                raise damaged(log.path, "it is cut short or corrupt")
            if not own and log.size and not log.is_listed:
                raise damaged(log.path, f"it lacks the blocks of commit {log.time}")
            valid += [
                block for block in own if not log.is_listed or block.header[Header.INSTANT] not in undone
            ]
        return valid

    @fetched_property
    def _merged(self) -> Merged:
        names = self.config.ordering_fields
        if unknown := [name for name in names if name not in self.schema.names]:
            raise unsupported(f"log files that are ordered by {unknown[0]!r}, which is not a column", "read")
        offset = sum(block.rows for block in self._base_blocks(pa.schema([])))
        logged: list[tuple[str, Part | LogBlock]] = []
        incomplete = BitMap()
        for block in self.log_blocks():
            time = block.header[Header.INSTANT]
            if block.type == BlockType.DELETE:
                logged.append((time, block))
                continue
            logged.append((time, partial(self._data_blocks, block, offset)))
            start, offset = (
                offset,
                offset + sum(each.rows for each in self._data_blocks(block, 0, pa.schema([]))),
            )
            if _is_partial(block):
                incomplete.add_range(start, offset)
                if not set(names) <= set(_schema_of(block).names):
                    raise unsupported("partial updates that lack the ordering field", "read")
        # Positions follow the order of completion, but Hudi applies blocks in that of the instants.
        in_order = sorted(logged, key=lambda each: each[0])
        if incomplete and in_order != logged:
            raise unsupported("partial updates of overlapping commits, which await compaction", "read")
        return merge_logs(
            self._base_blocks,
            [each for _, each in in_order],
            [self.schema.field(name) for name in names],
            incomplete,
        )

    @fetched_property
    def _constants(self) -> Mapping[str, pa.Scalar]:
        return dropped_values(self.config, self.schema, self.group.partition)

    def _recorded_blocks(self, schema: pa.Schema) -> list[Block]:
        """Our commits tell where each file's rows are, so a file is opened only if they are read."""

        def logged(log: LogFile) -> list[Block]:
            data = (block for block in self.log_blocks([log]) if block.type != BlockType.DELETE)
            return [part for block in data for part in self._data_blocks(block, 0, schema)]

        def read(path: str, sizes: Sequence[int], opened: Callable[[], list[Block]], index: int) -> pa.Table:
            if [block.rows for block in opened()] != list(sizes):
                raise damaged(path, "it does not have the rows that its commit recorded")
            return opened()[index].read()

        def size(opened: Callable[[], list[Block]], index: int) -> int:
            own = opened()[index].size
            return own() if own else 0

        base = self.group.base
        assert base is not None
        assert base.facts is not None
        files = [(base.path, base.facts.blocks, cache(partial(self._base_blocks, schema)))]
        files += [(log.path, log.blocks or (), cache(partial(logged, log))) for log in self.group.logs]
        blocks, offset = [], 0
        for path, sizes, opened in files:
            for index, rows in enumerate(sizes):
                blocks.append(
                    Block(
                        offset, rows, partial(read, path, sizes, opened, index), partial(size, opened, index)
                    )
                )
                offset += rows
        return blocks

    def _base_blocks(self, schema: pa.Schema) -> list[Block]:
        if self.group.base is None:
            return []
        if (file := self.data_file()) is None:
            raise unsupported(f"the base file {self.path}, which is not Parquet", "read")
        return file.blocks(schema)

    def _data_blocks(self, block: LogBlock, offset: int, schema: pa.Schema) -> list[Block]:
        if block.type == BlockType.PARQUET:
            parts = parquet_blocks(self.store, block.path, schema, self._constants, content=block.content)
            return [replace(part, offset=offset + part.offset) for part in parts]
        if block.type != BlockType.AVRO:
            raise unsupported(f"log blocks of type {block.type}", "read")
        stored, rows = _schema_of(block), avro_count(block)
        columns = FileColumns(block.path, stored, schema, self._constants)

        def read() -> pa.Table:
            wanted = pa.schema([stored[index] for index in columns.wanted])
            return columns.assemble(pa.Table.from_pylist(avro_records(block), wanted).columns, rows)

        return [Block(offset, rows, read, block.content.__len__)]

    def _completed(self, part: Block, block: LogBlock, schema: pa.Schema, earlier: list[Block]) -> Block:
        """A partial update takes the columns that it lacks from the row that it overrides."""
        held = list(_schema_of(block))
        if block.type == BlockType.PARQUET:
            with open_parquet(self.store, block.path, content=block.content) as file:
                held = list(file.schema_arrow)
        lacking = [field.name for field in schema if by_stored_field(field, held) is None]

        @cache  # Later partial updates come back for these rows.
        def read() -> pa.Table:
            rows = part.read()
            at = pl.DataFrame({"at": np.arange(part.offset, part.offset + part.rows, dtype=np.uint32)})
            before = at.join(self._merged.overrides, "at", "left", maintain_order="left")["before"]
            wanted = before.drop_nulls().unique().sort()
            found = pa.concat_tables([rows.slice(0, 0), *rows_at(earlier, as_bitmap(wanted))])
            indices = pl.select(pl.when(before.is_not_null()).then(wanted.search_sorted(before))).to_series()
            taken = found.take(indices.to_arrow())
            return pa.table({name: (taken if name in lacking else rows)[name] for name in schema.names})

        return replace(part, read=read) if lacking else part


def rows_at(blocks: Sequence[Block], positions: BitMap, io_concurrency: int = 0) -> Iterator[pa.Table]:
    def read(block: Block) -> pa.Table | None:
        if not (own := positions & BitMap(range(block.offset, block.offset + block.rows))):
            return None
        rows = block.read()
        return rows if len(own) == block.rows else rows.take(as_numbers(own) - block.offset)

    return (rows for rows in ordered_map(read, blocks, io_concurrency // 4 or None) if rows is not None)


def hudi_slice(file_slice: FileSlice) -> HudiSlice:
    assert isinstance(file_slice, HudiSlice)
    return file_slice


def _is_of(block: LogBlock, log: LogFile) -> bool:
    if (
        block.type in (BlockType.COMMAND, BlockType.CORRUPT, BlockType.CDC)
        or Header.COMPACTED_INSTANTS in block.header
    ):
        return False
    time = block.header.get(Header.INSTANT, "")
    return time < log.time if log.is_listed else time == log.time


def _is_partial(block: LogBlock) -> bool:
    return block.header.get(Header.IS_PARTIAL) == "true"


def _schema_of(block: LogBlock) -> pa.Schema:
    return parse_schema(block.header.get(Header.SCHEMA, ""), with_hidden=True)
