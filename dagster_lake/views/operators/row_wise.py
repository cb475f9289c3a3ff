"""The operators whose change is the same step, applied to the change of their input."""

from abc import abstractmethod
from itertools import chain
from typing import Any, TypeVar

import polars as pl

from dagster_lake.model.filters.monotonic import monotonic_in
from dagster_lake.table.frames.multiset import WEIGHT, weighted
from dagster_lake.table.scan.spool import Spool
from dagster_lake.views.operators.operator import Operator
from dagster_lake.views.operators.wanted import Wanted
from dagster_lake.views.plan.nodes import Explode, Filter, Node, Project, Scan, Union, Values, named
from dagster_lake.views.plan.trees import col, substituted, used_columns

_Node = TypeVar("_Node", bound=Node)


class ScanOperator(Operator[Scan]):
    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        if (frames := self.resources.frames) is not None:
            return self.tidy(weighted(frames[self.node.source]))
        return self.resources.inputs[self.node.source].rows()

    def change(self, *changes: Spool) -> Spool:
        return self.resources.inputs[self.node.source].change

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        table = self.resources.inputs[self.node.source]
        return wanted.among(table.rows(wanted.by_column(), is_needed_again=self.lookups > 1))


class ValuesOperator(Operator[Values]):
    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        return weighted(self.node.rows.lazy())

    def change(self, *changes: Spool) -> Spool:
        return self.spooled(())

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        return wanted.among(self.build())


class UnionOperator(Operator[Union]):
    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        return pl.concat(map(self.tidy, inputs))

    def change(self, *changes: Spool) -> Spool:
        return self.spooled(chain(*changes))

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        return self.build(*(each.find(wanted) for each in self.inputs))


class RowWise(Operator[_Node]):
    @abstractmethod
    def _in_input(self, key: pl.Expr) -> pl.Expr | None:
        """The same value, from a row of the input, if a scan could skip by it."""

    def change(self, *changes: Spool) -> Spool:
        return Spool.of(self.build(changes[0].lazy()))

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        operator: Operator[Any] = self
        steps = []
        while isinstance(operator, RowWise):  # A chain can be longer than Python's stack.
            inner = wanted.through(operator._in_input)
            steps.append((operator, wanted if len(inner.keys) < len(wanted.keys) else Wanted.everything()))
            operator, wanted = operator.inputs[0], inner
        rows = operator.find(wanted)
        for operator, rest in reversed(steps):
            rows = rest.among(operator.build(rows))
        return rows


class ProjectOperator(RowWise[Project]):
    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        return inputs[0].select(*map(col, self.node.kept), *named(self.node.computed), WEIGHT)

    def _in_input(self, key: pl.Expr) -> pl.Expr | None:
        key = substituted(key, self.node.computed)
        return key if monotonic_in(key, self.node.inputs[0].schema) else None


class FilterOperator(RowWise[Filter]):
    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        return inputs[0].filter(self.node.predicate)

    def _in_input(self, key: pl.Expr) -> pl.Expr | None:
        return key


class ExplodeOperator(RowWise[Explode]):
    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        return self.node.apply(inputs[0])

    def _in_input(self, key: pl.Expr) -> pl.Expr | None:
        return key if used_columns(key).isdisjoint([*self.node.columns, self.node.position]) else None
