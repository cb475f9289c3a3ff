"""The public face of a table."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

import polars as pl
import pyarrow as pa

from dagster_lake.model.capabilities import (
    SupportsPendingCommits,
    SupportsQueryTypes,
    SupportsRefs,
    named_versions,
)
from dagster_lake.model.column_names import names_of
from dagster_lake.model.errors import InputError, UnsupportedError, VersionNotFoundError, error_context
from dagster_lake.model.filters.predicate import Where
from dagster_lake.model.format import NO_VERSION
from dagster_lake.model.keyword_options import showing_options
from dagster_lake.model.schema import listed, plain
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.parallel import THREADS
from dagster_lake.table.api.changes import Changes
from dagster_lake.table.api.rows import rows_of
from dagster_lake.table.api.snapshot import Snapshot
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.changes.difference import Difference, Side
from dagster_lake.table.changes.snapshot_feed import full_feed
from dagster_lake.table.frames.source import Frame, table_schema
from dagster_lake.table.maintenance.compaction import CompactionResult, compact
from dagster_lake.table.maintenance.compaction_plan import CompactionRule
from dagster_lake.table.maintenance.expire import ExpiryResult, expire, retained_commits
from dagster_lake.table.maintenance.orphans import remove_orphans
from dagster_lake.table.maintenance.restore import restore
from dagster_lake.table.merge.scd2 import HistoryMerge, HistoryRule
from dagster_lake.table.merge.upsert import Merge, MergeRule
from dagster_lake.table.metadata.file_options import FileKeywords, FileOptions
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import Hold, active_holds, holding, release_holds
from dagster_lake.table.metadata.schema_compat import check_columns_carry_over
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.metadata.time_travel import resolve_state, version_number
from dagster_lake.table.spark.executor import Cluster
from dagster_lake.table.state.tombstones import DEFAULT_RETENTION
from dagster_lake.table.transaction.attempt import WriteResult
from dagster_lake.table.transaction.commit import commit
from dagster_lake.table.write import alter
from dagster_lake.table.write.append import Append, ReplaceWhere
from dagster_lake.table.write.delete_update import Delete, Update

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _named_in_errors(
    method: Callable[Concatenate["Table", _Arguments], _Result],
) -> Callable[Concatenate["Table", _Arguments], _Result]:
    @wraps(method)
    def call(table: "Table", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with error_context(table._handle.name):
            return method(table, *args, **kwargs)

    return call


@dataclass(frozen=True)
class HistoryEntry:
    """One commit. The row counts are None for another engine's."""

    version: int
    timestamp: datetime
    operation: str
    changes_rows: bool
    rows_inserted: int | None
    rows_updated: int | None
    rows_deleted: int | None
    state: str = "completed"
    """Or "requested" or "inflight", for a Hudi instant that no reader sees yet."""
    run_id: str | None = None
    """Of the Dagster run that made it, or of a rollback."""


