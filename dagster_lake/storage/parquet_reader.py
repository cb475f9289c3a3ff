"""Read a Parquet file under a table's schema, whichever schema it was written with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from dagster_lake.model.errors import DamagedTableError, SchemaError, StorageError
from dagster_lake.model.reshape import by_stored_field, reshape_column, roomy
from dagster_lake.model.schema import identity
from dagster_lake.model.slice import Block
from dagster_lake.model.types import children
from dagster_lake.storage.store import Store


def parquet_blocks(
    store: Store, path: str, schema: pa.Schema, constants: Mapping[str, pa.Scalar]
) -> list[Block]:
    """One block a row group. `constants` gives, by field identity, the values that metadata holds."""
    with open_parquet(store, path) as file:
        footer, stored = file.metadata, list(file.schema_arrow)
    sources = {
        field.name: index
        for field in schema
        if identity(field) not in constants and (index := by_stored_field(field, stored)) is not None
    }
    # By number, since a name with a dot in it would be taken for a nested field.
    wanted = sorted(set(sources.values()))
    owners = [index for index, field in enumerate(stored) for _ in range(_leaf_count(field.type))]
    leaves = [leaf for leaf, owner in enumerate(owners) if owner in wanted]

    def read(group: int, rows: int) -> pa.Table:
        held = []
        if leaves:
            with open_parquet(store, path, footer) as file:
                held = file.reader.read_row_group(group, column_indices=leaves, use_threads=False).columns
        values = {}
        for field in schema:
            if field.name in sources:
                source = held[wanted.index(sources[field.name])]
            elif identity(field) in constants:
                source = pa.chunked_array([pa.repeat(constants[identity(field)], rows)])
            else:
                source = pa.chunked_array([pa.nulls(rows, roomy(field.type))])
            try:
                values[field.name] = reshape_column(source, field, by_stored_field)
            except SchemaError as error:
                raise DamagedTableError(
                    f"in {path}, {error.message} Read a version whose schema fits the file.", store.uri
                ) from error
        return pa.table(values)

    blocks, offset = [], 0
    for group in range(footer.num_row_groups):
        rows = footer.row_group(group).num_rows
        blocks.append(Block(offset, rows, partial(read, group, rows)))
        offset += rows
    return blocks


@contextmanager
def open_parquet(store: Store, path: str, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    with store.reader(path) as file:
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
