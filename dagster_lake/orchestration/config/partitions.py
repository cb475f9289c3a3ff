"""Which rows belong to which of Dagster's partitions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg
import polars as pl

from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import column, listed
from dagster_lake.orchestration.config.time_windows import window_conditions, window_keys
from dagster_lake.table.metadata.partition_scope import Scope

PartitionExpr = str | Mapping[str, str]
PartitionsDef = dg.PartitionsDefinition[Any]


@dataclass(frozen=True)
class _Dimension:
    name: str
    definition: PartitionsDef
    column: str

    def condition(self, keys: Iterable[str], schema: pl.Schema) -> pl.Expr:
        dtype = schema[self.column]
        if isinstance(self.definition, dg.TimeWindowPartitionsDefinition) and (
            windows := window_conditions(self.definition, list(keys), self.column, dtype)
        ):
            return _any_of(windows)
        values = _typed(pl.Series(sorted(keys), dtype=pl.String), self.column, dtype)
        if len(values) == 1:
            return column(self.column) == pl.lit(values.item(), dtype)
        return column(self.column).is_in(pl.lit(values.to_list(), pl.List(dtype)))

    def keys_of(self, values: pl.Series) -> pl.Series:
        """Each value's key, whether or not that partition exists."""
        is_time = isinstance(self.definition, dg.TimeWindowPartitionsDefinition)
        keys = window_keys(self.definition, values) if is_time else None  # type: ignore[arg-type]
        return values.cast(pl.String) if keys is None else keys


@dataclass(frozen=True)
class Partitioning:
    definition: PartitionsDef
    dimensions: Sequence[_Dimension]

    @classmethod
    def of(cls, definition: PartitionsDef, expr: PartitionExpr | None) -> Self:
        if not isinstance(definition, dg.MultiPartitionsDefinition):
            if not isinstance(expr, str):
                raise InputError(
                    "the asset is partitioned in one dimension, so it must name the one column that holds "
                    "a row's partition. "
                    'Give it partition_expr="<column>".'
                )
            return cls(definition, [_Dimension("", definition, expr)])
        parts = {each.name: each.partitions_def for each in definition.partitions_defs}
        if not isinstance(expr, Mapping) or expr.keys() != parts.keys():
            example = ", ".join(f'"{name}": "<column>"' for name in parts)
            raise InputError(
                f"the asset's partitions have the dimensions {listed(parts)}, and `partition_expr` is "
                f"{expr!r}. Give it partition_expr={{{example}}}."
            )
        return cls(definition, [_Dimension(name, each, expr[name]) for name, each in parts.items()])

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.column for each in self.dimensions))

    def scope(self, keys: Iterable[str]) -> Scope:
        # Not the start or the list of keys, which may grow.
        meaning = repr(
            [
                (
                    each.column,
                    *(getattr(each.definition, name, None) for name in ("cron_schedule", "timezone")),
                )
                for each in self.dimensions
            ]
        )
        return Scope(tuple(map(str, keys)), self.columns, self._condition, meaning)

    def keys_of(self, rows: pl.DataFrame) -> pl.Series:
        """Each row's key. Null for one that can be in no partition."""
        keys = (each.keys_of(rows[each.column]).alias(f"key {each.name}") for each in self.dimensions)
        return pl.DataFrame(list(keys)).select(pl.concat_str(pl.all(), separator="|")).to_series()

    def _condition(self, keys: Sequence[str], schema: pl.Schema) -> pl.Expr:
        if not keys:
            return column(self.columns[0]).is_null() & column(self.columns[0]).is_not_null()
        if not isinstance(self.definition, dg.MultiPartitionsDefinition):
            return self.dimensions[0].condition(keys, schema)
        # The keys need not be all pairs of their parts, so they are cut into rectangles.
        first, second = self.dimensions
        partners, rectangles = defaultdict(set), defaultdict(list)
        for key in keys:
            parts = self.definition.get_partition_key_from_str(key).keys_by_dimension
            partners[parts[first.name]].add(parts[second.name])
        for own, others in sorted(partners.items()):
            rectangles[frozenset(others)].append(own)
        return _any_of(
            [
                first.condition(own, schema) & second.condition(others, schema)
                for others, own in rectangles.items()
            ]
        )


def _typed(keys: pl.Series, name: str, dtype: pl.DataType) -> pl.Series:
    """Only if the values spell the keys again, or "1" and "01" would be one partition."""
    if dtype == pl.Boolean:
        values = keys.replace_strict({"true": True, "false": False}, default=None, return_dtype=dtype)
    elif dtype.is_nested() or dtype == pl.Binary:
        values = pl.repeat(None, len(keys), dtype=pl.String, eager=True)
    else:
        values = (
            keys.str.to_date("%Y-%m-%d", strict=False) if dtype == pl.Date else keys.cast(dtype, strict=False)
        )
    if len(wrong := keys.filter(values.cast(pl.String).ne_missing(keys))):
        raise InputError(
            f"the partition key {wrong[0]!r} is not how a value of the {dtype} column {name!r} is spelled. "
            "Make the column text, or change the keys."
        )
    return values


def _any_of(parts: Sequence[pl.Expr]) -> pl.Expr:
    """As a balanced tree, since a chain of thousands would overflow the stack."""
    half = len(parts) // 2
    return _any_of(parts[:half]) | _any_of(parts[half:]) if half else parts[0]
