"""Split an Avro file into its header and its blocks, within the limits. Raises ValueError and the like."""

import gc
import io
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import fastavro
import pyarrow as pa

from dagster_lake.storage.limits import MOST_UNPACKED_BYTES, check_avro_schema, unpacked

MAGIC = b"Obj\x01"

SYNC_BYTES = 16
HEADER = fastavro.parse_schema({"type": "map", "values": "bytes"})
_STREAMS = {"deflate": "deflate", "zstandard": "zstd", "bzip2": "bz2"}


@dataclass(frozen=True)
class AvroFile:
    header: dict[str, str]
    count: int
    records: bytes
    """One after another, unpacked."""

    def schema(self) -> Any:
        check_avro_schema(schema := json.loads(self.header["avro.schema"]))
        return schema

    def decoded(self, adapt: Callable[[Any], Any] = lambda schema: schema) -> list[Any]:
        parsed, content = fastavro.parse_schema(adapt(self.schema())), io.BytesIO(self.records)
        with uncollected():
            return [fastavro.schemaless_reader(content, parsed) for _ in range(self.count)]


def split_avro(content: bytes) -> AvroFile:
    file = io.BytesIO(content)
    if file.read(len(MAGIC)) != MAGIC:
        raise ValueError("it is not Avro")
    given: Any = fastavro.schemaless_reader(file, HEADER)
    header, sync = {key: value.decode() for key, value in given.items()}, file.read(SYNC_BYTES)
    count, records = 0, bytearray()
    while file.tell() < len(content):
        rows, size = (fastavro.schemaless_reader(file, "long") for _ in range(2))
        assert isinstance(rows, int)
        assert isinstance(size, int)
        records += _unpacked(file.read(size), header.get("avro.codec", "null"))
        if rows < 0 or file.read(SYNC_BYTES) != sync or len(records) > MOST_UNPACKED_BYTES:
            raise ValueError("a block is cut short, or too large")
        count += rows
    if count > len(records) or len(sync) < SYNC_BYTES:
        raise ValueError("it has fewer bytes than it promises")
    return AvroFile(header, count, bytes(records))


def without_logical_types(schema: Any, keep: Collection[str] = ()) -> Any:
    """Python's dates and times cannot hold every value. Defaults go too, since they are of the old types."""
    if isinstance(schema, list):
        return [without_logical_types(each, keep) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: without_logical_types(value, keep)
        for key, value in schema.items()
        if key != "default" and (key != "logicalType" or value in keep)
    }


@contextmanager
def uncollected() -> Iterator[None]:
    """Records form no cycles, and looking for some among millions of new objects doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _unpacked(block: bytes, codec: str) -> bytes:
    if codec in _STREAMS:
        return unpacked(block, _STREAMS[codec])
    if codec == "snappy":
        width = next(at for at, byte in enumerate(block[:5], start=1) if byte < 0x80)
        size = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(block[:width]))
        if size > 32 * len(block):  # More than Snappy can reach.
            raise ValueError("a block's size is wrong")
        return pa.decompress(block[:-4], size, "snappy", asbytes=True)
    if codec != "null":
        raise ValueError(f"the codec {codec!r} is unknown")
    return block
