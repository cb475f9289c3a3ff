"""The rows that a user hands in, in whichever form, as a schema and a stream."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.schema import BLANK, WHOLE, annotated, check_names, column, map_fields
from dagster_lake.model.types import accepted
from dagster_lake.model.workers import Result, Workers
from dagster_lake.storage.parallel import THREADS
from dagster_lake.storage.parquet_writer import ROW_GROUP_ROWS
from dagster_lake.table.frames.from_pandas import arrow_table

Frame = Any
"""A Polars frame, lazy or not, an Arrow table, batch or stream, or a pandas or Spark frame."""

_PART_BYTES = 128 * 2**20

Batch: TypeAlias = pl.DataFrame | pa.Table


class RowValidator(Protocol):
    """Checks rows as they stream past, and may leave some out."""

    withheld: list[pl.DataFrame]

    def validate(self, batches: Iterable[Batch], schema: pa.Schema) -> Iterator[pl.DataFrame]: ...

    def finish(self) -> None: ...


@dataclass(frozen=True)
class Rows:
    schema: pa.Schema
    """As a table would store the columns. All are nullable."""
    batches: Iterator[Batch]
    """Can be consumed once."""
    workers: Workers = THREADS
    validator: RowValidator | None = None
    parts: Sequence[Iterator[Batch]] = ()
    """The same rows again, if they are in memory and many."""

    def consumed(
        self, work: Callable[[Iterator[Batch]], Result], *, may_split: bool = False
    ) -> Iterable[Result]:
        """Give each worker's rows to `work`. With `may_split`, so is each core's part of a large frame."""
        if not (may_split and self.parts):
            yield work(self.batches)
            return
        with ThreadPoolExecutor(len(self.parts)) as pool:
            done = [pool.submit(work, part) for part in self.parts]
        # What succeeded comes first, so that its files can be deleted.
        yield from (each.result() for each in sorted(done, key=lambda each: each.exception() is not None))

    def through(self, validator: RowValidator) -> "Rows":
        def batches() -> Iterator[Batch]:
            yield from validator.validate(self.batches, self.schema)
            validator.finish()

        return replace(self, batches=batches(), validator=validator, parts=())

    def withheld(self) -> Sequence[pl.DataFrame]:
        return self.validator.withheld if self.validator else ()

    @classmethod
    def of(cls, frame: Frame) -> "Rows":
        """For a frame in this process."""
        if (pandas := sys.modules.get("pandas")) and isinstance(frame, pandas.DataFrame):
            rows = cls.of(table := arrow_table(frame))
            return replace(rows, schema=pa.schema(map(_marked_if_guessed, rows.schema, table.columns)))
        if isinstance(frame, pl.DataFrame | pl.LazyFrame):
            frame = frame.with_columns(_exportable(frame.collect_schema()))
            held = pl.DataFrame(schema=frame.collect_schema()).to_arrow().schema
            batches: Iterable[Batch] = _polars_batches(frame)
        else:
            reader = _arrow_reader(frame)
            held, batches = reader.schema, (pa.Table.from_batches([batch]) for batch in reader)
        return cls(frame_schema(held), iter(batches), parts=_parts(frame))


def frame_schema(held: pa.Schema) -> pa.Schema:
    if not held.names:
        raise SchemaError("the frame has no columns. To write no rows, give an empty frame with columns.")
    return pa.schema(map_fields(table_schema(held), lambda field: field.with_nullable(True)))


def is_spark_frame(frame_class: Any) -> bool:
    """Of a cluster's own session or of Spark Connect."""
    return (
        isinstance(frame_class, type)
        and frame_class.__name__ == "DataFrame"
        and frame_class.__module__.startswith("pyspark.sql.")
    )


def table_schema(schema: Any) -> pa.Schema:
    """A Polars or Arrow schema as a table would store it."""
    if not isinstance(schema, pa.Schema):
        try:
            empty = pl.DataFrame(
                schema={name: _exported(name, dtype) for name, dtype in dict(schema).items()}
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"the schema is neither a Polars nor an Arrow schema ({error}).") from error
        schema = empty.to_arrow().schema
    check_names(schema)
    return pa.schema(accepted(field, field.name) for field in schema)


def are_whole(values: pl.Series) -> bool:
    """Whether they are floats that integers would have become without loss."""
    values = values.alias("values")
    return values.dtype == pl.Float64 and bool(((values == values.floor()) & (values.abs() < 2**53)).all())


def _marked_if_guessed(field: pa.Field, values: pa.ChunkedArray) -> pa.Field:
    if 0 < values.null_count < len(values) and field.type == pa.float64():
        return annotated(field, {WHOLE: "yes"}) if are_whole(pl.Series(values)) else field
    if values.null_count < len(values) or pa.types.is_null(field.type):
        return field
    # pandas falls back on float64, and a condition on text must not stumble over that.
    return annotated(field.with_type(pa.null()) if field.type == pa.float64() else field, {BLANK: "yes"})


def _parts(frame: Frame) -> list[Iterator[Batch]]:
    size = frame.estimated_size() if isinstance(frame, pl.DataFrame) else 0
    with suppress(pa.ArrowTypeError):  # Older Arrow cannot measure views.
        size = frame.nbytes if isinstance(frame, pa.Table) else size
    if (count := min(pl.thread_pool_size(), int(size) // _PART_BYTES)) < 2:
        return []
    rows = -(-len(frame) // count)
    return [Rows.of(frame.slice(start, rows)).batches for start in range(0, len(frame), rows)]


def _exportable(schema: pl.Schema) -> list[pl.Expr]:
    """Casts for the types that Arrow lacks."""
    wanted = {name: _exported(name, dtype) for name, dtype in schema.items()}
    return [column(name).cast(dtype) for name, dtype in wanted.items() if dtype != schema[name]]


def _exported(name: str, dtype: Any) -> Any:
    if dtype == pl.Object:
        raise SchemaError(f"column {name!r} holds Python objects. Convert them to a Polars type.")
    if isinstance(dtype, pl.Struct):
        return pl.Struct({each.name: _exported(f"{name}.{each.name}", each.dtype) for each in dtype.fields})
    if isinstance(dtype, pl.Array):
        return pl.Array(_exported(name, dtype.inner), dtype.size)
    if isinstance(dtype, pl.List):
        return pl.List(_exported(name, dtype.inner))
    if isinstance(dtype, pl.Map):
        return pl.Map(_exported(name, dtype.key), _exported(name, dtype.value))
    return pl.Decimal(38, 0) if dtype in (pl.Int128, pl.UInt128) else dtype


def _polars_batches(frame: pl.DataFrame | pl.LazyFrame) -> Iterator[pl.DataFrame]:
    if isinstance(frame, pl.DataFrame):
        yield from frame.iter_slices(8 * ROW_GROUP_ROWS)
    else:
        yield from frame.collect_batches(chunk_size=ROW_GROUP_ROWS)


def _arrow_reader(frame: Frame) -> pa.RecordBatchReader:
    is_column = isinstance(frame, pa.ChunkedArray) or type(frame).__name__ == "Series"
    if is_column or not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(
            f"it cannot store a {type(frame).__name__}. Give a Polars, Arrow, pandas or Spark frame."
        )
    if isinstance(frame, pa.RecordBatchReader):
        return frame
    return frame.to_reader() if isinstance(frame, pa.Table) else pa.RecordBatchReader.from_stream(frame)
