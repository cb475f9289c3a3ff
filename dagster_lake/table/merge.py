"""Merge rows into a table by key."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Edit, Operation
from dagster_lake.model.definition import Definition
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.predicate import Where
from dagster_lake.model.pruning import matching_slices
from dagster_lake.model.schema import (
    CHANGE_COLUMNS,
    CHANGE_TYPE,
    ROW_ID,
    column,
    columns,
    listed,
    polars_schema,
    project,
)
from dagster_lake.model.slice import Slice
from dagster_lake.table.commit_loop import Attempt
from dagster_lake.table.conforming import check_rows, completed, typed
from dagster_lake.table.inserts import clear
from dagster_lake.table.keyed_write import KeyedWrite
from dagster_lake.table.locating import (
    PLACE,
    Places,
    joined,
    places_of,
    read_placed,
    rows_where,
    selections_of,
)
from dagster_lake.table.merge_source import IS_DELETE, of_last_commit, one_event_a_key
from dagster_lake.table.multisets import join_on
from dagster_lake.table.reading import Selection, collect, lazy_frame, read_selections
from dagster_lake.table.removal import remove_rows, stored_rows, write_feed
from dagster_lake.table.rows import Rows
from dagster_lake.table.schema_fit import SchemaMode, fit_schema
from dagster_lake.table.scope import Scope
from dagster_lake.table.tombstones import DEFAULT_RETENTION, Tombstones

_IS_STORED, _STORED_SEQUENCE = "_lake_is_stored", "_lake_stored_sequence"


@dataclass(frozen=True)
class MergeRule:
    on: Sequence[str] | None = None
    sequence_by: str | None = None
    delete_when: Where | None = None
    skip_unchanged: bool = False
    tombstone_retention: timedelta = DEFAULT_RETENTION
    by_commit: bool = False
    """The rows are known to be each commit's changes, so a key's last commit decides."""
    update_columns: Sequence[str] | None = None
    insert_only: bool = False
    delete_missing: bool = False
    withheld: Sequence[pl.DataFrame] = ()
    """Rows of the snapshot that were kept from the merge. Their keys are not missing."""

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
        uri: str,
        rows: Rows,
        rule: MergeRule,
        schema_mode: SchemaMode,
        *,
        replaces_rows: bool = False,
        within: Scope | None = None,
        replaced: Scope | None = None,
    ) -> None:
        """Rows must be `within` some partitions, of which the `replaced` ones start empty."""
        super().__init__(uri, rows, rule.delete_when, schema_mode, replaces_rows=replaces_rows)
        self._rule = rule
        self._within = within
        self._replaced = replaced

    def definition(self, existing: Definition) -> Definition:
        if self._rule.update_columns is None:
            return super().definition(existing)
        return replace(
            existing,
            schema=fit_schema(
                existing.schema, self._stored_part(existing), self._schema_mode, existing.schema.names
            ),
        )

    def edit(self, attempt: Attempt) -> Edit:
        rule, schema = self._rule, attempt.layout.definition.schema
        key = self._key(attempt.layout.definition)
        events = self._events(schema, key)
        slices, stored = self._stored(attempt, events, key)
        if self._within:
            stored = self._in_reach(self._within, schema, stored, events, key)
        edit = Edit(Operation.MERGE)

        sequence = pl.lit(None) if rule.sequence_by is None else column(rule.sequence_by).max()
        newest = stored.group_by(columns(key)).agg(
            sequence.alias(_STORED_SEQUENCE), pl.lit(True).alias(_IS_STORED)
        )
        events = join_on(events, newest, key, "left").with_columns(pl.col(_IS_STORED).fill_null(False))
        cleared = self._cleared(attempt, events.select(columns(key)))
        if rule.insert_only:
            events = events.remove(pl.col(_IS_STORED) | pl.col(IS_DELETE))
        if rule.sequence_by is not None:
            tombstones = Tombstones(
                attempt, key, rule.sequence_by, rule.tombstone_retention, start_empty=self.replaces_rows
            )
            events = events.remove(column(rule.sequence_by) < pl.col(_STORED_SEQUENCE))
            events = events.remove(~pl.col(_IS_STORED) & tombstones.outrank(events))
            edit.records = tombstones.remember(events.filter(IS_DELETE))

        upserts = events.remove(IS_DELETE).drop(IS_DELETE, _STORED_SEQUENCE)
        inserts = upserts.remove(_IS_STORED).drop(_IS_STORED)
        updates = upserts.filter(_IS_STORED).drop(_IS_STORED)
        if rule.update_columns is not None:
            updates = updates.select(columns(dict.fromkeys([*self._guiding(key), *rule.update_columns])))
        updates = self._over_stored_rows(attempt, updates, slices, join_on(stored, updates, key, "semi"), key)
        inserts, updates = completed([inserts, updates], attempt.layout)
        edit.added = attempt.stage([pl.concat([updates, inserts], how="diagonal")])

        deleted = join_on(stored, events.filter(IS_DELETE), key, "semi")
        replaced = join_on(stored, updates, key, "semi")
        remove_rows(attempt, edit, joined(places_of(pl.concat([deleted, replaced]), slices), cleared))
        edit.inserted, edit.updated = inserts.height, updates.height
        edit.deleted = deleted.height + replaced.height - updates.height + sum(map(len, cleared.values()))
        if deleted.height or replaced.height or cleared:
            # Of several stored rows with one key, one is updated and the others go.
            is_first = pl.struct(columns(key)).is_first_distinct()
            write_feed(
                attempt,
                edit,
                delete=stored_rows(
                    attempt,
                    joined(places_of(pl.concat([deleted, replaced.remove(is_first)]), slices), cleared),
                ),
                update_preimage=stored_rows(attempt, places_of(replaced.filter(is_first), slices)),
                update_postimage=[updates],
                insert=[inserts],
            )
        if self.replaces_rows:
            clear(attempt, edit)
        return edit

    def _key(self, definition: Definition) -> list[str]:
        key = list(definition.primary_key if self._rule.on is None else self._rule.on)
        if not key:
            raise InputError(
                "a merge needs a key, and the table has no primary key. Name the columns in `on`."
            )
        needed = project(definition.schema, [*self._guiding(key), *(self._rule.update_columns or ())])
        if absent := [name for name in needed.names if name not in self._source.columns]:
            raise SchemaError(
                f"the frame lacks {listed(absent)}, which the merge goes by. Add it to the frame."
            )
        return list(dict.fromkeys(key))

    def _guiding(self, key: list[str]) -> list[str]:
        return [
            *key,
            *filter(None, [self._rule.sequence_by]),
            *(self._within.columns if self._within else ()),
        ]

    def _events(self, schema: pa.Schema, key: list[str]) -> pl.DataFrame:
        source = self._source
        [rows] = typed([source], schema)
        is_delete = source.with_columns(self._is_delete.fill_null(False).alias(IS_DELETE))[IS_DELETE]
        control = source.select(
            name for name in CHANGE_COLUMNS if name in source.columns and name not in schema.names
        )
        if self._rule.by_commit and CHANGE_TYPE in control.columns:
            is_last = of_last_commit(rows, control, key)
            rows, is_delete, control = (
                rows.filter(is_last),
                is_delete.filter(is_last),
                control.filter(is_last),
            )
        return one_event_a_key(
            rows, is_delete, control, key, self._rule.sequence_by, keeps_first=self._rule.insert_only
        )

    def _stored(
        self, attempt: Attempt, events: pl.DataFrame, key: list[str]
    ) -> tuple[list[Slice], pl.DataFrame]:
        read = project(attempt.layout.definition.schema, self._guiding(key))
        if attempt.base is None or self.replaces_rows:
            return [], collect([], read, **PLACE)
        return self._finder.find(attempt.base, events.select(columns(key)), read)

    def _cleared(self, attempt: Attempt, keys: pl.DataFrame) -> Places:
        """The rows that go although the source does not name them."""
        schema = attempt.layout.definition.schema
        if attempt.base is None or self.replaces_rows:
            return {}
        if self._replaced:
            return rows_where(attempt.base, schema, self._replaced.condition(schema))
        if not self._rule.delete_missing:
            return {}
        keys = pl.concat([keys, *typed(self._rule.withheld, project(schema, keys.columns))])
        inside = self._within.condition(schema) if self._within else pl.lit(True)
        slices, read = matching_slices(attempt.base, inside), project(schema, self._guiding(keys.columns))
        selections = [Selection(piece) for piece in slices]
        stored = lazy_frame("", {**polars_schema(read), **PLACE}, lambda *_: read_placed(selections, read))
        missing = stored.filter(inside).join(
            keys.lazy(), on=columns(keys.columns), how="anti", nulls_equal=True
        )
        return places_of(missing.select(*PLACE).collect(), slices)

    def _in_reach(
        self, within: Scope, schema: pa.Schema, stored: pl.DataFrame, events: pl.DataFrame, key: list[str]
    ) -> pl.DataFrame:
        """A key that has moved is deleted from its old partition, and must outlive that in its new one."""
        rules = within.rule(schema)
        check_rows(events.remove(IS_DELETE), rules)
        check_rows(events.filter(IS_DELETE), {name: rule.fill_null(True) for name, rule in rules.items()})
        if self._replaced:
            stored = stored.remove(self._replaced.condition(schema))
        if self._rule.sequence_by is not None and CHANGE_TYPE not in self._source.columns:
            return stored  # These are events, and their sequence decides.
        outside = join_on(stored.remove(within.condition(schema)), events.remove(IS_DELETE), key, "semi")
        return pl.concat([stored.filter(within.condition(schema)), outside])

    def _over_stored_rows(
        self,
        attempt: Attempt,
        updates: pl.DataFrame,
        slices: list[Slice],
        stored: pl.DataFrame,
        key: list[str],
    ) -> pl.DataFrame:
        """The updates, with what they keep of the rows they replace, less those that change nothing."""
        definition = attempt.layout.definition
        kept = [
            f
            for f in definition.schema
            if f.name not in updates.columns and f.name not in definition.generated
        ]
        kept += [field for field in attempt.layout.lineage if field.name == ROW_ID]
        if not kept and not self._rule.skip_unchanged:
            return updates
        compared = updates.columns if self._rule.skip_unchanged else key
        read = pa.schema([*project(definition.schema, compared), *kept])
        old = collect(read_selections(selections_of(places_of(stored, slices)), read), read)
        if self._rule.skip_unchanged:
            updates = join_on(updates, old.unique(columns(key), keep="none"), compared, "anti")
        carried = old.select(columns([*key, *(field.name for field in kept)])).unique(
            columns(key), keep="last"
        )
        return join_on(updates, carried, key, "left")
