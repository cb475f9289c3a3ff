"""Read a Parquet file under a table's schema, whichever schema it was written with."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dagster_lake.model.errors import DamagedTableError, StorageError
from dagster_lake.model.file_slice import Block, FileSlice, PlainFile
from dagster_lake.model.reshape import with_large_offsets
from dagster_lake.model.schema import is_pattern
from dagster_lake.model.types import children
from dagster_lake.storage.file_columns import FileColumns
from dagster_lake.storage.ranges import Range
from dagster_lake.storage.store import Store

TINY_BYTES, TINY_ROWS = 2**20, 8192
_NEWER_TYPES = re.compile(r"\((Variant|Geometry|Geography)\b")
"""Polars cannot open a file that has one, even for its other columns."""


@dataclass(frozen=True)
class DataFile:
    store: Store
    path: str
    size: int
    constants: Mapping[str, pa.Scalar]

    def blocks(self, schema: pa.Schema) -> list[Block]:
        return parquet_blocks(self.store, self.path, schema, self.constants, size=self.size)


class StoredSlice(FileSlice):
    @abstractmethod
    def data_file(self) -> DataFile | None:
        """The Parquet file that has its first rows, if there is one."""

    def plain_file(self, schema: pa.Schema) -> PlainFile | None:
        file = self.data_file()
        return _plain_parquet(file.store, file.path, schema, file.constants) if file else None


def data_file_of(file_slice: FileSlice) -> DataFile | None:
    return file_slice.data_file() if isinstance(file_slice, StoredSlice) else None


def parquet_blocks(
    store: Store,
    path: str,
    schema: pa.Schema,
    constants: Mapping[str, pa.Scalar],
    *,
    size: int | None = None,
    content: bytes | None = None,
) -> list[Block]:
    """One block a row group, or one for a tiny file. `content` is Parquet that is embedded in the file."""
    open_file = store.reader(path, size).open if content is None else lambda _: pa.BufferReader(content)
    with _as_parquet(open_file(()), store, path, None) as file:
        footer, stored = file.metadata, file.schema_arrow
    columns = FileColumns(path, stored, schema, constants)
    leaves = columns.leaves

    def ranges(groups: Sequence[int]) -> Iterator[Range]:
        for group in map(footer.row_group, groups):
            for chunk in map(group.column, leaves):
                start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
                yield start, start + chunk.total_compressed_size

    def read(groups: Sequence[int], rows: int) -> pa.Table:
        if not leaves:
            return columns.assemble([], rows)
        with _as_parquet(open_file(ranges(groups)), store, path, footer) as file:
            held = file.reader.read_row_groups(groups, column_indices=leaves, use_threads=False)
        return columns.assemble(held.columns, rows)

    def block(offset: int, rows: int, groups: Sequence[int]) -> Block:
        return Block(offset, rows, partial(read, groups, rows), partial(stored_bytes, footer, groups, leaves))

    sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
    if sizes and size and size <= TINY_BYTES and (rows := sum(sizes)) <= TINY_ROWS:
        return [block(0, rows, range(len(sizes)))]
    return [
        block(offset, rows, [group])
        for group, (rows, offset) in enumerate(zip(sizes, accumulate(sizes, initial=0), strict=False))
    ]


def stored_bytes(footer: pq.FileMetaData, groups: Sequence[int], leaves: Sequence[int]) -> int:
    return sum(
        group.column(leaf).total_compressed_size for group in map(footer.row_group, groups) for leaf in leaves
    )


def _plain_parquet(
    store: Store, path: str, schema: pa.Schema, constants: Mapping[str, pa.Scalar]
) -> PlainFile | None:
    if (place := store.local_path(path)) is None or any(children(field.type) for field in schema):
        return None
    with open_parquet(store, path) as file:
        stored, footer, leaves = file.schema_arrow, file.metadata, file.schema
        has_int96 = any(pa.types.is_timestamp(field.type) for field in schema) and any(
            leaves.column(at).physical_type == "INT96" for at in range(len(leaves))
        )
    columns = FileColumns(path, stored, schema, constants)
    read = {name: stored[index] for name, index in columns.sources.items()}
    if _NEWER_TYPES.search(str(leaves)):
        return None
    if not read or has_int96 or any(is_pattern(field.name) for field in (*schema, *stored)):
        return None
    if any(
        with_large_offsets(field.type) != with_large_offsets(schema.field(name).type)
        for name, field in read.items()
    ):
        return None
    fillers = {field.name: columns.filler(field) for field in schema if field.name not in read}
    groups = [
        (footer.row_group(at).num_rows, stored_bytes(footer, [at], columns.leaves))
        for at in range(footer.num_row_groups)
    ]
    return PlainFile(
        place, footer.num_rows, {name: field.name for name, field in read.items()}, fillers, groups
    )


def open_parquet(
    store: Store, path: str, content: bytes | None = None, size: int | None = None
) -> AbstractContextManager[pq.ParquetFile]:
    return _as_parquet(
        store.reader(path, size).open() if content is None else pa.BufferReader(content), store, path, None
    )


@contextmanager
def _as_parquet(
    file: Any, store: Store, path: str, footer: pq.FileMetaData | None
) -> Iterator[pq.ParquetFile]:
    with file:
        try:
            # Arrow's own threads must not touch a Python file: they can outlive the interpreter.
            yield pq.ParquetFile(
                file,
                metadata=footer,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
                binary_type=pa.large_binary(),
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            error_class = StorageError if getattr(error, "errno", None) else DamagedTableError
            raise error_class(
                f"{path} cannot be read as Parquet ({error}). If it is damaged, restore it from a backup.",
                store.uri,
            ) from error
