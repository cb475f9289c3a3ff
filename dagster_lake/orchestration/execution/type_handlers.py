"""Give an input in the form that its annotation asks for."""

import sys
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import plain, project
from dagster_lake.orchestration.config.locations import spark_remote
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.table.api.snapshot import Snapshot
from dagster_lake.table.changes.snapshot_feed import snapshot_feed
from dagster_lake.table.frames.source import is_spark_frame
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.scan.scan import exact_batches
from dagster_lake.table.spark.executor import spark_session
from dagster_lake.table.spark.read import on_spark


def wanted_form(annotation: Any) -> Any:
    """`X | None` asks for an X, and no annotation for a LazyFrame."""
    if get_origin(annotation) in (Union, UnionType):
        others = [each for each in get_args(annotation) if each is not NoneType]
        annotation = others[0] if len(others) == 1 else annotation
    return pl.LazyFrame if annotation in (Any, object, None) else annotation


def load(source: Source, form: Any, lake: Lake) -> object:
    if is_spark_frame(form):
        feed = snapshot_feed(source.handle.name, source.state, source.columns, source.condition, None)
        return on_spark(spark_session(spark_remote(lake)), feed, "upserts", source.meter)
    loaders: dict[Any, Callable[[Source], object]] = {
        pl.LazyFrame: Source.scan,
        pl.DataFrame: lambda source: source.scan().collect(),
        pa.Table: lambda source: _batches(source).read_all(),
        pa.RecordBatchReader: _batches,
        Snapshot: _snapshot,
    }
    if pandas := sys.modules.get("pandas"):
        # Arrow-backed columns, since NumPy's would turn an integer column with nulls into floats.
        loaders[pandas.DataFrame] = lambda source: (
            _batches(source).read_all().to_pandas(types_mapper=pandas.ArrowDtype)
        )
    if form not in loaders:
        raise InputError(
            f"input {source.name!r} cannot be loaded as {form}. Annotate it as pl.LazyFrame, pl.DataFrame, "
            "pa.Table, pa.RecordBatchReader, pd.DataFrame, pyspark.sql.DataFrame, Snapshot or Changes."
        )
    return loaders[form](source)


def _batches(source: Source) -> pa.RecordBatchReader:
    schema = plain(source.state.metadata.schema)
    return exact_batches(source.scan(), schema if source.columns is None else project(schema, source.columns))


def _snapshot(source: Source) -> Snapshot:
    if source.columns is not None or source.where is not None:
        raise InputError(f"input {source.name!r} is a whole Snapshot, so it takes no `columns` or `where`.")
    return Snapshot(source.handle.name, source.state, source.meter, source.condition)
