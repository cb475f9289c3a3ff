"""For those who come from another integration: where it put tables, and our names for its options."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import dagster as dg

from dagster_lake.model.errors import InputError

IntegrationLayout = Literal["dagster-deltalake", "dagster-delta", "dagster-polars", "dagster-iceberg"]
LAYOUTS = get_args(IntegrationLayout)

TABLE_KEYS = {
    "write_mode": "is called `mode` here, and 'upsert' is 'merge'",
    "upsert_options": 'is mode="merge" here, with the `join_cols` as `primary_key`',
    "merge_predicate": 'is mode="merge" here, with the columns that it compares as `primary_key`',
    "overwrite_schema": 'is schema_mode="overwrite" here',
    "schema_update_mode": 'is called `schema_mode` here, and "update" is "merge"',
    "table_configuration": "is called `table_properties` here",
    "delta_write_options": "is spelled out here, as `schema_mode`, `partition_by` and `table_properties`",
}
INPUT_KEYS = {
    "table_version": "is called `version` here",
    "predicate": "is called `where` here, and is SQL text",
}
_MODES = {
    "upsert": 'mode="merge" with a `primary_key`',
    "create_or_replace": 'mode="overwrite" with schema_mode="overwrite"',
    "error": 'mode="append" or "overwrite", and check for the table with `lake.table`',
    "ignore": 'mode="append" or "overwrite", and return None to write nothing',
}


def check_keys(metadata: Mapping[str, Any], keys: Mapping[str, str]) -> None:
    """To pass over one of these would write or read other rows than its author meant."""
    for key in keys.keys() & metadata.keys():
        raise InputError(f"`{key}` {keys[key]}. Change it.")
    if isinstance(mode := metadata.get("mode"), str) and mode in _MODES and keys is TABLE_KEYS:
        raise InputError(f"the option mode is {mode!r}, which does not exist here. Use {_MODES[mode]}.")


def translated(layout: str | None, metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    if layout and "custom_metadata" in metadata:
        raise InputError(
            "`custom_metadata` is not stored in commits here. Use `table_properties`, or drop it."
        )
    if layout == "dagster-polars" and "partition_by" in metadata and "partition_expr" not in metadata:
        return {**metadata, "partition_expr": metadata["partition_by"], "partition_by": None}
    return metadata


def table_path(
    layout: str | None, namespace: str | None, key: dg.AssetKey, metadata: Mapping[str, Any]
) -> list[str]:
    """Under the root, or in the catalog."""
    *prefix, name = key.path
    if layout is None:
        return [*prefix, name]
    if layout == "dagster-polars":
        return [*prefix, f"{name}.delta"]
    renamed = metadata.get("root_name") if layout == "dagster-delta" else None
    return [
        str(metadata.get("schema") or namespace or (prefix[-1] if prefix else "public")),
        str(renamed or name),
    ]
