"""Where deleted values can stay on: in our state, in dead rows, and in the versions that expiry keeps."""

from collections.abc import Sequence

from dagster_lake.model.capabilities import SupportsEqualityDeletes, named_versions
from dagster_lake.model.commit import Commit, Operation
from dagster_lake.model.format import TableState
from dagster_lake.table.incremental.cursor_records import QUERY
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import external_changes_of
from dagster_lake.table.metadata.holds import Hold
from dagster_lake.table.metadata.partition_scope import record_name, split_name
from dagster_lake.table.metadata.state_store import read_state
from dagster_lake.table.scan.reader import Selection, read_selections
from dagster_lake.table.state.columns import names_by_identity
from dagster_lake.table.state.events import purge_events
from dagster_lake.table.state.kinds import GROUPS
from dagster_lake.table.state.runs import merge_all_runs
from dagster_lake.table.transaction.attempt import Attempt

_PURGED = "purged"
_ONLY_ADD = {Operation.CREATE, Operation.APPEND, Operation.ALTER}


def purged_state(handle: TableHandle, attempt: Attempt) -> dict[str, int | None]:
    """Rid our state of deleted rows and dropped columns. A view that was edited rebuilds its own anyway."""
    assert attempt.base is not None
    records, state = attempt.base.records, attempt.state
    purge_events(state, read_selections(map(Selection, attempt.base.slices()), state.schema))
    for record in state.records_with_table_columns():
        entries, (stored, names) = state.read(record), read_state(state.store, state.files[record])
        has_dropped = not dict(names_by_identity(state.schema)).keys() >= set(names or ())
        if entries is not None and (has_dropped or dict(entries.schema) != dict(stored.schema)):
            state.put(entries, record)
    groups = {name: split_name(name)[1] for name in state.records(GROUPS)}
    is_edited = bool(groups) and external_changes_of(handle, attempt.base) != "none"
    state.drop(name for name, key in groups.items() if is_edited or record_name(QUERY, key) not in records)
    merge_all_runs(state)
    # The newest commit never expires, and another engine's may spell out the values that it deleted.
    last = next(handle.format.commits(attempt.base), None)
    is_telling = bool(last and last.info is None and _may_remove(last)) or (
        isinstance(attempt.base, SupportsEqualityDeletes) and attempt.base.has_idle_deletes()
    )
    return {_PURGED: attempt.base.version} if is_telling else {}


def still_stored(
    handle: TableHandle,
    head: TableState,
    kept: Sequence[Commit],
    unexpired: int,
    reason: str,
    holds: Sequence[Hold],
) -> list[str]:
    """`kept` are the versions that stay, newest first. The first `unexpired` of them stay for `reason`."""
    places = []
    if dead_rows := int(head.slice_index()["dead_rows"].sum()):
        places.append(f"Dead rows in live files ({dead_rows:,}), until `compact(purge=True)`.")
    # The versions before the last removal have its rows.
    removal = next((at for at, each in enumerate(kept[:-1]) if _may_remove(each)), None)
    if removal is not None:
        if young := kept[removal + 1 : unexpired]:
            span = (
                f"Versions {young[-1].version} to {young[0].version}"
                if young[1:]
                else f"Version {young[0].version}"
            )
            places.append(f"{span}, which {reason} keeps.")
        earlier = sorted(
            (hold.order, hold.version, hold.holder) for hold in holds if hold.order < kept[removal].order
        )
        places += [f"Version {version}, which {holder} holds." for _, version, holder in earlier]
    named = {name: number for name, number in named_versions(handle.format).items() if number != head.version}
    live = _files(head) if named else set()
    return places + [
        f"Version {number}, which the tag or branch {name!r} keeps."
        for name, number in sorted(named.items())
        if not _files(handle.format.state(number)) <= live
    ]


def _may_remove(commit: Commit) -> bool:
    if commit.info and commit.operation is not Operation.COMPACT:
        return bool(commit.info.deleted or commit.info.updated)
    return commit.operation not in _ONLY_ADD


def _files(state: TableState) -> set[tuple[str, str | None]]:
    return {(each.path, each.mask_id) for each in state.slices()}
