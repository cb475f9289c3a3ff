"""The metadata that a wanted change needs, or the reason that it cannot be had."""

import json
import re
import uuid
from collections.abc import Iterable
from functools import partial
from itertools import count

import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.iceberg.metadata.schemas import (
    Json,
    field_id,
    promotes,
    serialize_fields,
    with_new_ids,
)
from dagster_lake.formats.iceberg.metadata.table import (
    DEFAULTED,
    OF_NEW_TABLES,
    PRIMARY_KEY,
    RECORDS,
    ROW_MODES,
    IcebergMetadata,
    fields_by_id,
)
from dagster_lake.formats.iceberg.metadata.transforms import Transform
from dagster_lake.model.errors import InputError, SchemaError, UnsupportedError, by_rewriting
from dagster_lake.model.schema import map_fields, struct_leaves, walk
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import shape, type_name

_VERSION = "format-version"


def blank_metadata(location: str) -> IcebergMetadata:
    return IcebergMetadata(
        {
            _VERSION: 2,
            "table-uuid": str(uuid.uuid4()),
            "location": location,
            "last-sequence-number": 0,
            "last-updated-ms": 0,
            "last-column-id": 0,
            "schemas": [],
            "partition-specs": [],
            "last-partition-id": 999,
            "sort-orders": [{"order-id": 0, "fields": []}],
            "default-sort-order-id": 0,
        }
    )


def evolve_metadata(
    base: IcebergMetadata, had: TableMetadata | None, wanted: TableMetadata, *, keeps_files: bool
) -> IcebergMetadata:
    if wanted == had:
        return base
    if wanted.constraints:
        raise UnsupportedError("Iceberg has no CHECK constraints. Check the rows before writing them.")
    for_added_files = (field_id(field) for _, field in walk(wanted.schema))
    ids = count(max(base.json["last-column-id"], *for_added_files) + 1)
    fields = [_kept(field, had) for field in wanted.schema]
    if had and not keeps_files:
        fields = map_fields(fields, partial(_never_narrower, base))
    schema = pa.schema(with_new_ids(fields, ids))
    names = [".".join(path) for path, _ in walk(schema)]
    if clash := next((name for name in names if "." in name and names.count(name) > 1), None):
        raise SchemaError(
            f"{clash!r} is both a name and the path of a nested field, which Iceberg forbids. Rename one."
        )
    if had and keeps_files:
        _check_promotions(had.schema, schema)
    evolved = {**base.json, "last-column-id": next(ids) - 1}
    evolved |= _with_properties(base, had, wanted, schema)
    evolved |= _with_schema(base, schema, wanted)
    terms = _Terms(had, schema, keeps_files)
    if (
        had is None
        or wanted.partition_by != had.partition_by
        or not terms.has_all(f.source_id for f in base.default_spec if f.transform.name != "void")
    ):
        evolved |= _with_spec(base, schema, [terms.resolve(term) for term in wanted.partition_by])
    if wanted.sort_by != (had.sort_by if had else ()) or not terms.has_all(
        f["source-id"] for f in base.sort_fields
    ):
        evolved |= _with_sort_order(base, [_sort_field(terms, term) for term in wanted.sort_by])
    _check_partition_names(IcebergMetadata(evolved), schema)
    return base if evolved == base.json else IcebergMetadata(evolved)


def _kept(field: pa.Field, had: TableMetadata | None) -> pa.Field:
    """A replacement that differs only by an integer width that Iceberg lacks is the same column."""

    def as_stored(each: pa.Field) -> pa.Field:
        return each.with_type(pa.int32()) if each.type in (pa.int8(), pa.int16()) else each

    [field] = map_fields([field], as_stored)
    old = had.schema.field(field.name) if had and field.name in had.schema.names else None
    return (
        old
        if old is not None and not field_id(field) and type_name(old.type) == type_name(field.type)
        else field
    )


def _never_narrower(base: IcebergMetadata, field: pa.Field) -> pa.Field:
    """A restore cannot take a promotion back."""
    schemas = (base.schema(each.get("schema-id", 0)) for each in reversed(base.json["schemas"]))
    if shape(field.type) != "leaf" or not any(field_id(field) in fields_by_id(each) for each in schemas):
        return field
    return field.with_type(base.find_field(field_id(field))[2].type)


