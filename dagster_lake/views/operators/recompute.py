"""The operators that work a touched key out again from all its rows.

That may round differently or settle a tie differently each time, so they take back their stored rows.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import polars as pl

from dagster_lake.table.frames.multiset import WEIGHT, consolidated, negated, repeated, weighted
from dagster_lake.table.scan.spool import Spool, by_key
from dagster_lake.views.operators.operator import Operator, Stored, check_present, listed_keys
from dagster_lake.views.operators.wanted import Wanted
from dagster_lake.views.plan.lookback import IS_EARLIER, Lookback, lookbacks
from dagster_lake.views.plan.nodes import Aggregate, Call, SortKey, Window, named, sorted_by
from dagster_lake.views.plan.trees import col

_FIRST_CHANGE = "_lake_first_change"
_MANY_ROWS = 100_000

_Node = TypeVar("_Node", Aggregate, Call, Window)


class _Recomputed(Operator[_Node]):
    @property
    def _keys(self) -> Sequence[str]:
        return () if isinstance(self.node, Call) else self.node.keys

    @cached_property
    def _state(self) -> Stored:
        by_time: Sequence[SortKey] = self.node.order[:1] if isinstance(self.node, Window) else ()
        return self.stored([*self._keys, *(key.column for key in by_time)], self.node.schema)

    @abstractmethod
    def _apply(self, rows: pl.LazyFrame) -> pl.LazyFrame: ...

    def asks(self, changed: Sequence[bool]) -> list[int]:
        return [int(changed[0])]

    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        rows = self._computed(inputs[0])
        self._state.start(consolidated(rows))
        return rows.lazy()

    def change(self, *changes: Spool) -> Spool:
        def differences() -> Iterator[pl.DataFrame]:
            for piece in changes[0].net().by_key(self._keys):
                for old, new in self._old_and_new(piece):
                    self._state.add(change := consolidated(new, negated(old)))
                    yield change

        return self.spooled(differences())

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        return self._state.find(wanted).lazy()

    def _old_and_new(self, change: Spool) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        touched = Wanted.like(change.distinct(self._keys), self._keys)
        sides = [self.spooled([self._state.find(touched)]), self.looked_up(self.inputs[0], touched)]
        # With no keys there is a result even for no rows.
        for old, rows in by_key(sides, [self._keys] * 2) if self._keys else [sides]:
            yield old.whole(), self._computed(repeated(rows.whole()).lazy())

    def _computed(self, rows: pl.LazyFrame) -> pl.DataFrame:
        return self.tidy(weighted(self._apply(self._sorted(rows.drop(WEIGHT))))).collect()

    def _sorted(self, rows: pl.LazyFrame, *last: str) -> pl.LazyFrame:
        """The other columns break ties, so that rows do not change places for nothing."""
        if not self.node.order:
            return rows
        return sorted_by(rows, [*self.node.order, *map(SortKey, [*self.node.inputs[0].schema, *last])])


class AggregateOperator(_Recomputed[Aggregate]):
    def _apply(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return self.node.apply(rows)


class CallOperator(_Recomputed[Call]):
    def _apply(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return self.node.numbered(rows)


class WindowOperator(_Recomputed[Window]):
    """Its rows hold those of its input, so it never reads that."""

    def asks(self, changed: Sequence[bool]) -> list[int]:
        return [0]

    def _apply(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.with_columns(named(self.node.columns))

    def _old_and_new(self, change: Spool) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        rows = change.whole()
        touched = Wanted.like(rows, self._keys)
        if (reach := lookbacks(self.node)) and (resumed := self._from_first_change(rows, touched, reach)):
            old, new = resumed
        else:
            old = self._state.find(touched)
            new = self._computed(self._changed(old, rows).lazy())
        if old.height > max(_MANY_ROWS, self._state.runs.stored_rows / 2) and not self.node.is_small:
            keys = f"the touched values of ({listed_keys(self._keys)})" if self._keys else "the changed rows"
            self.resources.costs.append(
                f"Its `{self.node.step}` worked most of its stored rows out again ({old.height:,}), since "
                f"they depend on {keys}. To avoid that, give its window a finer key, or aggregate first."
            )
        yield old, new

    def _changed(self, old: pl.DataFrame, change: pl.DataFrame) -> pl.DataFrame:
        return repeated(check_present(consolidated(change, old)))

    def _from_first_change(
        self, change: pl.DataFrame, touched: Wanted, reach: dict[str, Lookback]
    ) -> tuple[pl.DataFrame, pl.DataFrame] | None:
        """None if the touched keys have too few rows for that to help, or too few before the change."""
        by, keys = self.node.order[0].column, [*map(col, self._keys)] or [pl.lit(0).alias(IS_EARLIER)]
        times = change.select(col(by).to_physical()).to_series()
        if times.has_nulls() or not (times.dtype.is_integer() and change.schema[by] != pl.Decimal):
            return None
        start: Any = times.min()
        since = self._state.runs.step_back(
            touched.by_column(), by, start - max(each.span for each in reach.values())
        )
        if since is None:
            return None
        firsts = change.group_by(keys).agg(col(by).min().alias(_FIRST_CHANGE))
        stored = self._state.find(touched, (by, since)).with_columns(keys)
        stored = stored.join(firsts, on=firsts.columns[:-1], nulls_equal=True)
        stored = stored.with_columns((col(by) < pl.col(_FIRST_CHANGE)).alias(IS_EARLIER))
        earlier, old = (
            self.tidy(stored.lazy().filter(pl.col(IS_EARLIER) == side)).collect() for side in (True, False)
        )
        is_enough = pl.all_horizontal(
            pl.col(WEIGHT).sum() >= max(each.rows for each in reach.values()),
            *(col(name).is_not_null().any() for name, each in reach.items() if each.needs_value),
        )
        if earlier.group_by(keys).agg(is_enough.alias(_FIRST_CHANGE))[_FIRST_CHANGE].sum() < firsts.height:
            return None
        parts = zip((repeated(earlier), self._changed(old, change)), (True, False), strict=True)
        rows = pl.concat(
            (each.with_columns(pl.lit(side).alias(IS_EARLIER)) for each, side in parts), how="diagonal"
        )
        resumed = self._sorted(rows.lazy(), *filter(None, [self.node.tie])).with_columns(
            named({name: each.resumed for name, each in reach.items()})
        )
        return old, self.tidy(resumed.remove(IS_EARLIER)).collect()
