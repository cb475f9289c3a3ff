"""Running totals: the changed rows are added to their groups, or taken from them."""

from collections.abc import Sequence
from functools import cached_property, partial

import polars as pl
import pyarrow as pa
from polars.exceptions import InvalidOperationError

from dagster_lake.model.errors import GapError, InputError
from dagster_lake.table.frames.multiset import WEIGHT, consolidated, join_on, negated
from dagster_lake.table.scan.spool import Spool, summed
from dagster_lake.views.operators.exact_sums import (
    BUCKET,
    GROUP,
    accumulated,
    amounts_of,
    float_sums,
    own_columns,
    spread,
)
from dagster_lake.views.operators.operator import Operator, Stored
from dagster_lake.views.operators.wanted import Wanted
from dagster_lake.views.plan.nodes import Total, Totals
from dagster_lake.views.plan.trees import col, shown, used_columns


class TotalsOperator(Operator[Totals]):
    @cached_property
    def _terms(self) -> dict[str, pl.DataType]:
        names = sorted({name for total in self.node.totals.values() for name in total.columns})
        return {name: self.node.inputs[0].schema[name] for name in names}

    @cached_property
    def _schema(self) -> dict[str, pl.DataType]:
        return {key: self.node.schema[key] for key in self.node.keys} | own_columns(self._terms)

    @cached_property
    def _state(self) -> Stored:
        return self.stored(self.node.keys, self._schema)

    def asks(self, changed: Sequence[bool]) -> list[int]:
        return [0]

    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        add_up = partial(accumulated, keys=self.node.keys, terms=self._terms, is_weighted=False)
        if not self.node.keys:
            self._state.start(total := add_up(inputs[0]))
            return self._results(total).lazy()
        self._state.start(state := summed(inputs[0].collect_batches(), self._schema, add_up))
        # With buckets, the rows of a group must meet.
        pieces = map(Spool.whole, state.by_key(self.node.keys)) if BUCKET in self._schema else state.pieces()
        return self.spooled(map(self._results, pieces)).lazy()

    def change(self, *changes: Spool) -> Spool:
        add_up = partial(accumulated, keys=self.node.keys, terms=self._terms, is_weighted=True)
        pieces = summed(changes[0], self._schema, add_up).by_key(self.node.keys)
        return self.spooled(self._change(each.whole()) for each in pieces)

    def _change(self, change: pl.DataFrame) -> pl.DataFrame:
        before = self._state.find(Wanted.like(change, self.node.keys))
        self._state.add(change)
        return consolidated(self._results(consolidated(before, change)), negated(self._results(before)))

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        groups = wanted.through(lambda key: key if used_columns(key) <= set(self.node.keys) else None)
        rows = self._results(self._state.find(groups)).lazy()
        return rows if len(groups.keys) == len(wanted.keys) else wanted.among(rows)

    def _results(self, state: pl.DataFrame) -> pl.DataFrame:
        keys = list(map(col, self.node.keys))
        groups = state.filter(pl.col(WEIGHT) != 0) if BUCKET in state.columns else state
        if BUCKET in state.columns and keys:
            state = join_on(state, groups.select(keys).with_row_index(GROUP), self.node.keys, "left")
        elif BUCKET in state.columns:
            state = state.with_columns(pl.lit(0 if groups.height else None, pl.UInt32).alias(GROUP))
        if (groups[WEIGHT] <= 0).any() or (GROUP in state.columns and state[GROUP].has_nulls()):
            raise GapError("it would take rows out of a group that it never had.")
        groups = groups if keys else groups.select(pl.all().sum())
        totals = [self._total(name, total, groups, state) for name, total in self.node.totals.items()]
        return pl.DataFrame(
            [
                *groups.select(keys),
                *totals,
                pl.repeat(1, groups.height, dtype=pl.Int64, eager=True).alias(WEIGHT),
            ]
        )

    def _total(self, name: str, total: Total, groups: pl.DataFrame, state: pl.DataFrame) -> pl.Series:
        amounts = [amounts_of(self._terms)[each] for each in total.columns] or [WEIGHT]
        held, sums = self._terms[total.columns[0]] if total.columns else pl.Int64(), groups[amounts[0]]
        if total.function == "spread":
            parts = (float_sums(state, each, groups.height) for each in amounts[1:])
            return pl.Series(spread(sums.cast(pl.Float64).to_numpy(), *parts)).alias(name)
        if held.is_float():
            return pl.Series(float_sums(state, amounts[0], groups.height)[0]).cast(total.dtype).alias(name)
        scale = held.scale if isinstance(held, pl.Decimal) else 0
        try:
            if scale:
                sums = pl.Series(sums.cast(pl.Decimal(38, 0)).to_arrow().view(pa.decimal128(38, scale)))
            return (sums.cast(pl.Int64) if total.dtype == pl.Duration else sums).cast(total.dtype).alias(name)
        except InvalidOperationError as error:
            raise InputError(
                f"the sum {shown(name)!r} does not fit {total.dtype}, where Polars would wrap it around. "
                "Cast the column to a wider type before summing."
            ) from error
