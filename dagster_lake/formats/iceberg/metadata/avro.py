"""Avro files of metadata, with raw values and with fields named by their ids."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import fastavro

from dagster_lake.formats.iceberg.metadata.entry_columns import EntryColumns
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.table import damaged
from dagster_lake.storage.avro.columns import avro_columns
from dagster_lake.storage.avro.files import split_avro, without_logical_types

_PARTITION = 102


def read_records(content: bytes, path: str, names: Mapping[int, str]) -> list[Any]:
    """`names` gives our name for each field id."""
    with _parsing(path):
        return split_avro(content).decoded(partial(_for_reading, names=names))


def read_entries(
    content: bytes, path: str, names: Mapping[int, str]
) -> tuple[list[Any], EntryColumns | None, dict[str, str]]:
    """The records, their metrics if those are kept apart, and the header. A partition field is `p<id>`."""
    with _parsing(path):
        file, adapt = split_avro(content), partial(_for_reading, names=names)
        if (entries := avro_columns(file, adapt)) is None:
            return file.decoded(adapt), None, file.header
        return (columns := EntryColumns(entries)).records(), columns, file.header


def read_header(content: bytes, path: str) -> dict[str, str]:
    with _parsing(path):
        return split_avro(content).header


@contextmanager
def _parsing(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A parser of damaged bytes fails in any number of ways.
        raise damaged(path, error) from error


def write_avro(schema: Json, records: Iterable[Json], header: Mapping[str, object]) -> bytes:
    content = io.BytesIO()
    fastavro.writer(
        content, schema, records, codec="deflate", metadata={k: str(v) for k, v in header.items()}
    )
    return content.getvalue()


def record(name: str, fields: Iterable[Json]) -> Json:
    return {"type": "record", "name": name, "fields": list(fields)}


def required(number: int, name: str, avro_type: Any) -> Json:
    return {"name": name, "type": avro_type, "field-id": number}


def optional(number: int, name: str, avro_type: Any) -> Json:
    return {"name": name, "type": ["null", avro_type], "default": None, "field-id": number}


def array(number: int, avro_type: Any) -> Json:
    return {"type": "array", "items": avro_type, "element-id": number}


def by_column(key_id: int, value_id: int, avro_type: str) -> Json:
    pair = record(
        f"k{key_id}_v{value_id}", [required(key_id, "key", "int"), required(value_id, "value", avro_type)]
    )
    return {"type": "array", "logicalType": "map", "items": pair}


def field_names(schema: Any) -> dict[int, str]:
    inner = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
    own = {schema["field-id"]: schema["name"]} if isinstance(schema, dict) and "field-id" in schema else {}
    return own | {number: name for each in inner for number, name in field_names(each).items()}


def _for_reading(schema: Any, names: Mapping[int, str]) -> Any:
    return _renamed(without_logical_types(schema), names)


def _renamed(schema: Any, names: Mapping[int, str], *, is_partition: bool = False) -> Any:
    if isinstance(schema, list):
        return [_renamed(each, names, is_partition=is_partition) for each in schema]
    if not isinstance(schema, dict):
        return schema
    renamed = dict(schema)
    if "items" in renamed:
        renamed["items"] = _renamed(renamed["items"], names)
    if "fields" in renamed:
        renamed["fields"] = [
            {
                "name": f"p{each.get('field-id', 1000 + at)}"
                if is_partition
                else names.get(each.get("field-id"), each["name"]),
                "type": _renamed(
                    each["type"], names, is_partition=each.get("field-id") == _PARTITION and not is_partition
                ),
            }
            for at, each in enumerate(renamed["fields"])
        ]
    return renamed
