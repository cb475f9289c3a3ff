"""Bring a view up to date with its pinned inputs, by the cheapest way that is sure to be right."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache

import polars as pl
import pyarrow as pa
from polars.exceptions import PolarsError

from dagster_lake.model.commit import Operation
from dagster_lake.model.errors import ConflictError, GapError, InputError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import identity, project, walk
from dagster_lake.model.types import type_name
from dagster_lake.table.api.rows import rows_of
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.frames.source import Frame, is_spark_frame
from dagster_lake.table.incremental.cursors import QUERY, Cursors, Source
from dagster_lake.table.incremental.refresh import NOTHING_NEW, NoRows, Outcome, RefreshKind, commit_refresh
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import for_each, keys_of, split_name
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.metadata.state_store import digest
from dagster_lake.table.scan.scan import narrowed, scan_state
from dagster_lake.table.state.kinds import GROUPS
from dagster_lake.table.state.state import State
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.write.append import Append, ReplaceWhere
from dagster_lake.table.write.apply_delta import Patch
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.views.aggregation import for_storage, from_storage
from dagster_lake.views.columns import Origins, column_origins, used_columns
from dagster_lake.views.fingerprint import NotIncrementalError, spell_expression, spell_query
from dagster_lake.views.operators import Evaluation, Join, Operator, Recompute
from dagster_lake.views.patching import input_changes, view_changes, widened
from dagster_lake.views.planning import plan_query, unique_key
from dagster_lake.views.recording import Query, query_of, recorded

_COLUMNS = "columns"
"""The record of the table's columns, as the last refresh left them."""
_TOO_MANY = "So many rows changed that computing it all was cheaper."
_ALWAYS_CHEAP_ROWS = 100_000
_SHARE, _LOOKUP_SHARE = 0.15, 0.005
"""Beyond this share of changed rows a full refresh is faster. Joins and keyed steps get there sooner."""


@dataclass(frozen=True)
class ViewPolicy:
    max_hold_age: timedelta | None
    """None for a refresh that is only explained, and holds nothing."""
    force_full: bool
    require_incremental: bool
    schema_mode: SchemaMode


@dataclass(frozen=True)
class Decision:
    kind: RefreshKind
    reason: str
    pending: Mapping[str, CommitRange] | None = None


def view_input(source: Source) -> pl.LazyFrame:
    """The frame that a view's function gets."""
    return recorded(source.scan(), Query(source.name))


