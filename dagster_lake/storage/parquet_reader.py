"""Read a Parquet file under a table's schema, whichever schema it was written with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from dagster_lake.model.errors import DamagedTableError, StorageError
from dagster_lake.model.slice import Block
from dagster_lake.model.types import children
from dagster_lake.storage.file_columns import FileColumns
from dagster_lake.storage.store import Store


def parquet_blocks(
    store: Store,
    path: str,
    schema: pa.Schema,
    constants: Mapping[str, pa.Scalar],
    content: bytes | None = None,
) -> list[Block]:
    """One block a row group. `content` is Parquet that is embedded in the file."""
    with open_parquet(store, path, content=content) as file:
        footer, stored = file.metadata, list(file.schema_arrow)
    columns = FileColumns(path, stored, schema, constants)
    # By number, since a name with a dot in it would be taken for a nested field.
    owners = [index for index, field in enumerate(stored) for _ in range(_leaf_count(field.type))]
    leaves = [leaf for leaf, owner in enumerate(owners) if owner in columns.wanted]

    def read(group: int, rows: int) -> pa.Table:
        if not leaves:
            return columns.assemble([], rows)
        with open_parquet(store, path, footer, content) as file:
            held = file.reader.read_row_group(group, column_indices=leaves, use_threads=False)
        return columns.assemble(held.columns, rows)

    blocks, offset = [], 0
    for group in range(footer.num_row_groups):
        rows = footer.row_group(group).num_rows
        blocks.append(Block(offset, rows, partial(read, group, rows)))
        offset += rows
    return blocks


@contextmanager
def open_parquet(
    store: Store, path: str, footer: pq.FileMetaData | None = None, content: bytes | None = None
) -> Iterator[pq.ParquetFile]:
    with store.reader(path) if content is None else pa.BufferReader(content) as file:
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
            kind = StorageError if getattr(error, "errno", None) else DamagedTableError
            raise kind(
                f"{path} cannot be read as Parquet ({error}). If it is damaged, restore it from a backup.",
                store.uri,
            ) from error


def _leaf_count(kind: pa.DataType) -> int:
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    return sum(_leaf_count(field.type) for field in children(kind)) or 1
