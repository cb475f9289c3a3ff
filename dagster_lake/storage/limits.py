"""Bounds on what metadata may ask of us, far above what real tables hold."""

import zlib
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

MOST_UNPACKED_BYTES = 2**30
MOST_RATIO = 500
"""Of unpacked to packed bytes, once the former pass `_ALWAYS_BYTES`."""
MOST_DEPTH = 100

_ALWAYS_BYTES, _PART_BYTES = 32 * 2**20, 2**20
_PRIMITIVES = {"boolean", "int", "long", "float", "double", "bytes", "string", "enum"}


def unpacked(content: bytes, codec: str) -> bytes:
    """Raises ValueError."""
    most = min(MOST_UNPACKED_BYTES, max(_ALWAYS_BYTES, len(content) * MOST_RATIO))
    try:
        if codec == "deflate":
            plain = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, most + 1)
        else:
            stream = pa.CompressedInputStream(pa.BufferReader(content), codec)
            parts = iter(partial(stream.read, _PART_BYTES), b"")
            plain = b"".join(islice(parts, most // _PART_BYTES + 1))
    except (zlib.error, OSError) as error:
        raise ValueError(str(error)) from error
    if len(plain) > most:
        raise ValueError(f"it unpacks to more than {most:,} bytes")
    return plain


def check_depth(parsed: Any) -> None:
    """Of a schema as JSON. Arrow and fastavro recurse in C, where too deep a one ends the process."""
    level = [parsed]
    for _ in range(4 * MOST_DEPTH):
        inner = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        if not (level := [value for values in inner for value in values]):
            return
    raise ValueError(f"its types are nested more than {MOST_DEPTH} deep")


def check_avro_schema(schema: Any) -> None:
    """With values of no width, or a record inside itself, a few bytes could be decoded for ever."""
    check_depth(schema)
    finished: dict[str, bool] = {}

    def has_width(avro_type: Any) -> bool:
        if isinstance(avro_type, list):
            return bool([has_width(each) for each in avro_type])
        if isinstance(avro_type, str):
            if (
                avro_type != "null"
                and avro_type not in _PRIMITIVES
                and avro_type.rpartition(".")[2] not in finished
            ):
                raise ValueError(f"the type {avro_type!r} is unknown, or holds itself")
            return finished.get(avro_type.rpartition(".")[2], avro_type != "null")
        if avro_type["type"] in ("array", "map"):
            if (
                not has_width(avro_type.get("items", avro_type.get("values")))
                and avro_type["type"] == "array"
            ):
                raise ValueError("an array's items take no bytes")
            return True
        if avro_type["type"] == "record":
            widths = [has_width(each["type"]) for each in avro_type["fields"]]
        else:
            widths = [avro_type["size"] > 0 if avro_type["type"] == "fixed" else has_width(avro_type["type"])]
        if "name" in avro_type:
            finished[avro_type["name"].rpartition(".")[2]] = any(widths)
        return any(widths)

    if not has_width(schema):
        raise ValueError("its records take no bytes")
