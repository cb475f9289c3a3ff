"""A lookup: the rows that have some values, asked for in a way that lets scans skip files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from dagster_lake.model.filters.expressions import LONGEST_LIST, among, can_be_listed
from dagster_lake.views.plan.trees import col, column_name


@dataclass(frozen=True)
class Wanted:
    keys: Sequence[pl.Expr]
    """With none, all rows are wanted."""
    values: pl.DataFrame
    """A column for each key. Null equals null."""

    @classmethod
    def everything(cls) -> Self:
        return cls((), pl.DataFrame())

    @classmethod
    def nothing(cls) -> Self:
        return cls([pl.lit(True)], pl.DataFrame(schema={"_lake_key_0": pl.Boolean}))

    @classmethod
    def like(cls, rows: pl.DataFrame, names: Sequence[str], own: Sequence[str] | None = None) -> Self:
        """The rows that have in the columns `own` what one of `rows` has in `names`."""
        values = rows.select(col(name).alias(f"_lake_key_{at}") for at, name in enumerate(names)).unique()
        return cls(list(map(col, own or names)), values)

    @property
    def is_nothing(self) -> bool:
        return bool(self.keys) and self.values.is_empty()

    def without_nulls(self) -> Self:
        return type(self)(self.keys, self.values.drop_nulls())

    def also(self, condition: pl.Expr, outcome: bool) -> Self:
        name = f"_lake_key_{len(self.keys)}"
        values = (
            self.values.with_columns(pl.lit(outcome).alias(name))
            if self.keys
            else pl.DataFrame({name: [outcome]})
        )
        return type(self)([*self.keys, condition], values)

    def through(self, translate: Callable[[pl.Expr], pl.Expr | None]) -> Self:
        """At least these rows, in the terms of an input. A key that has no translation is left out."""
        keys = {
            name: key
            for name, key in zip(self.values.columns, map(translate, self.keys), strict=True)
            if key is not None
        }
        values = self.values if len(keys) == len(self.keys) else self.values.select(*keys).unique()
        return type(self)(list(keys.values()), values)

    def by_column(self) -> pl.DataFrame:
        """The values of the keys that are plain columns, under their names."""
        names = {column_name(key): name for key, name in zip(self.keys, self.values.columns, strict=True)}
        return self.values.select(pl.col(old).alias(new) for new, old in names.items() if new)

    def among(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        if not self.keys or self.is_nothing:
            return rows.clear() if self.keys else rows
        undecided = len(self.keys) > 1
        # Polars pushes filters down to the scans. The join only decides what those leave open.
        for key, values in zip(self.keys, self.values, strict=True):
            if values.dtype == pl.Boolean and values.n_unique() == 1 and not values.has_nulls():
                rows = rows.filter(key if values[0] else ~key)
            elif can_be_listed(values):
                rows = rows.filter(among(key, values))
                undecided |= len(values) > LONGEST_LIST
            else:
                undecided = True
        if not undecided:
            return rows
        names = self.values.columns
        keyed = rows.with_columns(key.alias(name) for key, name in zip(self.keys, names, strict=True))
        return keyed.join(self.values.lazy(), names, "semi", nulls_equal=True).drop(names)