class ViewRefresh:
    def __init__(
        self,
        target: TableHandle,
        sources: Sequence[Source],
        result: Frame,
        policy: ViewPolicy,
        options: CommitOptions,
        validator: ExpectationValidator,
    ) -> None:
        self._target = target
        self._sources = {source.name: source for source in sources}
        self._schemas = {source.name: source.scan().collect_schema() for source in sources}
        self._result = result
        self._policy = policy
        self._validator = validator
        self._fingerprint: int | None = None
        self._plan: Operator | None = None
        self._used: Mapping[str, Sequence[str]] = {name: each.names() for name, each in self._schemas.items()}
        self._spelled: str | None = None
        self._obstacle = ""
        try:
            self._plan = self._analyse()
        except NotIncrementalError as error:
            if policy.require_incremental:
                raise InputError(
                    f'the view has incremental="require", but {error}. '
                    "Change the query, or leave the option out."
                ) from error
            self._obstacle = f"The query is computed in full because {error}."
        self._cursors = Cursors(target, target.format.latest(), sources, policy.max_hold_age, options.scope)
        declared = options.spec or TableSpec()
        # A query's key holds only within the partition that it was run for.
        key = declared.primary_key or (unique_key(self._plan) if self._plan and not options.scope else ())
        declared = replace(
            declared,
            primary_key=key,
            partition_by=declared.partition_by or (),
            prefers_merge_on_read=True,
            key_is_derived=not declared.primary_key,
        )
        if options.scope:  # Only a write that replaces all rows may change these.
            declared = replace(declared, primary_key=key or None, partition_by=declared.partition_by or None)
        self._options = replace(options, spec=declared)
        if self._spelled is not None:
            self._fingerprint = digest(
                repr([self._spelled, self._inputs(), list(key), declared.partition_by])
            )

    def origins(self) -> Origins:
        query = query_of(self._result)
        return column_origins(query, self._schemas) if query and self._spelled is not None else {}

    def decide(self) -> Decision:
        """From metadata alone. It changes nothing."""
        if not (reason := self._reason_to_rebuild()):
            try:
                return self._by_changes()
            except GapError as gap:
                reason = f"There was a gap. {gap}"
        return self._in_full(reason)

    def run(self) -> Outcome:
        decision = self.decide()
        if decision.pending is not None:
            try:
                if outcome := self._advance(decision.pending, decision):
                    return outcome
                decision = self._in_full(_TOO_MANY)
            except GapError as gap:
                decision = self._in_full(f"There was a gap. {gap}")
        if decision.kind == "full":
            return self._rebuild(decision.reason)
        assert self._cursors.base is not None
        return Outcome.unchanged(self._cursors.base, decision.reason)

    def _analyse(self) -> Operator:
        if is_spark_frame(type(self._result)):
            raise NotIncrementalError("it runs on Spark")
        if any(source.meter.was_used for source in self._sources.values()):
            raise NotIncrementalError("its function collects an input")
        if (query := query_of(self._result)) is None or query.source not in self._sources:
            raise NotIncrementalError(
                "its result does not come from an input by LazyFrame methods alone. "
                "For `pl.concat`, use `union`"
            )
        rules = [spell_expression(each) for each in self._validator.filters(self._result.collect_schema())]
        self._spelled = spell_query(query) + "".join(rules)
        try:
            plan = plan_query(query, self._schemas)
        except PolarsError as error:  # If the query itself is at fault, running it says so.
            raise NotIncrementalError(
                f"a step cannot be taken apart ({str(error).splitlines()[0]})"
            ) from error
        self._used = used_columns(query, self._schemas)
        return plan

    def _inputs(self) -> object:
        """What, beside the query's text, decides its result."""
        inputs = [
            (
                name,
                None if source.condition is None else spell_expression(source.condition),
                [(column, self._schemas[name][column]) for column in self._used[name]],
            )
            for name, source in sorted(self._sources.items())
            if name in self._used
        ]
        return inputs, list(self._result.collect_schema().items())

    def _reason_to_rebuild(self) -> str | None:
        cursors = self._cursors
        if self._fingerprint is None:
            return self._obstacle
        if self._policy.force_full:
            return "A full refresh was asked for."
        if cursors.base is None:
            return f"The view is new. {self._obstacle}".strip()
        if cursors.scope and QUERY not in cursors.stored:
            return f"The partition is new, or was last computed with others. {self._obstacle}".strip()
        if cursors.stored.get(QUERY) != self._fingerprint:
            return f"The query, or a column that it uses, has changed. {self._obstacle}".strip()
        if self._has_other_columns(cursors.base):
            return "The view's columns were changed by hand, or by another partition's query."
        if cursors.external_changes != "none":
            return "Another writer has changed the view's rows, or may have."
        return None

    def _has_other_columns(self, base: TableState) -> bool:
        schema = base.metadata.schema
        known = {each.get(_COLUMNS) for each in self._cursors.records_found} - {None}
        is_named = set(self._result.collect_schema()) <= set(schema.names)
        return not is_named or bool(known - {self._columns_digest(schema)})

    def _columns_digest(self, schema: pa.Schema) -> int:
        """Other partitions may have more columns."""
        fields = project(schema, self._result.collect_schema()) if self._options.scope else schema
        return digest(repr([(path, identity(field), type_name(field.type)) for path, field in walk(fields)]))

    def _in_full(self, reason: str) -> Decision:
        if self._cursors.base and not self._policy.force_full and self._cursors.is_any_pin_behind():
            return Decision("unchanged", "It reflects a newer input already.")
        return Decision("full", reason)

    def _by_changes(self) -> Decision:
        pending = {
            name: self._cursors.pending(source, self._used.get(name, []))
            for name, source in self._sources.items()
        }
        pending = {name: commits for name, commits in pending.items() if name in self._used}
        if not any(commits.changes_rows for commits in pending.values()):
            return Decision("unchanged", NOTHING_NEW, pending)
        if self._plan is None:
            return self._in_full(self._obstacle)
        if self._is_too_many(sum(map(_known_changes, pending.values()))):
            return self._in_full(_TOO_MANY)
        ways = dict.fromkeys(filter(None, (each.describe() for each in self._plan.walk())))
        return Decision("incremental", " ".join(ways) or "Only the changed rows were recomputed.", pending)

    def _is_too_many(self, rows: int) -> bool:
        assert self._plan is not None
        looks_up = any(
            isinstance(each, Join | Recompute) and not each.is_from_state for each in self._plan.walk()
        )
        total = (self._sources[name].state.row_count() for name in self._used)
        return rows > _ALWAYS_CHEAP_ROWS and rows > sum(total) * (_LOOKUP_SHARE if looks_up else _SHARE)

    def _advance(self, pending: Mapping[str, CommitRange], decision: Decision) -> Outcome | None:
        """None if the changes turn out to be too many."""
        if decision.kind == "unchanged":
            return self._commit(NoRows(), {}, decision)
        assert self._plan is not None
        assert self._cursors.base is not None
        changes = {}
        for name, commits in pending.items():
            source, used = self._sources[name], self._used[name]
            with error_context(source.handle.name):
                changes[name] = input_changes(
                    self._schemas[name], used, commits.feed("net", used, source.condition, source.meter)
                )
        if self._is_too_many(sum(side.height for delta in changes.values() for side in delta)):
            return None
        run = Evaluation(self._scans(pending), changes, cache(self._state))
        base, scope = self._cursors.base, self._options.scope
        stored = scan_state(self._target.name, base)
        stored = stored.filter(scope.condition(base.metadata.schema)) if scope else stored
        old, new = view_changes(self._plan, run, stored)
        patch = Patch(self._validator.passed(old), self._validator.checked_frame(new), scope)
        return self._commit(patch, run.new_states, decision)

    def _rebuild(self, reason: str) -> Outcome:
        self._cursors.start_over()
        run = Evaluation(self._scans({}))
        rows = self._validator.checked(rows_of(self._plan.rows(run) if self._plan else self._result))
        mode, scope = self._policy.schema_mode, self._options.scope
        if scope:
            write: Write = ReplaceWhere(rows, scope, "merge" if mode == "overwrite" else mode, within=scope)
        else:
            write = Append(rows, mode, replaces_rows=True)
        return self._commit(write, run.new_states, Decision("full", reason))

    def _scans(self, pending: Mapping[str, CommitRange]) -> dict[str, pl.LazyFrame]:
        """An input that is pinned behind its cursor is read where its changes end."""
        scans = {}
        for name, used in self._used.items():
            source = self._sources[name]
            state = pending[name].until if name in pending else source.state
            rows = narrowed(
                scan_state(source.handle.name, state, source.meter),
                state.metadata.schema,
                None,
                source.condition,
            )
            scans[name] = widened(self._schemas[name], used, rows)
        return scans

    def _state(self, slot: int) -> pl.DataFrame:
        assert self._cursors.base is not None
        record, *_ = for_each({_state_name(slot): None}, self._options.scope)
        with suppress(GapError):
            if (groups := State.of(self._target.store, self._cursors.base).read(record)) is not None:
                return from_storage(groups)
        raise GapError("its state file is missing or damaged.", self._target.name)

    def _commit(self, write: Write, states: Mapping[int, pl.DataFrame], decision: Decision) -> Outcome:
        def records(attempt: Attempt) -> Mapping[str, int | None]:
            moved, own = self._cursors.records(attempt), {QUERY: self._fingerprint}
            state, scope = attempt.state, self._options.scope
            if decision.kind == "full":
                keys = set(keys_of(scope))
                state.drop(name for name in state.records(GROUPS) if split_name(name)[1] in keys)
            elif attempt.base and self._has_other_columns(attempt.base):
                raise ConflictError("another writer changed its columns during the refresh. Run it again.")
            if decision.kind != "unchanged" and self._fingerprint is not None:
                own[_COLUMNS] = self._columns_digest(state.schema)
            for slot, groups in states.items():
                state.put(for_storage(groups), *for_each({_state_name(slot): None}, scope))
            return {**moved, **for_each(own, scope)}

        options = replace(self._options, records=records)
        return commit_refresh(self._target, [self._cursors], write, options, decision.kind, decision.reason)


def _state_name(slot: int) -> str:
    return f"{GROUPS.record}/{slot}" if slot else GROUPS.record


def _known_changes(commits: CommitRange) -> int:
    """At least about how many rows changed. Another engine's rewrite may be a copy of all but a few."""
    known = 0
    for files in commits.files:
        if info := files.commit.info:
            known += info.inserted + info.deleted + 2 * info.updated
        elif files.commit.operation in (Operation.APPEND, Operation.OVERWRITE):
            known += sum(each.rows or 0 for each in (*files.added, *files.removed))
    return known
