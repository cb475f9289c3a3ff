"""Describe a new data file for a manifest."""

import re
import sys

import polars as pl
import pyarrow as pa

from dagster_lake.formats.iceberg.metadata.schemas import Json, field_id, filed_type
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.formats.iceberg.metadata.values import encode_bound, rounded_up, to_raw
from dagster_lake.model.commit import NewFile
from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import FieldPath, struct_leaves
from dagster_lake.model.statistics import Measure, statistic

_ENDS: tuple[Measure, Measure] = ("min", "max")
_METRICS = ("value_counts", "null_value_counts", "nan_value_counts", "lower_bounds", "upper_bounds")


def metrics_mode(metadata: IcebergMetadata, path: FieldPath) -> str:
    default = metadata.properties.get("write.metadata.metrics.default", "truncate(16)")
    mode = metadata.properties.get(f"write.metadata.metrics.column.{'.'.join(path)}", default).lower()
    if not re.fullmatch(r"none|counts|full|truncate\([1-9]\d*\)", mode):
        raise InputError(f"its metrics mode is {mode!r}. Set it to none, counts, truncate(n) or full.")
    return mode


def file_metrics(files: list[NewFile], metadata: IcebergMetadata, schema: pa.Schema) -> list[Json]:
    measured = {values.name: to_raw(values) for values in pl.concat(file.statistics for file in files)}
    described: list[Json] = [{name: [] for name in _METRICS} for _ in files]
    for path, field in struct_leaves(schema):
        if statistic("nulls", path) not in measured or (mode := metrics_mode(metadata, path)) == "none":
            continue
        length = int(mode[len("truncate(") : -1]) if mode.startswith("truncate") else sys.maxsize
        for index, (file, metrics) in enumerate(zip(files, described, strict=True)):
            low, high = (None if mode == "counts" else measured[statistic(end, path)][index] for end in _ENDS)
            if filed_type(field) in (pa.string(), pa.binary()) and isinstance(low, str | bytes):
                low, high = low[:length], rounded_up(high, length)
            nans = measured.get(statistic("nans", path))
            values = (
                file.rows,
                measured[statistic("nulls", path)][index],
                nans and nans[index],
                None if low is None else encode_bound(low, field.type, is_upper=False),
                None if high is None else encode_bound(high, field.type, is_upper=True),
            )
            for name, value in zip(_METRICS, values, strict=True):
                if value is not None:
                    metrics[name].append({"key": field_id(field), "value": value})
    return described
