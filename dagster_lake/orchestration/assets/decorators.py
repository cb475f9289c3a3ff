"""`lake_asset` and `lake_view`: `dg.asset` with table options, checked when definitions load."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

import dagster as dg

from dagster_lake.formats.registry import format_icon
from dagster_lake.model.errors import concerning
from dagster_lake.orchestration.assets.checks import check_specs, with_checks
from dagster_lake.orchestration.config import migration
from dagster_lake.orchestration.config.options import (
    OPTION_NAMES,
    VIEW,
    InputOptions,
    TableOptions,
    check_names,
    check_takes_changes,
)
from dagster_lake.orchestration.config.partitions import Partitioning
from dagster_lake.orchestration.config.tags import AS_OF, FULL_REFRESH, VERSIONS, RunTags
from dagster_lake.orchestration.execution.type_handlers import wanted_form
from dagster_lake.table.api.changes import Changes

Function = Callable[..., Any]
Decorator = Callable[[Function], dg.AssetsDefinition]

_ASSET_ARGUMENTS = {*inspect.signature(dg.asset).parameters, "compute_kind", "non_argument_deps"}
_MOST_KINDS = 3


@overload
def lake_asset(function: Function, /, **arguments: Any) -> dg.AssetsDefinition: ...
@overload
def lake_asset(**arguments: Any) -> Decorator: ...
def lake_asset(function: Function | None = None, /, **arguments: Any) -> dg.AssetsDefinition | Decorator:
    """An asset whose function's result is committed to a table.

    It takes the arguments of `dg.asset`, and these table options:

    Args:
        mode: "overwrite" (the default), "append", "merge", or "scd2" to keep each version of a key.
        format: The format of a new table. By default the resource's. Naming it here shows its icon.
        uri: Where the table lives. By default under the resource's root.
        catalog_table: Its name in the resource's catalog. By default the asset's key.
        partition_expr: With a `partitions_def`, the column that holds a row's partition, or one a dimension.
        primary_key: The columns that identify a row.
        partition_by: The columns that files are laid out by.
        sort_by: The order of the rows in each file, for formats that keep one.
        cluster_by: The columns by which compaction arranges rows, so that filters on them skip files.
        bloom_filters: The columns that get a Parquet bloom filter.
        target_size: The size of data files, in bytes.
        key_index: Whether to keep an index of the primary key, for merges of few keys that have no order.
        sequence_by: The column that orders a key's events in a merge.
        delete_when: A condition for the rows of a merge that delete their key.
        skip_unchanged: Whether a merge compares rows and leaves equal ones alone.
        update_columns: The only columns that a merge changes in a stored row.
        insert_only: Whether a merge only adds the first row of each new key.
        delete_missing: Whether a merge deletes the keys that its rows lack.
        track_columns: With "scd2", the columns whose change starts a version.
        expect: `Expect` rules for new rows. Each becomes an asset check.
        tombstone_retention: How long a delete goes on outranking older events.
        schema_mode: "strict" (the default), "merge" or "overwrite".
        row_updates: "merge_on_read" or "copy_on_write".
        on_gap: "fail" (the default) or "rebuild", for when a cursor cannot be trusted.
        allow_full_refresh: False keeps the rows whatever a run's tags say.
        max_hold_age: How long the asset may lag before its sources' history can expire.
        table_properties: Properties of the format, as text.

    Example::

        @lake_asset(mode="merge", primary_key=["order_id"], sequence_by="updated_at")
        def orders(order_events: Changes) -> pl.LazyFrame:
            return order_events.upserts
    """
    return _define(function, arguments, {}) if function else lambda function: _define(function, arguments, {})


@overload
def lake_view(function: Function, /, **arguments: Any) -> dg.AssetsDefinition: ...
@overload
def lake_view(*, incremental: Literal["auto", "require"] = "auto", **arguments: Any) -> Decorator: ...
def lake_view(
    function: Function | None = None, /, *, incremental: str = "auto", **arguments: Any
) -> dg.AssetsDefinition | Decorator:
    """An asset whose table always equals its Polars query, and is refreshed from changes where that is sure.

    It takes the arguments of `lake_asset`, but for those about modes. With `incremental="require"`, a query
    that can only be computed in full is an error.

    Example::

        @lake_view()
        def revenue(orders: pl.LazyFrame) -> pl.LazyFrame:
            return orders.group_by("region").agg(pl.col("amount").sum())
    """
    marks = {VIEW: incremental}
    return (
        _define(function, arguments, marks)
        if function
        else lambda function: _define(function, arguments, marks)
    )


def _define(
    function: Function, arguments: Mapping[str, Any], marks: Mapping[str, str]
) -> dg.AssetsDefinition:
    name = arguments.get("name") or getattr(function, "__name__", "")
    name = arguments["key"].to_user_string() if isinstance(arguments.get("key"), dg.AssetKey) else name
    with concerning(name):
        migration.check_keys(arguments, migration.TABLE_KEYS)
        check_names(arguments, [*OPTION_NAMES, *_ASSET_ARGUMENTS, "expect"], "option")
        for tags in ("tags", "op_tags"):
            if misplaced := (arguments.get(tags) or {}).keys() & {FULL_REFRESH, AS_OF, VERSIONS}:
                RunTags.of({key: str(arguments[tags][key]) for key in misplaced})
                warnings.warn(f"{name}: {min(misplaced)} acts only as a tag of a run or a job.", stacklevel=3)
        given = {key: value for key, value in arguments.items() if key in OPTION_NAMES and value is not None}
        metadata = {**(arguments.get("metadata") or {}), **given, **marks}
        options = TableOptions.of(metadata)
        if arguments.get("partitions_def") is not None:
            Partitioning.of(arguments["partitions_def"], options.partition_expr)
        passed: dict[str, Any] = {
            key: value for key, value in arguments.items() if key not in {*OPTION_NAMES, "expect"}
        } | {"metadata": metadata}
        # Kinds are fixed before any resource is known, so only a format that the asset names has its icon.
        kinds = set(arguments.get("kinds") or ())
        if options.format and len(kinds) < _MOST_KINDS and not arguments.get("compute_kind"):
            passed["kinds"] = {*kinds, format_icon(options.format)}
        if expectations := list(arguments.get("expect") or ()):
            unchecked: dict[str, Any] = {**passed, "check_specs": None}
            key = dg.asset(**unchecked)(function).key
            passed["check_specs"] = [*(passed.get("check_specs") or ()), *check_specs(key, expectations)]
            function = with_checks(function, expectations)
        definition = dg.asset(**passed)(function)
        for each in definition.op.input_defs:
            InputOptions.of(each.metadata)
            if wanted_form(each.dagster_type.typing_type) is Changes:
                check_takes_changes(options, each.name, name)
    return definition
