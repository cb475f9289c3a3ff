"""Bring a view up to date with its pinned inputs, by the cheapest way that is sure to be right."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from itertools import chain

import polars as pl
import pyarrow as pa
from polars.exceptions import PolarsError

from dagster_lake.model.digest import digest
from dagster_lake.model.errors import ConflictError, GapError, InputError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import columns, identity, project, walk
from dagster_lake.model.stopwatch import phase
from dagster_lake.model.types import type_name
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.table.api.rows import rows_of
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.frames.multiset import WEIGHT
from dagster_lake.table.frames.source import Frame
from dagster_lake.table.incremental.cursor_records import QUERY
from dagster_lake.table.incremental.cursors import Cursors
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.incremental.refresh import NOTHING_NEW, NoRows, Outcome, RefreshKind, commit_refresh
from dagster_lake.table.metadata.file_options import ROW_INDEX
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.partition_scope import for_each, keys_of, split_name
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.scan.spool import Spool
from dagster_lake.table.state.kinds import GROUPS
from dagster_lake.table.state.run_file import RunFile
from dagster_lake.table.state.runs import Runs, levels_by_name
from dagster_lake.table.state.state import State
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.write.apply_delta import Patch, sides_of
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.table.write.refill import refill
from dagster_lake.views.analysis import analysed
from dagster_lake.views.cost import Costs
from dagster_lake.views.explanation import steps, summary
from dagster_lake.views.lowering.recording import Query, recorded
from dagster_lake.views.operators.evaluation import all_rows, changed_rows
from dagster_lake.views.operators.inputs import InputRows
from dagster_lake.views.operators.operator import Resources, is_most
from dagster_lake.views.pending_input import PendingInput
from dagster_lake.views.plan.lineage import Origins, column_origins
from dagster_lake.views.plan.nodes import digest_of
from dagster_lake.views.plan.trees import NotIncrementalError
from dagster_lake.views.sql.result import sql_of, with_own_errors

_COLUMNS = "columns"
"""The record of the table's columns, as the last refresh left them."""
_PARTITIONS_READ = "partitions_read"
"""The record of which partitions of its inputs the query ran over."""
_FORMAT, _CURRENT_FORMAT = "view_format", 3
"""The record of how the fingerprint and the state were made. The first release had none."""
_TOO_MANY = "So many rows changed that computing it all was cheaper."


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
    pending: Mapping[str, PendingInput] | None = None


