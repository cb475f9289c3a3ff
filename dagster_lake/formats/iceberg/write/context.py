"""Where and how new rows go in an Iceberg table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from uuid import UUID

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.iceberg.metadata.schemas import filed_type, identified, native, promotes
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata, fields_by_id
from dagster_lake.formats.iceberg.metadata.transforms import Transform
from dagster_lake.formats.iceberg.metadata.values import parse_json_value
from dagster_lake.formats.iceberg.write.metrics import metrics_mode
from dagster_lake.formats.iceberg.write.places import Places
from dagster_lake.model.errors import UnsupportedError, unsupported
from dagster_lake.model.format import (
    TARGET_FILE_SIZE,
    FileTuning,
    RowRules,
    SortKey,
    WriteContext,
    WriteFeatures,
)
from dagster_lake.model.schema import ROW_ID, ROW_VERSION, STORED_NAME, leaf, map_fields, struct_leaves, walk
from dagster_lake.model.sizes import byte_size
from dagster_lake.model.types import type_name

_BLOOM_FILTER = "write.parquet.bloom-filter-enabled.column."
_CODECS = {"uncompressed": "none", "snappy": "snappy", "gzip": "gzip", "brotli": "brotli"}
_LINEAGE = [
    identified(pa.field(ROW_ID, pa.int64(), metadata={STORED_NAME: "_row_id"}), 2147483540),
    identified(
        pa.field(ROW_VERSION, pa.int64(), metadata={STORED_NAME: "_last_updated_sequence_number"}), 2147483539
    ),
]


@dataclass(frozen=True, kw_only=True)
class IcebergWriteContext(WriteContext):
    native: IcebergMetadata
    places: Places

    def reads_as(self, stored: pa.DataType, wanted: pa.DataType) -> bool:
        return promotes(stored, wanted)

    def new_path(self, partition: Mapping[str, pa.Scalar], name: UUID, *, is_change_file: bool) -> str:
        """Folders are only for people to browse, so they keep to characters that no reader unescapes."""
        texts = [(each.name, _text(partition[each.key])) for each in self.native.default_spec]
        folders = ["=".join(re.sub(r"[^A-Za-z0-9.-]", "_", text)[:60] for text in pair) for pair in texts]
        return self.places.data_path(
            name, f"part-{name}.parquet", [each.lstrip("._") or "_" for each in folders]
        )


def iceberg_write_context(
    metadata: IcebergMetadata, places: Places, *, is_changed: bool
) -> IcebergWriteContext:
    if metadata.format_version < 2:
        raise UnsupportedError(
            "it is in format version 1, which dagster-lake reads and does not write. "
            "To upgrade the table, set its property 'format-version' to '2'."
        )
    table = metadata.table_metadata(metadata.json["current-schema-id"])
    schema, fields = table.schema, fields_by_id(table.schema)
    for path, field in walk(schema):
        is_nested_default = len(path) > 1 and "write-default" in native(field)
        if (types.is_timestamp(field.type) and field.type.unit == "ns") or is_nested_default:
            what = "a default inside a struct" if is_nested_default else "the type timestamp_ns"
            raise unsupported(f"{what} in {'.'.join(path)!r}", "write")

    def transformed(source_id: int, transform: Transform) -> pl.Expr:
        if transform.name == "void":
            return transform.apply(pl.lit(None), pa.null())
        path, field = fields[source_id]
        if not transform.accepts(field.type):
            raise unsupported(f"the transform {str(transform)!r}", "write")
        return transform.apply(leaf(path), field.type)

    sort_keys = [
        SortKey(
            transformed(each["source-id"], Transform.of(each["transform"])),
            each["direction"] == "desc",
            each["null-order"] == "nulls-last",
        )
        for each in metadata.sort_fields
    ]
    defaults = {
        field.name: pl.lit(pl.Series(parse_json_value(native(field)["write-default"], field))).first()
        for field in schema
        if "write-default" in native(field)
    }
    measured = [path for path, _ in struct_leaves(schema) if metrics_mode(metadata, path) != "none"]
    codec = _CODECS.get(metadata.properties.get("write.parquet.compression-codec", "").lower(), "zstd")
    bloom_filtered = [
        path
        for path, _ in struct_leaves(schema)
        if metadata.properties.get(_BLOOM_FILTER + ".".join(path), "").lower() == "true"
    ]
    size = byte_size(metadata.properties.get("write.target-file-size-bytes")) or TARGET_FILE_SIZE
    return IcebergWriteContext(
        native=metadata,
        places=places,
        metadata=table,
        is_changed=is_changed,
        file_schema=pa.schema(map_fields([pa.field("", pa.struct(schema))], _as_filed)[0].type),
        partition_values={
            each.key: transformed(each.source_id, each.transform) for each in metadata.default_spec
        },
        sort_keys=sort_keys,
        # Iceberg's vectorized reader in Spark learnt the delta encoding only lately.
        tuning=FileTuning(codec, measured, packed=(), bloom_filtered=bloom_filtered, target_size=size),
        rules=lambda: RowRules(_partition_checks(metadata, schema), {}, defaults),
        row_lineage=_LINEAGE if metadata.format_version >= 3 else [],
        # Java's expiry deletes a file that a snapshot removed, even if a later one brought it back.
        features=WriteFeatures(revives_files=False),
    )


def _partition_checks(metadata: IcebergMetadata, schema: pa.Schema) -> dict[str, pl.Expr]:
    """A result that wraps around would hide its rows from the filters of other engines."""
    checks, fields = {}, fields_by_id(schema)
    for each in (each for each in metadata.default_spec if each.transform.name != "void"):
        path, field = fields[each.source_id]
        if (fits := each.transform.fits(leaf(path), field.type)) is not None:
            result = type_name(each.transform.result_type(field.type))
            checks[
                f"Iceberg's rule that the partition {each.transform.term('.'.join(path))} fits {result}"
            ] = fits
    return checks


def _as_filed(field: pa.Field) -> pa.Field:
    if types.is_struct(field.type):
        return field.with_type(pa.struct([inner for inner in field.type if not types.is_null(inner.type)]))
    return field.with_type(filed_type(field))


def _text(value: pa.Scalar) -> str:
    if not value.is_valid:
        return "null"
    return value.as_py().hex() if types.is_large_binary(value.type) else value.cast(pa.string()).as_py()
