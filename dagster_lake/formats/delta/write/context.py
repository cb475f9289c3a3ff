"""Where and how new rows go in a Delta table."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from uuid import UUID

import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.delta.metadata import table as keys
from dagster_lake.formats.delta.metadata.partitions import (
    check_partitioning,
    partition_folder,
    spell_partition,
)
from dagster_lake.formats.delta.metadata.schemas import native
from dagster_lake.formats.delta.metadata.table import FILE_RETENTION, LOG_RETENTION, DeltaMetadata
from dagster_lake.formats.delta.snapshot.state import DeltaState
from dagster_lake.formats.delta.write.evolution import evolve_metadata
from dagster_lake.formats.delta.write.row_rules import check_rules_keep_their_columns, row_rules
from dagster_lake.model.errors import BY_COPYING, InputError, UnsupportedError, unsupported
from dagster_lake.model.format import TARGET_FILE_SIZE, FileTuning, WriteContext, WriteFeatures
from dagster_lake.model.schema import (
    CHANGE_COLUMNS,
    ROW_ID,
    ROW_VERSION,
    STORED_NAME,
    FieldPath,
    column,
    map_fields,
    stored_path,
    struct_leaves,
    walk,
)
from dagster_lake.model.sizes import byte_size
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import children, widens

CHECKPOINT_INTERVAL = "delta.checkpointInterval"

_CODECS = {"uncompressed": "none", "none": "none", "snappy": "snappy", "gzip": "gzip", "lz4_raw": "lz4"}


@dataclass(frozen=True, kw_only=True)
class DeltaWriteContext(WriteContext):
    native: DeltaMetadata

    def reads_as(self, stored: pa.DataType, wanted: pa.DataType) -> bool:
        return super().reads_as(stored, wanted) or (
            self.native.is_on("typeWidening") and widens(stored, wanted)
        )

    @cached_property
    def _is_fileable(self) -> bool:
        return bool(self.file_schema.names) and not any(map(_is_hollow, walk(self.file_schema)))

    def new_path(self, partition: Mapping[str, pa.Scalar], name: UUID, *, is_change_file: bool) -> str:
        if not self._is_fileable:
            raise UnsupportedError(
                "it has void columns that Parquet cannot leave out. Give them a type first."
            )
        values = spell_partition(partition, self.metadata)
        folder = partition_folder(values) if self.native.mapping == "none" else ""
        return (
            f"_change_data/{folder}cdc-{name}.parquet" if is_change_file else f"{folder}part-{name}.parquet"
        )


def delta_write_context(
    base: DeltaState | None, wanted: TableMetadata, *, keeps_files: bool
) -> DeltaWriteContext:
    if base is not None:
        _check_writable(base.native)
    if wanted.sort_by:
        raise UnsupportedError("Delta has no sort order. Leave out `sort_by`, and sort the frame.")
    check_partitioning(wanted)
    metadata = evolve_metadata(base, wanted, keeps_files=keeps_files)
    table = metadata.table_metadata
    if base is not None and keeps_files and _stored_partitions(base.metadata) != _stored_partitions(table):
        raise InputError(
            f"its partition_by is {list(base.metadata.partition_by)}, and Delta cannot change that to "
            f"{list(table.partition_by)} in place. {BY_COPYING}"
        )
    if base is None or metadata is not base.native:
        # Fail now on a property that would otherwise fail some later checkpoint or expiry.
        metadata.number(CHECKPOINT_INTERVAL, 10, least=1)
        metadata.duration(FILE_RETENTION)
        metadata.duration(LOG_RETENTION)
        if base is not None:
            check_rules_keep_their_columns(base.metadata, table)
    if metadata.is_on("changeDataFeed") and (
        taken := set(CHANGE_COLUMNS) & set(map(str.lower, table.schema.names))
    ):
        raise InputError(f"its change feed needs the name {min(taken)!r}. Rename that column.")
    clustering = _clustering_columns(base, table)
    stored = pa.struct([field for field in table.schema if field.name not in table.partition_by])
    file_schema = pa.schema(map_fields([pa.field("", stored)], _as_filed)[0].type)
    row_lineage = [
        pa.field(name, pa.int64(), metadata={STORED_NAME: metadata.configuration[key]})
        for name, key in ((ROW_ID, keys.ROW_ID_COLUMN), (ROW_VERSION, keys.ROW_VERSION_COLUMN))
        if metadata.is_on("rowTracking")
    ]
    codec = metadata.configuration.get("delta.parquet.compression.codec", "").lower()
    # Every merge reads the key. Engines that are new enough for deletion vectors know the encoding.
    key = table.primary_key if table.merge_on_read else ()
    packed = [field.name for field in file_schema if field.name in key and types.is_integer(field.type)]
    return DeltaWriteContext(
        native=metadata,
        metadata=table,
        is_changed=base is None or metadata is not base.native,
        file_schema=file_schema,
        partition_values={name: column(name) for name in table.partition_by},
        tuning=FileTuning(
            _CODECS.get(codec, "zstd"),
            _measured(metadata, file_schema, clustering),
            packed,
            target_size=byte_size(metadata.configuration.get("delta.targetFileSize")) or TARGET_FILE_SIZE,
        ),
        rules=partial(row_rules, table),
        features=WriteFeatures(
            append_only=metadata.is_on("appendOnly"),
            wants_change_files=metadata.is_on("changeDataFeed"),
            is_clustered_elsewhere=bool(clustering),
            revives_files=True,
        ),
        row_lineage=row_lineage,
    )


def _stored_partitions(table: TableMetadata) -> list[FieldPath]:
    return [stored_path(table.schema, (name,)) for name in table.partition_by]


def _check_writable(metadata: DeltaMetadata) -> None:
    metadata.protocol.check_writable()
    for feature in ("icebergCompatV1", "icebergCompatV2"):
        if metadata.is_on(feature):
            raise unsupported(f"the feature {feature!r}", "write")
    if metadata.configuration.get("delta.universalFormat.enabledFormats"):
        raise unsupported("the feature 'universalFormat'", "write")
    for path, field in walk(metadata.table_metadata.schema):
        for key, feature in (
            ("delta.identity.start", "identityColumns"),
            ("CURRENT_DEFAULT", "allowColumnDefaults"),
        ):
            if key in native(field):
                raise unsupported(f"the feature {feature!r} on {'.'.join(path)!r}", "write")


def _clustering_columns(base: DeltaState | None, table: TableMetadata) -> list[FieldPath]:
    if base is None or "clustering" not in base.native.protocol.features:
        return []
    if table.partition_by:
        raise InputError("it is clustered, so it cannot be partitioned too. Leave out `partition_by`.")
    domain = base.replay.domains.get("delta.clustering", {"configuration": "{}"})
    named = json.loads(domain["configuration"]).get("clusteringColumns", [])
    paths = {stored_path(table.schema, path): path for path, _ in struct_leaves(table.schema)}
    stored = [(name,) if isinstance(name, str) else tuple(name) for name in named]
    if not set(stored) <= paths.keys():
        raise InputError("the new schema lacks a clustering column. Change CLUSTER BY in Spark first.")
    return [paths[path] for path in stored]


def _measured(
    metadata: DeltaMetadata, file_schema: pa.Schema, clustering: list[FieldPath]
) -> list[FieldPath]:
    paths = [path for path, _ in struct_leaves(file_schema)]
    if metadata.statistics_columns is not None:
        named = tuple(f"{name}." for name in metadata.statistics_columns)
        return [
            path for path in paths if path in clustering or f"{'.'.join(path).lower()}.".startswith(named)
        ]
    limit = metadata.number("delta.dataSkippingNumIndexedCols", 32, least=-1)
    always = [*clustering, *((name,) for name in metadata.table_metadata.primary_key if limit)]
    return [path for index, path in enumerate(paths) if limit < 0 or index < limit or path in always]


def _as_filed(field: pa.Field) -> pa.Field:
    """Files leave void columns out, and leave NOT NULL to the table's schema."""
    field = field.with_nullable(True)
    if not types.is_struct(field.type):
        return field
    return field.with_type(pa.struct([inner for inner in field.type if not types.is_null(inner.type)]))


def _is_hollow(found: tuple[FieldPath, pa.Field]) -> bool:
    dtype = found[1].type
    return types.is_null(dtype) or (types.is_struct(dtype) and not children(dtype))
