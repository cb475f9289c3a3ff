"""Keep every version of each key, with the span in which it held: a slowly changing dimension of type 2.

A key's rows are a function of all its events. Most events can be read back from the rows. The others, which
changed no tracked column or deleted nothing, are kept as state, since a late event may yet fall between them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.filters.predicate import Where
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
from dagster_lake.table.merge.base import Find, KeyedPlan, KeyedWrite
from dagster_lake.table.merge.dedupe import check_ordered
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.scan.lookup import POSITION_COLUMNS, read_at_positions
from dagster_lake.table.scan.reader import collect
from dagster_lake.table.state.events import (
    ARRIVED,
    AT,
    IS_DELETE,
    ROW,
    VALID_FROM,
    VALID_TO,
    as_rows_tell,
    gathered,
    located,
    remembered,
    with_key,
)
from dagster_lake.table.state.kinds import EVENTS
from dagster_lake.table.state.migration import adopt_hashed_deletes
from dagster_lake.table.state.tombstones import DEFAULT_RETENTION, SEQUENCE, Tombstones
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.constraints import typed
from dagster_lake.table.transaction.row_delta import RowChanges

_IS_SPENT, _IS_CUT, _RUN = "_lake_is_spent", "_lake_is_cut", "_lake_run"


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

    def _plan(self, attempt: Attempt) -> KeyedPlan:
        metadata = attempt.context.metadata
        key = self._key(metadata)
        adopt_hashed_deletes(attempt.state, key)
        return _HistoryPlan(
            store=attempt.store,
            context=attempt.context,
            state=attempt.state,
            key=key,
            searched=project(metadata.schema, key),
            is_delete=self._is_delete,
            rule=self._rule,
        )

    def _steering(self) -> Iterable[str]:
        return [self._rule.sequence_by, *super()._steering()]

    def _stored_part(self, existing: TableMetadata | None) -> pa.Schema:
        span = (self._sequence.with_name(name) for name in (VALID_FROM, VALID_TO))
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
        own = join_on(remembered(self.state, key, self.rule.retention), fresh, key, "semi")
        # Of events at one sequence value, the last to arrive counts.
        events = pl.concat(
            [self._known(stored.select(columns(schema.names)), own, fresh), fresh], how="diagonal"
        )
        events = events.with_columns(pl.col(_IS_CUT).any().over([*columns(key), AT]))
        events = events.unique([*columns(key), AT], keep="last", maintain_order=True).sort(AT)
        rows, hidden = self._versions(events, key, self._tracked(schema, key), schema)

        to_delete, new = without(stored, rows, schema.names), without(rows, stored, schema.names)
        changes = RowChanges.swapping(self.context, slices, to_delete, new)
        hidden = hidden.select(columns(own.columns)).with_columns(
            pl.col(ARRIVED).fill_null(datetime.now(UTC))
        )
        if (
            hidden.height != own.height
            or without(hidden, own, [n for n in own.columns if n != ARRIVED]).height
        ):
            changes.state_updates = pl.concat(
                each.with_columns(pl.lit(each is own).alias(_IS_SPENT)) for each in (own, hidden)
            )
        return changes

    def state_after(self, state_updates: pl.DataFrame) -> tuple[str, pl.DataFrame]:
        hidden = state_updates.remove(_IS_SPENT).drop(_IS_SPENT)
        kept = join_on(remembered(self.state, self.key, self.rule.retention), state_updates, self.key, "anti")
        return EVENTS.record, with_key(pl.concat([kept, hidden]), self.key)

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
            column(sequence).cast(polars_schema(schema)[VALID_FROM]).alias(AT), is_delete.alias(IS_DELETE)
        )
        events = pl.concat([pl.DataFrame(schema=dtypes), rows], how="diagonal").hstack(
            marks.select(AT, IS_DELETE)
        )
        # A delete's other values are of no use, and must not be kept.
        blanks = (
            pl.when(~pl.col(IS_DELETE)).then(column(name)).alias(name) for name in dtypes if name not in key
        )
        return events.with_columns(*blanks, pl.lit(datetime.now(UTC)).alias(ARRIVED))

    def _known(self, rows: pl.DataFrame, own: pl.DataFrame, fresh: pl.DataFrame) -> pl.DataFrame:
        """All the events of some keys so far. On their own, they give exactly `rows` again."""
        key, sequence, tracked = self.key, self.rule.sequence_by, self._tracked(self.state.schema, self.key)
        is_stored = sequence in rows.columns

        def events_at(name: str) -> pl.DataFrame:
            moment = column(name).cast(rows.schema[VALID_FROM]).alias(AT)
            return rows.with_columns(moment, pl.lit(False).alias(IS_DELETE)).drop(VALID_FROM, VALID_TO)

        # A row tells of its first and last events, and of its end unless the next row starts there.
        tombstones = Tombstones(self.state, key, [VALID_FROM], self.rule.retention).of(fresh)
        deletes = [
            rows.select(*columns(key), pl.col(VALID_TO).alias(AT)),
            tombstones.select(*columns(key), pl.col(SEQUENCE).alias(AT)),
        ]
        lasts = events_at(sequence).with_row_index(_RUN) if is_stored else None
        parts = [
            own.clear(),
            *(each.with_columns(pl.lit(True).alias(IS_DELETE)) for each in deletes),
            *(
                []
                if lasts is None
                else [located(lasts, rows, key).filter(pl.col(ROW) == pl.col(_RUN)).drop(ROW, _RUN)]
            ),
            events_at(VALID_FROM),
            as_rows_tell(own, rows, key, tracked),
        ]
        events = located(pl.concat(parts, how="diagonal").drop_nulls(AT), rows, key)
        events = events.filter(pl.col(IS_DELETE) == pl.col(ROW).is_null())
        events = events.unique([*columns(key), AT], keep="last", maintain_order=True)
        if is_stored and sequence not in (*key, *tracked):
            stored, own_time = (
                gathered(rows, sequence, events[ROW]),
                pl.col(AT).cast(rows.schema[sequence]),
            )
            value = (
                pl.when(pl.col(ROW).is_last_distinct() | pl.col(IS_DELETE)).then(stored).otherwise(own_time)
            )
            events = events.with_columns(value.alias(sequence))
        # Two versions that an edit or a dropped column has made alike stay two.
        is_cut = pl.col(ROW).is_first_distinct() & ~pl.col(IS_DELETE) & ~_starts_run(key, tracked)
        return events.with_columns(is_cut.alias(_IS_CUT)).drop(ROW)

    def _versions(
        self, events: pl.DataFrame, key: Sequence[str], tracked: Sequence[str], schema: pa.Schema
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The rows, and the events that they do not tell."""
        by_key = columns(key)
        events = events.with_columns((_starts_run(key, tracked) | pl.col(_IS_CUT)).alias(_RUN))
        events = events.with_columns(pl.col(_RUN).cum_sum().over(by_key))
        by_run = [*by_key, pl.col(_RUN)]
        # Untracked columns have the values of a version's last event.
        runs = events.with_columns(pl.col(AT).first().over(by_run).alias(VALID_FROM)).unique(
            by_run, keep="last", maintain_order=True
        )
        rows = runs.with_columns(pl.col(VALID_FROM).shift(-1).over(by_key).alias(VALID_TO)).remove(IS_DELETE)
        return rows.select(columns(schema.names)), events.filter(
            pl.col(IS_DELETE) | (pl.len().over(by_run) > 1)
        )


def _starts_run(key: Sequence[str], tracked: Sequence[str]) -> pl.Expr:
    """For events in the order of time: whether each is its key's first, or differs from the one before."""
    by_key = columns(key)
    differs = (column(name).ne_missing(column(name).shift().over(by_key)) for name in [IS_DELETE, *tracked])
    return pl.any_horizontal(pl.int_range(pl.len()).over(by_key) == 0, *differs)
