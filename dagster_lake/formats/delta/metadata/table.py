"""A table's `metaData` and `protocol` actions, and what they mean together."""

import json
import re
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

from dagster_lake.formats.delta.metadata.actions import Action, damaged_log
from dagster_lake.formats.delta.metadata.protocol import Protocol
from dagster_lake.formats.delta.metadata.schemas import native, parse_schema, parse_type
from dagster_lake.model.errors import InputError, unsupported
from dagster_lake.model.schema import walk
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import widens

PRIMARY_KEY = "lake.primaryKey"
CONSTRAINT = "delta.constraints."
STATISTICS_COLUMNS = "delta.dataSkippingStatsColumns"
GENERATED = "delta.generationExpression"
DELETION_VECTORS = "delta.enableDeletionVectors"
LOG_RETENTION = "delta.logRetentionDuration"
FILE_RETENTION = "delta.deletedFileRetentionDuration"
MAPPING_MODE = "delta.columnMapping.mode"
MAX_COLUMN_ID = "delta.columnMapping.maxColumnId"
ROW_ID_COLUMN = "delta.rowTracking.materializedRowIdColumnName"
ROW_VERSION_COLUMN = "delta.rowTracking.materializedRowCommitVersionColumnName"
TIMESTAMPS_SINCE_VERSION = "delta.inCommitTimestampEnablementVersion"
TIMESTAMPS_SINCE_TIME = "delta.inCommitTimestampEnablementTimestamp"

BOOKKEEPING = {
    MAX_COLUMN_ID,
    ROW_ID_COLUMN,
    ROW_VERSION_COLUMN,
    TIMESTAMPS_SINCE_VERSION,
    TIMESTAMPS_SINCE_TIME,
}
"""Properties that writers keep up, and that users neither see nor set."""

SWITCHES = {
    "appendOnly": "delta.appendOnly",
    "changeDataFeed": "delta.enableChangeDataFeed",
    "deletionVectors": DELETION_VECTORS,
    "icebergCompatV1": "delta.enableIcebergCompatV1",
    "icebergCompatV2": "delta.enableIcebergCompatV2",
    "inCommitTimestamp": "delta.enableInCommitTimestamps",
    "rowTracking": "delta.enableRowTracking",
    "typeWidening": "delta.enableTypeWidening",
}
"""The property that turns each feature on."""

_UNITS = "week|day|hour|minute|second|millisecond|microsecond"


@dataclass(frozen=True)
class DeltaMetadata:
    action: Action
    protocol: Protocol

    @property
    def configuration(self) -> dict[str, str]:
        return self.action.get("configuration") or {}

    @property
    def mapping(self) -> str:
        supported = "columnMapping" in self.protocol.features
        return self.configuration.get(MAPPING_MODE, "none").lower() if supported else "none"

    @property
    def timestamps_since(self) -> int:
        """The first version that holds its own timestamp, if any does."""
        return self.number(TIMESTAMPS_SINCE_VERSION, 0, least=0)

    @property
    def statistics_columns(self) -> list[str] | None:
        """Dotted and in lower case."""
        text = self.configuration.get(STATISTICS_COLUMNS)
        return (
            None
            if text is None
            else [name.strip().replace("`", "").lower() for name in text.split(",") if name.strip()]
        )

    def is_on(self, feature: str) -> bool:
        supported = not self.protocol.features.isdisjoint({feature, f"{feature}-preview"})
        return supported and self.flag(SWITCHES[feature])

    def flag(self, key: str, default: bool = False) -> bool:
        return self.configuration.get(key, str(default)).lower() == "true"

    def number(self, key: str, default: int, least: int) -> int:
        text = self.configuration.get(key, str(default))
        if not re.fullmatch(r"-?\d+", text) or int(text) < least:
            raise InputError(f"the property {key} is {text!r}. Set it to a whole number from {least} up.")
        return int(text)

    def duration(self, key: str) -> timedelta | None:
        if (text := self.configuration.get(key)) is None:
            return None
        if not re.fullmatch(rf"\s*(interval\s+)?(\d+\s*({_UNITS})s?\s*)+", text.lower()):
            raise InputError(f"the property {key} is {text!r}. Set it to something like 'interval 7 days'.")
        parts = re.findall(rf"(\d+)\s*({_UNITS})", text.lower())
        return sum((timedelta(**{f"{unit}s": int(count)}) for count, unit in parts), timedelta())

    @cached_property
    def table_metadata(self) -> TableMetadata:
        self.protocol.check_readable()
        if (provider := (self.action.get("format") or {}).get("provider", "parquet")) != "parquet":
            raise unsupported(f"{provider!r} data files", "read")
        try:
            schema = parse_schema(self.action["schemaString"], self.mapping)
            key = json.loads(self.configuration.get(PRIMARY_KEY, "[]"))
            names = {name.lower(): name for name in schema.names}
            partition_by = [names[name.lower()] for name in self.action.get("partitionColumns") or ()]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged_log("with the table's schema", error) from error
        for path, field in walk(schema):
            for change in native(field).get("delta.typeChanges", ()):
                if not widens(parse_type(change["fromType"]), parse_type(change["toType"])):
                    types = f"{change['fromType']} to {change['toType']}"
                    raise unsupported(f"'typeWidening' of {'.'.join(path)!r} from {types}", "read")
        settings = self.configuration.items()
        hidden = {*BOOKKEEPING, PRIMARY_KEY, DELETION_VECTORS}
        return TableMetadata(
            schema,
            partition_by=tuple(partition_by),
            # Another engine may have renamed or dropped a key column, and then no key is known.
            primary_key=tuple(key) if set(key) <= set(schema.names) else (),
            merge_on_read=self.is_on("deletionVectors"),
            properties={k: v for k, v in settings if k not in hidden and not k.startswith(CONSTRAINT)},
            constraints={k.removeprefix(CONSTRAINT): v for k, v in settings if k.startswith(CONSTRAINT)},
            generated=tuple(field.name for field in schema if GENERATED in native(field)),
        )
