"""Single values. A *raw* one is as Avro holds it: a count of days or microseconds, an unscaled decimal."""

import struct
import sys
import uuid
from collections.abc import Sequence
from datetime import time
from decimal import Decimal
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.model.reshape import absent_values, with_large_offsets
from dagster_lake.model.schema import FIELD_ID, annotation
from dagster_lake.model.types import is_list

Raw = Any


def to_raw(values: pl.Series) -> list[Raw]:
    physical = values.to_physical()
    return (physical // 1000 if values.dtype == pl.Time else physical).to_list()


def from_raw(values: Sequence[Raw], dtype: pa.DataType) -> pa.Array:
    if types.is_decimal(dtype):
        whole = pa.array(
            [None if value is None else Decimal(value) for value in values], pa.decimal128(38, 0)
        )
        return whole.view(dtype)
    if types.is_temporal(dtype):
        return pa.array(values, pa.int32() if dtype == pa.date32() else pa.int64()).view(dtype)
    return pa.array(values, with_large_offsets(dtype))


def decode_bound(data: bytes | None, dtype: pa.DataType) -> Raw:
    """The length tells which type a promoted column had when the bound was written."""
    if data is None or dtype == pa.binary():
        return data
    if dtype == pa.string():
        try:
            return data.decode()
        except UnicodeDecodeError:
            return None  # Some writers cut a bound within a character.
    if types.is_decimal(dtype):
        return int.from_bytes(data, "big", signed=True)
    if types.is_boolean(dtype):
        return any(data)
    if len(data) not in (4, 8):
        return None
    if types.is_floating(dtype):
        [number] = struct.unpack("<f" if len(data) == 4 else "<d", data)
        return number if number == number else None
    whole = int.from_bytes(data, "little", signed=True)
    return whole * ticks_a_day(dtype) if types.is_timestamp(dtype) and len(data) == 4 else whole


def encode_bound(value: Raw, dtype: pa.DataType, *, is_upper: bool) -> bytes:
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if types.is_decimal(dtype):
        return value.to_bytes((value + (value < 0)).bit_length() // 8 + 1, "big", signed=True)
    if types.is_floating(dtype):
        value = value or (0.0 if is_upper else -0.0)  # Iceberg sorts -0.0 below 0.0.
        return struct.pack("<f" if dtype == pa.float32() else "<d", value)
    return value.to_bytes(max(1, dtype.bit_width // 8), "little", signed=True)


def rounded_up(value: Raw, length: int) -> Raw:
    """A short value that is above all that start like this one. None if there is none."""
    if len(value) <= length:
        return value
    for end in reversed(range(length)):
        if isinstance(value, bytes):
            if value[end] < 0xFF:
                return value[:end] + bytes([value[end] + 1])
        elif (code := ord(value[end]) + 1) <= sys.maxunicode:
            return value[:end] + chr(0xE000 if code == 0xD800 else code)  # Past the surrogates.
    return None


def ticks_a_day(dtype: pa.DataType) -> int:
    return 1 if dtype == pa.date32() else 86_400 * (10**9 if dtype.unit == "ns" else 10**6)


def parse_json_value(value: Any, field: pa.Field) -> pa.Array:
    """A default, as an array of one value."""
    dtype = field.type
    if value is None:
        return pa.nulls(1, with_large_offsets(dtype))
    if types.is_struct(dtype):
        members = [
            parse_json_value(value[key], inner)
            if (key := annotation(inner, FIELD_ID)) in value
            else absent_values(inner, 1)
            for inner in dtype
        ]
        return pa.StructArray.from_arrays(members, names=dtype.names)

    def several(values: list[Any], inner: pa.Field) -> pa.Array:
        return pa.concat_arrays(
            [pa.nulls(0, with_large_offsets(inner.type)), *(parse_json_value(each, inner) for each in values)]
        )

    if is_list(dtype):
        return pa.LargeListArray.from_arrays([0, len(value)], several(value, dtype.value_field))
    if types.is_map(dtype):
        keys, items = several(value["keys"], dtype.key_field), several(value["values"], dtype.item_field)
        return pa.MapArray.from_arrays([0, len(keys)], keys, items)
    if dtype == pa.binary():
        value = uuid.UUID(value).bytes if "-" in value else bytes.fromhex(value)
    elif types.is_time(dtype):
        value = time.fromisoformat(value)
    elif types.is_temporal(dtype) or types.is_decimal(dtype):
        return pa.array([str(value)]).cast(dtype)
    return pa.array([value], with_large_offsets(dtype))
