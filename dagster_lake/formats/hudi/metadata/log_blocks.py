"""The blocks of a log file, as bytes.

Header and record lengths take four bytes, and deleted keys are Avro. That is what Hudi's writers do, whereas
its specification gives eight bytes and Kryo.
"""

import io
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import fastavro
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from dagster_lake.formats.hudi.metadata.config import damaged
from dagster_lake.model.errors import unsupported
from dagster_lake.storage.avro.files import without_logical_types
from dagster_lake.storage.limits import check_avro_schema

_MAGIC = b"#HUDI#"
_CONTENT_VERSION = 3


class BlockType(IntEnum):
    COMMAND, DELETE, CORRUPT, AVRO, HFILE, PARQUET, CDC = range(7)


class Header(IntEnum):
    INSTANT, TARGET_INSTANT, SCHEMA, COMMAND, COMPACTED_INSTANTS, POSITIONS, IDENTIFIER, IS_PARTIAL = range(8)


@dataclass(frozen=True)
class LogBlock:
    path: str
    type: int
    header: Mapping[int, str]
    content: bytes


def split_blocks(content: bytes, path: str) -> Iterator[LogBlock]:
    """An append that failed midway leaves a corrupt block, which reaches up to the next good one."""
    start = 0
    while 0 <= start < len(content):
        try:
            block, start = _block_at(content, start, path)
        except (ValueError, struct.error):
            block, start = LogBlock(path, BlockType.CORRUPT, {}, b""), content.find(_MAGIC, start + 1)
        yield block


def join_block(block_type: BlockType, header: Mapping[Header, str], content: bytes) -> bytes:
    texts = {key: value.encode() for key, value in header.items()}
    entries = b"".join(struct.pack(">ii", key, len(text)) + text for key, text in texts.items())
    body = (
        struct.pack(">iii", 1, block_type, len(texts))
        + entries
        + struct.pack(">q", len(content))
        + content
        + bytes(4)
    )
    return _MAGIC + struct.pack(">q", len(body) + 8) + body + struct.pack(">q", len(_MAGIC) + 8 + len(body))


def avro_count(block: LogBlock) -> int:
    if (count := int.from_bytes(block.content[4:8])) * 4 > len(block.content):
        raise damaged(block.path, "a block has fewer records than it promises")
    return count


def avro_records(block: LogBlock) -> list[Any]:
    try:
        check_avro_schema(written := json.loads(block.header[Header.SCHEMA]))
        schema = fastavro.parse_schema(without_logical_types(written, keep=["decimal"]))
        content = io.BytesIO(block.content)
        content.seek(8)
        # Each record follows its length, which the decoder does not need.
        return [
            fastavro.schemaless_reader(content, schema) for _ in range(avro_count(block)) if content.read(4)
        ]
    except Exception as error:  # A parser of damaged bytes fails in any number of ways.
        raise damaged(block.path, error) from error


def deleted_keys(block: LogBlock) -> tuple[list[str], list[Sequence[Any]]]:
    """Each key, and its ordering values. A delete with none wins over any row."""
    if int.from_bytes(block.content[:4]) < _CONTENT_VERSION:
        raise unsupported("delete blocks from before Hudi 0.14", "read")
    try:
        found: Any = fastavro.schemaless_reader(
            io.BytesIO(block.content[8:]), _DELETES, return_record_name=True
        )
        return [each["key"] for each in found], [_ordering(each["ordering"]) for each in found]
    except Exception as error:
        raise damaged(block.path, error) from error


def delete_content(keys: pl.Series, partition: str) -> bytes:
    """An Avro array of (key, partition, the integer 0), built column by column."""
    lengths = keys.str.len_bytes()
    prefixes = lengths.replace_strict(
        {n: b"\x02" + _varint(n) for n in lengths.unique()}, return_dtype=pl.Binary
    )
    suffix = b"\x02" + _varint(len(partition.encode())) + partition.encode() + b"\x04\x00"
    parts = [prefixes.to_arrow(), keys.cast(pl.Binary).to_arrow()]
    records = pc.binary_join_element_wise(
        *parts, *(pa.scalar(each, pa.large_binary()) for each in (suffix, b""))
    )
    whole = pc.binary_join(
        pa.LargeListArray.from_arrays([0, len(keys)], records), pa.scalar(b"", pa.large_binary())
    )
    array = _varint(len(keys)) + whole[0].as_py() + b"\x00"
    return struct.pack(">ii", _CONTENT_VERSION, len(array)) + array


def _block_at(content: bytes, start: int, path: str) -> tuple[LogBlock, int]:
    magic, length, _, block_type, entries = struct.unpack_from(">6sqiii", content, start)
    end = start + len(_MAGIC) + 8 + length
    if magic != _MAGIC or length < 0 or content[end - 8 : end] != struct.pack(">q", length + len(_MAGIC)):
        raise ValueError
    at, header = start + 26, {}
    for _ in range(entries):
        key, size = struct.unpack_from(">ii", content, at)
        if not 0 <= size <= end - at:
            raise ValueError
        header[key], at = content[at + 8 : at + 8 + size].decode(), at + 8 + size
    [size] = struct.unpack_from(">q", content, at)
    return LogBlock(path, block_type, header, content[at + 8 : at + 8 + size]), end


def _varint(number: int) -> bytes:
    content = io.BytesIO()
    fastavro.schemaless_writer(content, "long", number)
    return content.getvalue()


def _ordering(wrapped: tuple[str, Any] | None) -> Sequence[Any]:
    if wrapped is None or wrapped == ("Int", {"value": 0}):
        return ()
    name, value = wrapped[0], wrapped[1]["value"]
    return [each and each[1]["value"] for each in value or ()] if name == "Array" else [value]


def _wrapper(name: str, avro_type: Any) -> Any:
    return {"type": "record", "name": name, "fields": [{"name": "value", "type": avro_type}]}


_WRAPPED = {
    **{"Boolean": "boolean", "Int": "int", "Long": "long", "Float": "float", "Double": "double"},
    **{"Bytes": "bytes", "String": "string", "Date": "int"},
    "Decimal": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 15},
    **{"Time": "long", "Timestamp": "long"},
}
_SEVERAL = ["null", {"type": "array", "items": ["null", *_WRAPPED, _wrapper("LocalDate", "int")]}]
_ORDERING = [
    "null",
    *(_wrapper(name, avro_type) for name, avro_type in _WRAPPED.items()),
    _wrapper("Array", _SEVERAL),
]
_DELETE_FIELDS = {"key": ["null", "string"], "partition": ["null", "string"], "ordering": _ORDERING}
_DELETES = fastavro.parse_schema(
    {
        "type": "array",
        "items": {
            "type": "record",
            "name": "Delete",
            "fields": [{"name": name, "type": avro_type} for name, avro_type in _DELETE_FIELDS.items()],
        },
    }
)
