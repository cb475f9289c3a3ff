"""The Avro schemas of manifest lists and manifests, for format versions 2 and 3."""

from typing import Any

import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.iceberg.metadata.avro import (
    array,
    by_column,
    field_names,
    optional,
    record,
    required,
)
from dagster_lake.formats.iceberg.metadata.schemas import Json

DATA, POSITION_DELETES, EQUALITY_DELETES = 0, 1, 2
EXISTING, ADDED, DELETED = 0, 1, 2

_PLAIN = {
    pa.bool_(): "boolean",
    pa.int32(): "int",
    pa.int64(): "long",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.binary(): "bytes",
}


def list_schema(version: int) -> Json:
    summary = [
        required(509, "contains_null", "boolean"),
        optional(518, "contains_nan", "boolean"),
        optional(510, "lower_bound", "bytes"),
        optional(511, "upper_bound", "bytes"),
    ]
    fields = [
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        optional(507, "partitions", array(508, record("r508", summary))),
        optional(519, "key_metadata", "bytes"),
    ]
    return record("manifest_file", fields + [optional(520, "first_row_id", "long")] * (version >= 3))


def entry_schema(version: int, partition: list[Json]) -> Json:
    file = [
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", record("r102", partition)),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
        optional(108, "column_sizes", by_column(117, 118, "long")),
        optional(109, "value_counts", by_column(119, 120, "long")),
        optional(110, "null_value_counts", by_column(121, 122, "long")),
        optional(137, "nan_value_counts", by_column(138, 139, "long")),
        optional(125, "lower_bounds", by_column(126, 127, "bytes")),
        optional(128, "upper_bounds", by_column(129, 130, "bytes")),
        optional(131, "key_metadata", "bytes"),
        optional(132, "split_offsets", array(133, "long")),
        optional(135, "equality_ids", array(136, "int")),
        optional(140, "sort_order_id", "int"),
        optional(143, "referenced_data_file", "string"),
    ]
    if version >= 3:
        file += [
            optional(142, "first_row_id", "long"),
            optional(144, "content_offset", "long"),
            optional(145, "content_size_in_bytes", "long"),
        ]
    entry = [
        required(0, "status", "int"),
        optional(1, "snapshot_id", "long"),
        optional(3, "sequence_number", "long"),
        optional(4, "file_sequence_number", "long"),
        required(2, "data_file", record("r2", file)),
    ]
    return record("manifest_entry", entry)


def avro_type(dtype: pa.DataType, name: str) -> Any:
    if types.is_decimal(dtype):
        sized = {"type": "fixed", "name": name, "size": decimal_size(dtype)}
        return {**sized, "logicalType": "decimal", "precision": dtype.precision, "scale": dtype.scale}
    if dtype == pa.uuid():
        return {"type": "fixed", "name": name, "size": 16, "logicalType": "uuid"}
    if types.is_fixed_size_binary(dtype):
        return {"type": "fixed", "name": name, "size": dtype.byte_width}
    if types.is_timestamp(dtype):
        return {"type": "long", "logicalType": "timestamp-micros", "adjust-to-utc": dtype.tz is not None}
    if types.is_time(dtype):
        return {"type": "long", "logicalType": "time-micros"}
    return {"type": "int", "logicalType": "date"} if dtype == pa.date32() else _PLAIN[dtype]


def decimal_size(dtype: pa.DataType) -> int:
    return (10**dtype.precision - 1).bit_length() // 8 + 1


LIST_NAMES = field_names(list_schema(3))
ENTRY_NAMES = field_names(entry_schema(3, []))
