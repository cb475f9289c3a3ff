"""Take over the state files that name no column identities, and the deletes that a history kept apart."""

import pyarrow as pa

from dagster_lake.model.format import TableState
from dagster_lake.table.metadata.state_store import STATE, read_state
from dagster_lake.table.state.columns import names_by_identity
from dagster_lake.table.state.events import ARRIVED, AT, VALID_FROM, key_of
from dagster_lake.table.state.kinds import EVENTS
from dagster_lake.table.state.state import State
from dagster_lake.table.state.tombstones import DELETED_AT, SEQUENCE, tombstone_record

_HASHED_DELETES = f"{STATE}hashed_deletes"


def migrate(state: State, base: TableState, schema: pa.Schema) -> None:
    """`state` is still under the schema of `base`, which `schema` is about to replace."""
    events = state.read(EVENTS.record) if _HASHED_DELETES in state.files else None
    if events is not None and (deletes := state.read(_HASHED_DELETES)) is not None:
        declared = [name for name in base.metadata.primary_key if name != VALID_FROM]
        if key := key_of(events) or declared:
            record = tombstone_record(state.schema, sorted(key), VALID_FROM)
            state.put(deletes.rename({AT: SEQUENCE, ARRIVED: DELETED_AT}), record)
            state.drop([_HASHED_DELETES])
    before, after = (dict(names_by_identity(each)) for each in (state.schema, schema))
    if EVENTS.record in state.files and not before.items() <= after.items():
        entries, names = read_state(state.store, state.files[EVENTS.record])
        if names is None:
            state.put(entries, EVENTS.record)
