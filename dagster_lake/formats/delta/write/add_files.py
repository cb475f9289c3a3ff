"""The column mapping under which Delta's readers find the columns of another format's files."""

from dataclasses import replace

import pyarrow as pa

from dagster_lake.formats.delta.metadata.table import MAPPING_MODE
from dagster_lake.model.schema import FIELD_ID, MATCH_BY_ID, STORED_NAME, annotation
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import children, with_children


def for_added_files(had: TableMetadata | None, foreign: TableMetadata) -> TableMetadata:
    fields = _mapped(list(foreign.schema), list(had.schema) if had else [])
    by_id = {MAPPING_MODE: "id"} if annotation(fields[0], MATCH_BY_ID) else {}
    return replace(foreign, schema=pa.schema(fields), properties={**foreign.properties, **by_id})


def _mapped(fields: list[pa.Field], known: list[pa.Field]) -> list[pa.Field]:
    """The physical name is the one in the files, since DuckDB goes by it even where the mode is `id`."""
    before, mapped = {field.name: field for field in known}, []
    for field in fields:
        old = before.get(field.name)
        marks = old.metadata if old else {STORED_NAME: field.name}
        if annotation(field, MATCH_BY_ID):
            marks = {STORED_NAME: field.name, FIELD_ID: annotation(field, FIELD_ID), MATCH_BY_ID: "true"}
        mapped.append(pa.field(field.name, _inside(field.type, old and old.type), metadata=marks))
    return mapped


def _inside(dtype: pa.DataType, old: pa.DataType | None) -> pa.DataType:
    """The parts of lists and maps have no mapping of their own."""
    known = children(old) if old is not None and old.id == dtype.id else []
    if pa.types.is_struct(dtype):
        return pa.struct(_mapped(children(dtype), known))
    parts = [
        pa.field(part.name, _inside(part.type, known[at].type if known else None))
        for at, part in enumerate(children(dtype))
    ]
    return with_children(dtype, parts)
