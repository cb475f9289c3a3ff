"""The metadata and protocol that a wanted change needs, or the reason that it cannot be had."""

import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count

import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.delta.metadata import table as keys
from dagster_lake.formats.delta.metadata.protocol import IMPLEMENTED, Protocol
from dagster_lake.formats.delta.metadata.schemas import native, serialize_schema, serialize_type
from dagster_lake.formats.delta.metadata.table import DeltaMetadata
from dagster_lake.formats.delta.snapshot.state import DeltaState
from dagster_lake.model.errors import InputError, UnsupportedError
from dagster_lake.model.schema import (
    FIELD_ID,
    MATCH_BY_ID,
    NATIVE,
    STORED_NAME,
    FieldPath,
    annotated,
    annotation,
    stored_name,
    walk,
)
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import children, shape, type_name, with_children

_FEATURE = "delta.feature."
_NEEDS_MAPPING = re.compile(r"[ ,;{}()\n\t=]")


def evolve_metadata(base: DeltaState | None, wanted: TableMetadata, *, keeps_files: bool) -> DeltaMetadata:
    if base is not None and wanted == base.metadata:
        return base.native
    before = base.native.configuration if base else {}
    configuration = _configuration(base, wanted)
    asked = _asked_features({k: v for k, v in configuration.items() if before.get(k) != v})
    configuration = {key: value for key, value in configuration.items() if not key.startswith(_FEATURE)}

    had = base.native.protocol.features if base else frozenset({"appendOnly", "invariants"})
    if base is None:
        asked |= _schema_features(wanted.schema).keys()
        if "columnMapping" in asked and configuration.get(keys.MAPPING_MODE, "none") == "none":
            configuration[keys.MAPPING_MODE] = "name"
    if base and asked <= had:
        protocol = base.native.protocol
    else:
        lists_features = base is not None and base.native.protocol.action["minWriterVersion"] == 7
        protocol = Protocol.needing(had | asked, lists_features=lists_features)
    draft = DeltaMetadata({"configuration": configuration}, protocol)
    _check_transitions(base, draft, wanted.schema)

    if draft.is_on("rowTracking"):
        configuration.setdefault(keys.ROW_ID_COLUMN, f"_row-id-col-{uuid.uuid4()}")
        configuration.setdefault(keys.ROW_VERSION_COLUMN, f"_row-commit-version-col-{uuid.uuid4()}")
    fields = list(wanted.schema)
    if base is not None and keeps_files:
        fields = _over_old_files(pa.struct(base.metadata.schema), pa.struct(fields), draft, ())
    elif base is not None:
        _check_mapping_fits(wanted.schema, draft)
    _check_new_fields(wanted.schema)
    if draft.mapping != "none":
        for_added_files = (int(annotation(field, FIELD_ID) or 0) for _, field in walk(fields))
        ids = count(max(draft.number(keys.MAX_COLUMN_ID, 0, least=0), *for_added_files) + 1)
        fields = [_mapped(field, ids) for field in fields]
        configuration[keys.MAX_COLUMN_ID] = str(next(ids) - 1)

    action = base.native.action if base else _new_table()
    changed = {
        "schemaString": _schema_text(base, pa.schema(fields)),
        "partitionColumns": list(wanted.partition_by),
        "configuration": configuration,
    }
    evolved = DeltaMetadata({**action, **changed}, protocol)
    if base and protocol == base.native.protocol and configuration == before:
        return base.native if evolved.table_metadata == base.metadata else evolved
    return evolved


def _schema_text(base: DeltaState | None, schema: pa.Schema) -> str:
    text = serialize_schema(schema)
    if base is None:
        return text
    if text == serialize_schema(base.metadata.schema):
        return base.native.action["schemaString"]
    if re.search(r'"type"\s*:\s*"udt"', base.native.action["schemaString"]):
        raise UnsupportedError("it has a column of a user-defined Spark type. Change its schema with Spark.")
    return text


def _check_mapping_fits(schema: pa.Schema, draft: DeltaMetadata) -> None:
    """For a restore: files written under one column mapping are not readable under every other."""
    for _, field in walk(schema):
        written = (
            "id" if annotation(field, MATCH_BY_ID) else "name" if annotation(field, FIELD_ID) else "none"
        )
        if (
            annotation(field, STORED_NAME)
            and written != draft.mapping
            and (written, draft.mapping) != ("none", "name")
        ):
            raise UnsupportedError(
                f"that version has the column mapping {written!r}, and the table now has {draft.mapping!r}. "
                "Overwrite the table with that version's rows instead."
            )


