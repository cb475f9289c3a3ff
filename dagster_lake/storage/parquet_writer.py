"""Write Parquet data files and measure their columns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Protocol

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from dagster_lake.model.commit import NewFile
from dagster_lake.model.errors import StorageError, UnsupportedError
from dagster_lake.model.format import FileTuning
from dagster_lake.model.reshape import by_name, relabel, reshape_column
from dagster_lake.model.schema import (
    FIELD_ID,
    FieldPath,
    SchemaKey,
    annotation,
    columns,
    leaf,
    stored_name,
    stored_path,
    struct_leaves,
)
from dagster_lake.model.statistics import Measure, statistic
from dagster_lake.model.types import children, shape, with_children

ROW_GROUP_ROWS = 128 * 1024
"""Small enough that fetching a few changed rows decodes little else."""

WRITES_BLOOM_FILTERS = pa.cpp_version_info.major >= 24

_SAMPLE_ROWS = 8192
_BLOOM_ERROR = 0.01
_FILE = "_lake_file"
_VIEWS = {pa.large_string(): pa.string_view(), pa.large_binary(): pa.binary_view()}


class Sink(Protocol):
    path: str
    size: int
    closed: bool

    def write(self, data: bytes) -> int: ...

    def close(self) -> None: ...


def check_writable(tuning: FileTuning) -> None:
    """Call this before a file is created, so that a refusal leaves none behind."""
    if tuning.bloom_filtered and not WRITES_BLOOM_FILTERS:
        raise UnsupportedError(
            f"it asks for bloom filters, which pyarrow {pa.__version__} cannot write. "
            "Upgrade pyarrow to 24 or later."
        )


class _Encoding:
    def __init__(self, schema: pa.Schema, tuning: FileTuning, sample: pl.DataFrame, rows: int) -> None:
        """`sample` is some of the rows to come, and `rows` about how many a row group will have."""
        self._schema = schema
        self._stored, self.measures = _prepared(SchemaKey(schema), tuple(tuning.measured))
        packed = [stored_name(field) for field in schema if field.name in tuning.packed]
        self._options = {
            "compression": tuning.compression,
            "use_dictionary": [name for name in _repetitive_leaves(schema, sample) if name not in packed],
            "column_encoding": dict.fromkeys(packed, "DELTA_BINARY_PACKED"),
            "data_page_version": "1.0",  # Not every engine reads version 2.
            "store_schema": False,
            "store_decimal_as_integer": not tuning.decimals_as_bytes,
            "write_page_checksum": True,
        }
        if bloom_filters := {
            ".".join(stored_path(schema, path)): {"ndv": max(1, rows), "fpp": _BLOOM_ERROR}
            for path, field in struct_leaves(schema)
            if path in tuning.bloom_filtered and not types.is_boolean(field.type)
        }:
            self._options["bloom_filter_options"] = bloom_filters

    def writer(self, sink: Sink | pa.NativeFile) -> pq.ParquetWriter:
        return pq.ParquetWriter(sink, self._stored, **self._options)

    def stored(self, frame: pl.DataFrame) -> pa.Table:
        values = frame.to_arrow(compat_level=pl.CompatLevel.newest())  # So text is not copied.
        stored = [
            held
            if (held := values[field.name]).type == target.type and not children(field.type)
            else _converted(frame.get_column(field.name), field, target.type)
            for field, target in zip(self._schema, self._stored, strict=True)
        ]
        return pa.Table.from_arrays(stored, schema=self._stored)


class SmallFiles:
    """Many files of few rows, converted and measured at once, since that costs more than writing one."""

    def __init__(
        self, schema: pa.Schema, tuning: FileTuning, rows: pl.DataFrame, sizes: Sequence[int]
    ) -> None:
        """`rows` are those of all files in order, and `sizes` how many each has."""
        self._encoding = _Encoding(schema, tuning, rows, max(sizes))
        self._rows, self._starts = self._encoding.stored(rows), [0, *accumulate(sizes)]
        numbered = rows.with_columns(pl.Series(_FILE, np.repeat(np.arange(len(sizes)), sizes)))
        measured = numbered.group_by(_FILE, maintain_order=True).agg(pl.len(), **self._encoding.measures)
        self._statistics = measured.drop(_FILE)

    def encoded(self, number: int) -> bytes:
        start, end = self._starts[number : number + 2]
        with self._encoding.writer(content := pa.BufferOutputStream()) as writer:
            writer.write_table(self._rows.slice(start, end - start))
        return content.getvalue().to_pybytes()

    def described(self, number: int, path: str, size: int, partition: Mapping[str, pa.Scalar]) -> NewFile:
        start, end = self._starts[number : number + 2]
        return NewFile(path, size, end - start, partition, self._statistics.slice(number, 1))


class ParquetFileWriter:
    def __init__(self, upload: Sink, schema: pa.Schema, tuning: FileTuning, sample: pl.DataFrame) -> None:
        """`sample` is some of the rows to come, from which encodings are chosen."""
        self._encoding = _Encoding(schema, tuning, sample, sample.height)
        self._partials: list[pl.DataFrame] = []
        self._rows = 0
        self._upload = upload
        self._writer = self._encoding.writer(upload)

    @property
    def size(self) -> int:
        return self._upload.size

    def write(self, frame: pl.DataFrame) -> None:
        self._writer.write_table(self._encoding.stored(frame), ROW_GROUP_ROWS)
        self._partials.append(frame.select(pl.len(), **self._encoding.measures))
        self._rows += frame.height

    def finish(self, partition: Mapping[str, pa.Scalar]) -> NewFile:
        self._writer.close()
        self._upload.close()
        statistics = self._partials[0] if self._partials else pl.DataFrame()
        if len(self._partials) > 1:
            statistics = pl.concat(self._partials).select(
                pl.col("^min .*$").min(), pl.col("^max .*$").max(), pl.col("^(len|nulls .*|nans .*)$").sum()
            )
            statistics = statistics.select(self._partials[0].columns)
        return NewFile(self._upload.path, self.size, self._rows, partition, statistics)

    def abandon(self) -> None:
        with suppress(StorageError):  # The failure that led here is the one to report.
            self._upload.close()
        self._writer.close()


@lru_cache(maxsize=32)
def _prepared(key: SchemaKey, measured: Sequence[FieldPath]) -> tuple[pa.Schema, Mapping[str, pl.Expr]]:
    """Kept, since it takes as long as writing a small file."""
    stored = [field.with_type(_VIEWS.get(field.type, field.type)) for field in map(_as_stored, key.schema)]
    return pa.schema(stored), _measures(key.schema, measured)


def _converted(values: pl.Series, field: pa.Field, dtype: pa.DataType) -> pa.ChunkedArray:
    reshaped = reshape_column(values.to_frame().to_arrow().column(0), field, by_name)
    return pa.chunked_array([relabel(chunk, dtype) for chunk in reshaped.chunks])


def _measures(schema: pa.Schema, measured: Sequence[FieldPath]) -> dict[str, pl.Expr]:
    expressions: dict[str, pl.Expr] = {}
    for path, field in struct_leaves(schema):
        if path not in measured:
            continue
        value = leaf(path)
        measures: dict[Measure, pl.Expr] = {"nulls": value.null_count()}
        if types.is_floating(field.type):
            measures["nans"] = value.is_nan().sum()
            value = value.fill_nan(None)
        measures |= {"min": value.min(), "max": value.max()}
        expressions |= {statistic(name, path): expression for name, expression in measures.items()}
    return expressions


def _repetitive_leaves(schema: pa.Schema, sample: pl.DataFrame) -> Iterator[str]:
    """A dictionary of values that hardly repeat slows both writing and reading."""
    sample = sample.head(_SAMPLE_ROWS)
    plain = [name for name, dtype in sample.schema.items() if not dtype.is_nested()]
    distinct = sample.select(each.n_unique() for each in columns(plain)).row(0, named=True) if plain else {}
    for field in schema:
        if field.name not in distinct or distinct[field.name] < 0.9 * sample.height:
            yield from _leaf_names(stored_name(field), field.type)


def _leaf_names(name: str, dtype: pa.DataType) -> Iterator[str]:
    if shape(dtype) == "leaf":
        yield name
    between = {"list": ".list", "map": ".key_value"}.get(shape(dtype), "")
    for child in children(dtype):
        yield from _leaf_names(f"{name}{between}.{stored_name(child)}", child.type)


def _as_stored(field: pa.Field) -> pa.Field:
    inner = [_as_stored(child) for child in children(field.type)]
    if shape(field.type) == "list":
        dtype = pa.large_list(inner[0])
    else:
        large = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
        dtype = large.get(field.type) or with_children(field.type, inner)
    field_id = annotation(field, FIELD_ID)
    return pa.field(stored_name(field), dtype, field.nullable, {FIELD_ID: field_id} if field_id else None)
