"""What a write does to a table's state before it has looked at a row, whatever the kind."""

from contextlib import suppress
from itertools import takewhile

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Commit, Operation
from dagster_lake.model.errors import GapError, VersionNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import column
from dagster_lake.model.state_paths import state_path
from dagster_lake.storage.best_effort import warn
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.state.events import key_of
from dagster_lake.table.state.kinds import FIRST_PARTITION, GROUPS, KEY_NAMES, LAST_PARTITION, OUTBOX, kind_of
from dagster_lake.table.state.migration import forget_unmarked_tombstones, migrate
from dagster_lake.table.state.state import State


def follow(
    state: State,
    handle: TableHandle,
    base: TableState,
    schema: pa.Schema,
    replaced: pl.Expr | Scope | bool,
    *,
    is_by_hand: bool,
    gives_up_lost: bool,
) -> None:
    """Bring the state of `base` to the new schema, and forget what goes with the `replaced` rows."""
    state.files = state_after_other_engines(handle, base).files
    if replaced is True:
        state.drop(
            each for each in _tied_to_rows(state) if not (is_by_hand and kind_of(each).outlives_overwrite)
        )
    for record in lost(state) if gives_up_lost else ():
        path = state_path(state.files[record])
        warn(f"Its state file {path} was lost, so the table goes on without what it remembered.")
        state.drop([record])
    migrate(state, handle, base, schema)
    state.schema = schema
    if not isinstance(replaced, bool):
        for record in state.records_with_table_columns():
            _forget(state, record, replaced)
    if isinstance(replaced, Scope):
        forget_unmarked_tombstones(state, handle, base, replaced)


def follow_emptying(state: State) -> None:
    """After an overwrite that leaves no rows, the table starts afresh."""
    state.drop(record for record in state.files if kind_of(record).outlives_overwrite)


def state_after_other_engines(handle: TableHandle, table: TableState) -> State:
    """They leave our records alone, even if they restore or empty the table.

    Any other overwrite of theirs counts as an edit, since a delete can look the same.
    """
    state = State.of(handle.store, table)
    commits = handle.format.commits(table) if _tied_to_rows(state) else ()
    for commit in takewhile(lambda each: each.info is None, commits):
        if commit.operation is Operation.RESTORE:
            state.drop(_tied_to_rows(state))
            state.files |= _restored(handle, commit)
            break
        if _has_emptied(handle, commit):
            state.drop(_tied_to_rows(state))
            break
    return state


def _restored(handle: TableHandle, commit: Commit) -> dict[str, int]:
    if commit.restored is not None and commit.restored < commit.version:
        with suppress(VersionNotFoundError):
            then = state_after_other_engines(handle, handle.format.state(commit.restored))
            return {record: then.files[record] for record in _tied_to_rows(then)}
    warn("Another engine restored it to a version that is not known, so it has forgotten its state.")
    return {}


def _has_emptied(handle: TableHandle, commit: Commit) -> bool:
    if commit.operation is Operation.OVERWRITE and not commit.is_operation_guessed:
        with suppress(VersionNotFoundError):
            return not handle.format.state(commit.version).row_count()
    return False


def _tied_to_rows(state: State) -> list[str]:
    return [record for record in state.files if not kind_of(record).outlives_rows]


def lost(state: State) -> list[str]:
    """The records whose files are missing or damaged.

    The file of an outbox goes once it is delivered, and a view finds out for itself.
    """

    def is_lost(record: str) -> bool:
        try:
            state.read(record)
        except GapError:
            return True
        return False

    return [record for record in state.files if kind_of(record) not in (OUTBOX, GROUPS) and is_lost(record)]


def _forget(state: State, record: str, replaced: pl.Expr | Scope) -> None:
    """An entry stays unless it is known to belong to the replaced rows."""
    entries, belongs = state.read(record), pl.lit(False)
    assert entries is not None
    condition = replaced.condition(state.schema) if isinstance(replaced, Scope) else replaced
    # The other values of a history's event need not be those of its row.
    telling = key_of(entries) if KEY_NAMES in entries.columns else entries.columns
    if (names := condition.meta.root_names()) and set(names) <= set(telling):
        belongs |= pl.all_horizontal(condition, *(column(name).is_not_null() for name in names))
    if isinstance(replaced, Scope) and FIRST_PARTITION in entries.columns:
        belongs |= pl.all_horizontal(pl.col(FIRST_PARTITION, LAST_PARTITION).is_in(replaced.keys))
    if (kept := entries.remove(belongs)).height < entries.height:
        state.put(kept, record)
