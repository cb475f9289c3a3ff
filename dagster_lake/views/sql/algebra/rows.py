"""The steps of a query as it is written. No two columns have one name, and a step may use outer columns."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple

import polars as pl

from dagster_lake.views.plan.nodes import Node, SortKey, digest_of
from dagster_lake.views.plan.trees import shown, used_columns


class Names:
    """Gives columns names that are the same whenever the query is, whatever else its tables hold."""

    def __init__(self) -> None:
        self._numbers = count()

    def new(self, label: str) -> str:
        return self.family([label])[label]

    def family(self, names: Iterable[str]) -> dict[str, str]:
        number = next(self._numbers)
        return {name: f"_lake_{number:x}{digest_of(name)[:10]}_{shown(name)}" for name in names}


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    inputs: tuple["Rows", ...]
    _: KW_ONLY
    step: str = ""
    columns: frozenset[str] = field(init=False)
    free: frozenset[str] = field(init=False)
    """The columns of outer queries that it uses."""
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        given = frozenset[str]().union(*(each.columns for each in self.inputs))
        vars(self).update(
            columns=frozenset(self._columns(given)),
            free=frozenset(self._used() - given).union(*(each.free for each in self.inputs)),
            depth=max((each.depth + 1 for each in self.inputs), default=0),
        )

    def _columns(self, given: frozenset[str]) -> Iterable[str]:
        return given

    def _used(self) -> set[str]:
        return set()


@dataclass(frozen=True, eq=False, repr=False)
class Planned(Rows):
    node: Node

    def _columns(self, given: frozenset[str]) -> Iterable[str]:
        return self.node.schema


@dataclass(frozen=True, eq=False, repr=False)
class Shared(Rows):
    """Several steps use it, so no filter of theirs moves into it."""


@dataclass(frozen=True, eq=False, repr=False)
class Rename(Rows):
    """Only these columns, by their new names."""

    old_names: Mapping[str, str]

    def _columns(self, given: frozenset[str]) -> Iterable[str]:
        return self.old_names


@dataclass(frozen=True, eq=False, repr=False)
class Compute(Rows):
    values: Mapping[str, pl.Expr]

    def _columns(self, given: frozenset[str]) -> Iterable[str]:
        return given.union(self.values)

    def _used(self) -> set[str]:
        return used_columns(*self.values.values())


@dataclass(frozen=True, eq=False, repr=False)
class Where(Rows):
    tests: tuple[pl.Expr, ...]

    def _used(self) -> set[str]:
        return used_columns(*self.tests)


@dataclass(frozen=True, eq=False, repr=False)
class Unnest(Rows):
    """A row for each value of a list, which takes the list's place."""

    column: str


@dataclass(frozen=True, eq=False, repr=False)
class Product(Rows):
    """Every combination of rows. The tests above it make inner joins of it."""


class Pair(NamedTuple):
    left: str
    right: str
    nulls_equal: bool


@dataclass(frozen=True, eq=False, repr=False)
class Match(Rows):
    how: Literal["left", "semi", "anti"]
    pairs: tuple[Pair, ...]
    is_scalar: bool = False
    """Whether its right side is the groups of a correlated scalar subquery."""

    def _columns(self, given: frozenset[str]) -> Iterable[str]:
        return given if self.how == "left" else self.inputs[0].columns


@dataclass(frozen=True, eq=False, repr=False)
class AsOf(Rows):
    pairs: tuple[Pair, ...]
    on: tuple[str, str]
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Rows):
    names: tuple[str, ...]

    def _columns(self, given: frozenset[str]) -> Iterable[str]:
        return self.names


@dataclass(frozen=True, eq=False, repr=False)
class Group(Rows):
    """With no keys it has one row, even over no rows."""

    keys: tuple[str, ...]
    values: Mapping[str, pl.Expr]

    def _columns(self, given: frozenset[str]) -> Iterable[str]:
        return *self.keys, *self.values


@dataclass(frozen=True, eq=False, repr=False)
class Over(Rows):
    """Each value is worked out from the rows with the same keys, in this order."""

    keys: tuple[str, ...]
    order: tuple[SortKey, ...]
    values: Mapping[str, pl.Expr]

    def _columns(self, given: frozenset[str]) -> Iterable[str]:
        return given.union(self.values)


@dataclass(frozen=True, eq=False, repr=False)
class First(Rows):
    keys: tuple[str, ...]
    order: tuple[SortKey, ...]
    count: int


ROW_NUMBER = pl.int_range(1, pl.len() + 1)


def computed(rows: Rows, values: Mapping[str, pl.Expr]) -> Rows:
    if not values:
        return rows
    if isinstance(rows, Compute) and used_columns(*values.values()).isdisjoint(rows.values):
        merged = Compute(rows.inputs, values, step=rows.step)
        # Without looking through the earlier values again.
        vars(merged).update(
            values={**rows.values, **values},
            columns=rows.columns | merged.columns,
            free=rows.free | merged.free,
        )
        return merged
    return Compute((rows,), values, step="SELECT")


def where(rows: Rows, tests: Iterable[pl.Expr], step: str = "WHERE") -> Rows:
    return Where((rows,), own, step=step) if (own := tuple(tests)) else rows
