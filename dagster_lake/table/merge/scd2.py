"""Keep every version of each key, with the span in which it held: a slowly changing dimension of type 2.

A key's rows are a function of all its events. Most events can be read back from the rows. The others, which
changed no tracked column or deleted nothing, are kept as state, since a late event may yet fall between them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Records
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.predicate import Where
from dagster_lake.model.schema import (
    CHANGE_COLUMNS,
    CHANGE_TYPE,
    column,
    columns,
    listed,
    polars_schema,
    project,
)
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.table.frames.multiset import join_on, without
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.frames.stable_hash import HASH, key_hashes
from dagster_lake.table.merge.base import Find, KeyedPlan, KeyedWrite
from dagster_lake.table.merge.dedupe import IS_DELETE, check_ordered
from dagster_lake.table.merge.tombstones import DEFAULT_RETENTION
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.metadata.state_store import STATE, read_state
from dagster_lake.table.scan.lookup import POSITION_COLUMNS, read_at_positions
from dagster_lake.table.scan.reader import collect
from dagster_lake.table.scan.scan import scan_state
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.constraints import typed
from dagster_lake.table.transaction.row_delta import RowChanges

VALID_FROM, VALID_TO = "valid_from", "valid_to"

_EVENTS, _HASHED_DELETES = f"{STATE}events", f"{STATE}hashed_deletes"
_KEY_NAMES, _IS_SPENT = "_lake_key_names", "_lake_is_spent"
_AT, _ARRIVED, _RUN = "_lake_at", "_lake_arrived", "_lake_run"


@dataclass(frozen=True)
class HistoryRule:
    on: Sequence[str] | None
    sequence_by: str
    delete_when: Where | None = None
    track: Sequence[str] | None = None
    retention: timedelta = DEFAULT_RETENTION


class HistoryMerge(KeyedWrite):
    def __init__(
        self, rows: Rows, rule: HistoryRule, schema_mode: SchemaMode, *, replaces_rows: bool = False
    ) -> None:
        if taken := {VALID_FROM, VALID_TO} & set(rows.schema.names):
            raise SchemaError(
                f"the frame has the column {listed(sorted(taken))}, which the history sets. Rename it."
            )
        self._rule = rule
        self._sequence = project(rows.schema, [rule.sequence_by]).field(0)
        super().__init__(rows, rule.delete_when, schema_mode, replaces_rows=replaces_rows)

    def _plan(self, attempt: Attempt, records: Records) -> KeyedPlan:
        metadata = attempt.context.metadata
        key = self._key(metadata)
        return _HistoryPlan(
            store=attempt.store,
            context=attempt.context,
            records=records,
            key=key,
            searched=project(metadata.schema, key),
            is_delete=self._is_delete,
            rule=self._rule,
        )

    def _steering(self) -> Iterable[str]:
        return [self._rule.sequence_by, *super()._steering()]

    def _stored_part(self, existing: TableMetadata | None) -> pa.Schema:
        span = (pa.field(name, self._sequence.type) for name in (VALID_FROM, VALID_TO))
        return pa.schema([*super()._stored_part(existing), *span])

    def _key(self, metadata: TableMetadata) -> list[str]:
        key = [name for name in self._rule.on or metadata.primary_key if name != VALID_FROM]
        if not key:
            raise InputError(
                "a history needs a key, and the table has no primary key. Name the columns in `on`."
            )
        return project(self._frame_schema, key).names


@dataclass(frozen=True, kw_only=True)
class _HistoryPlan(KeyedPlan):
    rule: HistoryRule

    def changes(self, source: pl.DataFrame, withheld: Sequence[pl.DataFrame], find: Find) -> RowChanges:
        schema, key = self.context.metadata.schema, self.key
        fresh = self._events(source, schema, key)
        slices, found = find(fresh.select(columns(key)).unique())
        stored = collect(read_at_positions(found, slices, schema), schema, **POSITION_COLUMNS)
        own = join_on(self._remembered(fresh.clear()), fresh, key, "semi")
        # Of events at one sequence value, the last to arrive counts.
        earlier = [*self._hashed_deletes(fresh), *self._read_back(stored.select(columns(schema.names)))]
        events = pl.concat([*earlier, own, fresh], how="diagonal")
        events = events.unique([*columns(key), _AT], keep="last", maintain_order=True).sort(_AT)
        rows, hidden = self._versions(events, key, self._tracked(schema, key), schema)

        to_delete, new = without(stored, rows, schema.names), without(rows, stored, schema.names)
        changes = RowChanges.swapping(self.context, slices, to_delete, new)
        hidden = hidden.select(columns(own.columns)).with_columns(
            pl.col(_ARRIVED).fill_null(datetime.now(UTC))
        )
        if (
            hidden.height != own.height
            or without(hidden, own, [n for n in own.columns if n != _ARRIVED]).height
        ):
            changes.state_updates = pl.concat(
                each.with_columns(pl.lit(each is own).alias(_IS_SPENT)) for each in (own, hidden)
            )
        return changes

    def state_after(self, state_updates: pl.DataFrame) -> tuple[str, pl.DataFrame]:
        hidden = state_updates.remove(_IS_SPENT).drop(_IS_SPENT)
        kept = join_on(self._remembered(hidden.clear()), state_updates, self.key, "anti")
        return _EVENTS, pl.concat([kept, hidden]).with_columns(pl.lit(self.key).alias(_KEY_NAMES))

    def _tracked(self, schema: pa.Schema, key: Sequence[str]) -> list[str]:
        if self.rule.track is not None:
            return project(schema, self.rule.track).names
        others = {*key, VALID_FROM, VALID_TO, self.rule.sequence_by}
        return [name for name in schema.names if name not in others]

    def _events(self, source: pl.DataFrame, schema: pa.Schema, key: Sequence[str]) -> pl.DataFrame:
        sequence = self.rule.sequence_by
        is_delete = self.is_delete.fill_null(False)
        if CHANGE_TYPE in source.columns and CHANGE_TYPE not in schema.names:
            if sequence not in CHANGE_COLUMNS:
                raise InputError(
                    f"a deleted row in `.frame` has its old {sequence!r}, not the time of its delete. "
                    'Use sequence_by="_commit_timestamp", or pass events with `delete_when`.'
                )
            source = source.filter(pl.col(CHANGE_TYPE) != "update_preimage")
            source = source.sort(pl.col(CHANGE_TYPE) != "delete", maintain_order=True)
            is_delete |= pl.col(CHANGE_TYPE) == "delete"
        check_ordered(source, key, sequence)
        [rows] = typed([source], schema)
        dtypes = {
            name: dtype for name, dtype in polars_schema(schema).items() if name not in (VALID_FROM, VALID_TO)
        }
        marks = source.with_columns(
            column(sequence).cast(polars_schema(schema)[VALID_FROM]).alias(_AT), is_delete.alias(IS_DELETE)
        )
        events = pl.concat([pl.DataFrame(schema=dtypes), rows], how="diagonal").hstack(
            marks.select(_AT, IS_DELETE)
        )
        # A delete's other values are of no use, and must not be kept.
        blanks = (
            pl.when(~pl.col(IS_DELETE)).then(column(name)).alias(name) for name in dtypes if name not in key
        )
        return events.with_columns(*blanks, pl.lit(datetime.now(UTC)).alias(_ARRIVED))

    def _recent(self, record: str) -> pl.DataFrame | None:
        if (number := self.records.get(record)) is None:
            return None
        return read_state(self.store, number).filter(
            pl.col(_ARRIVED) > datetime.now(UTC) - self.rule.retention
        )

    def _remembered(self, empty: pl.DataFrame) -> pl.DataFrame:
        if (stored := self._recent(_EVENTS)) is None:
            return empty
        return (
            pl.concat([empty, stored], how="diagonal_relaxed")
            .select(columns(empty.columns))
            .cast(empty.schema)
        )

    def _hashed_deletes(self, fresh: pl.DataFrame) -> list[pl.DataFrame]:
        if (known := self._recent(_HASHED_DELETES)) is None:
            return []
        keys = fresh.select(columns(sorted(self.key))).unique()
        found = keys.hstack(key_hashes(keys)).join(known, on=HASH).drop(HASH)
        return [found.cast({_AT: fresh.schema[_AT]}).with_columns(pl.lit(True).alias(IS_DELETE))]

    def _read_back(self, rows: pl.DataFrame) -> list[pl.DataFrame]:
        """A row tells of its end, which the next row's start overrides, and of its first and last events."""
        ends = rows.filter(pl.col(VALID_TO).is_not_null()).with_columns(
            pl.col(VALID_TO).alias(_AT), pl.lit(True).alias(IS_DELETE)
        )
        times = [VALID_FROM, *({self.rule.sequence_by} & set(rows.columns))]
        starts = (
            rows.with_columns(
                column(name).cast(rows.schema[VALID_FROM]).alias(_AT), pl.lit(False).alias(IS_DELETE)
            )
            for name in times
        )
        own = [pl.col(_AT).cast(rows.schema[name]).alias(name) for name in times[1:]]
        return [each.drop(VALID_FROM, VALID_TO).drop_nulls(_AT).with_columns(own) for each in (ends, *starts)]

    def _versions(
        self, events: pl.DataFrame, key: Sequence[str], tracked: Sequence[str], schema: pa.Schema
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The rows, and the events that they do not tell."""
        by_key = columns(key)
        is_first = pl.int_range(pl.len()).over(by_key) == 0
        differs = (
            column(name).ne_missing(column(name).shift().over(by_key)) for name in [IS_DELETE, *tracked]
        )
        events = events.with_columns(pl.any_horizontal(is_first, *differs).alias(_RUN))
        events = events.with_columns(pl.col(_RUN).cum_sum().over(by_key))
        by_run = [*by_key, pl.col(_RUN)]
        # Untracked columns have the values of a version's last event.
        runs = events.with_columns(pl.col(_AT).first().over(by_run).alias(VALID_FROM)).unique(
            by_run, keep="last", maintain_order=True
        )
        rows = runs.with_columns(pl.col(VALID_FROM).shift(-1).over(by_key).alias(VALID_TO)).remove(IS_DELETE)
        return rows.select(columns(schema.names)), events.filter(
            pl.col(IS_DELETE) | (pl.len().over(by_run) > 1)
        )


def purged_events(attempt: Attempt) -> dict[str, int | None]:
    """The records without the events of rows that were deleted from the table.

    A delete whose key has no row may yet meet a late insert, so it stays, with the key's hash.
    """
    base, metadata = attempt.base, attempt.context.metadata
    if base is None or (number := base.records.get(_EVENTS)) is None:
        return {}
    if (known := read_state(attempt.store, number)).is_empty():
        return {}
    declared = [name for name in metadata.primary_key if name != VALID_FROM]
    key = sorted(known[_KEY_NAMES][0] if _KEY_NAMES in known.columns else declared)
    if not key or not {*key, VALID_FROM, VALID_TO} <= set(metadata.schema.names):
        return {}  # Nothing tells whose they are, so they stay until they lapse.
    spans = scan_state("", base).select(columns([*key, VALID_FROM, VALID_TO]))
    events = known.lazy().with_row_index(_RUN).cast({name: spans.collect_schema()[name] for name in key})
    is_within = (pl.col(_AT) >= pl.col(VALID_FROM)) & (pl.col(_AT) < pl.col(VALID_TO)).fill_null(True)
    pairs = events.join(spans, on=columns(key), nulls_equal=True).filter(pl.col(IS_DELETE) | is_within)
    is_kept = pl.int_range(pl.len()).is_in(pairs.select(_RUN).collect()[_RUN].cast(pl.Int64).implode())
    if (gone := known.remove(is_kept)).is_empty():
        return {}
    records: dict[str, int | None] = {_EVENTS: attempt.write_state(known.filter(is_kept))}
    if (deletes := gone.filter(IS_DELETE)).height:
        hashed = [key_hashes(deletes.select(columns(key))).hstack(deletes.select(_AT, _ARRIVED))]
        if (number := base.records.get(_HASHED_DELETES)) is not None:
            hashed.append(read_state(attempt.store, number))
        records[_HASHED_DELETES] = attempt.write_state(pl.concat(hashed, how="vertical_relaxed").unique())
    return records
