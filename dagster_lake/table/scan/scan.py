"""The rows of a version as a lazy frame, which skips the files and columns that a query does not need."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import polars as pl
import pyarrow as pa

from dagster_lake.model.filters.expressions import is_plain_test
from dagster_lake.model.filters.predicate import Where, condition
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.model.format import TableState
from dagster_lake.model.reshape import relabel
from dagster_lake.model.schema import columns, map_fields, polars_schema, project
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.reader import Selection, lazy_frame
from dagster_lake.table.scan.shared_scan import SharedScan


def scan_state(
    uri: str,
    state: TableState,
    meter: ReadMeter | None = None,
    shared: SharedScan | None = None,
    input_name: str | None = None,
) -> pl.LazyFrame:
    def matching(predicate: pl.Expr | None) -> list[Selection]:
        return list(map(Selection, matching_slices(state, predicate)))

    return scan_selections(uri, state.metadata.schema, matching, meter, shared, input_name)


def scan_selections(
    uri: str,
    schema: pa.Schema,
    matching: Callable[[pl.Expr | None], Sequence[Selection]],
    meter: ReadMeter | None,
    shared: SharedScan | None = None,
    input_name: str | None = None,
) -> pl.LazyFrame:
    def produce(names: list[str], predicate: pl.Expr | None) -> Iterable[pl.DataFrame]:
        hint = predicate if predicate is not None and is_plain_test(predicate, dtypes) else None
        return (shared or SharedScan()).rows(matching(predicate), schema, names, hint, meter)

    return lazy_frame(uri, dtypes := polars_schema(schema), produce, input_name)


def exact_batches(rows: pl.LazyFrame, schema: pa.Schema) -> pa.RecordBatchReader:
    nullable = pa.schema(map_fields(schema, lambda field: field.with_nullable(True)))

    def batches() -> Iterator[pa.RecordBatch]:
        for frame in rows.collect_batches():
            for batch in frame.to_arrow().cast(nullable).to_batches():
                # A cast would refuse the nulls that a NOT NULL field has wherever its parent is null.
                arrays = [
                    values if values.type == dtype else relabel(pa.concat_arrays([values]), dtype)
                    for values, dtype in zip(batch.columns, schema.types, strict=True)
                ]
                yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def narrowed(
    rows: pl.LazyFrame, schema: pa.Schema, names: Sequence[str] | None, where: Where | None
) -> pl.LazyFrame:
    if where is not None:
        rows = rows.filter(condition(where, polars_schema(schema)))
    return rows if names is None else rows.select(columns(project(schema, names).names))


def has_rows(rows: pl.LazyFrame) -> bool:
    return rows.head(1).select(pl.len()).collect().item() > 0