def _check_new_fields(fields: Iterable[pa.Field], *, is_in_collection: bool = False) -> None:
    for field in fields:
        is_struct = types.is_struct(field.type)
        for child in field.type if is_struct and is_in_collection else ():
            if not child.nullable and not annotation(child, STORED_NAME):
                raise UnsupportedError(
                    f"Spark cannot keep {child.name!r} NOT NULL in a list or map. Make it nullable."
                )
        _check_new_fields(children(field.type), is_in_collection=is_in_collection or not is_struct)


def _new_table() -> dict[str, object]:
    return {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "createdTime": int(time.time() * 1000),
    }


def _configuration(base: DeltaState | None, wanted: TableMetadata) -> dict[str, str]:
    if reserved := wanted.properties.keys() & {*keys.BOOKKEEPING, keys.PRIMARY_KEY}:
        raise InputError(f"the property {min(reserved)} is kept up by writers. Leave it out.")
    before = base.native.configuration if base else {}
    configuration = {k: v for k, v in before.items() if k in {*keys.BOOKKEEPING, keys.DELETION_VECTORS}}
    if wanted.merge_on_read != (base is not None and base.metadata.merge_on_read):
        configuration[keys.DELETION_VECTORS] = str(wanted.merge_on_read).lower()
    if wanted.primary_key:
        configuration[keys.PRIMARY_KEY] = json.dumps(wanted.primary_key)
    configuration |= {f"{keys.CONSTRAINT}{name}": text for name, text in wanted.constraints.items()}
    return configuration | dict(wanted.properties)


def _asked_features(changed: dict[str, str]) -> set[str]:
    """Setting a feature's property is what asks for the protocol to be upgraded."""
    for key in changed.keys() & keys.SWITCHES.values():
        if changed[key].lower() not in {"true", "false"}:
            raise InputError(f"the property {key} is {changed[key]!r}. Set it to 'true' or 'false'.")
    if (mode := changed.get(keys.MAPPING_MODE, "none")) not in {"none", "name", "id"}:
        raise InputError(f"the property {keys.MAPPING_MODE} is {mode!r}. Set it to 'name' or 'id'.")
    if versions := changed.keys() & {"delta.minReaderVersion", "delta.minWriterVersion"}:
        raise InputError(f"{min(versions)} follows from the table's features. Set their properties instead.")
    asked = {feature for feature, key in keys.SWITCHES.items() if changed.get(key, "").lower() == "true"}
    asked |= {key.removeprefix(_FEATURE) for key in changed if key.startswith(_FEATURE)}
    implied = {
        "columnMapping": mode != "none",
        "checkConstraints": any(key.startswith(keys.CONSTRAINT) for key in changed),
        "v2Checkpoint": changed.get("delta.checkpointPolicy") == "v2",
        "domainMetadata": "rowTracking" in asked,
        "universalFormat": bool(changed.get("delta.universalFormat.enabledFormats")),
    }
    asked |= {feature for feature, is_asked in implied.items() if is_asked}
    if unknown := asked - IMPLEMENTED:
        raise UnsupportedError(f"dagster-lake cannot write the feature {min(unknown)!r}. Leave it off.")
    return asked


def _schema_features(schema: pa.Schema) -> dict[str, FieldPath]:
    """The features that the columns need, each with a column that needs it."""
    needed = {}
    for path, field in walk(schema):
        if field.type == pa.timestamp("us"):
            needed["timestampNtz"] = path
        if _NEEDS_MAPPING.search(field.name):
            needed["columnMapping"] = path
    return needed


