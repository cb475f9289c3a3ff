"""What a commit checks and records for the partitions of its run."""

import secrets

import polars as pl

from dagster_lake.model.commit import FileChanges, Records
from dagster_lake.model.digest import digest
from dagster_lake.model.errors import InputError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import column, listed
from dagster_lake.storage.best_effort import warn
from dagster_lake.table.metadata.partition_scope import Scope, by_partition, for_each
from dagster_lake.table.scan.scan import has_rows, scan_state

ROWS = "rows"
"""A partition's record that changes whenever a write to it changes rows."""
_PARTITIONED_BY, _NOTHING = "partitioned_by", 0
"""The record of the columns in which all rows were found to have a partition."""


def check_no_row_is_stranded(base: TableState, scope: Scope) -> None:
    """No run would replace a row that is in no partition, so a backfill would put a second beside it."""
    known = base.records.get(_PARTITIONED_BY)
    absent = [name for name in scope.columns if name not in base.metadata.schema.names]
    if (known == _columns_digest(scope) and not absent) or not base.row_count():
        return
    is_null = pl.any_horizontal(column(name).is_null() for name in scope.columns)
    if not absent and not has_rows(scan_state("", base).filter(is_null)):
        return
    names = listed(absent or scope.columns)
    nulls = " OR ".join('"{}" IS NULL'.format(name.replace('"', '""')) for name in scope.columns)
    calls, condition = ("`add_columns` and `update`", "true") if absent else ("`update`", nulls)
    text = (
        f"it has rows with no value in {names}, which are in no partition and would stay beside the new "
        f"ones. Check `partition_expr`. If it is right, give them their values with {calls} on "
        "`lake.table(key)`. Or, if a backfill will compute them again, remove them with "
        f"`delete({condition!r})`."
    )
    if absent or known is not None or not _has_partitions(base):
        raise InputError(text)
    warn(f"An earlier release has written partitions to this table, but {text}")


def partition_records(base: TableState | None, changes: FileChanges, scope: Scope | None) -> Records:
    """For an asset's write."""
    if not changes.changes_rows:
        return {}
    if scope:
        return {**for_each({ROWS: secrets.randbits(62)}, scope), _PARTITIONED_BY: _columns_digest(scope)}
    return {_PARTITIONED_BY: _NOTHING} if base and _has_partitions(base) else {}


def _has_partitions(state: TableState) -> bool:
    return _PARTITIONED_BY in state.records or any(key is not None for key in by_partition(state.records))


def _columns_digest(scope: Scope) -> int:
    return digest(repr(sorted(scope.columns)))
