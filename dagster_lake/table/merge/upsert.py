"""Merge rows into a table by key."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.filters.predicate import Where
from dagster_lake.model.schema import CHANGE_COLUMNS, CHANGE_TYPE, ROW_ID, columns, listed, project
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.table.frames.multiset import join_on
from dagster_lake.table.frames.sequences import is_earlier, latest, numbered
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.merge.base import Find, KeyedPlan, KeyedWrite
from dagster_lake.table.merge.dedupe import of_last_commit, one_event_a_key
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.metadata.schema_merge import SchemaMode, fit_schema
from dagster_lake.table.scan.lookup import RowPositions, by_path, positions_of, rows_where, selections_of
from dagster_lake.table.scan.reader import collect, read_selections
from dagster_lake.table.state.events import IS_DELETE
from dagster_lake.table.state.kinds import FIRST_PARTITION, LAST_PARTITION
from dagster_lake.table.state.tombstones import DEFAULT_RETENTION, Tombstones
from dagster_lake.table.transaction.attempt import Attempt
from dagster_lake.table.transaction.constraints import check_rows, completed, typed
from dagster_lake.table.transaction.row_delta import RowChanges, WrittenChanges, joined_positions

_IS_STORED, _STORED_SEQUENCE = "_lake_is_stored", "_lake_stored_sequence"


@dataclass(frozen=True)
class MergeRule:
    on: Sequence[str] | None = None
    sequence_by: Sequence[str] = ()
    delete_when: Where | None = None
    skip_unchanged: bool = False
    tombstone_retention: timedelta = DEFAULT_RETENTION
    logs: Sequence[Sequence[int]] = ()
    """The versions of each input whose rows are every commit's changes. A key's last commit then decides."""
    update_columns: Sequence[str] | None = None
    insert_only: bool = False
    delete_missing: bool = False

    def __post_init__(self) -> None:
        if self.insert_only and (
            self.update_columns is not None or self.delete_when is not None or self.delete_missing
        ):
            raise InputError(
                "`insert_only` never changes a stored row, so it takes no option that updates or deletes."
            )


class Merge(KeyedWrite):
    def __init__(
        self,
        rows: Rows,
        rule: MergeRule,
        schema_mode: SchemaMode,
        *,
        replaces_rows: bool = False,
        within: Scope | None = None,
        replaced: Scope | None = None,
    ) -> None:
        """Rows must be `within` some partitions, of which the `replaced` ones start empty."""
        super().__init__(rows, rule.delete_when, schema_mode, replaces_rows=replaces_rows)
        self._rule = rule
        self._within = within
        self._replaced = replaced

    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        if self._rule.update_columns is None:
            return super().updated_metadata(existing)
        return replace(
            existing,
            schema=fit_schema(
                existing.schema, self._stored_part(existing), self._schema_mode, existing.schema.names
            ),
        )

    def replaced_rows(self, schema: pa.Schema) -> Scope | bool:
        return self._replaced or self.replaces_rows

    def _plan(self, attempt: Attempt) -> KeyedPlan:
        rule, metadata = self._rule, attempt.context.metadata
        key = list(dict.fromkeys(metadata.primary_key if rule.on is None else rule.on))
        if not key:
            raise InputError(
                "a merge needs a key, and the table has no primary key. Name the columns in `on`."
            )
        guiding = [*key, *rule.sequence_by, *(self._within.columns if self._within else ())]
        needed = project(metadata.schema, [*guiding, *(rule.update_columns or ())])
        if absent := [name for name in needed.names if name not in self._frame_schema.names]:
            raise SchemaError(
                f"the frame lacks {listed(absent)}, which the merge goes by. Add it to the frame."
            )
        schema = metadata.schema
        return _MergePlan(
            store=attempt.store,
            context=attempt.context,
            state=attempt.state,
            key=key,
            searched=project(schema, guiding),
            is_delete=self._is_delete,
            may_clear=bool(self._replaced or rule.delete_missing) and not self.replaces_rows,
            rule=rule,
            bounds=self._within.rule(schema) if self._within else {},
            replaced=self._replaced.condition(schema) if self._replaced else None,
            origin=self._origin(metadata),
        )

    def _origin(self, metadata: TableMetadata) -> list[pl.Expr]:
        given = set(self._frame_schema.names) & set(metadata.schema.names)
        names = [name for name in metadata.partition_by if name in given]
        if not (scope := self._within):
            return columns(names)
        ends = {FIRST_PARTITION: scope.keys[0], LAST_PARTITION: scope.keys[-1]}
        return [
            *columns(dict.fromkeys([*names, *scope.columns])),
            *(pl.lit(key).alias(name) for name, key in ends.items()),
        ]

    def _cleared(self, attempt: Attempt, parts: Sequence[WrittenChanges]) -> RowPositions:
        assert attempt.base is not None
        if not (self._replaced or self._rule.delete_missing):
            return {}
        schema, scope = attempt.context.metadata.schema, self._replaced or self._within
        inside = rows_where(
            attempt.base, schema, scope.condition(schema) if scope else pl.lit(True), attempt.workers
        )
        named = {} if self._replaced else joined_positions(part.named for part in parts)
        missing = {each: positions - named.get(each.path, BitMap()) for each, positions in inside.items()}
        return {each: positions for each, positions in missing.items() if positions}


@dataclass(frozen=True, kw_only=True)
class _MergePlan(KeyedPlan):
    rule: MergeRule
    bounds: dict[str, pl.Expr]
    """Those of the run's partitions."""
    replaced: pl.Expr | None
    origin: list[pl.Expr]
    """What a tombstone keeps of its delete's partition, so that it can go with that partition's rows."""

    def changes(self, source: pl.DataFrame, withheld: Sequence[pl.DataFrame], find: Find) -> RowChanges:
        rule, schema, key = self.rule, self.context.metadata.schema, self.key
        events = self._events(source)
        # Rows of the snapshot that were kept from the merge are not missing.
        spared = list(typed(withheld, project(schema, key))) if rule.delete_missing else []
        slices, named = find(pl.concat([events.select(columns(key)), *spared]))
        stored = self._in_reach(named, events, CHANGE_TYPE in source.columns) if self.bounds else named

        sequence, stored_sequence = rule.sequence_by, numbered(_STORED_SEQUENCE, len(rule.sequence_by))
        values = (each.alias(name) for each, name in zip(columns(sequence), stored_sequence, strict=True))
        newest = latest(stored.select(*columns(key), *values), key, stored_sequence)
        newest = newest.with_columns(pl.lit(True).alias(_IS_STORED))
        events = join_on(events, newest, key, "left").with_columns(pl.col(_IS_STORED).fill_null(False))
        state_updates = None
        if rule.insert_only:
            events = events.remove(pl.col(_IS_STORED) | pl.col(IS_DELETE))
        if sequence:
            tombstones = self._tombstones()
            deletes = events.filter(IS_DELETE)
            events = events.remove(is_earlier(sequence, stored_sequence))
            events = events.remove(~pl.col(_IS_STORED) & tombstones.outrank(events))
            # What outranks a delete may go with another partition, and then the delete counts again.
            deletes = deletes if self.origin else events.filter(IS_DELETE)
            state_updates = tombstones.new(deletes, *tombstones.sequence_values, *self.origin)

        upserts = events.remove(IS_DELETE).drop(IS_DELETE, *stored_sequence)
        inserts = upserts.remove(_IS_STORED).drop(_IS_STORED)
        updates = upserts.filter(_IS_STORED).drop(_IS_STORED)
        if rule.update_columns is not None:
            updates = updates.select(columns(dict.fromkeys([*self.searched.names, *rule.update_columns])))
        updates = self._over_stored_rows(updates, slices, stored)
        inserts, updates = completed([inserts, updates], self.context)

        deleted = join_on(stored, events.filter(IS_DELETE), key, "semi")
        replaced = join_on(stored, updates, key, "semi")
        if replaced.height > updates.height:  # Of several stored rows with one key, the others go.
            is_first = pl.struct(columns(key)).is_first_distinct()
            deleted, replaced = pl.concat([deleted, replaced.remove(is_first)]), replaced.filter(is_first)
        kept = positions_of(named, slices) if rule.delete_missing else {}
        seen = by_path(pl.concat([deleted, replaced]), slices) if self.context.features.places_rows else {}
        return RowChanges(
            inserts,
            updates,
            positions_of(deleted, slices),
            positions_of(replaced, slices),
            kept,
            state_updates,
            seen=seen,
        )

    def state_after(self, state_updates: pl.DataFrame) -> tuple[str, pl.DataFrame]:
        tombstones = self._tombstones()
        return tombstones.record, tombstones.latest_after(state_updates)

    def _tombstones(self) -> Tombstones:
        return Tombstones(self.state, self.key, self.rule.sequence_by, self.rule.tombstone_retention)

    def _events(self, source: pl.DataFrame) -> pl.DataFrame:
        schema, key = self.context.metadata.schema, self.key
        [rows] = typed([source], schema)
        is_delete = source.with_columns(self.is_delete.fill_null(False).alias(IS_DELETE))[IS_DELETE]
        control = source.select(
            name for name in CHANGE_COLUMNS if name in source.columns and name not in schema.names
        )
        if self.rule.logs and CHANGE_TYPE in control.columns:
            is_last = of_last_commit(rows, control, key, self.rule.logs)
            rows, is_delete, control = (
                rows.filter(is_last),
                is_delete.filter(is_last),
                control.filter(is_last),
            )
        return one_event_a_key(
            rows, is_delete, control, key, self.rule.sequence_by, keeps_first=self.rule.insert_only
        )

    def _in_reach(self, stored: pl.DataFrame, events: pl.DataFrame, has_change_types: bool) -> pl.DataFrame:
        """A key that has moved is deleted from its old partition, and must outlive that in its new one."""
        [is_within] = self.bounds.values()
        check_rows(events.remove(IS_DELETE), self.bounds)
        check_rows(
            events.filter(IS_DELETE), {name: rule.fill_null(True) for name, rule in self.bounds.items()}
        )
        if self.replaced is not None:
            stored = stored.remove(self.replaced)
        if self.rule.sequence_by and not has_change_types:
            return stored  # These are events, and their sequence decides.
        outside = join_on(stored.remove(is_within), events.remove(IS_DELETE), self.key, "semi")
        return pl.concat([stored.filter(is_within), outside])

    def _over_stored_rows(
        self, updates: pl.DataFrame, slices: Sequence[FileSlice], stored: pl.DataFrame
    ) -> pl.DataFrame:
        """The updates, with what they keep of the rows they replace, less those that change nothing."""
        metadata, key = self.context.metadata, self.key
        kept = [
            f for f in metadata.schema if f.name not in updates.columns and f.name not in metadata.generated
        ]
        kept += [field for field in self.context.row_lineage if field.name == ROW_ID]
        if not kept and not self.rule.skip_unchanged:
            return updates
        compared = updates.columns if self.rule.skip_unchanged else key
        read = pa.schema([*project(metadata.schema, compared), *kept])
        old = collect(
            read_selections(selections_of(positions_of(join_on(stored, updates, key, "semi"), slices)), read),
            read,
        )
        if self.rule.skip_unchanged:
            updates = join_on(updates, old.unique(columns(key), keep="none"), compared, "anti")
        carried = old.select(columns([*key, *(field.name for field in kept)])).unique(
            columns(key), keep="last"
        )
        return join_on(updates, carried, key, "left")
