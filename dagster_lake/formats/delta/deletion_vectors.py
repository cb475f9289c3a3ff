"""Deletion vectors: the positions of a data file's dead rows, inline or in a file."""

import base64
import struct
import uuid
import zlib
from collections.abc import Sequence
from urllib.parse import unquote

from pyroaring import BitMap

from dagster_lake.formats.delta.actions import Action
from dagster_lake.model.errors import DamagedTableError
from dagster_lake.storage.store import Store

_MAGIC = 1681511377
_FILE_VERSION = b"\x01"
_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
_BASE85 = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
_UUID_LENGTH = 20


def vector_path(vector: Action) -> str | None:
    """The file that holds the vector, or None if it is inline."""
    text = vector["pathOrInlineDv"]
    if vector["storageType"] == "i":
        return None
    if vector["storageType"] == "p":
        return unquote(text)
    try:
        name = f"deletion_vector_{uuid.UUID(bytes=_decode(text[-_UUID_LENGTH:]))}.bin"
    except ValueError as error:
        raise DamagedTableError(f"the log names a deletion vector {text!r}. Restore the log.") from error
    return f"{text[:-_UUID_LENGTH]}/{name}".removeprefix("/")


def read_vector(store: Store, vector: Action, data_file: str) -> BitMap:
    path, size = vector_path(vector), vector["sizeInBytes"]
    try:
        if path is None:
            data = _decode(vector["pathOrInlineDv"])[:size]
        else:
            start = vector.get("offset") or 0
            framed = store.read(path, start, start + size + 8)
            data = framed[4:-4]
            if framed != _frame(data) or len(data) != size:
                raise ValueError("its size or checksum is wrong")
        positions = _deserialize(data)
        if len(positions) != vector["cardinality"]:
            raise ValueError(f"it has {len(positions)} rows, not {vector['cardinality']}")
    except (ValueError, IndexError, struct.error) as error:
        raise DamagedTableError(
            f"the deletion vector {path or 'in the log'} for {data_file} is damaged ({error}). "
            "Restore it from a backup.",
            store.uri,
        ) from error
    return positions


def write_vectors(store: Store, masks: Sequence[BitMap]) -> list[Action]:
    """Put all masks in one file, and return a descriptor for each."""
    name = base64.b85encode(uuid.uuid4().bytes).decode().translate(str.maketrans(_BASE85, _Z85))
    content, vectors = bytearray(_FILE_VERSION), []
    for mask in masks:
        mask.run_optimize()
        data = struct.pack("<iQI", _MAGIC, 1, 0) + mask.serialize()
        vectors.append(
            {
                "storageType": "u",
                "pathOrInlineDv": name,
                "offset": len(content),
                "sizeInBytes": len(data),
                "cardinality": len(mask),
            }
        )
        content += _frame(data)
    if vectors and (path := vector_path(vectors[0])):
        store.put(path, bytes(content))
    return vectors


def _frame(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def _deserialize(data: bytes) -> BitMap:
    # The first release of the feature wrote big-endian, with a length before each bitmap.
    if struct.unpack_from(">i", data)[0] == _MAGIC - 1:
        buckets, high, start = struct.unpack_from(">I", data, 4)[0], 0, 12
    elif struct.unpack_from("<i", data)[0] == _MAGIC:
        buckets, high, start = struct.unpack_from("<Q", data, 4)[0], int.from_bytes(data[12:16], "little"), 16
    else:
        raise ValueError("its magic number is unknown")
    if buckets > 1 or high:
        raise ValueError("it has positions beyond four billion")
    return BitMap.deserialize(data[start:]) if buckets else BitMap()


def _decode(text: str) -> bytes:
    # Rust's Z85 library marks a short last block with leading `#`s, which no full block can start with.
    if missing := len(text[-5:]) - len(text[-5:].lstrip("#")):
        padded = _decode(text[:-5] + text[-5:].lstrip("#").rjust(5, "0"))
        return padded[:-4] + padded[-4:][missing:]
    return base64.b85decode(text.translate(str.maketrans(_Z85, _BASE85)))
