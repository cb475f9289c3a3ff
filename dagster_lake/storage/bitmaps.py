"""Sets of row positions, in the serialized form that Delta and Iceberg share."""

import struct
import zlib
from array import array

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.errors import DamagedTableError
from dagster_lake.storage.store import Store

FRAME_BYTES = 8
"""A length before the bitmap and a checksum after it."""

_MAGIC = 1681511377
_WINDOW_BYTES = 2**20


def as_bitmap(positions: pl.Series) -> BitMap:
    values = array("I")
    values.frombytes(positions.cast(pl.UInt32).to_numpy().tobytes())
    return BitMap(values)


def as_numbers(positions: BitMap) -> npt.NDArray[np.uint32]:
    return np.frombuffer(positions.to_array(), np.uint32)


def all_but(positions: npt.NDArray[np.int64], rows: int) -> pl.Series:
    """A mask that is made as bits, since a byte for each row takes longer to allocate than to use."""
    bits = np.full(-(-rows // 8), 0xFF, np.uint8)
    np.bitwise_and.at(bits, positions >> 3, ~(1 << (positions & 7)).astype(np.uint8))
    return pl.Series(pa.Array.from_buffers(pa.bool_(), rows, [None, pa.py_buffer(bits)]))


def framed_bitmap(positions: BitMap) -> bytes:
    positions.run_optimize()
    return _frame(struct.pack("<iQI", _MAGIC, 1, 0) + positions.serialize())


def read_framed_bitmap(store: Store, path: str, offset: int, size: int, count: int) -> BitMap:
    # A file has the vectors of many data files, which one request then serves.
    window = 1 if store.is_local else _WINDOW_BYTES
    start, end = offset - offset % window, offset + size + -(offset + size) % window
    framed = store.read_immutable(path, start, end)[offset - start :][:size]
    if len(framed) != size or framed != _frame(framed[4:-4]):
        raise damaged_bitmap(path, "its size or checksum is wrong")
    return parse_bitmap(framed[4:-4], count, path)


def parse_bitmap(data: bytes, count: int, place: str) -> BitMap:
    try:
        # Delta's first release of the feature wrote big-endian, with a length before each bitmap.
        if struct.unpack_from(">i", data)[0] == _MAGIC - 1:
            buckets, high, start = struct.unpack_from(">I", data, 4)[0], 0, 12
        elif struct.unpack_from("<i", data)[0] == _MAGIC:
            buckets, high, start = (
                struct.unpack_from("<Q", data, 4)[0],
                int.from_bytes(data[12:16], "little"),
                16,
            )
        else:
            raise ValueError("its magic number is unknown")
        if buckets > 1 or high:
            raise ValueError("it has positions beyond four billion")
        positions = BitMap.deserialize(data[start:]) if buckets else BitMap()
    except (ValueError, IndexError, struct.error) as error:
        raise damaged_bitmap(place, error) from error
    if len(positions) != count:
        raise damaged_bitmap(place, f"it has {len(positions)} rows, not {count}")
    return positions


def damaged_bitmap(place: str, cause: object) -> DamagedTableError:
    return DamagedTableError(f"the deletion vector {place} is damaged ({cause}). Restore it from a backup.")


def _frame(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))
