"""Iceberg's JSON schema, to and from annotated Arrow."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.iceberg.metadata.values import parse_json_value
from dagster_lake.model.reshape import with_default
from dagster_lake.model.schema import (
    FIELD_ID,
    FORMER_NAMES,
    MATCH_BY_ID,
    NATIVE,
    annotated,
    annotation,
    opaque_field,
)
from dagster_lake.model.types import children, is_list, no_such_type, parse_primitive, widens, with_children

Json = dict[str, Any]

_PRIMITIVES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "timestamp_ns": pa.timestamp("ns"),
    "timestamptz_ns": pa.timestamp("ns", "UTC"),
    "string": pa.string(),
    "binary": pa.binary(),
    "unknown": pa.null(),
}
_NAMES = {dtype: name for name, dtype in _PRIMITIVES.items()} | {pa.int8(): "int", pa.int16(): "int"}
_FIXED = re.compile(r"fixed\[\s*(\d+)\s*\]")
_CARRIED = ("doc", "initial-default", "write-default")


def parse_schema(schema: Json, name_mapping: list[Json] | None) -> pa.Schema:
    former = None if name_mapping is None else dict(_mapped_names(name_mapping))
    return pa.schema([_parse_field(field, former) for field in schema["fields"]])


def serialize_fields(fields: pa.Schema | pa.StructType, parent: str = "") -> list[Json]:
    return [
        {
            "id": field_id(field),
            "name": field.name,
            "required": not field.nullable,
            "type": serialize_type(field, f"{parent}{field.name}"),
            **{key: value for key, value in native(field).items() if key in _CARRIED},
        }
        for field in fields
    ]


def serialize_type(field: pa.Field, column: str) -> str | Json:
    dtype = field.type
    if types.is_struct(dtype):
        return {"type": "struct", "fields": serialize_fields(dtype, f"{column}.")}
    if inner := children(dtype):
        spelled: Json = {"type": "list" if is_list(dtype) else "map"}
        for role, child in zip(["element"] if is_list(dtype) else ["key", "value"], inner, strict=True):
            spelled |= {f"{role}-id": field_id(child), role: serialize_type(child, column)}
            if role != "key":
                spelled[f"{role}-required"] = not child.nullable
        return spelled
    if types.is_decimal128(dtype) and dtype.scale >= 0:
        return f"decimal({dtype.precision}, {dtype.scale})"
    if dtype not in _NAMES:
        raise no_such_type(column, dtype, "Iceberg")
    return native(field).get("type") or _NAMES[dtype]


def field_id(field: pa.Field) -> int:
    return int(annotation(field, FIELD_ID) or 0)


def identified(field: pa.Field, number: int) -> pa.Field:
    return annotated(field, {FIELD_ID: str(number), MATCH_BY_ID: "true"})


def with_new_ids(fields: list[pa.Field], ids: Iterator[int]) -> list[pa.Field]:
    """Number the fields that have no id, a level at a time, as catalogs do for a new table."""
    fields = [field if field_id(field) else identified(field, next(ids)) for field in fields]
    return [
        field.with_type(with_children(field.type, with_new_ids(children(field.type), ids)))
        for field in fields
    ]


def promotes(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether files that hold a column as `old` can be read as `new`."""
    is_number = types.is_integer(old) and types.is_integer(new)
    keeps_scale = types.is_decimal(old) and types.is_decimal(new) and old.scale == new.scale
    is_alike = is_number or keeps_scale or types.is_floating(old) or types.is_null(old)
    return old == new or (is_alike and widens(old, new))


def native(field: pa.Field) -> Json:
    return json.loads(annotation(field, NATIVE) or "{}")


def filed_type(field: pa.Field) -> pa.DataType:
    """Polars has no UUID or fixed-size type, so those are plain bytes until they reach a file."""
    declared = native(field).get("type", "")
    if fixed := _FIXED.fullmatch(declared):
        return pa.binary(int(fixed[1]))
    return pa.uuid() if declared == "uuid" else field.type


def _parse_field(field: Json, former: dict[int, list[str]] | None) -> pa.Field:
    dtype, carried = field["type"], {key: field[key] for key in _CARRIED if field.get(key) is not None}
    if isinstance(dtype, str) and (dtype == "uuid" or _FIXED.fullmatch(dtype)):
        dtype, carried["type"] = "binary", dtype
    name, nullable = field["name"], not field.get("required")
    parsed = opaque_field(name, dtype, nullable=nullable) or pa.field(
        name, _parse_type(dtype, former), nullable
    )
    parsed = identified(parsed, field["id"])
    if carried:
        parsed = annotated(parsed, {NATIVE: json.dumps(carried)})
    if former is not None:
        parsed = annotated(parsed, {FORMER_NAMES: json.dumps(former.get(field["id"], []))})
    if "initial-default" in carried:
        parsed = with_default(parsed, parse_json_value(carried["initial-default"], parsed))
    return parsed


def _parse_type(dtype: str | Json, former: dict[int, list[str]] | None) -> pa.DataType:
    if isinstance(dtype, str):
        return parse_primitive(dtype, _PRIMITIVES)
    if dtype["type"] == "struct":
        return pa.struct([_parse_field(field, former) for field in dtype["fields"]])

    def part(role: str) -> pa.Field:
        required = dtype.get(f"{role}-required", role == "key")
        return _parse_field(
            {"id": dtype[f"{role}-id"], "name": role, "type": dtype[role], "required": required}, former
        )

    return pa.list_(part("element")) if dtype["type"] == "list" else pa.map_(part("key"), part("value"))


def _mapped_names(mapping: list[Json]) -> Iterator[tuple[int, list[str]]]:
    for each in mapping:
        if "field-id" in each:
            yield each["field-id"], each["names"]
        yield from _mapped_names(each.get("fields") or [])
