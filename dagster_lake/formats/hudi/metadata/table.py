"""A table's metadata, from its schema, our settings and `hoodie.properties`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pyarrow as pa

from dagster_lake.formats.hudi.metadata.config import (
    CHECKSUM,
    CREATE_SCHEMA,
    DROPS_PARTITION_COLUMNS,
    KEY_FIELDS,
    KEY_GENERATOR,
    KEY_GENERATOR_CLASS,
    META,
    METADATA_ENABLED,
    METADATA_PARTITIONS,
    PARTITION_FIELDS,
    TABLE_ID,
    TYPE,
    Config,
    damaged,
)
from dagster_lake.formats.hudi.metadata.facts import Settings
from dagster_lake.formats.hudi.metadata.schemas import parse_schema, text_field
from dagster_lake.model.errors import TableNotFoundError, unsupported
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.store import Store

DERIVED = {
    CHECKSUM,
    CREATE_SCHEMA,
    KEY_FIELDS,
    KEY_GENERATOR,
    KEY_GENERATOR_CLASS,
    PARTITION_FIELDS,
    TABLE_ID,
    TYPE,
}
"""The entries of `hoodie.properties` that follow from a table's metadata."""

_parsed = lru_cache(64)(parse_schema)


def table_metadata_of(config: Config, avro: str | None, settings: Settings | None) -> TableMetadata:
    if not (avro := avro or config.text(CREATE_SCHEMA)):
        raise TableNotFoundError("it has neither a commit nor a schema yet. Let its writer finish a commit.")
    schema = _parsed(avro)
    if config.flag(DROPS_PARTITION_COLUMNS):
        first = _parsed(config.text(CREATE_SCHEMA, avro))
        for name in config.names(PARTITION_FIELDS):
            if name not in schema.names:
                schema = schema.append(
                    first.field(name) if name in first.names else pa.field(name, pa.string())
                )
    if config.key_generator == "timestamp":
        # Spark takes such a column for text, and its first update stores it so.
        is_epoch = {
            name
            for name in config.names(PARTITION_FIELDS)
            if name in schema.names and schema.field(name).type == pa.int64()
        }
        schema = pa.schema([text_field(f.name, f.nullable) if f.name in is_epoch else f for f in schema])
    table = TableMetadata(schema, **vars(settings or _settings(config, schema)))
    if config.text(METADATA_ENABLED).lower() == table.properties.get(METADATA_ENABLED, "").lower():
        return table
    # Deleting or changing its line hands the table over to Spark, whatever we were told before.
    return replace(table, properties={k: v for k, v in table.properties.items() if k != METADATA_ENABLED})


def settings_of(table: TableMetadata) -> Settings:
    return Settings(**{name: getattr(table, name) for name in Settings.__annotations__})


def check_names_are_stable(store: Store) -> None:
    """With schema-on-read, Hudi matches columns by id. We match by name, which is the same until a rename."""
    folder = f"{META}/.schema"
    names = sorted(name for name in store.names(folder) if name.endswith(".schemacommit"))
    path = f"{folder}/{names[-1] if names else '*.schemacommit'}"
    try:
        pairs = {pair for each in json.loads(store.read(path))["schemas"] for pair in _ids(each, "")}
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from error
    if not len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}):
        raise unsupported("columns that were renamed, or dropped and added again", "read")


def _settings(config: Config, schema: pa.Schema) -> Settings:
    key, is_ours = config.names(KEY_FIELDS), TABLE_ID in config.values
    return Settings(
        primary_key=key if set(key) <= set(schema.names) else (),
        key_is_derived=False,
        partition_by=config.names(PARTITION_FIELDS),
        sort_by=(),
        merge_on_read=config.is_merge_on_read,
        properties={
            name: value
            for name, value in config.values.items()
            if name not in (*DERIVED, *METADATA_PARTITIONS) and not is_ours
        },
    )


def _ids(avro_type: Any, parent: str) -> Iterator[tuple[int, str]]:
    if isinstance(avro_type, dict):
        for each in avro_type.get("fields", ()):
            yield each["id"], f"{parent}.{each['name']}"
            yield from _ids(each["type"], f"{parent}.{each['name']}")
        for inner in ("element", "value"):
            yield from _ids(avro_type.get(inner), parent)
