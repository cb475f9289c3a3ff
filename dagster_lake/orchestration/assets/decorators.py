"""`lake_asset` and `lake_view`: `dg.asset` with table options, checked when definitions load."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Unpack, overload

import dagster as dg

from dagster_lake.formats.registry import format_icon
from dagster_lake.model.errors import InputError, error_context
from dagster_lake.model.keyword_options import options_of, showing_options
from dagster_lake.orchestration.assets.checks import audited_deps, check_specs, rules_of, with_checks
from dagster_lake.orchestration.assets.outside_sources import cursor_parameter, with_outside_source
from dagster_lake.orchestration.config import migration
from dagster_lake.orchestration.config.dagster_arguments import AssetArguments
from dagster_lake.orchestration.config.options import (
    CheckOptions,
    IncrementalOption,
    TableOptions,
    ViewOptions,
)
from dagster_lake.orchestration.config.partitions import Partitioning
from dagster_lake.orchestration.config.table_options import (
    OPTION_NAMES,
    VIEW,
    check_takes_changes,
    parse_input_options,
    parse_table_options,
)
from dagster_lake.orchestration.config.tags import RUN_TAGS, RunTags
from dagster_lake.orchestration.config.validation import check_names
from dagster_lake.orchestration.execution.type_handlers import wanted_form
from dagster_lake.table.api.changes import Changes

Function = Callable[..., Any]
Decorator = Callable[[Function], dg.AssetsDefinition]

_ASSET_ARGUMENTS = {*inspect.signature(dg.asset).parameters, "compute_kind", "non_argument_deps"}
_CHECK_OPTIONS = options_of(CheckOptions)
MOST_KINDS = 3


class LakeAssetOptions(TableOptions, CheckOptions, AssetArguments):
    pass


class LakeViewOptions(ViewOptions, CheckOptions, IncrementalOption, AssetArguments):
    pass


@overload
def lake_asset(function: Function, /, **options: Unpack[LakeAssetOptions]) -> dg.AssetsDefinition: ...
@overload
def lake_asset(**options: Unpack[LakeAssetOptions]) -> Decorator: ...
@showing_options
def lake_asset(
    function: Function | None = None, /, **options: Unpack[LakeAssetOptions]
) -> dg.AssetsDefinition | Decorator:
    """Define an asset whose function returns rows, which are committed to a table.

    It takes the options of its table, such as `mode` and `primary_key`, and the arguments of `dg.asset`.

    Example::

        @lake_asset(mode="merge", primary_key=["order_id"], sequence_by="updated_at")
        def orders(order_events: Changes) -> pl.LazyFrame:
            return order_events.upserts
    """
    return define_asset(function, options) if function else lambda function: define_asset(function, options)


@overload
def lake_view(function: Function, /, **options: Unpack[LakeViewOptions]) -> dg.AssetsDefinition: ...
@overload
def lake_view(**options: Unpack[LakeViewOptions]) -> Decorator: ...
@showing_options
def lake_view(
    function: Function | None = None, /, **options: Unpack[LakeViewOptions]
) -> dg.AssetsDefinition | Decorator:
    """Define an asset whose table always equals a Polars query.

    The table is refreshed from the changes of its inputs where that is sure to be right, and otherwise in
    full. It takes the options of `lake_asset`, except for those that choose how rows are written.

    Example::

        @lake_view()
        def revenue(orders: pl.LazyFrame) -> pl.LazyFrame:
            return orders.group_by("region").agg(pl.col("amount").sum())
    """
    marks = {VIEW: options.pop("incremental", "auto")}
    if function:
        return define_asset(function, options, marks)
    return lambda function: define_asset(function, options, marks)


def define_asset(
    function: Function, arguments: Mapping[str, Any], marks: Mapping[str, str] | None = None
) -> dg.AssetsDefinition:
    """`marks` are added to its metadata."""
    name = arguments.get("name") or getattr(function, "__name__", "")
    name = arguments["key"].to_user_string() if isinstance(arguments.get("key"), dg.AssetKey) else name
    with error_context(name):
        migration.check_keys(arguments, migration.TABLE_KEYS)
        check_names(arguments, [*OPTION_NAMES, *_ASSET_ARGUMENTS, *_CHECK_OPTIONS], "option")
        for tags in ("tags", "op_tags"):
            if misplaced := (arguments.get(tags) or {}).keys() & set(RUN_TAGS):
                given_tags = RunTags.of({key: str(arguments[tags][key]) for key in misplaced})
                given_tags.check_assets({name}, is_whole=False)
                warnings.warn(f"{name}: {min(misplaced)} acts only as a tag of a run or a job.", stacklevel=3)
        given = {key: value for key, value in arguments.items() if key in OPTION_NAMES and value is not None}
        metadata = {**(arguments.get("metadata") or {}), **given, **(marks or {})}
        options = parse_table_options(metadata)
        if arguments.get("partitions_def") is not None:
            Partitioning.of(arguments["partitions_def"], options["partition_expr"])
        passed: dict[str, Any] = {
            key: value for key, value in arguments.items() if key not in {*OPTION_NAMES, *_CHECK_OPTIONS}
        } | {"metadata": metadata}
        # Kinds are fixed before any resource is known, so only a format that the asset names has its icon.
        kinds = set(arguments.get("kinds") or ())
        if options["format"] and len(kinds) < MOST_KINDS and not arguments.get("compute_kind"):
            passed["kinds"] = {*kinds, format_icon(options["format"])}
        cursor = cursor_parameter(function, options)
        if not options["incremental"]:
            function = with_outside_source(
                function, cursor, may_skip=not arguments.get("output_required", True)
            )
        if any(rules := rules_of(arguments)):
            if passed.get("deps") is not None:
                passed["deps"] = list(passed["deps"])
            unchecked: dict[str, Any] = {**passed, "check_specs": None}
            asset = dg.asset(**unchecked)(function)
            passed["check_specs"] = [*(passed.get("check_specs") or ()), *check_specs(asset, *rules)]
            if more := audited_deps(asset, rules[1]):
                passed["deps"] = [*(passed.get("deps") or ()), *more]
            function = with_checks(function, *rules)
        definition = dg.asset(**passed)(function)
        for each in definition.op.input_defs:
            parse_input_options(each.metadata)
            if wanted_form(each.dagster_type.typing_type) is Changes:
                check_takes_changes(options, each.name, name)
                if cursor:
                    raise InputError(
                        f"it has a cursor, and the `Changes` input {each.name!r}. Make two assets of it."
                    )
    return definition
