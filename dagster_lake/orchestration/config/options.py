"""The table options in an asset's metadata, and the read options in an input's."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from difflib import get_close_matches
from enum import Enum
from typing import Annotated, Any, Literal, Self

import dagster as dg
import polars as pl
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dagster_lake.formats.registry import check_format
from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.config import migration
from dagster_lake.table.changes.commit_range import FeedKind
from dagster_lake.table.merge.scd2 import VALID_FROM, HistoryRule
from dagster_lake.table.merge.tombstones import DEFAULT_RETENTION
from dagster_lake.table.merge.upsert import MergeRule
from dagster_lake.table.metadata.file_options import FileOptions
from dagster_lake.table.metadata.holds import DEFAULT_HOLD_AGE
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.metadata.spec import Declaration, RowUpdates, names_of

VIEW = "lake/view"

_Names = Annotated[
    tuple[str, ...] | None, BeforeValidator(lambda v: names_of(v) if isinstance(v, str) else v)
]
_OF_MODES = {
    **dict.fromkeys(("sequence_by", "delete_when", "tombstone_retention"), ("merge", "scd2")),
    **dict.fromkeys(("skip_unchanged", "update_columns", "insert_only", "delete_missing"), ("merge",)),
    "track_columns": ("scd2",),
}


def plain_values(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    values = {
        k: v.value if isinstance(v, dg.MetadataValue | Enum) else v for k, v in (metadata or {}).items()
    }
    return {key: value for key, value in values.items() if value is not None}


def suggestion(given: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    close = get_close_matches(str(given).lower(), list(known), 1, cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_names(given: Iterable[str], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"there is no {what} {name!r}.{suggestion(name, known)}")


def invalid_option(error: ValidationError) -> InputError:
    first = error.errors()[0]
    choices = re.findall(r"'(\w+)'", first.get("ctx", {}).get("expected", ""))
    return InputError(
        f"the option {first['loc'][0]} is {first['input']!r}. "
        f"{first['msg']}.{suggestion(first['input'], choices)}"
    )


def refuse_options(arguments: Mapping[str, Any], names: Iterable[str], asset: str) -> None:
    if given := arguments.keys() & set(names):
        raise InputError(f"{asset} takes no `{min(given)}`. Leave it out.")


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    @classmethod
    def _parse(cls, metadata: Mapping[str, Any] | None) -> Self:
        try:
            return cls.model_validate(plain_values(metadata))
        except ValidationError as error:
            raise invalid_option(error) from None


class TableOptions(_Options):
    mode: Literal["overwrite", "append", "merge", "scd2"] = "overwrite"
    format: str | None = None
    uri: Annotated[str | None, BeforeValidator(os.fspath)] = None
    catalog_table: str | None = None
    partition_expr: str | dict[str, str] | None = None
    primary_key: _Names = None
    partition_by: _Names = None
    sort_by: _Names = None
    cluster_by: _Names = None
    bloom_filters: _Names = None
    target_size: int | None = Field(None, gt=0)
    key_index: bool | None = None
    sequence_by: str | None = None
    delete_when: str | pl.Expr | None = None
    skip_unchanged: bool = False
    tombstone_retention: timedelta = DEFAULT_RETENTION
    update_columns: _Names = None
    insert_only: bool = False
    delete_missing: bool = False
    track_columns: _Names = None
    schema_mode: SchemaMode | None = None
    row_updates: RowUpdates | None = None
    on_gap: Literal["fail", "rebuild"] = "fail"
    allow_full_refresh: bool = True
    max_hold_age: timedelta = DEFAULT_HOLD_AGE
    table_properties: dict[str, str] = Field(default_factory=dict)
    view: Literal["auto", "require"] | None = Field(None, alias="lake/view")

    @classmethod
    def of(cls, metadata: Mapping[str, Any] | None) -> Self:
        migration.check_keys(plain_values(metadata), migration.TABLE_KEYS)
        options = cls._parse(metadata)
        if options.cluster_by and options.sort_by:
            raise InputError("rows can have only one order. Give `cluster_by` or `sort_by`.")
        if options.uri and options.catalog_table:
            raise InputError("a table is found by `uri` or by `catalog_table`, not both. Drop one.")
        if options.format is not None:
            check_format(options.format)
        if options.mode in ("merge", "scd2") and not options.primary_key:
            raise InputError(f'mode="{options.mode}" needs a key. Give `primary_key`.')
        if options.key_index and not options.primary_key:
            raise InputError("`key_index` needs a key. Give `primary_key`.")
        if options.mode == "scd2" and (not options.sequence_by or options.partition_expr):
            raise InputError('mode="scd2" needs `sequence_by`, and takes no Dagster partitions.')
        for name in sorted(options.model_fields_set):
            if options.mode not in (modes := _OF_MODES.get(name, (options.mode,))):
                raise InputError(f'{name!r} can only be used with mode="{modes[0]}". Add that, or drop it.')
        options.merge_rule  # noqa: B018  It checks itself.
        if options.view and (options.mode != "overwrite" or not options.allow_full_refresh):
            raise InputError("a view always equals its query, so it takes no `mode` or `allow_full_refresh`.")
        if options.on_gap == "rebuild" and not options.allow_full_refresh:
            raise InputError(
                'on_gap="rebuild" is a full refresh, which allow_full_refresh=False forbids. Drop one.'
            )
        return options

    @property
    def declaration(self) -> Declaration:
        key = (
            (*self.primary_key, VALID_FROM) if self.primary_key and self.mode == "scd2" else self.primary_key
        )
        files = FileOptions(self.cluster_by, self.bloom_filters, self.target_size, self.key_index)
        return Declaration(
            key, self.partition_by, self.row_updates, self.table_properties, self.sort_by, files
        )

    @property
    def merge_rule(self) -> MergeRule:
        return MergeRule(
            self.primary_key,
            self.sequence_by,
            self.delete_when,
            self.skip_unchanged,
            self.tombstone_retention,
            update_columns=self.update_columns,
            insert_only=self.insert_only,
            delete_missing=self.delete_missing,
        )

    @property
    def history_rule(self) -> HistoryRule:
        assert self.sequence_by is not None
        return HistoryRule(
            self.primary_key, self.sequence_by, self.delete_when, self.track_columns, self.tombstone_retention
        )


class InputOptions(_Options):
    version: int | str | None = None
    timestamp: datetime | str | None = None
    columns: _Names = None
    where: str | None = None
    changes: FeedKind = "net"
    start_version: int | None = None
    partition_expr: str | dict[str, str] | None = None

    @classmethod
    def of(cls, metadata: Mapping[str, Any] | None) -> Self:
        migration.check_keys(metadata or {}, migration.INPUT_KEYS)
        for key in (metadata or {}).keys() - cls.model_fields.keys():
            if hint := suggestion(key, cls.model_fields, cutoff=0.85):
                raise InputError(f"an input has no option {key!r}.{hint}")
        return cls._parse(metadata)


OPTION_NAMES = frozenset(TableOptions.model_fields.keys() - {"view"})


def check_takes_changes(options: TableOptions, input_name: str, table: str) -> None:
    if options.delete_missing:
        raise InputError(
            f"input {input_name!r} is Changes, so `delete_missing` would delete all that did not change. "
            "Annotate it as pl.LazyFrame.",
            table,
        )
    if options.mode == "overwrite":
        raise InputError(
            f"input {input_name!r} is Changes, so writing only what comes of it would lose the other rows. "
            'Use `lake_asset` with mode="append" or mode="merge", or annotate the input as pl.LazyFrame.',
            table,
        )