def view_input(source: Source) -> pl.LazyFrame:
    """The frame that a view's function gets."""
    return recorded(source.scan(is_named=True), Query(source.name))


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
        self._result = result
        self._policy = policy
        self._validator = validator
        self._analysis = analysis = analysed(result, sources, validator)
        self._plan = None if analysis.obstacle else analysis.plan
        self._used = analysis.used
        if analysis.obstacle and policy.require_incremental:
            raise InputError(
                f'the view has incremental="require", but {analysis.obstacle}. '
                "Change the query, or leave the option out."
            )
        self._obstacle = _in_full_because(analysis.obstacle) if analysis.obstacle else ""
        self._cursors = Cursors(target, target.recent(), sources, policy.max_hold_age, options.scope)
        declared = options.spec or TableSpec()
        # A query's key holds only within the partition that it was run for.
        key = declared.primary_key or (self._plan.key if self._plan and not options.scope else ())
        declared = replace(
            declared,
            primary_key=key,
            partition_by=declared.partition_by or (),
            properties={ROW_INDEX: "true", **declared.properties},
            prefers_merge_on_read=True,
            key_is_derived=not declared.primary_key,
        )
        if options.scope:  # Only a write that replaces all rows may change these.
            declared = replace(declared, primary_key=key or None, partition_by=declared.partition_by or None)
        self._options = replace(options, spec=declared)
        self._fingerprint: int | None = None
        if analysis.spelling is not None:
            meaning = options.scope and options.scope.meaning
            self._fingerprint = digest(repr([analysis.spelling, list(key), declared.partition_by, meaning]))
        scopes = {
            each.name: each.scope_condition for each in sources if each.name in self._used and each.scope
        }
        self._partitions_read = digest(digest_of(sorted(scopes.items()))) if scopes else None

    def origins(self) -> Origins:
        return column_origins(self._analysis.plan) if self._analysis.plan else {}

    def steps(self) -> list[str]:
        return steps(self._analysis.plan) if self._analysis.plan else []

    def decide(self) -> Decision:
        """From metadata alone. It changes nothing."""
        try:
            for source in self._sources.values():
                self._cursors.check_not_moved(source)
            if not (reason := self._reason_to_rebuild()):
                return self._by_changes()
        except GapError as gap:
            reason = f"There was a gap. {gap}"
        return self._in_full(reason)

    def run(self) -> Outcome:
        with phase("planning"):
            decision = self.decide()
        if decision.pending is not None:
            try:
                if isinstance(outcome := self._advance(decision.pending, decision), Outcome):
                    return outcome
                decision = outcome
            except GapError as gap:
                decision = self._in_full(f"There was a gap. {gap}")
            except (NotIncrementalError, PolarsError) as error:
                decision = self._in_full(_in_full_because(error))
        if decision.kind == "full":
            return self._rebuild(decision.reason)
        assert self._cursors.base is not None
        return Outcome.unchanged(self._cursors.base, decision.reason)

    def _reason_to_rebuild(self) -> str | None:
        cursors = self._cursors
        if self._fingerprint is None:
            return self._obstacle
        if self._policy.force_full:
            return "A full refresh was asked for."
        if cursors.base is None or not (cursors.base.records or cursors.base.row_count()):
            return f"The view is new. {self._obstacle}".strip()
        if cursors.scope and QUERY not in cursors.stored:
            return f"The partition is new, or was last computed with others. {self._obstacle}".strip()
        if QUERY in cursors.stored and any(
            each.get(_FORMAT) != _CURRENT_FORMAT for each in cursors.records_found
        ):
            return "Another release of dagster-lake stored the view in another form. It is rebuilt once."
        if cursors.stored.get(QUERY) != self._fingerprint:
            return f"The query, or a column that it uses, has changed. {self._obstacle}".strip()
        read = {each.get(_PARTITIONS_READ) for each in cursors.records_found}
        if read != {self._partitions_read} and not cursors.is_dry_run:
            return f"It reads other partitions of its inputs than it did. {self._obstacle}".strip()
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
        inputs = {
            name: PendingInput(self._sources[name], self._used[name], commits)
            for name, commits in pending.items()
            if name in self._used
        }
        if not any(each.commits.changes_rows for each in inputs.values()):
            return Decision("unchanged", NOTHING_NEW, inputs)
        if self._plan is None:
            return self._in_full(self._obstacle)
        return self._by_cost(
            inputs, {name: each.known_changes for name, each in inputs.items()}, is_read=False
        )

    def _by_cost(
        self, inputs: Mapping[str, PendingInput], changed: Mapping[str, int], *, is_read: bool
    ) -> Decision:
        assert self._plan is not None
        assert self._cursors.base is not None
        view = None if self._options.scope else self._cursors.base
        cost = Costs(self._plan, inputs, self._stored, view).estimate(changed, is_read=is_read)
        if cost and cost.full < cost.incremental:
            return self._in_full(f"{_TOO_MANY} {cost.sentence}")
        return Decision(
            "incremental", f"{summary(self._plan)} {cost.sentence if cost else ''}".strip(), inputs
        )

    @cached_property
    def _stored(self) -> Mapping[str, Mapping[int, RunFile]]:
        assert self._cursors.base is not None
        return levels_by_name(State.of(self._target.store, self._cursors.base), self._options.scope)

    def _advance(self, pending: Mapping[str, PendingInput], decision: Decision) -> Outcome | Decision:
        """Another decision if the changes turn out to be too many."""
        if decision.kind == "unchanged":
            return self._commit(NoRows(), {}, decision)
        assert self._plan is not None
        read = ordered_map(lambda each: InputRows(each.source, each.names, each.commits), pending.values())
        inputs = dict(zip(pending, read, strict=True))
        changed = {name: each.change.height for name, each in inputs.items()}
        if any(changed[name] > each.known_changes for name, each in pending.items()):
            with phase("planning"):
                if (decision := self._by_cost(pending, changed, is_read=True)).kind != "incremental":
                    return decision
        scope, resources = self._options.scope, Resources(inputs, self._stored)
        resources.costs += [
            _copied(name, each)
            for name, each in inputs.items()
            if _is_dear(each, inputs, pending[name].commits)
        ]
        schema = {name: self._plan.root.schema[name] for name in self._plan.names}
        old, new = (side.pieces() for side in sides_of(changed_rows(self._plan, resources)))
        checked = self._validator.checked_frames(
            chain([pl.DataFrame(schema=schema)], (each.select(columns(schema)) for each in new))
        )
        patch = Patch(Spool(schema, map(self._validator.passed, old)), Spool(schema, checked), scope)
        reason = " ".join([decision.reason, *dict.fromkeys(resources.costs)])
        return self._commit(patch, resources.state, replace(decision, reason=reason))

    def _rebuild(self, reason: str) -> Outcome:
        self._cursors.start_over()
        rows, state = self._result, dict[str, Runs]()
        sql = sql_of(self._result)
        if self._plan:
            inputs = {name: InputRows(self._sources[name], used) for name, used in self._used.items()}
            try:
                computed = all_rows(self._plan, resources := Resources(inputs, {}))
                rows = with_own_errors(sql, lambda: computed) if sql else computed
                state = resources.state
            except (NotIncrementalError, PolarsError) as error:
                # If the query itself is at fault, running it as written says so.
                reason = _in_full_because(error)
        if rows is self._result and self._fingerprint is not None and not sql:
            self._share_scans()
        # Only a commit tells the next refresh that the rows are the query's again.
        must_commit = self._cursors.external_changes != "none"
        checked = self._validator.checked(rows_of(rows))
        write = refill(checked, self._policy.schema_mode, self._options.scope, must_commit=must_commit)
        return self._commit(write, state, Decision("full", reason))

    def _share_scans(self) -> None:
        """Only Polars knows what the query reads, and how often. The query must call no Python code."""
        with ExitStack() as rehearsals, suppress(PolarsError):  # Some steps fail on no rows.
            for source in self._sources.values():
                rehearsals.enter_context(source.shared.rehearsal())
            self._result.collect(engine="in-memory", optimizations=pl.QueryOptFlags(comm_subplan_elim=False))

    def _commit(self, write: Write, states: Mapping[str, Runs], decision: Decision) -> Outcome:
        def records(attempt: Attempt) -> Mapping[str, int | None]:
            moved, own = self._cursors.records(attempt), {QUERY: self._fingerprint}
            state, scope = attempt.state, self._options.scope
            if decision.kind == "full":
                keys = set(keys_of(scope))
                state.drop(name for name in state.records(GROUPS) if split_name(name)[1] in keys)
            elif attempt.base and self._has_other_columns(attempt.base):
                raise ConflictError("another writer changed its columns during the refresh. Run it again.")
            if decision.kind != "unchanged" and self._fingerprint is not None:
                own |= {_COLUMNS: self._columns_digest(state.schema), _FORMAT: _CURRENT_FORMAT}
                own[_PARTITIONS_READ] = self._partitions_read
            for name, runs in states.items():
                runs.save(state, name, scope)
            return {**moved, **for_each(own, scope)}

        options = replace(self._options, records=records)
        return commit_refresh(self._target, [self._cursors], write, options, decision.kind, decision.reason)


def _in_full_because(cause: object) -> str:
    if isinstance(cause, PolarsError):
        cause = f"a step failed on its own ({str(cause).splitlines()[0]})"
    return f"The query is computed in full because {cause}."


def _is_dear(rows: InputRows, inputs: Mapping[str, InputRows], commits: CommitRange) -> bool:
    """Whether reading its changes took most of it, though far fewer rows changed."""
    read = rows.source.meter.rows
    is_wasted = commits.rewrites_files and read > 2 * sum(each[WEIGHT].abs().sum() for each in rows.change)
    return is_wasted and is_most(read, rows, list(inputs.values()))


def _copied(name: str, rows: InputRows) -> str:
    return (
        f"Finding the changes of the input `{name}` read most of it ({rows.source.meter.rows:,} rows), since "
        'its writer replaced whole files. To read less, merge into it, with row_updates="merge_on_read".'
    )
