"""Running totals: the changed rows are added to their groups, or taken from them."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl
import pyarrow as pa
from polars.exceptions import InvalidOperationError

from dagster_lake.model.errors import GapError, InputError
from dagster_lake.table.frames.multiset import WEIGHT, consolidated, negated, weighted
from dagster_lake.views.operators.exact_sums import (
    GROUP,
    OWN_COLUMNS,
    TERM,
    accumulated,
    float_sums,
    spread,
    whole_sums,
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
    def _state(self) -> Stored:
        keys = self.node.keys
        return self.stored(keys, {key: self.node.schema[key] for key in keys} | OWN_COLUMNS)

    def asks(self, changed: Sequence[bool]) -> list[int]:
        return [0]

    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        self._state.start(state := accumulated(inputs[0], self.node.keys, self._terms, is_weighted=False))
        return self._results(state).lazy()

    def change(self, *changes: pl.DataFrame) -> pl.DataFrame:
        change = accumulated(changes[0].lazy(), self.node.keys, self._terms, is_weighted=True)
        if change.is_empty():
            return self.empty()
        before = self._state.find(Wanted.like(change, self.node.keys))
        self._state.add(change)
        return consolidated(self._results(consolidated(before, change)), negated(self._results(before)))

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        groups = wanted.through(lambda key: key if used_columns(key) <= set(self.node.keys) else None)
        rows = self._results(self._state.find(groups)).lazy()
        return rows if len(groups.keys) == len(wanted.keys) else wanted.among(rows)

    def _results(self, state: pl.DataFrame) -> pl.DataFrame:
        keys, counts = list(map(col, self.node.keys)), state.filter(pl.col(TERM) == 0)
        if keys:
            groups = counts.select(keys)
            numbered = state.join(
                groups.with_row_index(GROUP), on=keys, how="left", nulls_equal=True, coalesce=True
            )
        else:
            groups, numbered = pl.DataFrame(height=1), state.with_columns(pl.lit(0).alias(GROUP))
        if (counts[WEIGHT] < 0).any() or (state.height and counts.is_empty()) or numbered[GROUP].has_nulls():
            raise GapError("it would take rows out of a group that it never had.")
        totals = [
            self._total(name, total, numbered, groups.height) for name, total in self.node.totals.items()
        ]
        return weighted(groups.with_columns(totals).lazy()).collect()

    def _total(self, name: str, total: Total, state: pl.DataFrame, groups: int) -> pl.Series:
        terms = [list(self._terms).index(each) + 1 for each in total.columns] or [0]
        held = self._terms[total.columns[0]] if total.columns else pl.Int64()
        if total.function == "spread":
            count = whole_sums(state, terms[0], groups).cast(pl.Float64).to_numpy()
            return pl.Series(spread(count, *(float_sums(state, term, groups) for term in terms[1:]))).alias(
                name
            )
        if held.is_float():
            return pl.Series(float_sums(state, terms[0], groups)[0]).cast(total.dtype).alias(name)
        sums, scale = whole_sums(state, terms[0], groups), held.scale if isinstance(held, pl.Decimal) else 0
        try:
            if scale:
                sums = pl.Series(sums.cast(pl.Decimal(38, 0)).to_arrow().view(pa.decimal128(38, scale)))
            return (sums.cast(pl.Int64) if total.dtype == pl.Duration else sums).cast(total.dtype).alias(name)
        except InvalidOperationError as error:
            raise InputError(
                f"the sum {shown(name)!r} does not fit {total.dtype}, where Polars would wrap it around. "
                "Cast the column to a wider type before summing."
            ) from error
