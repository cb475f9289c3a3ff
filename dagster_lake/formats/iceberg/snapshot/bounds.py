"""What partition values and file metrics say about a column, for files and for whole manifests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.iceberg.metadata.manifests import Entry
from dagster_lake.formats.iceberg.metadata.schemas import Json, field_id
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata, PartitionField
from dagster_lake.formats.iceberg.metadata.values import Raw, decode_bound, from_raw
from dagster_lake.model.schema import FieldPath, fields_along, is_opaque
from dagster_lake.model.statistics import Bounds, statistic
from dagster_lake.storage.avro.files import uncollected


@dataclass(slots=True)
class _Range:
    low: Raw = None
    high: Raw = None
    may_be_null: bool = True
    may_be_present: bool = True
    may_be_nan: bool = True

    def narrow(self, low: Raw, high: Raw) -> None:
        self.low = max((each for each in (self.low, low) if each is not None and each == each), default=None)
        self.high = min(
            (each for each in (self.high, high) if each is not None and each == each), default=None
        )


@dataclass(frozen=True)
class _Part:
    """A file or a manifest: its spec, its range of each partition field, and of each column."""

    spec_id: int
    partition: Callable[[int, PartitionField, pa.DataType], _Range]
    column: Callable[[int, pa.DataType], _Range]


def file_bounds(
    metadata: IcebergMetadata, schema: pa.Schema, entries: Sequence[Entry], paths: Sequence[FieldPath]
) -> Bounds:
    with uncollected():
        parts = [
            _Part(each.spec_id, partial(_of_value, each), partial(_of_metrics, each)) for each in entries
        ]
        return _bounds(metadata, schema, parts, paths, are_files=True)


def manifest_bounds(
    metadata: IcebergMetadata, schema: pa.Schema, manifests: Sequence[Json], paths: Sequence[FieldPath]
) -> Bounds:
    parts = [
        _Part(each.get("partition_spec_id", -1), partial(_of_summary, each), lambda *_: _Range())
        for each in manifests
    ]
    return _bounds(metadata, schema, parts, paths, are_files=False)


def _bounds(
    metadata: IcebergMetadata,
    schema: pa.Schema,
    parts: list[_Part],
    paths: Sequence[FieldPath],
    *,
    are_files: bool,
) -> Bounds:
    columns: list[pl.Series] = []
    bucketings: dict[FieldPath, list[Callable[[pl.Series], pl.Expr]]] = {}
    for path in paths:
        field = fields_along(schema, path)[-1]
        if types.is_null(dtype := field.type) or is_opaque(schema, path):
            continue
        number = field_id(field)
        sourced = {
            spec_id: [
                (at, each)
                for at, each in enumerate(spec)
                if each.source_id == number
                and each.transform.name != "void"
                and each.transform.accepts(dtype)
            ]
            for spec_id, spec in metadata.specs.items()
        }
        ranges, constants = list[_Range](), list[Raw]()
        buckets: dict[PartitionField, list[_Range]] = {}
        for index, part in enumerate(parts):
            known = part.column(number, dtype)
            for at, each in sourced.get(part.spec_id, ()):
                held = part.partition(at, each, each.transform.result_type(dtype))
                known.narrow(*each.transform.source_range(held.low, held.high, dtype))
                known.may_be_null &= held.may_be_null
                known.may_be_present &= held.may_be_present
                known.may_be_nan &= held.may_be_nan
                if each.transform.name == "bucket":
                    if each not in buckets:
                        buckets[each] = [_Range()] * len(parts)
                    buckets[each][index] = held
                elif each.transform.name == "identity" and len(constants) == index:
                    constants.append(held.low)
            ranges.append(known)
        columns += [
            _series(statistic("min", path), [each.low for each in ranges], dtype),
            _series(statistic("max", path), [each.high for each in ranges], dtype),
            pl.Series(statistic("may_be_null", path), [each.may_be_null for each in ranges], pl.Boolean),
            pl.Series(
                statistic("may_be_present", path), [each.may_be_present for each in ranges], pl.Boolean
            ),
            pl.Series(statistic("may_be_nan", path), [each.may_be_nan for each in ranges], pl.Boolean),
        ]
        if are_files and parts and len(constants) == len(parts):
            columns.append(pl.Series(statistic("value", path), from_raw(constants, dtype)))
        for each, helds in buckets.items():
            ends = [
                pl.Series([getattr(held, end) for held in helds], dtype=pl.Int32) for end in ("low", "high")
            ]
            bucketings.setdefault(path, []).append(partial(_in_buckets, each, dtype, *ends))
    return Bounds(pl.DataFrame(columns) if columns else pl.DataFrame(height=len(parts)), bucketings)


def _in_buckets(
    field: PartitionField, dtype: pa.DataType, low: pl.Series, high: pl.Series, values: pl.Series
) -> pl.Expr:
    wanted = field.transform.buckets(values.drop_nulls(), dtype).unique().sort()
    is_hit = wanted.search_sorted(low, "left") < wanted.search_sorted(high, "right")
    return pl.lit(low.is_null() | high.is_null() | is_hit)


def _series(name: str, values: list[Raw], dtype: pa.DataType) -> pl.Series:
    if types.is_decimal(dtype) or types.is_integer(dtype) or types.is_temporal(dtype):
        # The end of a partition's range can lie beyond the type's.
        limit = 10**dtype.precision if types.is_decimal(dtype) else 2 ** (dtype.bit_width - 1)
        values = [value if value is not None and -limit < value < limit else None for value in values]
    return pl.Series(name, from_raw(values, dtype))


def _of_value(entry: Entry, _: int, field: PartitionField, dtype: pa.DataType) -> _Range:
    value = entry.partition.get(field.id)
    return _Range(value, value, value is None, value is not None, value != value)


def _of_summary(manifest: Json, at: int, _: PartitionField, dtype: pa.DataType) -> _Range:
    if at >= len(summaries := manifest.get("partitions") or ()):
        return _Range()
    summary = summaries[at]
    low, high = (decode_bound(summary.get(end), dtype) for end in ("lower_bound", "upper_bound"))
    return _Range(low, high, summary["contains_null"], True, summary.get("contains_nan") is not False)


def _of_metrics(entry: Entry, number: int, dtype: pa.DataType) -> _Range:
    low, high, nulls, nans = (
        entry.metric(name, number)
        for name in ("lower_bounds", "upper_bounds", "null_value_counts", "nan_value_counts")
    )
    is_all_null = nulls is not None and nulls == entry.file["record_count"]
    return _Range(decode_bound(low, dtype), decode_bound(high, dtype), nulls != 0, not is_all_null, nans != 0)
