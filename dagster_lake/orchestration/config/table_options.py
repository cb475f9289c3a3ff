"""Read the options in an asset's or an input's metadata, and check that they fit together."""

from collections.abc import Mapping
from typing import Any, Literal

from dagster_lake.formats.registry import check_format
from dagster_lake.model.errors import InputError
from dagster_lake.model.keyword_options import options_of
from dagster_lake.orchestration.config import migration
from dagster_lake.orchestration.config.options import InputOptions, TableOptions
from dagster_lake.orchestration.config.validation import plain_values, suggestion, validated
from dagster_lake.table.merge.scd2 import HistoryRule
from dagster_lake.table.merge.upsert import MergeRule
from dagster_lake.table.metadata.file_options import FileOptions
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.state.events import VALID_FROM

VIEW = "lake/view"
OPTION_NAMES = frozenset(options_of(TableOptions))
_OF_MODES = {
    **dict.fromkeys(("sequence_by", "delete_when", "tombstone_retention"), ("merge", "scd2")),
    **dict.fromkeys(("skip_unchanged", "update_columns", "insert_only", "delete_missing"), ("merge",)),
    "track_columns": ("scd2",),
}


class ParsedTableOptions(TableOptions):
    """Has every option. Column names are in tuples."""

    incremental: Literal["auto", "require"] | None
    """None unless the asset is a view."""


def parse_table_options(metadata: Mapping[str, Any] | None) -> ParsedTableOptions:
    migration.check_keys(given := plain_values(metadata), migration.TABLE_KEYS)
    options = validated(ParsedTableOptions, {**given, "incremental": given.get(VIEW)})
    mode, key = options["mode"], options["primary_key"]
    if options["cluster_by"] and options["sort_by"]:
        raise InputError("rows can have only one order. Give `cluster_by` or `sort_by`.")
    if options["uri"] and options["catalog_table"]:
        raise InputError("a table is found by `uri` or by `catalog_table`, not both. Drop one.")
    if options["format"] is not None:
        check_format(options["format"])
    if mode in ("merge", "scd2") and not key:
        raise InputError(f'mode="{mode}" needs a key. Give `primary_key`.')
    if options["key_index"] and not key:
        raise InputError("`key_index` needs a key. Give `primary_key`.")
    if mode == "scd2" and (not options["sequence_by"] or options["partition_expr"]):
        raise InputError('mode="scd2" needs `sequence_by`, and takes no Dagster partitions.')
    if mode == "scd2" and len(options["sequence_by"] or ()) > 1:
        raise InputError(
            'mode="scd2" makes `valid_from` of its `sequence_by`, so that is one column. Name one.'
        )
    for name in sorted(given.keys() & _OF_MODES):
        if mode not in (modes := _OF_MODES[name]):
            raise InputError(f'{name!r} can only be used with mode="{modes[0]}". Add that, or drop it.')
    merge_rule(options)  # It checks itself.
    if options["incremental"] and (mode != "overwrite" or not options["allow_full_refresh"]):
        raise InputError("a view always equals its query, so it takes no `mode` or `allow_full_refresh`.")
    if options["on_gap"] == "rebuild" and not options["allow_full_refresh"]:
        raise InputError(
            'on_gap="rebuild" is a full refresh, which allow_full_refresh=False forbids. Drop one.'
        )
    return options


def parse_input_options(metadata: Mapping[str, Any] | None) -> InputOptions:
    migration.check_keys(metadata or {}, migration.INPUT_KEYS)
    for key in (metadata or {}).keys() - options_of(InputOptions).keys():
        if hint := suggestion(key, options_of(InputOptions), cutoff=0.85):
            raise InputError(f"an input has no option {key!r}.{hint}")
    return validated(InputOptions, plain_values(metadata))


def table_spec(options: TableOptions) -> TableSpec:
    key = options["primary_key"]
    return TableSpec(
        (*key, VALID_FROM) if key and options["mode"] == "scd2" else key,
        options["partition_by"],
        options["row_updates"],
        options["table_properties"] or {},
        options["sort_by"],
        FileOptions(
            options["cluster_by"], options["bloom_filters"], options["target_size"], options["key_index"]
        ),
    )


def merge_rule(options: TableOptions) -> MergeRule:
    return MergeRule(
        options["primary_key"],
        options["sequence_by"] or (),
        options["delete_when"],
        options["skip_unchanged"],
        options["tombstone_retention"],
        update_columns=options["update_columns"],
        insert_only=options["insert_only"],
        delete_missing=options["delete_missing"],
    )


def history_rule(options: TableOptions) -> HistoryRule:
    assert options["sequence_by"] is not None
    return HistoryRule(
        options["primary_key"],
        options["sequence_by"][0],
        options["delete_when"],
        options["track_columns"],
        options["tombstone_retention"],
    )


def check_takes_changes(options: ParsedTableOptions, input_name: str, table: str) -> None:
    if options["delete_missing"]:
        raise InputError(
            f"input {input_name!r} is Changes, so `delete_missing` would delete all that did not change. "
            "Annotate it as pl.LazyFrame.",
            table,
        )
    if options["mode"] == "overwrite":
        raise InputError(
            f"input {input_name!r} is Changes, so writing only what comes of it would lose the other rows. "
            'Use `lake_asset` with mode="append" or mode="merge", or annotate the input as pl.LazyFrame.',
            table,
        )