def _check_transitions(base: DeltaState | None, draft: DeltaMetadata, schema: pa.Schema) -> None:
    if draft.is_on("rowTracking") and draft.flag("delta.rowTrackingSuspended"):
        raise InputError("row tracking cannot be both enabled and suspended. Set one of the two.")
    if base is None:
        return
    _check_statistics_columns(draft, schema)
    needed, known = _schema_features(schema), _schema_features(base.metadata.schema)
    if "timestampNtz" in needed and "timestampNtz" not in draft.protocol.features:
        what = f"the zoneless timestamp {'.'.join(needed['timestampNtz'])!r}"
        raise _upgrade_needed(what, f"{_FEATURE}timestampNtz", "supported")
    if "columnMapping" in needed.keys() - known.keys() and draft.mapping == "none":
        raise _upgrade_needed(f"the name {'.'.join(needed['columnMapping'])!r}", keys.MAPPING_MODE, "name")
    if draft.mapping != base.native.mapping and (base.native.mapping, draft.mapping) != ("none", "name"):
        raise UnsupportedError(
            f"its column mapping cannot change from {base.native.mapping!r} to {draft.mapping!r}. "
            "Copy the rows to a new table."
        )
    is_newly_tracked = draft.is_on("rowTracking") and not base.native.is_on("rowTracking")
    if is_newly_tracked and base.files["baseRowId"].has_nulls():
        raise UnsupportedError("turning on 'rowTracking' needs ids for the rows it has. Turn it on in Spark.")


def _check_statistics_columns(draft: DeltaMetadata, schema: pa.Schema) -> None:
    known = {".".join(path).lower() for path, _ in walk(schema)}
    if unknown := set(draft.statistics_columns or ()) - known:
        raise InputError(
            f"the property {keys.STATISTICS_COLUMNS} needs the column {min(unknown)!r}. Change it first."
        )


def _over_old_files(
    old: pa.DataType, new: pa.DataType, draft: DeltaMetadata, parent: FieldPath
) -> list[pa.Field]:
    """The struct's fields, with their type changes recorded, if files of the `old` struct stay readable."""
    stored = {stored_name(field): field for field in old}
    fields = []
    for field in new:
        path = (*parent, field.name)
        before = stored.pop(annotation(field, STORED_NAME) or "", None)
        if before is not None:
            if before.name != field.name and draft.mapping == "none":
                raise _upgrade_needed(f"renaming {before.name!r}", keys.MAPPING_MODE, "name")
            changes: list[dict[str, object]] = []
            field = field.with_type(_widened(before.type, field.type, draft, path, (), changes))
            if changes:
                earlier = native(field).get("delta.typeChanges", [])
                recorded = {**native(field), "delta.typeChanges": [*earlier, *changes]}
                field = annotated(field, {NATIVE: json.dumps(recorded)})
        fields.append(field)
    if stored and draft.mapping == "none":
        raise _upgrade_needed(f"dropping {next(iter(stored.values())).name!r}", keys.MAPPING_MODE, "name")
    return fields


def _widened(
    old: pa.DataType,
    new: pa.DataType,
    draft: DeltaMetadata,
    path: FieldPath,
    inner: FieldPath,
    changes: list[dict[str, object]],
) -> pa.DataType:
    if types.is_null(old):
        return new
    if types.is_struct(old):
        return pa.struct(_over_old_files(old, new, draft, path))
    if shape(old) != "leaf":
        pairs = zip(children(old), children(new), strict=True)
        widened = [
            n.with_type(_widened(o.type, n.type, draft, path, (*inner, o.name), changes)) for o, n in pairs
        ]
        return with_children(new, widened)
    if old != new:
        name = ".".join(path)
        if not draft.is_on("typeWidening"):
            what = f"widening {name!r} from {type_name(old)} to {type_name(new)}"
            raise _upgrade_needed(what, keys.SWITCHES["typeWidening"], "true")
        change: dict[str, object] = {
            "fromType": serialize_type(old, name),
            "toType": serialize_type(new, name),
        }
        changes.append({**change, "fieldPath": ".".join(inner)} if inner else change)
    return new


def _mapped(field: pa.Field, ids: Iterator[int], *, is_named: bool = True) -> pa.Field:
    """Give ids to the fields that have none. Fields that files already hold keep their stored name."""
    if is_named and annotation(field, FIELD_ID) is None:
        name = annotation(field, STORED_NAME) or f"col-{uuid.uuid4()}"
        field = annotated(field, {FIELD_ID: str(next(ids)), STORED_NAME: name})
    inner = [_mapped(child, ids, is_named=types.is_struct(field.type)) for child in children(field.type)]
    return field.with_type(with_children(field.type, inner))


def _upgrade_needed(what: str, key: str, value: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} needs a newer Delta protocol, which some readers lack. "
        f"To upgrade the table, set its property {key!r} to {value!r}."
    )
