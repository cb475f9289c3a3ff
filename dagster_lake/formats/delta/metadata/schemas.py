"""Delta's JSON schema, to and from annotated Arrow."""

import json
from typing import Any

import pyarrow as pa
from pyarrow import types

from dagster_lake.model.schema import (
    FIELD_ID,
    MATCH_BY_ID,
    NATIVE,
    STORED_NAME,
    annotated,
    annotation,
    opaque_field,
    stored_name,
)
from dagster_lake.model.types import is_list, no_such_type, parse_primitive
from dagster_lake.storage.limits import check_depth

_ID = "delta.columnMapping.id"
_PHYSICAL_NAME = "delta.columnMapping.physicalName"

_PRIMITIVES = {
    "string": pa.string(),
    "long": pa.int64(),
    "integer": pa.int32(),
    "short": pa.int16(),
    "byte": pa.int8(),
    "float": pa.float32(),
    "double": pa.float64(),
    "boolean": pa.bool_(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp_ntz": pa.timestamp("us"),
    "void": pa.null(),
}
_NAMES = {dtype: name for name, dtype in _PRIMITIVES.items()}


def parse_schema(text: str, mapping: str) -> pa.Schema:
    check_depth(parsed := json.loads(text))
    return pa.schema([_parse_field(field, mapping) for field in parsed["fields"]])


def serialize_schema(schema: pa.Schema) -> str:
    return json.dumps(serialize_type(pa.struct(schema), ""), separators=(",", ":"))


def native(field: pa.Field) -> dict[str, Any]:
    """The field's Delta metadata, without its column mapping."""
    return json.loads(annotation(field, NATIVE) or "{}")


def parse_type(dtype: str | dict[str, Any], mapping: str = "none") -> pa.DataType:
    if isinstance(dtype, str):
        return parse_primitive(dtype, _PRIMITIVES)
    if dtype["type"] == "udt":
        return parse_type(dtype["sqlType"], mapping)
    if dtype["type"] == "array":
        return pa.list_(_typed("element", dtype["elementType"], dtype["containsNull"], mapping))
    if dtype["type"] == "map":
        value = _typed("value", dtype["valueType"], dtype["valueContainsNull"], mapping)
        return pa.map_(parse_type(dtype["keyType"], mapping), value)
    return pa.struct([_parse_field(field, mapping) for field in dtype["fields"]])


def _parse_field(field: dict[str, Any], mapping: str) -> pa.Field:
    metadata = dict(field.get("metadata") or {})
    annotations = {STORED_NAME: field["name"]}
    if mapping != "none":
        annotations = {STORED_NAME: metadata.pop(_PHYSICAL_NAME), FIELD_ID: str(metadata.pop(_ID))}
    if mapping == "id":
        annotations[MATCH_BY_ID] = "true"
    if metadata:
        annotations[NATIVE] = json.dumps(metadata)
    return annotated(_typed(field["name"], field["type"], field["nullable"], mapping), annotations)


def _typed(name: str, dtype: str | dict[str, Any], nullable: bool, mapping: str) -> pa.Field:
    return opaque_field(name, dtype, nullable=nullable) or pa.field(
        name, parse_type(dtype, mapping), nullable
    )


def serialize_type(dtype: pa.DataType, column: str) -> str | dict[str, Any]:
    if types.is_struct(dtype):
        return {"type": "struct", "fields": [_serialize_field(field, column) for field in dtype]}
    if is_list(dtype):
        element = serialize_type(dtype.value_type, column)
        return {"type": "array", "elementType": element, "containsNull": dtype.value_field.nullable}
    if types.is_map(dtype):
        return {
            "type": "map",
            "keyType": serialize_type(dtype.key_type, column),
            "valueType": serialize_type(dtype.item_type, column),
            "valueContainsNull": dtype.item_field.nullable,
        }
    if types.is_decimal128(dtype) and dtype.scale >= 0:
        return f"decimal({dtype.precision},{dtype.scale})"
    if dtype not in _NAMES:
        raise no_such_type(column, dtype, "Delta")
    return _NAMES[dtype]


def _serialize_field(field: pa.Field, parent: str) -> dict[str, Any]:
    metadata = native(field)
    if field_id := annotation(field, FIELD_ID):
        metadata |= {_ID: int(field_id), _PHYSICAL_NAME: stored_name(field)}
    dtype = serialize_type(field.type, f"{parent}.{field.name}" if parent else field.name)
    return {"name": field.name, "type": dtype, "nullable": field.nullable, "metadata": metadata}
