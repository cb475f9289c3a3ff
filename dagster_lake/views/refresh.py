"""Bring a view up to date with its pinned inputs, by the cheapest way that is sure to be right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl

from dagster_lake.model.errors import GapError, InputError, concerning
from dagster_lake.model.schema import column
from dagster_lake.table.access import Access
from dagster_lake.table.changes import Feed
from dagster_lake.table.commit_loop import Attempt, Terms, Write, WriteResult
from dagster_lake.table.cursors import QUERY, Cursors, Source
from dagster_lake.table.declaration import Declaration
from dagster_lake.table.inserts import Append, ReplaceWhere
from dagster_lake.table.multisets import join_on
from dagster_lake.table.refresh import NOTHING_NEW, NoRows, Outcome, RefreshKind, commit_refresh
from dagster_lake.table.rows import Frame, Rows
from dagster_lake.table.schema_fit import SchemaMode
from dagster_lake.table.scope import for_each
from dagster_lake.table.state_files import STATE, digest, read_state
from dagster_lake.views.aggregation import for_storage, from_storage
from dagster_lake.views.fingerprint import NotIncrementalError, spell_expression, spell_query
from dagster_lake.views.patch import Patch
from dagster_lake.views.planning import IncrementalPlan, plan_query
from dagster_lake.views.recording import Query, query_of, recorded, replay

_GROUPS = f"{STATE}groups"
_ALWAYS_CHEAP_ROWS = 100_000


@dataclass(frozen=True)
class ViewPolicy:
    max_hold_age: timedelta
    force_full: bool
    require_incremental: bool
    schema_mode: SchemaMode


def view_input(source: Source) -> pl.LazyFrame:
    """The frame that a view's function gets."""
    return recorded(source.scan(), Query(source.name))