def _check_partition_names(metadata: IcebergMetadata, schema: pa.Schema) -> None:
    """Java cannot load a table in which a partition field has the name of another column."""
    ids = {".".join(path): number for number, (path, _) in fields_by_id(schema).items()}
    for each in (each for spec in metadata.specs.values() for each in spec if each.source_id in ids.values()):
        if ids.get(each.name, each.source_id) != each.source_id:
            raise SchemaError(
                f"{each.name!r} is the name of one of its partition fields. Give the column another."
            )


def _check_promotions(before: pa.Schema, after: pa.Schema) -> None:
    earlier = fields_by_id(before)
    for number, (path, field) in fields_by_id(after).items():
        old, new = earlier.get(number, (path, field))[1].type, field.type
        if shape(new) == "leaf" and not promotes(old, new):
            raise UnsupportedError(
                f"Iceberg cannot widen {'.'.join(path)!r} from {type_name(old)} to {type_name(new)}. "
                f"{by_rewriting('cast(...)')}"
            )


def _with_properties(
    base: IcebergMetadata, had: TableMetadata | None, wanted: TableMetadata, schema: pa.Schema
) -> Json:
    if reserved := wanted.properties.keys() & {PRIMARY_KEY, RECORDS, DEFAULTED}:
        raise InputError(f"the property {min(reserved)} is kept up by writers. Leave it out.")
    properties = {key: value for key, value in base.properties.items() if key in {RECORDS, *ROW_MODES}}
    if wanted.merge_on_read != (had is not None and had.merge_on_read):
        properties |= dict.fromkeys(ROW_MODES, "merge-on-read" if wanted.merge_on_read else "copy-on-write")
    if wanted.primary_key:
        properties[PRIMARY_KEY] = json.dumps([field_id(schema.field(name)) for name in wanted.primary_key])
    defaults = base.defaulted if had else OF_NEW_TABLES
    if names := sorted(defaults.keys() - wanted.properties.keys()):
        properties |= {**defaults, DEFAULTED: ",".join(names)}
    properties |= wanted.properties
    version = properties.pop(_VERSION, str(base.format_version))
    if version not in {"1", "2", "3"} or int(version) < base.format_version:
        raise InputError(
            f"its {_VERSION} is {base.format_version}, and cannot become {version!r}. Choose 2 or 3."
        )
    changed: Json = {"properties": properties}
    if int(version) > base.format_version:
        needed = {
            "last-sequence-number": 0,
            "table-uuid": str(uuid.uuid4()),
            "sort-orders": [{"order-id": 0, "fields": []}],
            "default-sort-order-id": 0,
        }
        needed["last-partition-id"] = max((f.id for spec in base.specs.values() for f in spec), default=999)
        changed |= {
            _VERSION: int(version),
            **{key: value for key, value in needed.items() if key not in base.json},
        }
        if version == "3":
            changed["next-row-id"] = 0
    return changed


def _with_schema(base: IcebergMetadata, schema: pa.Schema, wanted: TableMetadata) -> Json:
    spelled: Json = {"type": "struct", "fields": serialize_fields(schema)}
    key = [schema.field(name) for name in wanted.primary_key]
    # Iceberg's own notion of a key allows neither nulls nor floats.
    if key and all(
        not each.nullable and shape(each.type) == "leaf" and not types.is_floating(each.type) for each in key
    ):
        spelled["identifier-field-ids"] = [field_id(each) for each in key]

    elif not key:
        # A key of nested fields is another engine's, and is carried along.
        theirs = (base.schema_json(base.json.get("current-schema-id", -1)) or {}).get(
            "identifier-field-ids"
        ) or []
        paths = [fields_by_id(schema).get(number, ((), None))[0] for number in theirs]
        if all(paths) and any(len(path) > 1 for path in paths):
            spelled["identifier-field-ids"] = theirs

    def is_same(known: Json) -> bool:
        same_key = (known.get("identifier-field-ids") or []) == spelled.get("identifier-field-ids", [])
        return same_key and serialize_fields(base.schema(known["schema-id"])) == spelled["fields"]

    current = base.schema_json(base.json.get("current-schema-id", -1))
    if same := next((each for each in [current, *base.json["schemas"]] if each and is_same(each)), None):
        return {"current-schema-id": same["schema-id"]}
    number = max((each["schema-id"] for each in base.json["schemas"]), default=-1) + 1
    return {"schemas": [*base.json["schemas"], {**spelled, "schema-id": number}], "current-schema-id": number}


