"""Read an ORC file under a table's schema."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from dagster_lake.model.errors import DamagedTableError
from dagster_lake.model.file_slice import Block
from dagster_lake.model.reshape import relabel
from dagster_lake.model.schema import FIELD_ID, annotated, annotation, map_fields
from dagster_lake.storage.file_columns import FileColumns
from dagster_lake.storage.store import Store


def orc_blocks(store: Store, path: str, schema: pa.Schema, constants: Mapping[str, pa.Scalar]) -> list[Block]:
    """One block, since Arrow does not tell how many rows each stripe has."""
    with _opened(store, path) as file:
        stored, rows = pa.schema(map_fields(file.schema, _with_id)), file.nrows
    columns = FileColumns(path, stored, schema, constants)

    def read() -> pa.Table:
        with _opened(store, path) as file:
            held = (
                file.read([stored[index].name for index in columns.wanted]).columns if columns.wanted else []
            )
        dtypes = (stored[index].type for index in columns.wanted)
        labelled = [
            relabel(values.combine_chunks(), dtype) for values, dtype in zip(held, dtypes, strict=True)
        ]
        return columns.assemble([pa.chunked_array([values]) for values in labelled], rows)

    return [Block(0, rows, read)]


def _with_id(field: pa.Field) -> pa.Field:
    number = annotation(field, b"iceberg.id")
    return annotated(field, {FIELD_ID: number}) if number else field


@contextmanager
def _opened(store: Store, path: str) -> Iterator[Any]:
    from pyarrow import orc  # Not every build of Arrow has it.

    with store.reader(path).open() as file:
        try:
            yield orc.ORCFile(file)
        except (pa.ArrowException, OSError) as error:
            raise DamagedTableError(
                f"{path} cannot be read as ORC ({error}). Restore it from a backup."
            ) from error
