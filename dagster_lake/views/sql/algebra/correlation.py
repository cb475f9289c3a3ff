"""Turn rows that depend on an outer row into a join with the outer rows.

They are computed for all outer rows at once, with a column that stands in for each outer value. An equality
gives such a column for nothing. Otherwise they are joined to the distinct outer values, which is the method
of Neumann and Kemper's "Unnesting Arbitrary Queries".
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

import polars as pl

from dagster_lake.views.plan.trees import col, column_name, substituted, used_columns
from dagster_lake.views.sql.algebra.conditions import Condition, conditions
from dagster_lake.views.sql.algebra.rows import (
    Compute,
    Concat,
    First,
    Group,
    Match,
    Names,
    Over,
    Pair,
    Planned,
    Product,
    Rename,
    Rows,
    Shared,
    Unnest,
    Where,
    computed,
    where,
)
from dagster_lake.views.sql.syntax.mistakes import refused

How = Literal["inner", "left", "semi", "anti"]


class _StandIn(NamedTuple):
    column: str
    nulls_equal: bool


_Flat = tuple[Rows, dict[str, _StandIn]]
"""Rows that use no outer column, and what stands in for each outer value that they depend on."""


def joined(outer: Rows, inner: Rows, how: How, names: Names, step: str) -> Rows:
    if how == "inner" and (extended := _extended(outer, inner)):
        return extended
    flattening = _Flattening(outer, inner, names, step)
    return flattening.joined(flattening.flat(inner), how)


def with_one_row(outer: Rows, inner: Rows, names: Names, step: str) -> Rows:
    """`inner` must be one that `is_one_row`. Its aggregates must take null for a group with no rows."""
    if inner.free.isdisjoint(outer.columns):
        return Product((outer, inner), step=step)
    if isinstance(inner, Compute):
        return computed(with_one_row(outer, inner.inputs[0], names, step), inner.values)
    assert isinstance(inner, Group)
    flattening = _Flattening(outer, inner, names, step)
    rows, stand_ins = flattening.flat(inner.inputs[0])
    return flattening.joined((_keyed(inner, rows, stand_ins), stand_ins), "left", is_scalar=True)


def is_one_row(rows: Rows) -> bool:
    while isinstance(rows, Compute):
        rows = rows.inputs[0]
    return isinstance(rows, Group) and not rows.keys


def _extended(outer: Rows, inner: Rows) -> Rows | None:
    """If `inner` reads no table, as in UNNEST, its steps can be those of the outer rows."""
    if isinstance(inner, Planned) and inner.step == "SELECT":
        return None if inner.columns & outer.columns else outer
    if isinstance(inner, Compute | Where | Unnest) and (rows := _extended(outer, inner.inputs[0])):
        return replace(inner, inputs=(rows,))
    return None


def _keyed(step: Group | Over | First, rows: Rows, stand_ins: dict[str, _StandIn]) -> Rows:
    keys = dict.fromkeys([*step.keys, *(each.column for each in stand_ins.values())])
    return replace(step, inputs=(rows,), keys=tuple(keys))


def _equal(pair: Pair) -> pl.Expr:
    left, right = col(pair.left), col(pair.right)
    return left.eq_missing(right) if pair.nulls_equal else left == right


class _Flattening:
    def __init__(self, outer: Rows, inner: Rows, names: Names, step: str) -> None:
        self._outer, self._names, self._step = outer, names, step
        self._used = sorted(inner.free & outer.columns)
        self._derived: dict[str, pl.Expr] = {}
        """Outer values that are not plain columns."""
        self._shared: dict[Rows, _Flat] = {}

    def joined(self, inner: _Flat, how: How, *, is_scalar: bool = False) -> Rows:
        outer, (rows, stand_ins) = computed(self._outer, self._derived), inner
        pairs = tuple(Pair(name, *each) for name, each in stand_ins.items())
        if how == "inner":
            return where(Product((outer, rows), step=self._step), map(_equal, pairs), self._step)
        return Match((outer, rows), how, pairs, is_scalar, step=self._step)

    def flat(self, step: Rows) -> _Flat:
        if step.free.isdisjoint(self._used):
            return step, {}
        if step in self._shared:
            return self._shared[step]
        parts = [self.flat(each) for each in step.inputs]
        rows, stand_ins = parts[0]
        match step:
            case Where():
                return self._filtered(parts[0], conditions(step.tests, step.step))
            case Compute():
                rows, stand_ins = self._having(parts[0], used_columns(*step.values.values()))
                inner = {name: col(each.column) for name, each in stand_ins.items()}
                values = {name: substituted(value, inner) for name, value in step.values.items()}
                return Compute((rows,), values, step=step.step), stand_ins
            case Rename():
                return self._renamed(parts[0], dict(step.old_names))
            case Shared():
                self._shared[step] = Shared((rows,)), stand_ins
                return self._shared[step]
            case Unnest():
                return replace(step, inputs=(rows,)), stand_ins
            case Group() if not step.keys:
                groups = self._renamed(
                    (_keyed(step, rows, stand_ins), stand_ins), {each: each for each in step.values}
                )
                return self._matched(
                    self._domain(stand_ins), groups, Match((rows, rows), "left", (), step=step.step)
                )
            case Group() | Over() | First():
                return _keyed(step, rows, stand_ins), stand_ins
            case Product():
                return self._combined(parts[0], parts[1])
            case Match():
                return self._matched(self._having(parts[0], parts[1][1]), parts[1], step)
            case Concat():
                return self._united(step, parts)
        raise refused(f"{step.step} in a subquery that uses outer columns")

    def _filtered(self, inner: _Flat, tests: Iterable[Condition]) -> _Flat:
        (rows, stand_ins), rest = inner, []
        for test in tests:
            if test.columns.isdisjoint(self._used):
                rows = where(rows, [test.test], test.step)
            elif found := self._equality(test, stand_ins):
                outer, own, nulls_equal = found
                if (name := column_name(own)) not in rows.columns:
                    rows = computed(rows, {(name := self._names.new(own.meta.output_name())): own})
                assert name is not None
                stand_ins = {**stand_ins, outer: _StandIn(name, nulls_equal)}
            else:
                rest.append(test)
        rows, stand_ins = self._having((rows, stand_ins), {name for test in rest for name in test.columns})
        columns = {name: col(each.column) for name, each in stand_ins.items()}
        return where(rows, (test.through(columns).test for test in rest), self._step), stand_ins

    def _equality(self, test: Condition, known: Collection[str]) -> tuple[str, pl.Expr, bool] | None:
        """An outer value that nothing stands in for yet, and the inner value that must equal it."""
        for outer, own, nulls_equal in [*test.equalities, (test.test, pl.lit(True), False)]:
            used = used_columns(outer)
            if (
                used.issubset(self._used)
                and not used.issubset(known)
                and used_columns(own).isdisjoint(self._used)
            ):
                if (name := column_name(outer)) is None:
                    self._derived[name := self._names.new(outer.meta.output_name())] = outer
                return name, own, nulls_equal
        return None

    def _domain(self, also: Iterable[str]) -> _Flat:
        if not isinstance(self._outer, Shared):
            self._outer = Shared((self._outer,))
        new = self._names.family(dict.fromkeys([*self._used, *also]))
        values = Rename((computed(self._outer, dict(self._derived)),), {new[name]: name for name in new})
        distinct = Group((values,), tuple(new.values()), {}, step=self._step)
        return distinct, {name: _StandIn(column, True) for name, column in new.items()}

    def _having(self, inner: _Flat, names: Iterable[str]) -> _Flat:
        """With a stand-in for those of the names that are outer values."""
        wanted = [name for name in names if name in self._used or name in self._derived]
        if all(name in inner[1] for name in wanted):
            return inner
        return self._combined(self._domain([*inner[1], *sorted(wanted)]), inner)

    def _combined(self, left: _Flat, right: _Flat) -> _Flat:
        rows = Product((left[0], right[0]), step=self._step)
        return where(rows, map(_equal, self._pairs(left, right)), self._step), right[1] | left[1]

    def _matched(self, left: _Flat, right: _Flat, step: Match) -> _Flat:
        pairs = (*step.pairs, *self._pairs(left, right))
        return replace(step, inputs=(left[0], right[0]), pairs=pairs), left[1]

    @staticmethod
    def _pairs(left: _Flat, right: _Flat) -> list[Pair]:
        return [Pair(left[1][name].column, *each) for name, each in right[1].items() if name in left[1]]

    def _renamed(self, inner: _Flat, old_names: dict[str, str]) -> _Flat:
        (rows, stand_ins), new = inner, self._names.family(inner[1])
        rows = Rename((rows,), old_names | {new[name]: each.column for name, each in stand_ins.items()})
        return rows, {name: each._replace(column=new[name]) for name, each in stand_ins.items()}

    def _united(self, step: Concat, parts: Iterable[_Flat]) -> _Flat:
        parts = list(parts)
        wanted = {name for _, stand_ins in parts for name in stand_ins}
        if any(stand_ins.keys() != wanted for _, stand_ins in parts):
            wanted.update(self._used)
        new, inputs = self._names.family(sorted(wanted)), []
        for rows, stand_ins in (self._having(part, wanted) for part in parts):
            present = (col(each.column).is_not_null() for each in stand_ins.values() if not each.nulls_equal)
            own = {name: name for name in step.names} | {new[name]: stand_ins[name].column for name in new}
            inputs.append(Rename((where(rows, present, self._step),), own))
        united = Concat(tuple(inputs), (*step.names, *new.values()), step=step.step)
        return united, {name: _StandIn(column, True) for name, column in new.items()}
