"""Give a step one of its inputs: pinned, limited to its partitions, and noted for the commit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from dagster_lake.model.errors import InputError, TableNotFoundError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.locations import AssetTable, lake_name, spark_remote
from dagster_lake.orchestration.config.options import InputOptions
from dagster_lake.orchestration.config.partitions import Partitioning, PartitionsDef
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.orchestration.config.table_options import VIEW, check_takes_changes, parse_input_options
from dagster_lake.orchestration.config.validation import plain_values
from dagster_lake.orchestration.execution.change_inputs import step_refreshes
from dagster_lake.orchestration.execution.progress import reporting_progress
from dagster_lake.orchestration.execution.step_state import planning, state_of
from dagster_lake.orchestration.execution.target import Target, target_of
from dagster_lake.orchestration.execution.type_handlers import load
from dagster_lake.orchestration.execution.versions import pinned_state
from dagster_lake.table.api.changes import Changes
from dagster_lake.table.changes.feed import ChangeFeed
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.metadata.holds import hold_if_writable
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.views.refresh import view_input


@dataclass(frozen=True)
class Upstream:
    table: AssetTable
    partitions: PartitionsDef | None = None
    keys: Sequence[str] | None = None
    """Those that the partition mapping gives this run."""


def load_input(
    lake: Lake,
    step: Step | None,
    upstream: Upstream,
    name: str,
    metadata: Mapping[str, Any] | None,
    form: Any,
    *,
    stores_itself: bool = False,
) -> Any:
    """With `stores_itself`, the step's assets go to `lake`, whatever their IO manager."""
    table = upstream.table
    with error_context(table.handle.name):
        options = parse_input_options(metadata)
        if form is not Changes and (stray := plain_values(metadata).keys() & {"changes", "start_version"}):
            raise InputError(f"input {name!r} has `{min(stray)}`, so annotate it as Changes.")
        try:
            with planning(step):
                state, pinned_by = pinned_state(table.handle, table.key, options, step)
        except TableNotFoundError:
            if upstream.keys is not None and not upstream.keys and form is not Changes:
                return None  # As for the first partition of an asset that depends on its own previous one.
            raise table.not_materialized() from None
        is_view = step is not None and [VIEW in each.metadata for each in step.outputs()] == [True]
        scope, matches_target = _partitions(
            step, upstream, options, state, follows=is_view or form is Changes
        )
        source = Source(
            name,
            table.handle,
            state,
            pinned_by,
            options["columns"],
            options["where"],
            options["changes"],
            options["start_version"],
            scope,
            matches_target,
            ReadMeter(state_of(step).stopwatch if step else None),
            can_move=bool(lake.defer_to),
        )
        if step is None:
            if form is Changes:
                raise _no_cursor(name)
            return load(source, form, lake)
        if name in state_of(step).changes:
            raise InputError(
                f"the changes of {name!r} are loaded already. Load them once, and after its other forms."
            )
        state_of(step).sources[name], state_of(step).asset_keys[name] = source, table.key
        if options["version"] is not None or options["timestamp"] is not None:
            holder = f"{step.key} in {lake_name(lake)} (pin of input {name})"
            hold_if_writable(table.handle, [holder], state, None, releases_older=True)
        if form is Changes:
            return _changes(lake, step, name, _followers(step, table, lake if stores_itself else None))
        with reporting_progress(step, f"Loading {name}"):
            return view_input(source) if is_view and form is pl.LazyFrame else load(source, form, lake)


def _partitions(
    step: Step | None, upstream: Upstream, options: InputOptions, state: TableState, *, follows: bool
) -> tuple[Scope | None, bool]:
    """The partitions to read, and whether they are simply the step's own."""
    expr = options["partition_expr"] or upstream.table.options["partition_expr"]
    own = step.partitions() if step else None
    if upstream.partitions is None or upstream.keys is None:
        return (Partitioning.of(own[0], expr).scope(own[1]), True) if own and expr else (None, False)
    partitioning = Partitioning.of(upstream.partitions, expr)
    if follows and step and step.reads_all_partitions(upstream.table.key):
        return None, False  # Rows may come before their partition does, and a cursor would pass them.
    scope = partitioning.scope(upstream.keys)
    if own is None or not follows:
        return scope, False
    try:
        alike, schema = Partitioning.of(own[0], expr).scope(own[1]), state.metadata.schema
        return (alike, True) if alike.condition(schema).meta.eq(scope.condition(schema)) else (scope, False)
    except InputError:
        return scope, False  # The step's keys are not values of the upstream's column.


def _followers(step: Step, upstream: AssetTable, lake: Lake | None) -> list[Target]:
    """The step's assets that depend on it, each of which keeps a cursor."""
    specs = [spec for spec in step.outputs() if any(dep.asset_key == upstream.key for dep in spec.deps)]
    lakes = [lake or getattr(step.io_manager_of(spec.key), "lake", None) for spec in specs]
    if not step.is_one_op or not all(hasattr(each, "storage_options") for each in lakes):
        return []
    return [target_of(each, step, spec) for each, spec in zip(lakes, specs, strict=True) if each]


def _changes(lake: Lake, step: Step, name: str, targets: Sequence[Target]) -> Changes:
    inputs = state_of(step)
    if not targets:
        raise _no_cursor(name)
    if inputs.refreshes is not None:
        raise InputError(f"the changes of {name!r} were loaded after others were read. Load them all first.")
    for target in targets:
        check_takes_changes(target.options, name, target.handle.name)
        inputs.followers[target.key] = target

    def feed() -> ChangeFeed:
        refreshes = step_refreshes(step).values()
        return next((each for each in refreshes if each.kind != "unchanged"), next(iter(refreshes))).feed(
            name
        )

    inputs.changes[name] = Changes(feed, spark_remote(lake), inputs.sources[name].meter)
    return inputs.changes[name]


def _no_cursor(name: str) -> InputError:
    return InputError(
        f"input {name!r} is Changes, which needs a step of one op whose assets depend on it and are stored "
        "by LakeIOManager, to keep its cursor. Annotate it as pl.LazyFrame, or call `changes` on the table."
    )