class ViewRefresh:
    def __init__(
        self, target: Access, sources: Sequence[Source], result: Frame, policy: ViewPolicy, terms: Terms
    ) -> None:
        self._target = target
        self._sources = {source.name: source for source in sources}
        self._result = result
        self._policy = policy
        self._fingerprint: int | None = None
        self._plan: IncrementalPlan | None = None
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
        self._cursors = Cursors(target, target.format.latest(), sources, policy.max_hold_age, terms.scope)
        declared = terms.declaration or Declaration()
        # A query's key holds only within the partition that it was run for.
        key = declared.primary_key or (self._plan.key if self._plan and not terms.scope else ())
        declared = replace(
            declared,
            primary_key=key,
            partition_by=declared.partition_by or (),
            prefers_merge_on_read=True,
            key_is_derived=not declared.primary_key,
        )
        if terms.scope:  # Only a write that replaces all rows may change these.
            declared = replace(declared, primary_key=key or None, partition_by=declared.partition_by or None)
        self._terms = replace(terms, declaration=declared)
        if self._spelled is not None:
            self._fingerprint = digest(
                repr([self._spelled, self._inputs(), list(key), declared.partition_by])
            )

    def run(self) -> Outcome:
        if reason := self._reason_to_rebuild():
            return self._rebuild(reason)
        try:
            return self._advance()
        except GapError as gap:
            return self._rebuild(f"There was a gap. {gap}")

    def _analyse(self) -> IncrementalPlan:
        if any(source.meter.was_used for source in self._sources.values()):
            raise NotIncrementalError("its function collects an input")
        if (query := query_of(self._result)) is None or query.source not in self._sources:
            raise NotIncrementalError("its result does not come from an input by LazyFrame methods alone")
        self._spelled = spell_query(query)
        return plan_query(query, self._sources[query.source].scan().collect_schema())

    def _inputs(self) -> object:
        """What, beside the query's text, decides its result."""
        plan = self._plan
        inputs = [
            (
                name,
                None if source.condition is None else spell_expression(source.condition),
                [
                    pair
                    for pair in source.scan().collect_schema().items()
                    if not plan or pair[0] in plan.columns
                ],
            )
            for name, source in sorted(self._sources.items())
            if not plan or name == plan.source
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
        if cursors.drift != "none":
            return "Another writer has changed the view's rows, or may have."
        return None

    def _advance(self) -> Outcome:
        plan = self._plan
        pending = {
            name: self._cursors.pending(source, _consumed(source, plan))
            for name, source in self._sources.items()
        }
        if not any(
            commits.changes_rows for name, commits in pending.items() if not plan or name == plan.source
        ):
            return self._commit(NoRows(), None, "unchanged", NOTHING_NEW)
        if plan is None:
            return self._rebuild(self._obstacle)
        source = self._sources[plan.source]
        with concerning(source.access.name):
            feed = pending[plan.source].feed("net", plan.columns, source.condition, source.meter)
        if feed.moved_rows > max(_ALWAYS_CHEAP_ROWS, source.state.row_count()):
            return self._rebuild("More rows changed than the input holds, so computing it all was cheaper.")
        return self._apply(plan, source, feed)

    def _apply(self, plan: IncrementalPlan, source: Source, feed: Feed) -> Outcome:
        old, new = (
            self._first_steps(plan, source, feed.of_kind(*kinds))
            for kinds in (("delete", "update_preimage"), ("insert", "update_postimage"))
        )
        if (grouping := plan.grouping) is None:
            patch = Patch(self._target.name, old.collect(), new.collect(), self._terms.scope)
            return self._commit(patch, None, "incremental", "Only the changed rows were recomputed.")
        if (number := self._cursors.stored.get(_GROUPS)) is None:
            raise GapError("its state is missing.", self._target.name)
        with concerning(self._target.name):
            state = from_storage(read_state(self._target.store, number))
        delta = grouping.combine([grouping.accumulate(old, -1), grouping.accumulate(new)])
        before = join_on(state, delta, grouping.keys, "semi")
        after = grouping.combine([before, delta])
        retracted, inserted = (
            replay(plan.after, grouping.results(part).lazy()).collect() for part in (before, after)
        )
        updated = (
            None if delta.is_empty() else pl.concat([join_on(state, delta, grouping.keys, "anti"), after])
        )
        reason = "The changed rows were applied to their groups."
        return self._commit(
            Patch(self._target.name, retracted, inserted, self._terms.scope), updated, "incremental", reason
        )

    def _rebuild(self, reason: str) -> Outcome:
        if (base := self._cursors.base) and not self._policy.force_full and self._cursors.is_any_pin_behind():
            return Outcome(
                WriteResult(base.version, False), "unchanged", "It reflects a newer input already."
            )
        self._cursors.start_over()
        rows, state, plan = self._result, None, self._plan
        if plan and plan.grouping:
            source = self._sources[plan.source]
            state = plan.grouping.accumulate(self._first_steps(plan, source, source.scan()))
            rows = replay(plan.after, plan.grouping.results(state).lazy())
        mode, scope = self._policy.schema_mode, self._terms.scope
        if scope:
            write: Write = ReplaceWhere(
                Rows.of(rows), scope, "merge" if mode == "overwrite" else mode, within=scope
            )
        else:
            write = Append(Rows.of(rows), mode, replaces_rows=True)
        return self._commit(write, state, "full", reason)

    def _first_steps(self, plan: IncrementalPlan, source: Source, rows: pl.LazyFrame) -> pl.LazyFrame:
        """The query names columns that it never uses, as in `drop`. Nulls stand in for those."""
        schema = source.scan().collect_schema()
        whole = (
            column(name) if name in plan.columns else pl.lit(None, kind).alias(name)
            for name, kind in schema.items()
        )
        return replay(plan.before, rows.select(whole))

    def _commit(self, write: Write, state: pl.DataFrame | None, kind: RefreshKind, reason: str) -> Outcome:
        def records(attempt: Attempt) -> Mapping[str, int | None]:
            moved, own = self._cursors.records(attempt), {QUERY: self._fingerprint}
            if state is not None or kind == "full":
                own[_GROUPS] = None if state is None else attempt.write_state(for_storage(state))
            return {**moved, **for_each(own, self._terms.scope)}

        return commit_refresh(
            self._target, [self._cursors], write, replace(self._terms, records=records), kind, reason
        )


def _consumed(source: Source, plan: IncrementalPlan | None) -> Sequence[str] | None:
    if plan is None:
        return None
    return plan.columns if source.name == plan.source else []
