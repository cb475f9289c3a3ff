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

from dagster_lake.model.reshape import absent_values, roomy
from dagster_lake.model.schema import FIELD_ID, annotation
from dagster_lake.model.types import is_list

Raw = Any


def to_raw(values: pl.Series) -> list[Raw]:
    physical = values.to_physical()
    return (physical // 1000 if values.dtype == pl.Time else physical).to_list()


def from_raw(values: Sequence[Raw], kind: pa.DataType) -> pa.Array:
    if types.is_decimal(kind):
        whole = pa.array(
            [None if value is None else Decimal(value) for value in values], pa.decimal128(38, 0)
        )
        return whole.view(kind)
    if types.is_temporal(kind):
        return pa.array(values, pa.int32() if kind == pa.date32() else pa.int64()).view(kind)
    return pa.array(values, roomy(kind))


def decode_bound(data: bytes | None, kind: pa.DataType) -> Raw:
    """The length tells which type a promoted column had when the bound was written."""
    if data is None or kind == pa.binary():
        return data
    if kind == pa.string():
        try:
            return data.decode()
        except UnicodeDecodeError:
            return None  # Some writers cut a bound within a character.
    if types.is_decimal(kind):
        return int.from_bytes(data, "big", signed=True)
    if types.is_boolean(kind):
        return any(data)
    if len(data) not in (4, 8):
        return None
    if types.is_floating(kind):
        [number] = struct.unpack("<f" if len(data) == 4 else "<d", data)
        return number if number == number else None
    whole = int.from_bytes(data, "little", signed=True)
    return whole * ticks_a_day(kind) if types.is_timestamp(kind) and len(data) == 4 else whole


def encode_bound(value: Raw, kind: pa.DataType, *, is_upper: bool) -> bytes:
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if types.is_decimal(kind):
        return value.to_bytes((value + (value < 0)).bit_length() // 8 + 1, "big", signed=True)
    if types.is_floating(kind):
        value = value or (0.0 if is_upper else -0.0)  # Iceberg sorts -0.0 below 0.0.
        return struct.pack("<f" if kind == pa.float32() else "<d", value)
    return value.to_bytes(max(1, kind.bit_width // 8), "little", signed=True)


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


def ticks_a_day(kind: pa.DataType) -> int:
    return 1 if kind == pa.date32() else 86_400 * (10**9 if kind.unit == "ns" else 10**6)


def parse_json_value(value: Any, field: pa.Field) -> pa.Array:
    """A default, as an array of one value."""
    kind = field.type
    if value is None:
        return pa.nulls(1, roomy(kind))
    if types.is_struct(kind):
        members = [
            parse_json_value(value[key], inner)
            if (key := annotation(inner, FIELD_ID)) in value
            else absent_values(inner, 1)
            for inner in kind
        ]
        return pa.StructArray.from_arrays(members, names=kind.names)

    def several(values: list[Any], inner: pa.Field) -> pa.Array:
        return pa.concat_arrays(
            [pa.nulls(0, roomy(inner.type)), *(parse_json_value(each, inner) for each in values)]
        )

    if is_list(kind):
        return pa.LargeListArray.from_arrays([0, len(value)], several(value, kind.value_field))
    if types.is_map(kind):
        keys, items = several(value["keys"], kind.key_field), several(value["values"], kind.item_field)
        return pa.MapArray.from_arrays([0, len(keys)], keys, items)
    if kind == pa.binary():
        value = uuid.UUID(value).bytes if "-" in value else bytes.fromhex(value)
    elif types.is_time(kind):
        value = time.fromisoformat(value)
    elif types.is_temporal(kind) or types.is_decimal(kind):
        return pa.array([str(value)]).cast(kind)
    return pa.array([value], roomy(kind))
