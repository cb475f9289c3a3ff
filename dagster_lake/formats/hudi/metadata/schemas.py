"""A table's schema between Avro and Arrow."""

import json
import math
import re
from typing import Any

import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.hudi.metadata.config import damaged
from dagster_lake.model.errors import SchemaError, unsupported
from dagster_lake.model.schema import NATIVE, SPELLS_INTEGERS, annotated, annotation
from dagster_lake.model.types import no_such_type, shape
from dagster_lake.storage.limits import check_depth

COMMIT_TIME, SEQUENCE_NUMBER = "_hoodie_commit_time", "_hoodie_commit_seqno"
RECORD_KEY, PARTITION_PATH, FILE_NAME = "_hoodie_record_key", "_hoodie_partition_path", "_hoodie_file_name"
META_FIELDS = [
    pa.field(name, pa.string())
    for name in (COMMIT_TIME, SEQUENCE_NUMBER, RECORD_KEY, PARTITION_PATH, FILE_NAME)
]
IS_DELETED, OPERATION = "_hoodie_is_deleted", "_hoodie_operation"

_HIDDEN = {OPERATION, *(field.name for field in META_FIELDS)}
_PRIMITIVES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "bytes": pa.binary(),
    "null": pa.null(),
}
_LOGICAL = {
    ("int", "date"): pa.date32(),
    ("long", "timestamp-micros"): pa.timestamp("us", "UTC"),
    ("long", "local-timestamp-micros"): pa.timestamp("us"),
    ("long", "timestamp-millis"): pa.timestamp("ms", "UTC"),
    ("long", "local-timestamp-millis"): pa.timestamp("ms"),
    ("long", "time-micros"): pa.time64("us"),
}
_TO_AVRO: dict[pa.DataType, Any] = {
    **{dtype: name for name, dtype in _PRIMITIVES.items()},
    **{dtype: {"type": base, "logicalType": name} for (base, name), dtype in _LOGICAL.items()},
    pa.int8(): "int",
    pa.int16(): "int",
}


def parse_schema(text: str, *, with_hidden: bool = False) -> pa.Schema:
    try:
        check_depth(parsed := json.loads(text))
        fields = _field("", parsed, {}).type
        return pa.schema([field for field in fields if with_hidden or field.name not in _HIDDEN])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged("its Avro schema", error) from error


def avro_schema(schema: pa.Schema, table_name: str) -> str:
    """Records are named as Spark names them."""
    name = re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", table_name)
    return json.dumps(_record(list(schema), f"{name}_record", f"hoodie.{name}", ""), separators=(",", ":"))


def with_meta_fields(schema: pa.Schema) -> pa.Schema:
    return pa.schema([*META_FIELDS, *schema])


def text_field(name: str, is_nullable: bool) -> pa.Field:
    """Hudi lets an integer column become a text column."""
    return pa.field(name, pa.string(), is_nullable, {SPELLS_INTEGERS: "yes"})


def _field(name: str, avro: Any, named: dict[str, pa.DataType]) -> pa.Field:
    choices = [each for each in avro if each != "null"] if isinstance(avro, list) else [avro]
    if len(choices) > 1:
        raise unsupported(f"a union of several types in {name!r}", "read")
    dtype = _type(name, choices[0], named) if choices else pa.null()
    is_nullable = types.is_null(dtype) or (isinstance(avro, list) and "null" in avro)
    return text_field(name, is_nullable) if dtype == pa.string() else pa.field(name, dtype, is_nullable)


def _type(name: str, avro: Any, named: dict[str, pa.DataType]) -> pa.DataType:
    if isinstance(avro, str):
        if (known := _PRIMITIVES.get(avro, named.get(avro.rpartition(".")[2]))) is None:
            raise unsupported(f"the type {avro!r} in {name!r}", "read")
        return known
    base, logical = avro["type"], avro.get("logicalType")
    if logical == "decimal" and avro["precision"] <= 38:
        dtype = pa.decimal128(avro["precision"], avro.get("scale", 0))
    elif (base, logical) in _LOGICAL if isinstance(base, str) else False:
        dtype = _LOGICAL[base, logical]
    elif logical not in (None, "uuid"):
        raise unsupported(f"the type {logical!r} in {name!r}", "read")
    elif base == "record":
        dtype = pa.struct([_member(each, named) for each in avro["fields"]])
    elif base == "array":
        dtype = pa.list_(_field("element", avro["items"], named))
    elif base == "map":
        dtype = pa.map_(pa.string(), _field("value", avro["values"], named))
    else:
        dtype = _type(name, {"enum": "string", "fixed": "bytes"}.get(str(base), base), named)
    if "name" in avro:
        named[avro["name"].rpartition(".")[2]] = dtype
    return dtype


def _member(avro: dict[str, Any], named: dict[str, pa.DataType]) -> pa.Field:
    field = _field(avro["name"], avro["type"], named)
    return annotated(field, {NATIVE: avro["doc"]}) if avro.get("doc") else field


def _record(fields: list[pa.Field], name: str, namespace: str, path: str) -> dict[str, Any]:
    members = []
    for field in fields:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", field.name):
            raise SchemaError(
                f"Hudi cannot have the column {path + field.name!r}: a name is the letters A to Z, digits "
                "and underscores, with no digit first. Rename it."
            )
        member = {
            "name": field.name,
            "type": _avro(field, field.name, f"{namespace}.{name}", path + field.name),
        }
        member |= {"default": None} if field.nullable else {}
        members.append(member | ({"doc": doc} if (doc := annotation(field, NATIVE)) else {}))
    return {"type": "record", "name": name, "namespace": namespace, "fields": members}


def _avro(field: pa.Field, name: str, namespace: str, path: str) -> Any:
    dtype = field.type
    avro: Any = None
    if types.is_struct(dtype):
        avro = _record(list(dtype), name, namespace, f"{path}.")
    elif shape(dtype) == "list":
        avro = {"type": "array", "items": _avro(dtype.value_field, name, namespace, path)}
    elif types.is_map(dtype) and dtype.key_type == pa.string():
        avro = {"type": "map", "values": _avro(dtype.item_field, name, namespace, path)}
    elif types.is_decimal(dtype):
        size = math.ceil((dtype.precision * math.log2(10) + 1) / 8)
        avro = {"type": "fixed", "name": "fixed", "namespace": f"{namespace}.{name}", "size": size}
        avro |= {"logicalType": "decimal", "precision": dtype.precision, "scale": dtype.scale}
    elif not types.is_time(dtype):  # Spark cannot read one.
        avro = _TO_AVRO.get(dtype)
    if avro is None:
        raise no_such_type(path, dtype, "Hudi")
    return ["null", avro] if field.nullable and avro != "null" else avro
