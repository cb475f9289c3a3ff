"""A table at one version."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import InputError, VersionNotFoundError, concerning
from dagster_lake.model.expressions import is_plain_test
from dagster_lake.model.file_slice import Slice
from dagster_lake.model.format import NO_VERSION, TableState
from dagster_lake.model.pruning import matching_slices
from dagster_lake.model.reshape import relabel
from dagster_lake.model.schema import listed, map_fields, plain, polars_schema, project
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.metadata.holds import check_not_expired
from dagster_lake.table.scan.executor import live_rows
from dagster_lake.table.scan.reader import RowMeter, lazy_frame
from dagster_lake.table.spark.executor import on_spark, spark_session


class Snapshot:
    """A table at one version. It never changes, whatever is written later."""

    def __init__(
        self, uri: str, state: TableState, meter: RowMeter | None = None, partitions: pl.Expr | None = None
    ) -> None:
        self._uri = uri
        self._state = state
        self._meter = meter
        self._partitions = partitions

    @property
    def version(self) -> int | None:
        return None if self._state.version == NO_VERSION else self._state.version

    @property
    def schema(self) -> pa.Schema:
        return plain(self._state.definition.schema)

    def scan(self) -> pl.LazyFrame:
        """The rows. Collecting reads only the columns and files that the query needs."""
        rows = scan_state(self._uri, self._state, self._meter)
        return rows if self._partitions is None else rows.filter(self._partitions)

    def to_arrow(self) -> pa.Table:
        """The rows, with the table's exact types."""
        return exact_batches(self.scan(), self.schema).read_all()

    def to_spark(self, session: Any = None) -> Any:
        """The rows as a Spark frame, on the given session or the active one."""
        from dagster_lake.table.changes.commit_range import snapshot_feed

        with concerning(self._uri):
            feed = snapshot_feed(self._uri, self._state, None, self._partitions, None)
            return on_spark(session or spark_session(None), feed, "upserts", self._meter)

    def files(self) -> pl.DataFrame:
        """One row a data file: `path`, `size` in bytes, `rows`, and the `dead_rows` among them."""
        with concerning(self._uri):
            return self._state.slice_index()

    def __repr__(self) -> str:
        return f"Snapshot({self._uri!r}, version={self.version})"


def scan_state(uri: str, state: TableState, meter: RowMeter | None = None) -> pl.LazyFrame:
    return scan_slices(uri, state.definition.schema, partial(matching_slices, state), meter)


def scan_slices(
    uri: str, schema: pa.Schema, matching: Callable[[pl.Expr | None], Sequence[Slice]], meter: RowMeter | None
) -> pl.LazyFrame:
    def produce(names: list[str], predicate: pl.Expr | None) -> Iterator[pl.DataFrame]:
        hint = predicate if predicate is not None and is_plain_test(predicate, kinds) else None
        return live_rows(matching(predicate), project(schema, names), hint, meter=meter)

    return lazy_frame(uri, kinds := polars_schema(schema), produce)


def exact_batches(rows: pl.LazyFrame, schema: pa.Schema) -> pa.RecordBatchReader:
    nullable = pa.schema(map_fields(schema, lambda field: field.with_nullable(True)))

    def batches() -> Iterator[pa.RecordBatch]:
        for frame in rows.collect_batches():
            for batch in frame.to_arrow().cast(nullable).to_batches():
                # A cast would refuse the nulls that a NOT NULL field has wherever its parent is null.
                arrays = [
                    values if values.type == kind else relabel(pa.concat_arrays([values]), kind)
                    for values, kind in zip(batch.columns, schema.types, strict=True)
                ]
                yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def resolve_state(access: Access, version: int | str | None, timestamp: datetime | str | None) -> TableState:
    if version is not None and timestamp is not None:
        raise InputError("both a version and a timestamp were given. Give one.")
    head = access.head()
    if timestamp is not None:
        version = access.format.version_at(parse_timestamp(timestamp))
    if version is None or (number := version_number(access, version)) == head.version:
        return head
    state = access.format.state(number)
    check_not_expired(access, state)
    return state


def version_number(access: Access, version: object) -> int:
    """Of a version given as its number, or as the name of a tag or a branch."""
    if isinstance(version, int) and not isinstance(version, bool):
        return version
    if not isinstance(version, str):
        raise InputError(
            f"a version is a whole number or a name, not {version!r}. Take one from `history()`."
        )
    if version in (named := access.format.named_versions()):
        return named[version]
    if not re.fullmatch(r"-?\d+", version):
        raise VersionNotFoundError(
            f"no tag or branch is named {version!r}. It has: {listed(named) or 'none'}."
        )
    return int(version)


def parse_timestamp(timestamp: datetime | str) -> datetime:
    try:
        moment = timestamp if isinstance(timestamp, datetime) else datetime.fromisoformat(timestamp)
    except (ValueError, TypeError) as error:
        raise InputError(f"{timestamp!r} is not a time. Write it like '2025-01-31T09:00:00Z'.") from error
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
