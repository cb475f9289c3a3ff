"""A table at one version."""

from typing import Any

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import error_context
from dagster_lake.model.format import NO_VERSION, TableState
from dagster_lake.model.schema import plain
from dagster_lake.table.changes.snapshot_feed import snapshot_feed
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.scan import exact_batches, scan_state
from dagster_lake.table.spark.executor import spark_session
from dagster_lake.table.spark.read import on_spark


class Snapshot:
    """A table at one version. It never changes, whatever is written later.

    Example::

        snapshot = table.snapshot()
        snapshot.version, snapshot.schema
    """

    def __init__(
        self, uri: str, state: TableState, meter: ReadMeter | None = None, partitions: pl.Expr | None = None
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
        return plain(self._state.metadata.schema)

    def scan(self) -> pl.LazyFrame:
        """Read the rows lazily. Collecting reads only the columns and files that the query needs.

        Example::

            table.snapshot().scan().select("amount").sum().collect()
        """
        rows = scan_state(self._uri, self._state, self._meter)
        return rows if self._partitions is None else rows.filter(self._partitions)

    def to_arrow(self) -> pa.Table:
        """Read the rows, with the table's exact types.

        Example::

            table.snapshot().to_arrow()
        """
        return exact_batches(self.scan(), self.schema).read_all()

    def to_spark(self, session: Any = None) -> Any:
        """The rows as a Spark frame, which the executors read from storage.

        Args:
            session: By default the active Spark session.

        Example::

            table.snapshot().to_spark(spark).count()
        """
        with error_context(self._uri):
            feed = snapshot_feed(self._uri, self._state, None, self._partitions, None)
            return on_spark(session or spark_session(None), feed, "upserts", self._meter)

    def files(self) -> pl.DataFrame:
        """One row for each data file: `path`, `size` in bytes, `rows`, and the `dead_rows` among them.

        Example::

            table.snapshot().files()["size"].sum()
        """
        with error_context(self._uri):
            return self._state.slice_index()

    def __repr__(self) -> str:
        return f"Snapshot({self._uri!r}, version={self.version})"
