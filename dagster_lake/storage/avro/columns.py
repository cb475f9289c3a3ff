"""Decode an Avro file of many records as columns, several times faster than record by record."""

import io
import json
from collections.abc import Callable
from typing import Any

import fastavro
import polars as pl
from polars.exceptions import PanicException, PolarsError

from dagster_lake.storage.avro.files import HEADER, MAGIC, SYNC_BYTES, AvroFile

FEWEST_RECORDS = 200
"""For fewer, Polars' fixed costs outweigh what it saves."""
_PLAIN = ("boolean", "int", "long", "float", "double", "bytes", "string")


def avro_columns(file: AvroFile, adapt: Callable[[Any], Any]) -> pl.DataFrame | None:
    """None if `file.decoded` is the better reader, or has to say what is wrong with the file."""
    if file.count < FEWEST_RECORDS or not _is_simple(schema := adapt(file.schema())):
        return None
    content, sync = io.BytesIO(), bytes(SYNC_BYTES)
    content.write(MAGIC)
    fastavro.schemaless_writer(content, HEADER, {"avro.schema": json.dumps(schema).encode()})
    content.write(sync)
    for number in (file.count, len(file.records)):
        fastavro.schemaless_writer(content, "long", number)
    content.writelines([file.records, sync])
    content.seek(0)
    try:
        return pl.read_avro(content)
    except (PolarsError, PanicException, OSError):
        return None


def _is_simple(avro_type: Any) -> bool:
    """Polars misreads other unions than with a null first, and knows no maps and no types by name."""
    match avro_type:
        case ["null", {"type": "record"}] | {"logicalType": _}:
            return False
        case ["null", inner] | {"type": "array", "items": inner}:
            return _is_simple(inner)
        case {"type": "record", "fields": fields}:
            return all(_is_simple(each["type"]) for each in fields)
        case {"type": name}:
            return name in (*_PLAIN, "fixed")
    return avro_type in _PLAIN
