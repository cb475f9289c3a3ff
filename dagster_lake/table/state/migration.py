"""Take over the state of earlier releases. What their files leave unsaid, the table's history may tell."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Records
from dagster_lake.model.errors import GapError, VersionNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import polars_schema
from dagster_lake.model.state_paths import STATE
from dagster_lake.table.frames.stable_hash import HASH
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import Scope, by_partition
from dagster_lake.table.metadata.state_store import read_state
from dagster_lake.table.state.columns import as_now, names_by_identity
from dagster_lake.table.state.events import ARRIVED, AT, VALID_FROM, key_of
from dagster_lake.table.state.kinds import EVENTS, FIRST_PARTITION, TOMBSTONES
from dagster_lake.table.state.state import State
from dagster_lake.table.state.tombstones import DELETED_AT, SEQUENCE, tombstone_record

_HASHED_DELETES = f"{STATE}hashed_deletes"
_TOMBSTONE = [*HASH, DELETED_AT]


def migrate(state: State, handle: TableHandle, base: TableState, schema: pa.Schema) -> None:
    """`state` is still under the schema of `base`, which `schema` is about to replace."""
    if EVENTS.record not in state.files:
        return
    with suppress(GapError):  # A write that needs the lost file says so.
        entries, names = read_state(state.store, state.files[EVENTS.record])
        if names is None:
            names = dict(names_by_identity(_schema_of_events(state, handle, base, entries)))
            if not all(names.items() <= set(names_by_identity(each)) for each in (state.schema, schema)):
                state.put(as_now(entries, names, state.schema), EVENTS.record)
        if _HASHED_DELETES in state.files:
            declared = [name for name in base.metadata.primary_key if name != VALID_FROM]
            if key := key_of(as_now(entries, names, state.schema)) or declared:
                adopt_hashed_deletes(state, key)


def adopt_hashed_deletes(state: State, key: Sequence[str]) -> None:
    """A history kept them apart from tombstones, and did not say of which key they are."""
    if (deletes := state.read(_HASHED_DELETES)) is not None:
        record = tombstone_record(state.schema, sorted(key), [VALID_FROM])
        state.put(deletes.rename({AT: SEQUENCE, ARRIVED: DELETED_AT}), record)
        state.drop([_HASHED_DELETES])


def forget_unmarked_tombstones(state: State, handle: TableHandle, base: TableState, scope: Scope) -> None:
    """They name no partition, but the commit that added them moved its partitions' cursors."""
    is_unmarked = pl.col(FIRST_PARTITION).is_null()
    for record in state.records(TOMBSTONES):
        entries = state.read(record)
        assert entries is not None
        entries = pl.concat([entries, pl.DataFrame(schema={FIRST_PARTITION: pl.String})], how="diagonal")
        if not entries.select(is_unmarked.any()).item():
            continue
        kept = entries
        for before, changed in _changes_of_records(handle, base):
            if record in changed and set() < by_partition(changed).keys() - {None} <= set(scope.keys):
                with suppress(GapError):
                    added = read_state(state.store, changed[record])[0]
                    if record in before:
                        added = added.join(read_state(state.store, before[record])[0], _TOMBSTONE, "anti")
                    kept = kept.join(added, _TOMBSTONE, "anti")
        if kept.height < entries.height:
            state.put(kept, record)


def _schema_of_events(
    state: State, handle: TableHandle, base: TableState, entries: pl.DataFrame
) -> pa.Schema:
    """The table's when they were written, or today's if they fit it or history has forgotten."""
    dtypes, version = polars_schema(state.schema), base.version
    if entries.drop(pl.selectors.starts_with("_lake_")).schema.items() <= dtypes.items():
        return state.schema
    for commit in handle.format.commits(base):  # Some formats repeat a record in later commits.
        if (number := commit.records.get(EVENTS.record)) == state.files[EVENTS.record]:
            version = commit.version
        elif number is not None:
            break
    with suppress(VersionNotFoundError):
        return handle.format.state(version).metadata.schema
    return state.schema


def _changes_of_records(handle: TableHandle, base: TableState) -> Iterator[tuple[Records, Records]]:
    """For each commit that history has, the records before it, and those that it changed."""
    known: dict[str, int] | None = None
    for commit in reversed(list(handle.format.commits(base))):
        if known is None and not commit.is_first:
            with suppress(VersionNotFoundError):
                known = dict(handle.format.state(commit.version).records)
            continue
        known = known or {}
        yield known, {name: value for name, value in commit.records.items() if known.get(name) != value}
        known = {**known, **commit.records}
