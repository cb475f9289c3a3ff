"""What changed in a table between two versions."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Self

import polars as pl

from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.schema import CHANGE_COLUMNS, CHANGE_TYPE, COMMIT_TIMESTAMP, COMMIT_VERSION, listed
from dagster_lake.table.changes.feed import (
    LABELS,
    TIME_LABEL,
    TYPE_LABEL,
    VERSION_LABEL,
    ChangeFeed,
    FeedOutput,
    GivenFeed,
    labels,
)
from dagster_lake.table.frames.source import Frame
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.scan import has_rows
from dagster_lake.table.spark.executor import Cluster, SparkFrame, spark_session
from dagster_lake.table.spark.read import on_spark

_PUBLIC_NAMES = {TYPE_LABEL: CHANGE_TYPE, VERSION_LABEL: COMMIT_VERSION, TIME_LABEL: COMMIT_TIMESTAMP}


class Changes:
    """The rows that changed in a table, as lazy frames.

    As the annotation of an asset's input, it asks for only what the asset has not consumed yet.

    Example::

        @lake_asset(mode="merge", primary_key=["id"])
        def silver(bronze: Changes) -> pl.LazyFrame:
            return bronze.upserts
    """

    def __init__(
        self,
        feed: ChangeFeed | Callable[[], ChangeFeed],
        spark_remote: str | None = None,
        meter: ReadMeter | None = None,
    ) -> None:
        self._source = feed
        self._spark_remote, self._meter = spark_remote, meter
        self._session: Any = None
        self._frame_was_taken = self._deletes_were_taken = False

    @property
    def _feed(self) -> ChangeFeed:
        # A step's inputs load one by one, and what each holds can depend on the last.
        return self._source if isinstance(self._source, ChangeFeed) else self._source()

    @classmethod
    def of(cls, inserts: Frame | None = None, deletes: Frame | None = None) -> Self:
        """Make changes from the given rows, for a unit test of an asset's function.

        Args:
            inserts: The rows of `upserts`.
            deletes: The rows of `deletes`.

        Example::

            changes = Changes.of(inserts=pl.DataFrame({"id": [1, 2]}))
        """
        return cls(GivenFeed(_given_rows(inserts, deletes)))

    @property
    def frame(self) -> pl.LazyFrame:
        """The table's columns plus `_change_type`, `_commit_version` and `_commit_timestamp`."""
        return self._labelled().rename(_PUBLIC_NAMES)

    def _labelled(self) -> pl.LazyFrame:
        self._frame_was_taken = True
        rows = self._feed.labelled()
        if taken := [name for name in CHANGE_COLUMNS if name in rows.collect_schema()]:
            raise SchemaError(
                f"the source has its own column {listed(taken)}, so `.frame` cannot add it. "
                "Use `.upserts` and `.deletes`, or ask for the other columns only."
            )
        return rows

    @property
    def upserts(self) -> pl.LazyFrame:
        """Inserted rows and the new form of updated ones, in commit order. May repeat an unchanged row."""
        return self._feed.upserts()

    @property
    def deletes(self) -> pl.LazyFrame:
        """Deleted rows, in commit order."""
        self._deletes_were_taken = True
        return self._feed.deletes()

    @property
    def is_full(self) -> bool:
        """Whether these are all of the table's rows, as inserts."""
        return self._feed.is_full

    @property
    def is_empty(self) -> bool:
        return self._feed.is_empty()

    def to_spark(self, session: Any = None) -> "SparkChanges":
        """The same changes, as Spark frames.

        Args:
            session: By default the resource's `spark_remote`, or else the active Spark session.

        Example::

            table.changes().to_spark(spark).upserts.count()
        """
        self._session = session or spark_session(self._spark_remote)
        return SparkChanges(self)

    def _on_spark(self, output: FeedOutput) -> SparkFrame:
        return on_spark(self._session, self._feed, output, self._meter)


class SparkChanges:
    """The frames of `Changes`, which executors work out. Their rows have no order."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    @property
    def frame(self) -> SparkFrame:
        names = self._changes._labelled().collect_schema().names()
        return self._changes._on_spark("labelled").toDF(*(_PUBLIC_NAMES.get(name, name) for name in names))

    @property
    def upserts(self) -> SparkFrame:
        return self._changes._on_spark("upserts")

    @property
    def deletes(self) -> SparkFrame:
        self._changes._deletes_were_taken = True
        return self._changes._on_spark("deletes")


def overlooked(changes: Changes, *, updates_matter: bool) -> bool:
    """Whether they take rows back, and their reader never asked about that."""
    feed = changes._feed
    # To a merge, a frame whose change types were dropped unread would give deleted rows as new ones.
    is_blind = (
        not updates_matter
        and feed.labelled_reads
        and all(TYPE_LABEL not in each for each in feed.labelled_reads)
    )
    if changes._deletes_were_taken or (changes._frame_was_taken and not is_blind) or feed.is_full:
        return False
    if changes._session is not None:
        if not feed.scan_tasks("deletes"):
            return False
        taken_back = on_spark(changes._session, feed, "labelled" if updates_matter else "deletes", None)
        is_old = f"{TYPE_LABEL} in ('delete', 'update_preimage')" if updates_matter else "true"
        return Cluster(changes._session).has_rows(taken_back.where(is_old))
    return has_rows(feed.of_type("delete", "update_preimage") if updates_matter else feed.deletes())


def _given_rows(inserts: Frame | None, deletes: Frame | None) -> pl.LazyFrame:
    now = datetime.now(UTC)
    parts = [
        (rows if isinstance(rows, pl.LazyFrame) else pl.LazyFrame(rows)).with_columns(
            **labels(change_type, 0, now)
        )
        for change_type, rows in (("delete", deletes), ("insert", inserts))
        if rows is not None
    ]
    if not parts:
        raise InputError("`Changes.of` needs `inserts` or `deletes`, if only an empty frame for its columns.")
    return pl.concat(parts, how="diagonal_relaxed").select(pl.exclude(*LABELS), *LABELS)
