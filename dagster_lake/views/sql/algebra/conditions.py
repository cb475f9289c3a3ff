"""Take a condition apart, so that each part can go where it does most."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import and_, or_

import msgpack
import polars as pl

from dagster_lake.model.filters.expressions import expression_of, parse_node
from dagster_lake.views.plan.trees import Tree, substituted, used_columns


@dataclass(frozen=True, eq=False)
class Condition:
    test: pl.Expr
    step: str

    @cached_property
    def columns(self) -> set[str]:
        return used_columns(self.test)

    def through(self, values: Mapping[str, pl.Expr]) -> "Condition":
        if self.columns.isdisjoint(values):
            return self
        return Condition(substituted(self.test, values), self.step)

    def implied_for(self, columns: Collection[str]) -> "Condition | None":
        """What every side of an OR asks of these columns alone."""
        if self.columns.isdisjoint(columns) or len(self._choices) == 1:
            return None
        own = [
            [test for test in tests if (used := used_columns(test)) and used.issubset(columns)]
            for tests in self._choices
        ]
        return Condition(any_of(list(map(all_of, own))), self.step) if all(own) else None

    @cached_property
    def _choices(self) -> list[list[pl.Expr]]:
        return [list(map(expression_of, _parts(each, "And"))) for each in _parts(parse_node(self.test), "Or")]

    @cached_property
    def equalities(self) -> list[tuple[pl.Expr, pl.Expr, bool]]:
        """Its two sides, each way round, and whether null equals null."""
        tree = parse_node(self.test).get("BinaryExpr", {})
        if tree.get("op") not in ("Eq", "EqValidity"):
            return []
        one, other = expression_of(tree["left"]), expression_of(tree["right"])
        return [(one, other, tree["op"] != "Eq"), (other, one, tree["op"] != "Eq")]


def conditions(tests: Sequence[pl.Expr], step: str) -> list[Condition]:
    """All of them must hold. What every side of an OR asks for, such as a join's key, stands alone."""
    found: list[pl.Expr] = []
    for part in (part for test in tests for part in _parts(parse_node(test), "And")):
        choices = [{msgpack.packb(each): each for each in _parts(one, "And")} for one in _parts(part, "Or")]
        common = {name: each for name, each in choices[0].items() if all(name in one for one in choices)}
        rests = [[expression_of(each) for name, each in one.items() if name not in common] for one in choices]
        found += map(expression_of, common.values())
        if all(rests):
            found.append(any_of([all_of(rest) for rest in rests]))
    return [Condition(test, step) for test in found]


def all_of(tests: Sequence[pl.Expr]) -> pl.Expr:
    return _balanced(and_, tests)


def any_of(tests: Sequence[pl.Expr]) -> pl.Expr:
    return _balanced(or_, tests)


def _balanced(combine: Callable[[pl.Expr, pl.Expr], pl.Expr], tests: Sequence[pl.Expr]) -> pl.Expr:
    """A long chain would be deeper than an expression can be."""
    if len(tests) == 1:
        return tests[0]
    half = len(tests) // 2
    return combine(_balanced(combine, tests[:half]), _balanced(combine, tests[half:]))


def _parts(tree: Tree, operator: str) -> list[Tree]:
    if (own := tree.get("BinaryExpr", {})).get("op") == operator:
        return [*_parts(own["left"], operator), *_parts(own["right"], operator)]
    return [tree]
