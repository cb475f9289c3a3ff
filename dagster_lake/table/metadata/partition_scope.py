"""The partitions that a run is about: the rows that belong to them, and the records that are theirs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar
from urllib.parse import quote, unquote

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Records
from dagster_lake.model.errors import SchemaError
from dagster_lake.model.schema import listed, polars_schema

_MARK = "/partition="

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Scope:
    keys: tuple[str, ...]
    columns: tuple[str, ...]
    build: Callable[[Sequence[str], pl.Schema], pl.Expr]
    """The condition for the rows of some keys."""
    meaning: str
    """Changes when the same key comes to stand for other rows."""

    def condition(self, schema: pa.Schema) -> pl.Expr:
        if unknown := [name for name in self.columns if name not in schema.names]:
            raise SchemaError(
                f"`partition_expr` names {listed(unknown)}, and the columns are {listed(schema.names)}. "
                "Add that column, or name one of these."
            )
        return self.build(self.keys, polars_schema(schema))

    def only(self, keys: Sequence[str]) -> Self:
        return replace(self, keys=tuple(keys))

    def rule(self, schema: pa.Schema) -> dict[str, pl.Expr]:
        shown = listed(self.keys) if len(self.keys) <= 3 else f"{self.keys[0]!r} to {self.keys[-1]!r}"
        return {f"the bounds of the run's partitions, {shown}": self.condition(schema)}


def record_name(name: str, key: str | None) -> str:
    return name if key is None else f"{name}{_MARK}{quote(key, safe='')}"


def split_name(name: str) -> tuple[str, str | None]:
    plain, mark, key = name.partition(_MARK)
    return plain, unquote(key) if mark else None


def keys_of(scope: Scope | None) -> Sequence[str | None]:
    """None stands for the whole table."""
    return [None] if scope is None else scope.keys


def for_each(records: Mapping[str, _Value], scope: Scope | None) -> dict[str, _Value]:
    return {record_name(name, key): value for key in keys_of(scope) for name, value in records.items()}


def by_partition(records: Records) -> dict[str | None, dict[str, int]]:
    found: dict[str | None, dict[str, int]] = {}
    for name, value in records.items():
        plain, key = split_name(name)
        found.setdefault(key, {})[plain] = value
    return found
