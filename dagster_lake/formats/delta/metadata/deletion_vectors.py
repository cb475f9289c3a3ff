"""Deletion vectors: the positions of a data file's dead rows, inline or in a file."""

import base64
import uuid
from collections.abc import Sequence
from urllib.parse import unquote

from pyroaring import BitMap

from dagster_lake.formats.delta.metadata.actions import Action
from dagster_lake.model.errors import DamagedTableError
from dagster_lake.storage.bitmaps import (
    FRAME_BYTES,
    damaged_bitmap,
    framed_bitmap,
    parse_bitmap,
    read_framed_bitmap,
)
from dagster_lake.storage.store import Store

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
    size, count = vector["sizeInBytes"], vector["cardinality"]
    if (path := vector_path(vector)) is not None:
        return read_framed_bitmap(store, path, vector.get("offset") or 0, size + FRAME_BYTES, count)
    place = f"in the log for {data_file}"
    try:
        return parse_bitmap(_decode(vector["pathOrInlineDv"])[:size], count, place)
    except ValueError as error:
        raise damaged_bitmap(place, error) from error


def write_vectors(store: Store, masks: Sequence[BitMap]) -> list[Action]:
    """Put all masks in one file, and return a descriptor for each."""
    name = base64.b85encode(uuid.uuid4().bytes).decode().translate(str.maketrans(_BASE85, _Z85))
    content, vectors = bytearray(_FILE_VERSION), []
    for mask in masks:
        framed = framed_bitmap(mask)
        vectors.append(
            {
                "storageType": "u",
                "pathOrInlineDv": name,
                "offset": len(content),
                "sizeInBytes": len(framed) - FRAME_BYTES,
                "cardinality": len(mask),
            }
        )
        content += framed
    if vectors and (path := vector_path(vectors[0])):
        store.put(path, bytes(content))
    return vectors


def _decode(text: str) -> bytes:
    # Rust's Z85 library marks a short last block with leading `#`s, which no full block can start with.
    if missing := len(text[-5:]) - len(text[-5:].lstrip("#")):
        padded = _decode(text[:-5] + text[-5:].lstrip("#").rjust(5, "0"))
        return padded[:-4] + padded[-4:][missing:]
    return base64.b85decode(text.translate(str.maketrans(_Z85, _BASE85)))
