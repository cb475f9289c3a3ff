"""The table options in an asset's metadata, and the read options in an input's."""

import os
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, Self

import dagster as dg
import polars as pl
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dagster_lake.formats.registry import check_format
from dagster_lake.model.errors import InputError, UnsupportedError
from dagster_lake.model.schema import listed
from dagster_lake.table.cursors import DEFAULT_HOLD_AGE
from dagster_lake.table.declaration import Declaration, RowUpdates, names_of
from dagster_lake.table.feeds import FeedKind
from dagster_lake.table.merge import MergeRule
from dagster_lake.table.schema_fit import SchemaMode
from dagster_lake.table.tombstones import DEFAULT_RETENTION

VIEW = "lake/view"

_Names = Annotated[
    tuple[str, ...] | None, BeforeValidator(lambda v: names_of(v) if isinstance(v, str) else v)
]
_MERGE_ONLY = {"sequence_by", "delete_when", "skip_unchanged", "tombstone_retention"}
_NOT_IMPLEMENTED = {"partition_expr", "cluster_by"}


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    @classmethod
    def _parse(cls, metadata: Mapping[str, Any] | None) -> Self:
        values = {k: v.value if isinstance(v, dg.MetadataValue) else v for k, v in (metadata or {}).items()}
        try:
            return cls.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"the option {first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None


class TableOptions(_Options):
    mode: Literal["overwrite", "append", "merge"] = "overwrite"
    format: str | None = None
    uri: Annotated[str | None, BeforeValidator(os.fspath)] = None
    primary_key: _Names = None
    partition_by: _Names = None
    sort_by: _Names = None
    sequence_by: str | None = None
    delete_when: str | pl.Expr | None = None
    skip_unchanged: bool = False
    tombstone_retention: timedelta = DEFAULT_RETENTION
    schema_mode: SchemaMode | None = None
    row_updates: RowUpdates | None = None
    on_gap: Literal["fail", "rebuild"] = "fail"
    allow_full_refresh: bool = True
    max_hold_age: timedelta = DEFAULT_HOLD_AGE
    table_properties: dict[str, str] = Field(default_factory=dict)
    view: Literal["auto", "require"] | None = Field(None, alias="lake/view")

    @classmethod
    def of(cls, metadata: Mapping[str, Any] | None) -> Self:
        options, keys = cls._parse(metadata), (metadata or {}).keys()
        if absent := _NOT_IMPLEMENTED & keys:
            raise UnsupportedError(f"the option {min(absent)} is not implemented. Leave it out.")
        if "write_mode" in keys:
            raise InputError("`write_mode` is called `mode` here, and 'upsert' is 'merge'. Rename it.")
        if options.format is not None:
            check_format(options.format)
        if options.mode == "merge" and not options.primary_key:
            raise InputError('mode="merge" needs a key. Give `primary_key`.')
        if options.mode != "merge" and (stray := _MERGE_ONLY & options.model_fields_set):
            raise InputError(
                f'{listed(sorted(stray))} can only be used with mode="merge". Add that, or drop it.'
            )
        if options.view and (options.mode != "overwrite" or not options.allow_full_refresh):
            raise InputError("a view always equals its query, so it takes no `mode` or `allow_full_refresh`.")
        if options.on_gap == "rebuild" and not options.allow_full_refresh:
            raise InputError(
                'on_gap="rebuild" is a full refresh, which allow_full_refresh=False forbids. Drop one.'
            )
        return options

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            self.primary_key, self.partition_by, self.row_updates, self.table_properties, self.sort_by
        )

    @property
    def merge_rule(self) -> MergeRule:
        return MergeRule(
            self.primary_key,
            self.sequence_by,
            self.delete_when,
            self.skip_unchanged,
            self.tombstone_retention,
        )


class InputOptions(_Options):
    version: int | str | None = None
    timestamp: datetime | str | None = None
    columns: _Names = None
    where: str | None = None
    changes: FeedKind = "net"
    start_version: int | None = None

    @classmethod
    def of(cls, metadata: Mapping[str, Any] | None) -> Self:
        return cls._parse(metadata)


OPTION_NAMES = frozenset({*TableOptions.model_fields, *_NOT_IMPLEMENTED} - {"view"})


def changes_need_a_mode(input_name: str, table: str) -> InputError:
    return InputError(
        f"input {input_name!r} is Changes, so writing only what comes of it would lose the other rows. "
        'Use `lake_asset` with mode="append" or mode="merge", or annotate the input as pl.LazyFrame.',
        table,
    )
