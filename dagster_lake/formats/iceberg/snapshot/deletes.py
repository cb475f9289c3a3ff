"""Which delete files apply to a data file, and which of its rows each one deletes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.formats.iceberg.metadata.manifest_schemas import EQUALITY_DELETES
from dagster_lake.formats.iceberg.metadata.manifests import Entry, Files
from dagster_lake.formats.iceberg.metadata.schemas import identified
from dagster_lake.model.errors import unsupported
from dagster_lake.model.file_slice import Block
from dagster_lake.model.schema import SchemaKey
from dagster_lake.storage.bitmaps import as_bitmap, read_framed_bitmap
from dagster_lake.storage.orc_reader import orc_blocks
from dagster_lake.storage.parquet_reader import parquet_blocks

POSITION_SCHEMA = pa.schema(
    [
        identified(pa.field("file_path", pa.string(), nullable=False), 2147483546),
        identified(pa.field("pos", pa.int64(), nullable=False), 2147483545),
    ]
)


class DeleteIndex:
    def __init__(self, deletes: Iterable[Entry], unpartitioned_specs: set[int]) -> None:
        self._by_file: dict[str, list[Entry]] = defaultdict(list)
        self._by_partition: dict[tuple[int, str], list[Entry]] = defaultdict(list)
        self._everywhere: list[Entry] = []
        for entry in deletes:
            if entry.content == EQUALITY_DELETES and entry.spec_id in unpartitioned_specs:
                self._everywhere.append(entry)
            elif entry.content != EQUALITY_DELETES and entry.only_for:
                self._by_file[entry.only_for].append(entry)
            else:
                self._by_partition[entry.partition_key].append(entry)

    def applying_to(self, data: Entry) -> list[Entry]:
        near = [
            *self._by_file.get(data.path, ()),
            *self._by_partition.get(data.partition_key, ()),
            *self._everywhere,
        ]
        # A position delete can hit its own commit's rows. An equality delete hits only older ones.
        found = [each for each in near if data.sequence + (each.content == EQUALITY_DELETES) <= each.sequence]
        if any(each.is_vector for each in found):
            return [each for each in found if each.is_vector or each.content == EQUALITY_DELETES]
        return found


def file_blocks(
    files: Files, entry: Entry, schema: pa.Schema, constants: dict[str, pa.Scalar]
) -> list[Block]:
    readers: dict[str, Callable[..., list[Block]]] = {
        "parquet": partial(parquet_blocks, size=entry.file["file_size_in_bytes"]),
        "orc": orc_blocks,
    }
    if (file_format := entry.file["file_format"].lower()) not in readers:
        raise unsupported(f"{file_format} files, such as {files.local(entry.path)}", "read")
    return readers[file_format](files.store, files.local(entry.path), schema, constants)


def deleted_positions(files: Files, delete: Entry, data: Entry) -> BitMap:
    if delete.is_vector:
        offset, size, rows = (
            delete.file[key] for key in ("content_offset", "content_size_in_bytes", "record_count")
        )
        return read_framed_bitmap(files.store, files.local(delete.path), offset, size, rows)
    rows = delete_rows(files, delete, SchemaKey(POSITION_SCHEMA))
    return as_bitmap(
        rows.filter(pl.col("file_path") == data.path, pl.col("pos") < data.file["record_count"])["pos"]
    )


def equal_positions(blocks: Sequence[Block], keys: pl.DataFrame, compared: list[pl.Expr]) -> BitMap:
    positions, keys = BitMap(), keys.select(compared)
    for block in blocks:
        rows = pl.DataFrame(block.read()).select(compared).with_row_index("position", block.offset)
        positions |= as_bitmap(rows.join(keys, on=keys.columns, how="semi", nulls_equal=True)["position"])
    return positions


@lru_cache(maxsize=16)
def delete_rows(files: Files, delete: Entry, key: SchemaKey) -> pl.DataFrame:
    """Cached, since one delete file can apply to many data files."""
    schema = key.schema
    blocks = file_blocks(files, delete, schema, {})
    return pl.concat([pl.DataFrame(schema.empty_table()), *(pl.DataFrame(block.read()) for block in blocks)])
