"""Write a slice's dead positions: a position delete file in version 2, a Puffin vector in version 3."""

import json
import struct
import uuid
from collections.abc import Sequence

import polars as pl
from pyroaring import BitMap

from dagster_lake.formats.iceberg.metadata.manifest_schemas import POSITION_DELETES
from dagster_lake.formats.iceberg.metadata.manifests import Entry, Files
from dagster_lake.formats.iceberg.metadata.schemas import Json, field_id
from dagster_lake.formats.iceberg.snapshot.deletes import POSITION_SCHEMA
from dagster_lake.formats.iceberg.write.places import Places
from dagster_lake.model.format import FileTuning
from dagster_lake.storage.bitmaps import as_numbers, framed_bitmap
from dagster_lake.storage.parquet_writer import ParquetFileWriter

_MAGIC = b"PFA1"
_ROW_POSITION = 2147483645


def write_position_deletes(files: Files, places: Places, data: Entry, dead: BitMap, compression: str) -> Json:
    path = places.data_path(unique := uuid.uuid4(), f"{unique}-deletes.parquet")
    positions = pl.Series(as_numbers(dead), dtype=pl.Int64)
    rows = pl.select(file_path=pl.lit(data.path), pos=positions)
    writer = ParquetFileWriter(
        files.store.create(path), POSITION_SCHEMA, FileTuning(compression, (), ()), rows
    )
    writer.write(rows)
    # Engines that predate `referenced_data_file` find the data file by these bounds.
    bounds = [{"key": field_id(POSITION_SCHEMA[0]), "value": data.path.encode()}]
    described = _described(files.recorded(path), "PARQUET", writer.finish({}).size, data, dead)
    return described | {"lower_bounds": bounds, "upper_bounds": bounds}


def write_vectors(files: Files, places: Places, masks: Sequence[tuple[Entry, BitMap]]) -> list[Json]:
    path = places.data_path(unique := uuid.uuid4(), f"{unique}-deletes.puffin")
    content, blobs = bytearray(_MAGIC), []
    for data, dead in masks:
        blob = framed_bitmap(dead)
        blobs.append(
            {
                "type": "deletion-vector-v1",
                "fields": [_ROW_POSITION],
                "snapshot-id": -1,
                "sequence-number": -1,
                "offset": len(content),
                "length": len(blob),
                "properties": {"referenced-data-file": data.path, "cardinality": str(len(dead))},
            }
        )
        content += blob
    footer = json.dumps({"blobs": blobs, "properties": {"created-by": "dagster-lake"}}).encode()
    content += _MAGIC + footer + struct.pack("<iI", len(footer), 0) + _MAGIC
    files.store.put(path, bytes(content))
    return [
        _described(files.recorded(path), "PUFFIN", len(content), data, dead)
        | {"content_offset": blob["offset"], "content_size_in_bytes": blob["length"]}
        for (data, dead), blob in zip(masks, blobs, strict=True)
    ]


def _described(path: str, file_format: str, size: int, data: Entry, dead: BitMap) -> Json:
    return {
        "content": POSITION_DELETES,
        "file_path": path,
        "file_format": file_format,
        "record_count": len(dead),
        "file_size_in_bytes": size,
        "referenced_data_file": data.path,
    }
