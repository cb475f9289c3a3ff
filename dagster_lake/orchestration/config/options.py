"""The options of assets and of their inputs. Each is declared once, here."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import BeforeValidator
from typing_extensions import TypedDict

from dagster_lake.model.column_names import Names
from dagster_lake.model.filters.predicate import Where
from dagster_lake.model.keyword_options import Default
from dagster_lake.orchestration.config.audits import Audit
from dagster_lake.orchestration.config.partitions import PartitionExpr
from dagster_lake.storage.location import Location
from dagster_lake.table.changes.commit_range import ChangeMode
from dagster_lake.table.metadata.file_options import FileKeywords
from dagster_lake.table.metadata.holds import DEFAULT_HOLD_AGE
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.metadata.spec import RowUpdates
from dagster_lake.table.state.tombstones import DEFAULT_RETENTION
from dagster_lake.table.write.expectations import Expect


class LocationOptions(TypedDict, total=False):
    uri: Annotated[Location | None, BeforeValidator(os.fspath)]
    """The folder or URL of the table. By default it is under the resource's root."""
    catalog_table: str | None
    """The table's name in the resource's catalog, as in "sales.orders". By default the asset's key."""


class FormatOption(TypedDict, total=False):
    format: str | None
    """One of "delta", "iceberg" and "hudi". An existing table must have this format, and a new table gets it.
    By default a new table gets the resource's format. Naming the format shows its icon in the UI."""


class PartitionOption(TypedDict, total=False):
    partition_expr: PartitionExpr | None
    """The column that holds each row's Dagster partition, or a column for each dimension."""


class PropertiesOption(TypedDict, total=False):
    table_properties: Annotated[Mapping[str, str] | None, Default({})]
    """Properties of the table's format, as text."""


class CheckOptions(TypedDict, total=False):
    expect: Sequence[Expect] | None
    """Rules for new rows. Each becomes an asset check."""
    audits: Sequence[Audit] | None
    """Rules for the table as it would be after each commit. Each becomes an asset check."""


class IncrementalOption(TypedDict, total=False):
    incremental: Annotated[Literal["auto", "require"], Default("auto")]
    """With "require", a query that can only be computed in full is an error."""


class SourceOptions(LocationOptions, FormatOption, PartitionOption):
    """Of a table that something else writes."""


class WriteOptions(LocationOptions, FormatOption, PropertiesOption, FileKeywords, total=False):
    """Of any table that an asset writes."""

    primary_key: Names
    """The columns that identify a row."""
    partition_by: Names
    """The columns by which the table's files are partitioned."""
    sort_by: Names
    """The order of the rows in each file, in formats that keep one."""
    schema_mode: SchemaMode | None
    """What a frame with other columns does. "strict" refuses it, "merge" adds and widens columns, and
    "overwrite" replaces the schema. The default is "strict", or "overwrite" for a view."""
    row_updates: RowUpdates | None
    """How stored rows are changed: "merge_on_read" marks them as deleted, and "copy_on_write" rewrites their
    files."""


class ViewOptions(WriteOptions, PartitionOption, total=False):
    max_hold_age: Annotated[timedelta, Default(DEFAULT_HOLD_AGE)]
    """How long the asset can go without a run before the history of its inputs may expire."""


class TableOptions(ViewOptions, total=False):
    """All that an asset's metadata can say about its table."""

    mode: Annotated[Literal["overwrite", "append", "merge", "scd2"], Default("overwrite")]
    """How the rows are written. "merge" keeps one row for each key, and "scd2" each version of a key."""
    sequence_by: Names
    """The columns that order a key's events. A merge ignores an event that is older than the stored row."""
    delete_when: Where | None
    """A condition for the rows that delete their key."""
    tombstone_retention: Annotated[timedelta, Default(DEFAULT_RETENTION)]
    """How long a delete is remembered, so that an older event that arrives late cannot undo it."""
    skip_unchanged: Annotated[bool, Default(False)]
    """Whether a merge compares rows, and leaves equal ones alone."""
    update_columns: Names
    """The only columns that a merge changes in a stored row."""
    insert_only: Annotated[bool, Default(False)]
    """Whether a merge only adds the first row of each new key."""
    delete_missing: Annotated[bool, Default(False)]
    """Whether a merge deletes the keys that its rows lack."""
    track_columns: Names
    """With "scd2", the columns whose change starts a new version of a key."""
    on_gap: Annotated[Literal["fail", "rebuild"], Default("fail")]
    """What to do when the changes since the asset's last run cannot be known."""
    allow_full_refresh: Annotated[bool, Default(True)]
    """False keeps the table's rows even in a run with the tag lake/full_refresh."""


class InputOptions(PartitionOption, total=False):
    """All that an input's metadata can say."""

    version: int | str | None
    """Read this version, tag or branch."""
    timestamp: datetime | str | None
    """Read the version that was current at this time."""
    columns: Names
    """Read only these columns, and ignore changes to the others."""
    where: str | None
    """Read only the rows that meet this SQL condition."""
    changes: Annotated[ChangeMode, Default("net")]
    """For `Changes`: the difference since the last run ("net"), each commit's changes ("all"), or only the
    appended rows ("appends")."""
    start_version: int | None
    """For `Changes` without a usable cursor: the version of the input that the table already reflects."""
