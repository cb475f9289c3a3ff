"""A table's schema is an Arrow schema whose fields carry, as metadata, how files store them."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import SchemaError
from dagster_lake.model.types import children, shape, with_children

FIELD_ID = b"PARQUET:field_id"
STORED_NAME = b"lake:stored_name"
"""The field's name in data files, where that differs from the name users see."""
MATCH_BY_ID = b"lake:match_by_id"
"""Present when data files are matched to the field by its id and not by its stored name."""
FORMER_NAMES = b"lake:former_names"
"""As a JSON list, the names under which a file without ids may hold the field."""
DEFAULT = b"lake:default"
"""The value of the field in a file that lacks it."""
SPELLS_INTEGERS = b"lake:spells_integers"
"""Present on a text field that older files may hold as integers."""
BLANK = b"lake:blank"
"""Present on a column of a pandas frame that has no value, so that its type is only pandas' guess."""
WHOLE = b"lake:whole"
"""Present on a float column of a pandas frame that may be of integers, which have no missing value there."""
OPAQUE = b"lake:opaque"
"""The field's own type, such as `variant`, if we give only its stored form, which has no bounds."""
NATIVE = b"lake:native"
"""What the format keeps about the field. Shared code only carries it along."""

CHANGE_TYPE, COMMIT_VERSION, COMMIT_TIMESTAMP = "_change_type", "_commit_version", "_commit_timestamp"
CHANGE_COLUMNS = (CHANGE_TYPE, COMMIT_VERSION, COMMIT_TIMESTAMP)
ROW_ID, ROW_VERSION = "_lake_row_id", "_lake_row_version"
"""In tables that track rows: a row's lasting id, and the version that last changed it."""

FieldPath = tuple[str, ...]


class SchemaKey:
    """For a cache. Unlike the schema itself, it is quick to hash and tells fields' annotations apart."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema.remove_metadata()
        self._content = self.schema.serialize().to_pybytes()

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SchemaKey) and self._content == other._content


def annotation(field: pa.Field, key: bytes) -> str | None:
    value = (field.metadata or {}).get(key)
    return None if value is None else value.decode()


def annotated(field: pa.Field, annotations: dict[bytes, str]) -> pa.Field:
    return field.with_metadata({**(field.metadata or {}), **annotations})


def opaque_field(name: str, declared: object, *, nullable: bool) -> pa.Field | None:
    """A variant as its two parts, or a geospatial value as well-known binary. None for any other type."""
    if not isinstance(declared, str) or not re.fullmatch(r"variant|(geometry|geography)(\(.*\))?", declared):
        return None
    parts = pa.struct({"metadata": pa.binary(), "value": pa.binary()})
    return pa.field(name, parts if declared == "variant" else pa.binary(), nullable, {OPAQUE: declared})


def stored_name(field: pa.Field) -> str:
    return annotation(field, STORED_NAME) or field.name


def identity(field: pa.Field) -> str:
    """What stays the same when a field is renamed, and differs when it is dropped and added again."""
    return f"id {annotation(field, FIELD_ID)}" if annotation(field, MATCH_BY_ID) else stored_name(field)


def map_fields(fields: Iterable[pa.Field], change: Callable[[pa.Field], pa.Field]) -> list[pa.Field]:
    """Apply `change` to the fields at every depth."""
    return [change(f.with_type(with_children(f.type, map_fields(children(f.type), change)))) for f in fields]


def walk(fields: Iterable[pa.Field], parent: FieldPath = ()) -> Iterator[tuple[FieldPath, pa.Field]]:
    for field in fields:
        yield (*parent, field.name), field
        yield from walk(children(field.type), (*parent, field.name))


def struct_leaves(
    fields: Iterable[pa.Field], parent: FieldPath = (), *, any_name: bool = False
) -> Iterator[tuple[FieldPath, pa.Field]]:
    """The fields that hold one value a row, which are those that can have statistics."""
    for field in fields:
        if is_pattern(field.name) and not any_name:
            continue
        if types.is_struct(field.type):
            yield from struct_leaves(field.type, (*parent, field.name), any_name=any_name)
        elif shape(field.type) == "leaf":
            yield (*parent, field.name), field


def leaves_by_name(schema: pa.Schema) -> dict[str, FieldPath]:
    """`"a.b"` is the column of that name if there is one, and otherwise the field `b` of `a`."""
    paths = sorted((path for path, _ in struct_leaves(schema)), key=len, reverse=True)
    return {".".join(path): path for path in paths}


def fields_along(schema: pa.Schema, path: FieldPath) -> list[pa.Field]:
    fields = [schema.field(path[0])]
    for name in path[1:]:
        fields.append(fields[-1].type.field(name))
    return fields


def is_opaque(schema: pa.Schema, path: FieldPath) -> bool:
    """Whether it is a value that we give in its stored form, or a part of one."""
    return any(annotation(each, OPAQUE) for each in fields_along(schema, path))


def stored_path(schema: pa.Schema, path: FieldPath) -> FieldPath:
    return tuple(map(stored_name, fields_along(schema, path)))


def plain(schema: pa.Schema) -> pa.Schema:
    """The schema as users see it."""
    return pa.schema(map_fields(schema, lambda field: field.remove_metadata()))


def polars_schema(schema: pa.Schema) -> pl.Schema:
    return pl.Schema(_polars_types(SchemaKey(schema)), check_dtypes=False)


@lru_cache(maxsize=256)
def _polars_types(key: SchemaKey) -> dict[str, pl.DataType]:
    return dict(pl.Schema(plain(key.schema)))


def project(schema: pa.Schema, names: Iterable[str]) -> pa.Schema:
    names = list(dict.fromkeys(names))
    if unknown := [name for name in names if name not in schema.names]:
        raise SchemaError(f"there is no column {listed(unknown)}. Choose from {listed(schema.names)}.")
    return pa.schema([schema.field(name) for name in names])


def column(name: str) -> pl.Expr:
    """The column of exactly this name. `pl.col` would take `*` and `^...$` for patterns."""
    return pl.selectors.by_name(name).as_expr() if is_pattern(name) else pl.col(name)


def columns(names: Iterable[str]) -> list[pl.Expr]:
    return [column(name) for name in names]


def leaf(path: FieldPath) -> pl.Expr:
    value = column(path[0])
    for name in path[1:]:
        value = value.struct.field(name)
    return value


def is_pattern(name: str) -> bool:
    """Polars cannot pick a struct's field of such a name."""
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def check_names(fields: Iterable[pa.Field]) -> None:
    """Other engines ignore the case of names, so `a` and `A` cannot stand side by side."""
    seen: dict[str, str] = {}
    for field in fields:
        if not field.name:
            raise SchemaError("a column has an empty name. Name it.")
        if field.name.lower() in seen:
            pair = listed([seen[field.name.lower()], field.name])
            raise SchemaError(f"the columns {pair} are one name to Spark, DuckDB and Trino. Rename one.")
        seen[field.name.lower()] = field.name
        check_names(children(field.type))
