"""Options for a table's files that not every format has a place for, kept as properties of our own."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field
from typing_extensions import TypedDict

from dagster_lake.model.column_names import Names, names_of
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.format import WriteContext
from dagster_lake.model.schema import FieldPath, leaves_by_name, listed
from dagster_lake.model.sizes import byte_size
from dagster_lake.model.table_metadata import TableMetadata

_CLUSTER_BY, _BLOOM_FILTERS, _TARGET_SIZE = "lake.clusterBy", "lake.bloomFilters", "lake.targetSize"
_KEY_INDEX, ROW_INDEX = "lake.keyIndex", "lake.rowIndex"
_MOST_CLUSTER_COLUMNS = 8


class FileKeywords(TypedDict, total=False):
    cluster_by: Names
    """The columns by which compaction arranges rows, so that a filter on any of them skips files."""
    bloom_filters: Names
    """The columns that get a Parquet bloom filter."""
    target_size: Annotated[int | None, Field(gt=0)]
    """The size in bytes that writes and compactions aim at for each data file."""
    key_index: bool | None
    """Whether to keep an index of the primary key. It speeds up merges of a few keys that have no order."""


@dataclass(frozen=True)
class FileOptions:
    """None leaves a table's setting as it is."""

    cluster_by: Sequence[str] | None = None
    bloom_filters: Sequence[str] | None = None
    target_size: int | None = None
    key_index: bool | None = None

    @classmethod
    def given(cls, keywords: FileKeywords) -> Self:
        options = cls(**keywords)  # A misspelt keyword is a TypeError, as in any call.
        return replace(
            options, cluster_by=names_of(options.cluster_by), bloom_filters=names_of(options.bloom_filters)
        )

    @classmethod
    def of(cls, table: TableMetadata) -> Self:
        """Without the columns that are gone, as another engine may have dropped one."""
        known, settings = leaves_by_name(table.schema), table.properties
        cluster_by, bloom_filters = (
            [name for name in _names(settings, key) if name in known] for key in (_CLUSTER_BY, _BLOOM_FILTERS)
        )
        return cls(cluster_by, bloom_filters, byte_size(settings.get(_TARGET_SIZE)), has_key_index(table))

    def over(self, table: TableMetadata) -> TableMetadata:
        properties = dict(table.properties)
        for key, names in ((_CLUSTER_BY, self.cluster_by), (_BLOOM_FILTERS, self.bloom_filters)):
            if names:
                leaf_paths(table, names)
                properties[key] = json.dumps(list(names))
            elif names is not None:
                properties.pop(key, None)
        if self.target_size is not None:
            properties[_TARGET_SIZE] = str(checked_size("target_size", self.target_size))
        if not isinstance(self.key_index, bool | None):
            raise InputError("`key_index` indexes the primary key, and takes no columns. Give True or False.")
        if self.key_index and not table.primary_key:
            raise InputError("`key_index` needs a key. Give `primary_key`.")
        if self.key_index is not None and self.key_index != has_key_index(table):
            properties[_KEY_INDEX] = str(self.key_index).lower()
        return replace(table, properties=properties)


def has_key_index(table: TableMetadata) -> bool:
    return bool(table.primary_key) and table.properties.get(_KEY_INDEX) == "true"


def indexed_columns(table: TableMetadata) -> Sequence[str]:
    """A view's rows are taken out by their values, so it is indexed even if it has no key."""
    if table.properties.get(ROW_INDEX) == "true":
        return table.primary_key or table.schema.names
    return table.primary_key if has_key_index(table) else ()


def tuned(context: WriteContext) -> WriteContext:
    table, tuning = context.metadata, context.tuning
    if table.properties.keys().isdisjoint({_CLUSTER_BY, _BLOOM_FILTERS, _TARGET_SIZE}):
        return context
    options = FileOptions.of(table)
    tuning = replace(
        tuning,
        measured=list(dict.fromkeys([*tuning.measured, *cluster_paths(context, options.cluster_by or ())])),
        bloom_filtered=[*tuning.bloom_filtered, *leaf_paths(table, options.bloom_filters or ())],
        target_size=options.target_size or tuning.target_size,
    )
    return replace(context, tuning=tuning)


def cluster_paths(context: WriteContext, names: Sequence[str]) -> list[FieldPath]:
    table = context.metadata
    if names and context.sort_keys:
        raise InputError(
            f"its files are sorted by {listed(table.sort_by)}, and can have only one order. "
            "Drop that first, with `set_layout(sort_by=[])`."
        )
    if names and context.features.is_clustered_elsewhere:
        raise InputError("another engine clusters it. Reorder its rows there, or drop its CLUSTER BY.")
    if taken := [name for name in names if name in table.partition_by]:
        raise InputError(f"it is partitioned by {listed(taken)} already. Order its rows by other columns.")
    if len(set(names)) < len(names) or len(names) > _MOST_CLUSTER_COLUMNS:
        raise InputError(f"rows are ordered by at most {_MOST_CLUSTER_COLUMNS} columns. Name each once.")
    return leaf_paths(table, names)


def leaf_paths(table: TableMetadata, names: Iterable[str]) -> list[FieldPath]:
    known = leaves_by_name(table.schema)
    if unknown := [name for name in names if name not in known]:
        raise SchemaError(f"there is no plain column {listed(unknown)}. Choose from {listed(known)}.")
    return [known[name] for name in names]


def after_renaming(
    before: TableMetadata, after: TableMetadata, old: FieldPath, new: FieldPath | None
) -> TableMetadata:
    """With no `new`, the field was dropped."""

    def follow(names: Sequence[str] | None) -> list[str]:
        paths = leaf_paths(before, names or ())
        kept = (path for path in paths if new or path[: len(old)] != old)
        return [
            ".".join((*(new or ()), *path[len(old) :]) if path[: len(old)] == old else path) for path in kept
        ]

    options = FileOptions.of(before)
    return FileOptions(follow(options.cluster_by), follow(options.bloom_filters)).over(after)


def checked_size(option: str, size: int) -> int:
    if not isinstance(size, int) or isinstance(size, bool) or size < 1:
        raise InputError(f"{option} is {size!r}. Give a size in bytes.")
    return size


def _names(properties: Mapping[str, str], key: str) -> list[str]:
    try:
        names = json.loads(properties.get(key, "[]"))
    except ValueError:
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"its property {key} is not a JSON list of columns. Set it with `set_layout`.")
    return names
