"""The columns that the names of a query stand for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from dagster_lake.views.plan.nodes import SortKey
from dagster_lake.views.plan.trees import col
from dagster_lake.views.sql.algebra.rows import Names, Rename, Rows, Shared
from dagster_lake.views.sql.scalars.values import Value
from dagster_lake.views.sql.syntax.mistakes import MistakeError
from dagster_lake.views.sql.syntax.naming import Name, told_apart


@dataclass(frozen=True)
class Column:
    name: Name
    hidden: str
    """Its name among the rows."""
    dtype: pl.DataType
    is_elapsed: bool = False

    @property
    def value(self) -> Value:
        return Value(col(self.hidden), self.dtype, is_elapsed=self.is_elapsed)

    def is_called(self, name: str) -> bool:
        return not self.name.is_made_up and self.name.text.lower() == name.lower()


@dataclass(frozen=True)
class Table:
    """What a query gives."""

    rows: Rows
    columns: Sequence[Column]
    order: tuple[SortKey, ...] = ()

    def shared(self) -> Self:
        return self if isinstance(self.rows, Shared) else replace(self, rows=Shared((self.rows,)))

    def copy(self, names: Names) -> Self:
        new = names.family([*(each.hidden for each in self.columns), *(key.column for key in self.order)])
        return type(self)(
            Rename((self.rows,), {name: old for old, name in new.items()}),
            [replace(each, hidden=new[each.hidden]) for each in self.columns],
            tuple(key._replace(column=new[key.column]) for key in self.order),
        )

    def named(self, given: Sequence[str] = ()) -> Self:
        """No two alike. The first ones get the `given` names."""
        if len(given) > len(self.columns):
            raise MistakeError(f"there are {len(given)} names for {len(self.columns)} columns.")
        names = told_apart([*map(Name, given), *(each.name for each in self.columns[len(given) :])])
        return replace(
            self, columns=[replace(each, name=name) for each, name in zip(self.columns, names, strict=True)]
        )


@dataclass(frozen=True)
class Scope:
    columns: Sequence[Column] = ()
    """Those of `*`, which need no table's name."""
    tables: Sequence[tuple[tuple[str, ...], Sequence[Column]]] = ()

    def __add__(self, other: "Scope") -> "Scope":
        return Scope([*self.columns, *other.columns], [*self.tables, *other.tables])

    def of_table(self, qualifier: Sequence[str]) -> list[Sequence[Column]]:
        """The columns of each table whose name ends so. With no name, all."""
        if not qualifier:
            return [self.columns]
        wanted = tuple(each.lower() for each in qualifier)
        return [columns for name, columns in self.tables if name[-len(wanted) :] == wanted]

    def find(self, parts: Sequence[str]) -> tuple[Column, Sequence[str]] | None:
        """The column, and the fields within it."""
        for at in reversed(range(len(parts))):
            found = [
                each for table in self.of_table(parts[:at]) for each in table if each.is_called(parts[at])
            ]
            found = [each for each in found if not parts[at + 1 :] or each.dtype == pl.Struct]
            if len(found) > 1:
                choices = [
                    f"{name[-1]}.{parts[at]}" for name, own in self.tables if name and set(own) & set(found)
                ]
                raise MistakeError(
                    f"more than one table has a column {parts[at]!r}. Give each table a name of its own, "
                    f"and write {' or '.join(dict.fromkeys(choices)) or 'that before the column'}."
                )
            if found:
                return found[0], parts[at + 1 :]
        return None

    def all_columns(self) -> Iterable[Column]:
        return dict.fromkeys([*self.columns, *(each for _, own in self.tables for each in own)])