class _Terms:
    """Finds the column of a term such as `day(at)`, also when the same change renames that column."""

    def __init__(self, had: TableMetadata | None, schema: pa.Schema, keeps_files: bool) -> None:
        self._fields = {
            field_id(field): (path, field) for path, field in struct_leaves(schema, any_name=True)
        }
        former = struct_leaves(had.schema, any_name=True) if had and keeps_files else ()
        self._ids = {".".join(path): field_id(field) for path, field in [*former, *self._fields.values()]}

    def has_all(self, ids: Iterable[int]) -> bool:
        return self._fields.keys() >= set(ids)

    def resolve(self, term: str) -> tuple[int, Transform]:
        transform, column = (Transform("identity"), term) if term in self._ids else Transform.of_term(term)
        if (number := self._ids.get(column, 0)) not in self._fields:
            raise SchemaError(
                f"its layout {term!r} needs a plain column {column!r}. Change the layout first."
            )
        if not transform.accepts(dtype := self._fields[number][1].type):
            raise InputError(
                f"{term!r} does not apply to {type_name(dtype)}. "
                "Choose from a column, year(c), month(c), day(c), "
                "hour(c), bucket(n, c) and truncate(n, c)."
            )
        return number, transform


def _with_spec(base: IcebergMetadata, schema: pa.Schema, terms: list[tuple[int, Transform]]) -> Json:
    if len(set(terms)) < len(terms):
        raise InputError("`partition_by` has a term twice. Give it once.")
    times = [source for source, transform in terms if transform.name in {"year", "month", "day", "hour"}]
    if len(set(times)) < len(times):
        raise InputError("`partition_by` has two time units for one column. Keep the finer one.")
    for number, spec in base.specs.items():
        if [(each.source_id, each.transform) for each in spec] == terms:
            return {"default-spec-id": number}
    known = {(each.source_id, each.transform): each for spec in base.specs.values() for each in spec}
    taken = {*schema.names, *(each.name for each in known.values())}
    ids, paths, fields = count(base.json["last-partition-id"] + 1), fields_by_id(schema), []
    for source, transform in terms:
        name = ".".join(paths[source][0])
        if transform.name != "identity" or any(each.name == name for each in known.values()):
            name = f"{name}_{transform.name}"
            while name in taken:
                name += "_"
        taken.add(name)
        old = known.get((source, transform))
        named = {"name": old.name, "field-id": old.id} if old else {"name": name, "field-id": next(ids)}
        fields.append({**named, "transform": str(transform), "source-id": source})
    number = max(base.specs, default=-1) + 1
    return {
        "partition-specs": [*base.json["partition-specs"], {"spec-id": number, "fields": fields}],
        "default-spec-id": number,
        "last-partition-id": next(ids) - 1,
    }


def _sort_field(terms: _Terms, term: str) -> Json:
    direction = re.search(r"\s+(asc|desc)$", term, re.IGNORECASE)
    source, transform = terms.resolve(term[: direction.start()] if direction else term)
    descends = direction is not None and direction[1].lower() == "desc"
    return {
        "transform": str(transform),
        "source-id": source,
        "direction": "desc" if descends else "asc",
        "null-order": "nulls-last" if descends else "nulls-first",
    }


def _with_sort_order(base: IcebergMetadata, fields: list[Json]) -> Json:
    orders = base.json["sort-orders"]
    if same := next((order for order in orders if order["fields"] == fields), None):
        return {"default-sort-order-id": same["order-id"]}
    number = max(order["order-id"] for order in orders) + 1 if fields else 0
    return {"sort-orders": [*orders, {"order-id": number, "fields": fields}], "default-sort-order-id": number}
