"""The events of a history that its rows do not tell: deletes, and those that started no version.

The rows are the truth. An event counts only as far as it agrees with the row in whose span it lies.
"""

from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta

import polars as pl
import pyarrow as pa

from dagster_lake.model.schema import column, columns, polars_schema
from dagster_lake.table.frames.multiset import join_on
from dagster_lake.table.scan.reader import collect
from dagster_lake.table.state.kinds import EVENTS, KEY_NAMES
from dagster_lake.table.state.state import State
from dagster_lake.table.state.tombstones import DELETED_AT, SEQUENCE, Tombstones

VALID_FROM, VALID_TO = "valid_from", "valid_to"
AT, ARRIVED, IS_DELETE = "_lake_at", "_lake_arrived", "_lake_is_delete"
ROW = "_lake_row"
_EVENT = "_lake_event"
_FOR_GOOD = timedelta(days=365_000)


def remembered(state: State, key: Sequence[str], retention: timedelta) -> pl.DataFrame:
    """With all the table's columns but the span."""
    dtypes = polars_schema(state.schema)
    own = {AT: dtypes[VALID_FROM], IS_DELETE: pl.Boolean(), ARRIVED: pl.Datetime("us", "UTC")}
    empty = pl.DataFrame(schema={**dtypes, **own}).drop(VALID_FROM, VALID_TO)
    events = state.recent(EVENTS.record, retention, arrived=ARRIVED, sequence={AT: VALID_FROM})
    if events is None or not set(key) <= set(events.columns):
        return empty
    return pl.concat([empty, events], how="diagonal").select(columns(empty.columns))


def with_key(events: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """As they are stored."""
    return events.with_columns(pl.lit(list(key)).alias(KEY_NAMES))


def key_of(events: pl.DataFrame) -> list[str]:
    """Empty if a column of it is gone."""
    key = events[KEY_NAMES][0].to_list() if events.height else []
    return key if set(key) <= set(events.columns) else []


def located(events: pl.DataFrame, rows: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """In the order of time, with `ROW`: the number of the row whose span has the event, if one has."""
    starts = rows.with_row_index(ROW).select(*columns(key), ROW, pl.col(VALID_FROM).alias(AT)).drop_nulls(AT)
    moments = events.with_row_index(_EVENT).select(*columns(key), _EVENT, AT)
    found = (
        pl.concat([starts, moments], how="diagonal")
        .sort(AT, maintain_order=True)
        .with_columns(pl.col(ROW).forward_fill().over(columns(key)))
        .drop_nulls(_EVENT)
    )
    is_over = pl.col(AT) >= rows[VALID_TO].gather(found[ROW])
    return events[found[_EVENT]].with_columns(
        found.select(pl.when(is_over).then(None).otherwise(ROW).alias(ROW))
    )


def as_rows_tell(
    events: pl.DataFrame, rows: pl.DataFrame, key: Sequence[str], given: Collection[str] = ()
) -> pl.DataFrame:
    """Without the events of deleted rows, and with what was edited in the others.

    A row has the values of its last event, so a column in which they differ was edited. So are those `given`.
    """
    events = located(events, rows, key).filter(pl.col(IS_DELETE) == pl.col(ROW).is_null())
    last = events.select(pl.int_range(pl.len()).alias(_EVENT), ROW).select(pl.max(_EVENT).over(ROW))[_EVENT]

    def told(name: str) -> pl.Expr:
        stored = gathered(rows, name, events[ROW])
        is_edited = pl.lit(gathered(events, name, last)).ne_missing(stored) | (name in given)
        return pl.when(is_edited).then(stored).otherwise(column(name)).alias(name)

    values = [name for name in rows.columns if name not in (*key, VALID_FROM, VALID_TO)]
    return events.with_columns(map(told, values)).drop(ROW)


def gathered(rows: pl.DataFrame, name: str, positions: pl.Series) -> pl.Series:
    """A Series would take a name such as `^a.*$` for a pattern."""
    return rows.get_column(name).alias(ROW).gather(positions)


def follow_update(state: State, updated: Iterable[pl.DataFrame], assigned: Collection[str]) -> None:
    """Even a value that the row had already replaces those of its earlier events."""
    if key := _stored_key(state):
        events = remembered(state, key, _FOR_GOOD)
        rows = _of_keys(updated, events, key, state.schema)
        events = located(events, rows, key)
        inside, others = events.drop_nulls(ROW).drop(ROW), events.filter(pl.col(ROW).is_null()).drop(ROW)
        if not (told := as_rows_tell(inside, rows, key, assigned)).equals(inside):
            state.put(with_key(pl.concat([others, told]), key), EVENTS.record)


def purge_events(state: State, stored: Iterable[pl.DataFrame]) -> None:
    """Keep nothing that was deleted from the rows or edited in them.

    A delete whose key has no row may yet meet a late insert, so it stays as a tombstone.
    """
    if not (key := _stored_key(state)):
        events = state.read(EVENTS.record)
        state.drop([EVENTS.record] if events is not None and events.height else [])
        return
    events = remembered(state, key, _FOR_GOOD).sort(AT, maintain_order=True)
    rows = _of_keys(stored, events, key, state.schema)
    if (kept := join_on(as_rows_tell(events, rows, key), rows, key, "semi")).equals(events):
        return
    state.put(with_key(kept, key), EVENTS.record)
    tombstones = Tombstones(state, key, [VALID_FROM], _FOR_GOOD)
    deletes = join_on(events.filter(IS_DELETE), rows, key, "anti")
    new = tombstones.new(deletes, pl.col(AT).alias(SEQUENCE), pl.col(ARRIVED).alias(DELETED_AT))
    if new is not None:
        state.put(tombstones.after(new), tombstones.record)


def _stored_key(state: State) -> list[str]:
    """Empty unless there are events, and the table is still a history."""
    events = state.read(EVENTS.record)
    return key_of(events) if events is not None and {VALID_FROM, VALID_TO} <= set(state.schema.names) else []


def _of_keys(
    frames: Iterable[pl.DataFrame], events: pl.DataFrame, key: Sequence[str], schema: pa.Schema
) -> pl.DataFrame:
    keys = events.select(columns(key)).unique()
    return collect((join_on(frame, keys, key, "semi") for frame in frames), schema)