class Table:
    """A live table: every call starts from its newest version.

    `open_table`, `create_table` and `LakeResource.table` give one.

    Example::

        table = open_table("lake/orders")
        table.version, table.schema
    """

    def __init__(self, handle: TableHandle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"Table({self.uri!r}, format={self.format!r})"

    @property
    def uri(self) -> str:
        return self._handle.store.uri

    @property
    def format(self) -> str:
        return self._handle.format.name

    @property
    def version(self) -> int | None:
        """The newest version, or None before any."""
        with error_context(self.uri):
            state = self._handle.format.latest()
        return state.version if state and state.version != NO_VERSION else None

    @property
    def schema(self) -> pa.Schema:
        return plain(self._metadata().schema)

    @property
    def primary_key(self) -> list[str]:
        return list(self._metadata().primary_key)

    @property
    def partition_by(self) -> list[str]:
        return list(self._metadata().partition_by)

    @property
    def sort_by(self) -> list[str]:
        return list(self._metadata().sort_by)

    @property
    def cluster_by(self) -> list[str]:
        with error_context(self._handle.name):
            return list(FileOptions.of(self._metadata()).cluster_by or ())

    @property
    def properties(self) -> dict[str, str]:
        return dict(self._metadata().properties)

    @property
    def constraints(self) -> dict[str, str]:
        return dict(self._metadata().constraints)

    @_named_in_errors
    def snapshot(
        self,
        version: int | str | None = None,
        timestamp: datetime | str | None = None,
        *,
        read_optimized: bool = False,
        meta_columns: bool = False,
    ) -> Snapshot:
        """The table at one version, which never changes.

        Args:
            version: A version's number, or the name of a tag or a branch. By default the newest version.
            timestamp: In place of `version`, the version that was current at this time. UTC unless it has a
                zone.
            read_optimized: Skip Hudi's log files, and so the changes that await compaction.
            meta_columns: Show Hudi's `_hoodie_*` columns.

        Example::

            before = table.snapshot(timestamp=datetime.now(UTC))
        """
        state = resolve_state(self._handle, version, timestamp)
        if isinstance(state, SupportsQueryTypes):
            state = state.without_logs() if read_optimized else state
            state = state.with_meta_columns() if meta_columns else state
        return Snapshot(self._handle.name, state)

    def scan(self, version: int | str | None = None, timestamp: datetime | str | None = None) -> pl.LazyFrame:
        """Read the rows lazily. The version is chosen now, not when the frame is collected.

        Args:
            version: A version's number, or the name of a tag or a branch. By default the newest version.
            timestamp: In place of `version`, the version that was current at this time. UTC unless it has a
                zone.

        Example::

            table.scan().filter(pl.col("region") == "EU").collect()
        """
        return self.snapshot(version, timestamp).scan()

    def to_arrow(self, version: int | str | None = None, timestamp: datetime | str | None = None) -> pa.Table:
        """Read the rows, with the table's exact types.

        Args:
            version: A version's number, or the name of a tag or a branch. By default the newest version.
            timestamp: In place of `version`, the version that was current at this time. UTC unless it has a
                zone.

        Example::

            table.to_arrow(version=table.version)
        """
        return self.snapshot(version, timestamp).to_arrow()

    @_named_in_errors
    def append(self, rows: Frame, *, schema_mode: SchemaMode = "strict") -> WriteResult:
        """Add rows. Keys are not checked: use `merge` for that.

        Args:
            rows: A Polars, Arrow, pandas or Spark frame.
            schema_mode: "strict" refuses a frame with other columns, and "merge" adds and widens columns.

        Example::

            table.append(rows)
        """
        return commit(self._handle, Append(rows_of(rows), schema_mode))

    @_named_in_errors
    def overwrite(
        self, rows: Frame, where: Where | None = None, *, schema_mode: SchemaMode = "strict"
    ) -> WriteResult:
        """Replace all rows, or only those that meet a condition.

        Args:
            rows: A Polars, Arrow, pandas or Spark frame.
            where: The rows to replace, as a Polars expression or SQL text. Every new row must meet it too.
            schema_mode: "strict" refuses a frame with other columns, and "merge" adds and widens columns.
                Without `where`, "overwrite" replaces the schema.

        Example::

            table.overwrite(rows.filter(region="EU"), where="region = 'EU'")
        """
        if where is None:
            return commit(self._handle, Append(rows_of(rows), schema_mode, replaces_rows=True))
        return commit(self._handle, ReplaceWhere(rows_of(rows), where, schema_mode))

    @_named_in_errors
    def merge(
        self,
        rows: Frame,
        on: str | Sequence[str] | None = None,
        sequence_by: str | Sequence[str] | None = None,
        delete_when: Where | None = None,
        *,
        skip_unchanged: bool = False,
        tombstone_retention: timedelta = DEFAULT_RETENTION,
        schema_mode: SchemaMode = "strict",
        update_columns: Sequence[str] | None = None,
        insert_only: bool = False,
        delete_missing: bool = False,
    ) -> WriteResult:
        """Insert, replace or delete one row for each key.

        Args:
            rows: A Polars, Arrow, pandas or Spark frame.
            on: The key. By default the table's primary key.
            sequence_by: The columns that order a key's events. One older than the stored row is ignored.
            delete_when: The rows that meet this condition delete their key.
            skip_unchanged: Compare whole rows, and leave equal ones alone.
            tombstone_retention: With `sequence_by`, how long a delete is remembered, so that an older event
                that arrives late cannot undo it.
            schema_mode: "strict" refuses a frame with other columns, and "merge" adds and widens columns.
            update_columns: Change only these columns in a stored row. The frame may lack the others.
            insert_only: Add the first row of each new key, and ignore all other rows.
            delete_missing: Treat the rows as a whole snapshot, and delete the keys that they lack.

        Example::

            table.merge(rows, sequence_by="updated_at", delete_when="amount = 0")
        """
        rule = MergeRule(
            names_of(on),
            names_of(sequence_by) or (),
            delete_when,
            skip_unchanged,
            tombstone_retention,
            update_columns=names_of(update_columns),
            insert_only=insert_only,
            delete_missing=delete_missing,
        )
        return commit(self._handle, Merge(rows_of(rows), rule, schema_mode))

    @_named_in_errors
    def merge_history(
        self,
        rows: Frame,
        on: str | Sequence[str] | None = None,
        *,
        sequence_by: str,
        delete_when: Where | None = None,
        track_columns: Sequence[str] | None = None,
        tombstone_retention: timedelta = DEFAULT_RETENTION,
        schema_mode: SchemaMode = "strict",
    ) -> WriteResult:
        """Apply events to a table that keeps each version of a key, with `valid_from` and `valid_to`.

        Args:
            rows: A Polars, Arrow, pandas or Spark frame.
            on: The key. By default the table's primary key.
            sequence_by: The column that orders a key's events. Its values become `valid_from` and `valid_to`.
            delete_when: The rows that meet this condition end their key's current version.
            track_columns: The columns whose change starts a new version. By default all but the key and
                `sequence_by`.
            tombstone_retention: How late an event can arrive and still be put in its exact place.
            schema_mode: "strict" refuses a frame with other columns, and "merge" adds and widens columns.

        Example::

            table.merge_history(rows, on="order_id", sequence_by="updated_at", schema_mode="merge")
        """
        rule = HistoryRule(
            names_of(on), sequence_by, delete_when, names_of(track_columns), tombstone_retention
        )
        return commit(self._handle, HistoryMerge(rows_of(rows), rule, schema_mode))

    @_named_in_errors
    def delete(self, where: Where) -> WriteResult:
        """Delete the rows that meet a condition.

        Args:
            where: A Polars expression, or a condition in SQL text.

        Example::

            table.delete("amount < 5")
        """
        return commit(self._handle, Delete(where))

    @_named_in_errors
    def update(self, values: Mapping[str, object], where: Where) -> WriteResult:
        """Set columns in the rows that meet a condition.

        Args:
            values: For each column, a Polars expression or a plain value.
            where: A Polars expression, or a condition in SQL text.

        Example::

            table.update({"amount": pl.col("amount") * 2}, where="region = 'EU'")
        """
        return commit(self._handle, Update(values, where))

    @_named_in_errors
    def restore(self, version: int | str) -> WriteResult:
        """Commit an earlier version's rows, schema and cursors again. The history in between stays.

        Args:
            version: A version's number, or the name of a tag or a branch.

        Example::

            good = table.version
            table.delete("amount > 0")
            table.restore(good)
        """
        return restore(self._handle, resolve_state(self._handle, version_number(self._handle, version), None))

    @_named_in_errors
    def add_columns(
        self, schema: pa.Schema | Mapping[str, Any], inside: alter.ColumnName = ()
    ) -> WriteResult:
        """Add columns. Stored rows have null in them.

        Args:
            schema: The new columns, as a Polars or Arrow schema.
            inside: The struct to add them to. By default they are added to the table itself.

        Example::

            table.add_columns({"coupon": pl.String})
        """
        return self._alter(lambda table: alter.add_columns(table, table_schema(schema), inside))

    @_named_in_errors
    def rename_column(self, column: alter.ColumnName, name: str) -> WriteResult:
        """Rename a column, without rewriting a file.

        A Delta table needs the property `delta.columnMapping.mode` set to "name".

        Args:
            column: A column, or a nested field given as "address.city" or ["address", "city"].
            name: The new name.

        Example::

            table.rename_column("region", "market")
        """
        return self._alter(lambda table: alter.rename_column(table, column, name))

    @_named_in_errors
    def drop_column(self, column: alter.ColumnName) -> WriteResult:
        """Drop a column. Its values stay in the files until they are rewritten and expired.

        A Delta table needs the property `delta.columnMapping.mode` set to "name".

        Args:
            column: A column, or a nested field given as "address.city" or ["address", "city"].

        Example::

            table.drop_column("region")
        """
        return self._alter(lambda table: alter.drop_column(table, column))

    @_named_in_errors
    def widen_column(self, column: alter.ColumnName, dtype: Any) -> WriteResult:
        """Give a column a type that holds all values of its present type.

        A Delta table needs the property `delta.enableTypeWidening` set to "true".

        Args:
            column: A column, or a nested field given as "address.city" or ["address", "city"].
            dtype: A Polars or Arrow type.

        Example::

            table.widen_column("order_id", pl.Int64)
        """
        schema = pa.schema({"column": dtype}) if isinstance(dtype, pa.DataType) else {"column": dtype}
        return self._alter(lambda table: alter.widen_column(table, column, table_schema(schema).types[0]))

    @_named_in_errors
    def add_constraint(self, name: str, condition: str) -> WriteResult:
        """Demand that a condition is true of every row, stored or new.

        Args:
            name: Letters, digits and underscores.
            condition: In the format's own SQL.

        Example::

            table.add_constraint("positive", "amount > 0")
        """
        return self._alter(lambda table: alter.add_constraint(table, name, condition))

    @_named_in_errors
    def drop_constraint(self, name: str) -> WriteResult:
        """Remove a constraint.

        Args:
            name: As `constraints` lists it.

        Example::

            table.add_constraint("positive", "amount > 0")
            table.drop_constraint("positive")
        """
        return self._alter(lambda table: alter.drop_constraint(table, name))

    @_named_in_errors
    def set_properties(self, properties: Mapping[str, str | None]) -> WriteResult:
        """Set or remove the table's properties. One that turns on a feature upgrades the protocol.

        Args:
            properties: The new values, as text. None removes a property.

        Example::

            table.set_properties({"owner": "finance"})
        """
        return self._alter(lambda table: alter.set_properties(table, properties))

    @_named_in_errors
    @showing_options
    def set_layout(
        self,
        partition_by: str | Sequence[str] | None = None,
        sort_by: str | Sequence[str] | None = None,
        **options: Unpack[FileKeywords],
    ) -> WriteResult:
        """Change how new files are laid out, where the format allows. None keeps a setting.

        Args:
            partition_by: The columns by which new files are partitioned.
            sort_by: The order of the rows in each new file.

        Example::

            table.set_layout(cluster_by=["region", "updated_at"])
        """
        files = FileOptions.given(options)
        declared = TableSpec(partition_by=names_of(partition_by), sort_by=names_of(sort_by), files=files)
        return self._alter(lambda table: declared.over(table, replaces_rows=False))

    @_named_in_errors
    def create_tag(self, name: str, version: int | None = None) -> None:
        """Name a version. Expiry keeps that version, and the name can stand for its number.

        Args:
            name: The tag.
            version: By default the newest.

        Example::

            table.create_tag("year_end")
            table.scan("year_end")
        """
        state = resolve_state(self._handle, version, None)
        with holding(self._handle, "tag", state):
            self._refs().set_tag(name, state.version)

    @_named_in_errors
    def drop_tag(self, name: str) -> None:
        """Remove a tag, so that its version can expire.

        Args:
            name: The tag.

        Example::

            table.create_tag("year_end")
            table.drop_tag("year_end")
        """
        version_number(self._handle, name)
        self._refs().set_tag(name, None)

    @_named_in_errors
    def named_versions(self) -> dict[str, int]:
        """The version of each tag and branch.

        Example::

            table.named_versions()
        """
        return named_versions(self._handle.format)

    @_named_in_errors
    def changes(
        self,
        since: int | str | None = None,
        until: int | str | None = None,
        net: bool = True,
        *,
        columns: Sequence[str] | None = None,
    ) -> Changes:
        """What changed after `since`, up to and including `until`.

        Args:
            since: A version. None for the table's beginning.
            until: A version. None for the newest.
            net: Give the difference between the two versions. If False, give each commit's changes.
            columns: Read only these columns, and ignore changes to the others.

        Example::

            seen = table.version
            table.delete("amount < 5")
            table.changes(since=seen).frame.collect()
        """
        state, names = resolve_state(self._handle, until, None), names_of(columns)
        if since is None and net:
            return Changes(full_feed(self._handle, state, names, None, None))
        since = None if since is None else version_number(self._handle, since)
        commits = CommitRange(self._handle, since, state)
        if since is not None and commits.changes_rows:
            # The commits can outlast the version before them. Then only reading finds a changed type.
            with suppress(VersionNotFoundError):
                after = [field for field in state.metadata.schema if names is None or field.name in names]
                check_columns_carry_over(
                    self._handle.format.state(since).metadata.schema, after, by_name_too=False
                )
        return Changes(commits.feed("net" if net else "all", names))

    @_named_in_errors
    def diff(
        self,
        other: "Table | Snapshot",
        on: str | Sequence[str] | None = None,
        *,
        columns: Sequence[str] | None = None,
    ) -> Changes:
        """The changes that lead from the rows of `other` to this table's, in any two formats.

        Args:
            other: A table, or a snapshot. It has null in the columns that it lacks.
            on: The key that pairs rows as updates. By default the primary key of either table. With no key,
                there are only inserts and deletes.
            columns: Compare only these columns and the key. By default all of this table's.

        Example::

            before = table.snapshot()
            table.delete("amount < 5")
            table.diff(before).frame.collect()
        """
        return Changes(self._difference(other, on, columns))

    def _difference(
        self, other: "Table | Snapshot", on: str | Sequence[str] | None, columns: Sequence[str] | None
    ) -> Difference:
        if not isinstance(other, Table | Snapshot):
            raise InputError(
                f"it cannot be compared with a {type(other).__name__}. Give a Table or a Snapshot."
            )
        old = other.snapshot() if isinstance(other, Table) else other
        new = self._handle.head()
        time = next((each.timestamp for each in self._handle.format.commits(new)), None)
        sides = Side(old._uri, old._state, old._partitions), Side(self._handle.name, new)
        return Difference(*sides, names_of(on), names_of(columns), time)

    @_named_in_errors
    def history(self) -> list[HistoryEntry]:
        """The commits that have not expired, newest first. Unfinished commits come before them.

        Example::

            [(commit.version, commit.operation) for commit in table.history()]
        """
        head, format = self._handle.head(), self._handle.format
        unfinished = [
            HistoryEntry(
                each.version, each.timestamp, each.operation.value, False, None, None, None, each.state
            )
            for each in (format.unfinished() if isinstance(format, SupportsPendingCommits) else ())
        ]
        return unfinished + [
            HistoryEntry(
                each.version,
                each.timestamp,
                each.operation.value,
                each.changes_rows,
                each.info.inserted if each.info else None,
                each.info.updated if each.info else None,
                each.info.deleted if each.info else None,
                run_id=each.run_id,
            )
            for each in retained_commits(self._handle, head)
        ]

    @_named_in_errors
    def compact(
        self,
        target_size: int | None = None,
        where: Where | None = None,
        zorder_by: str | Sequence[str] | None = None,
        purge: bool = False,
        *,
        sort_by: str | Sequence[str] | None = None,
        minor: bool = False,
        max_bytes: int | None = None,
        spark: Any = None,
    ) -> CompactionResult:
        """Rewrite small files and files with many deleted rows.

        If the table has `cluster_by`, new files are clustered too.

        Args:
            target_size: The size of the new files, in bytes. By default the table's own, or 128 MiB.
            where: Take only the files that may hold rows that meet this condition.
            zorder_by: Arrange each partition so that a filter on any of these columns skips most files.
            purge: Rewrite every file that has any deleted row.
            sort_by: Sort each partition by these columns, each of which may end in " desc".
            minor: Only fold Iceberg's delete files together, and Hudi's log files into their base files.
            max_bytes: Rewrite files of no more than this size in all.
            spark: A Spark session whose executors are to do the work.

        Example::

            table.compact(zorder_by=["region", "updated_at"])
        """
        orders = names_of(zorder_by), names_of(sort_by)
        rule = CompactionRule(target_size, where, *orders, purge, minor, max_bytes)
        return compact(self._handle, rule, THREADS if spark is None else Cluster(spark))

    @_named_in_errors
    def expire(
        self,
        older_than: timedelta = timedelta(days=7),
        keep_last: int = 1,
        dry_run: bool = False,
        force: bool = False,
    ) -> ExpiryResult:
        """Delete old versions, and the files that only they need. A version that a hold needs stays.

        Args:
            older_than: A version expires this long after the next one replaced it.
            keep_last: How many of the newest versions stay in any case.
            dry_run: Only report what would be deleted.
            force: Overrule the minimum age of an hour and the table's own retention properties, but never a
                hold.

        Example::

            table.expire(older_than=timedelta(days=30), keep_last=10)
        """
        return expire(self._handle, older_than, keep_last, dry_run, force)

    @_named_in_errors
    def remove_orphans(
        self, older_than: timedelta = timedelta(days=3), dry_run: bool = False, force: bool = False
    ) -> list[str]:
        """Delete the data files that failed writers left behind, and return their paths.

        Args:
            older_than: The least age of a file to delete. A running writer's files look like orphans, so this
                must exceed your longest write.
            dry_run: Only report what would be deleted.
            force: Overrule the minimum age of an hour.

        Example::

            table.remove_orphans(dry_run=True)
        """
        return remove_orphans(self._handle, older_than, dry_run, force)

    @_named_in_errors
    def holds(self) -> list[Hold]:
        """Who keeps which version from expiry: each has a `holder`, a `version` and `lapses_at`.

        Example::

            [(hold.holder, hold.version) for hold in table.holds()]
        """
        return sorted(active_holds(self._handle, self._handle.head().table_id), key=lambda hold: hold.order)

    @_named_in_errors
    def release_hold(self, holder: str) -> None:
        """Let expiry go past the version of a consumer that is gone for good.

        Args:
            holder: As `holds` lists it.

        Example::

            for hold in table.holds():
                table.release_hold(hold.holder)
        """
        if holder not in (holders := [hold.holder for hold in self.holds()]):
            raise InputError(f"{holder!r} has no hold. The holders are: {listed(holders) or 'none'}.")
        release_holds(self._handle, [holder])

    def _refs(self) -> SupportsRefs:
        if not isinstance(format := self._handle.format, SupportsRefs):
            raise UnsupportedError(f"a {format.name} table has no tags. Pin the version by its number.")
        return format

    def _alter(self, change: Callable[[TableMetadata], TableMetadata]) -> WriteResult:
        return commit(self._handle, alter.Alter(change))

    @_named_in_errors
    def _metadata(self) -> TableMetadata:
        return self._handle.head().metadata
