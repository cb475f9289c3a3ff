"""The field ids and name mapping under which Iceberg's readers find the columns of another format's files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import pyarrow as pa

from dagster_lake.formats.iceberg.metadata.schemas import (
    Json,
    field_id,
    identified,
    parse_schema,
    serialize_fields,
    with_new_ids,
)
from dagster_lake.formats.iceberg.metadata.table import NAME_MAPPING, IcebergMetadata
from dagster_lake.model.errors import UnsupportedError
from dagster_lake.model.schema import FORMER_NAMES, annotation, stored_name, walk
from dagster_lake.model.table_metadata import MIRROR_OF, TableMetadata
from dagster_lake.model.types import children, shape, type_name, with_children

_LAST_ID = 2**31 - 201
"""Those above it are reserved."""


def for_added_files(
    base: IcebergMetadata | None, foreign: TableMetadata, hidden: Sequence[str], *, keeps_files: bool
) -> TableMetadata:
    if field_id(foreign.schema[0]):
        for path, field in walk(foreign.schema):
            if shape(field.type) in ("list", "map"):
                raise UnsupportedError(
                    f"its source has column mapping, which gives the inside of {'.'.join(path)!r} no field "
                    "id, so Iceberg's readers would not find it. Copy the rows instead."
                )
    known = list(base.schema(base.json["current-schema-id"])) if base else []
    fields = _with_known_ids(list(foreign.schema), known, keeps_files)
    highest = max(base.json["last-column-id"] if base else 0, *(field_id(each) for _, each in walk(fields)))
    fields = with_new_ids(fields, count(highest + 1))
    mapping = list(_mapping(fields))
    # PyIceberg refuses a file with a column that the mapping lacks, so those get ids that no schema has.
    before = json.loads(foreign.properties.get(NAME_MAPPING, "[]"))
    unused = {*(each["names"][0] for each in before), *hidden} - set(map(stored_name, fields))
    mapping += [{"field-id": _LAST_ID - at, "names": [name]} for at, name in enumerate(sorted(unused))]
    properties = {**foreign.properties, NAME_MAPPING: json.dumps(mapping)}
    if MIRROR_OF in properties:
        properties["gc.enabled"] = "false"  # Or Spark's expiry would delete the source's files.
    schema = parse_schema({"fields": serialize_fields(pa.schema(fields))}, mapping)
    return replace(foreign, schema=schema, properties=properties)


def _with_known_ids(fields: list[pa.Field], known: list[pa.Field], keeps_files: bool) -> list[pa.Field]:
    by_name = {name: each for each in known for name in json.loads(annotation(each, FORMER_NAMES) or "[]")}
    numbered = []
    for field in fields:
        old = by_name.get(stored_name(field))
        if old and not keeps_files and type_name(old.type) != type_name(field.type):
            old = None
        own, had = field_id(field), field_id(old) if old else 0
        if own and had not in (0, own):
            raise UnsupportedError(
                f"its source has since given {field.name!r} another field id. "
                "Delete the mirror, and the next run will make it anew."
            )
        inner = _with_known_ids(children(field.type), children(old.type) if old else [], keeps_files)
        field = field.with_type(with_children(field.type, inner))
        numbered.append(identified(field, own or had) if own or had else field)
    return numbered


def _mapping(fields: list[pa.Field]) -> Iterator[Json]:
    for field in fields:
        inner = list(_mapping(children(field.type)))
        yield {
            "field-id": field_id(field),
            "names": [stored_name(field)],
            **({"fields": inner} if inner else {}),
        }
