"""A column as a cache entry: its values, whether each is null, and for text its bytes.

Values of a fixed width are stored as the narrowest integers that hold their bits. Those of text are offsets.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types

from dagster_lake.storage.cache.entry import CheckedArray, Integers

_NONE = np.zeros(0, np.int8)


def can_be_encoded(dtype: pa.DataType) -> bool:
    is_plain = types.is_primitive(dtype) or types.is_decimal128(dtype) or types.is_fixed_size_binary(dtype)
    return _is_text(dtype) or (
        is_plain and not types.is_null(dtype) and dtype.bit_width in (1, 8, 16, 32, 64, 128)
    )


def column_arrays(column: pa.ChunkedArray) -> list[Integers]:
    """The first has a value for each row."""
    values = pa.concat_arrays((column.cast(pa.int8()) if column.type == pa.bool_() else column).chunks)
    nulls = values.is_null().to_numpy(zero_copy_only=False).view(np.int8) if values.null_count else _NONE
    buffers, rows = values.buffers(), len(values)
    if _is_text(values.type):
        offsets = _narrowed(np.frombuffer(buffers[1], np.int64, rows + 1))
        return [offsets[1:], nulls, np.frombuffer(buffers[2], np.int8, int(offsets[-1]))]
    if values.type.bit_width < 128:
        return [_narrowed(np.frombuffer(buffers[1], f"i{values.type.bit_width // 8}", rows)), nulls]
    low, high = np.frombuffer(buffers[1], np.int64, 2 * rows).reshape(-1, 2).T
    return [_narrowed(low), nulls, _NONE if (high == low >> 63).all() else high]


def values_at(arrays: Sequence[CheckedArray], dtype: pa.DataType, positions: Integers) -> pa.Array:
    values, count = arrays[0].take(positions), len(positions)
    validity = np.packbits(arrays[1].take(positions) == 0, bitorder="little") if len(arrays[1]) else None
    if dtype == pa.bool_():
        parts = [np.packbits(values != 0, bitorder="little")]
    elif _is_text(dtype):
        ends = values.astype(np.int64)
        starts = np.where(positions > 0, arrays[0].take(np.maximum(positions, 1) - 1), 0).astype(np.int64)
        parts = [np.append(0, (ends - starts).cumsum()), _bytes(arrays[2], starts, ends)]
    elif dtype.bit_width < 128:
        parts = [values.astype(f"i{dtype.bit_width // 8}", copy=False)]
    else:
        low = values.astype(np.int64, copy=False)
        parts = [np.stack([low, arrays[2].take(positions) if len(arrays[2]) else low >> 63], axis=1)]
    buffers = [None if each is None else pa.py_buffer(each) for each in (validity, *parts)]
    return pa.Array.from_buffers(dtype, count, buffers)


def _narrowed(values: Integers) -> Integers:
    most = max(int(values.max(initial=0)), -1 - int(values.min(initial=0)))
    return values.astype(np.min_scalar_type(-1 - most), copy=False)


def _bytes(content: CheckedArray, starts: Integers, ends: Integers) -> Integers:
    content.check_ranges(starts, ends)
    # As a list whose every other value is a gap, since Arrow copies runs of bytes far faster than NumPy can.
    edges = np.stack([starts, ends], axis=1).ravel()
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(content.unchecked)]
    runs = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    return np.frombuffer(runs.take(np.arange(0, len(edges), 2)).buffers()[2], np.int8)


def _is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.large_string(), pa.large_binary())
