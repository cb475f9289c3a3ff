"""The first rows of each key: its minimum or maximum, its latest row, or its top k.

The state has each group's first distinct rows, with a reserve beyond those that are shown, and a marker whose
weight counts all the others. Those come after the last stored row. They are read if the reserve runs out.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from itertools import takewhile

import polars as pl

from dagster_lake.model.batching import batched_by_size
from dagster_lake.table.frames.multiset import WEIGHT, consolidated, negated, repeated
from dagster_lake.table.scan.spool import Spool, by_key
from dagster_lake.views.operators.operator import Operator, Stored, check_present
from dagster_lake.views.operators.wanted import Wanted
from dagster_lake.views.plan.nodes import Limit, SortKey, sorted_by
from dagster_lake.views.plan.trees import col, used_columns

_IS_REST, _WAS_STORED, _GROUP = "_lake_is_rest", "_lake_was_stored", "_lake_group"
_FEWEST_SPARE, _MOST_SPARE, _ROWS_A_SPARE = 3, 256, 32
_BATCH_ROWS = 500_000
_LARGE = 2
"""How many times more rows than it keeps a group has, for thinning it to pay."""
_RAN_OUT = (
    "That happens only when deletes or updates use up its reserve of next-best rows, which is full again."
)


class LimitOperator(Operator[Limit]):
    @cached_property
    def _state(self) -> Stored:
        return self.stored(self.node.keys, {**self.node.schema, _IS_REST: pl.Boolean()})

    def asks(self, changed: Sequence[bool]) -> list[int]:
        return [int(changed[0])]

    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        self._state.start(held := self._best(inputs[0].collect_batches()))
        return repeated(self._shown(held)).lazy()

    def change(self, *changes: Spool) -> Spool:
        return self.spooled(map(self._change, changes[0].net().by_key(self.node.keys)))

    def _change(self, change: Spool) -> pl.DataFrame:
        keys = self.node.keys
        before = after = self._state.find(Wanted.like(change.distinct(keys), keys))
        for piece in change.pieces():
            after = self._absorbed(after, self._marked(piece))
        is_short = pl.col(_IS_REST) & (
            pl.col(WEIGHT).filter(~pl.col(_IS_REST)).sum().over(_GROUP) < self.node.count
        )
        if (short := self._sorted(after).filter(is_short)).height:
            wanted = Wanted.like(short, keys)
            refilled = self._best(self.looked_up(self.inputs[0], wanted, _RAN_OUT))
            after = consolidated(after, wanted.among(negated(after).lazy()), refilled)
        self._state.add(consolidated(after, negated(before)))
        return consolidated(self._shown(after), negated(self._shown(before)))

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        groups = wanted.through(lambda key: key if used_columns(key) <= set(self.node.keys) else None)
        rows = self.spooled(map(self._shown, self._state.pieces(groups))).lazy()
        return rows if len(groups.keys) == len(wanted.keys) else wanted.among(rows)

    def _best(self, batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """The state of some groups, from all their rows."""
        held, remaining = self._marked(self.empty()), iter(batches)
        for batch in batched_by_size(remaining, len, _BATCH_ROWS):
            held = self._absorbed(held, self._thinned(pl.concat(map(self._own, batch))))
            if self.node.keys and held.height > _BATCH_ROWS / 2:
                break
        # With many groups, the rest is taken some groups at a time.
        if not (rest := self.spooled(remaining)):
            return held
        parts = []
        for own, rows in by_key([Spool(held.schema, [held]), rest], [self.node.keys] * 2):
            parts.append(reduce(self._absorbed, map(self._thinned, rows.pieces()), own.whole()))
        return pl.concat(parts)

    def _absorbed(self, held: pl.DataFrame, change: pl.DataFrame) -> pl.DataFrame:
        """The state of some groups after a change, whose markers count rows that cannot be kept."""
        weight, is_rest, was_stored = pl.col(WEIGHT), pl.col(_IS_REST), pl.col(_WAS_STORED)
        both = [rows.lazy().with_columns(pl.lit(rows is held).alias(_WAS_STORED)) for rows in (held, change)]
        summed = (
            pl.concat(both).group_by(*map(col, self.node.schema), is_rest).agg(weight.sum(), was_stored.any())
        )
        rows = self._sorted(summed.collect())
        position = pl.col("_lake_position")
        rows = rows.with_row_index("_lake_position").with_columns(
            _lake_last=pl.when(was_stored & ~is_rest).then(position).max().over(_GROUP),
            _lake_is_cut=(was_stored & is_rest).any().over(_GROUP),
            _lake_total=weight.sum().over(_GROUP),
        )
        is_known = ~is_rest & (~pl.col("_lake_is_cut") | (position <= pl.col("_lake_last")).fill_null(False))
        known = check_present(rows.filter(is_known & (weight != 0)))
        spare = (
            (pl.col("_lake_total") // _ROWS_A_SPARE).clip(_FEWEST_SPARE, _MOST_SPARE)
            if self.node.keys
            else _MOST_SPARE
        )
        is_spare = (self._running(weight) - weight >= self.node.count).cast(pl.Int64)
        kept = known.with_columns(_lake_is_spare=is_spare).filter(
            self._running(pl.col("_lake_is_spare")) <= spare
        )
        by_key = [*map(col, self.node.keys), WEIGHT]
        rest = check_present(consolidated(rows.select(by_key), negated(kept.select(by_key))))
        return self._with_markers(kept, rest)

    def _thinned(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Of large groups, only the rows near the front by one column, since sorting them all is slow."""
        node, most = self.node, self.node.count + _MOST_SPARE
        flags = list(takewhile(lambda key: node.schema[key.column] == pl.Boolean, node.order))
        by = [*map(col, dict.fromkeys([*node.keys, *(key.column for key in flags)]))] or [pl.lit(0)]
        key = next(iter(node.order[len(flags) :]), None)
        if key is None or not (node.schema[key.column].is_numeric() or node.schema[key.column].is_temporal()):
            return self._marked(rows)
        if rows.height < _LARGE * most * rows.select(pl.struct(by).hash().approx_n_unique()).item():
            return self._marked(rows)
        value = col(key.column)
        values = value.drop_nulls().unique()
        if key.descending:
            is_behind = value < values.top_k(most).sort().first().over(by)
        else:
            is_behind = value > values.bottom_k(most).sort().last().over(by)
        behind = rows.select(is_behind.fill_null(False)).to_series()
        rest = consolidated(rows.filter(behind).select(*map(col, node.keys), WEIGHT))
        return self._with_markers(rows.filter(~behind), rest)

    def _with_markers(self, rows: pl.DataFrame, rest: pl.DataFrame) -> pl.DataFrame:
        return pl.concat(
            [self._marked(rows), rest.with_columns(pl.lit(True).alias(_IS_REST))], how="diagonal"
        )

    def _shown(self, held: pl.DataFrame) -> pl.DataFrame:
        weight = pl.col(WEIGHT)
        room = self.node.count - (self._running(weight) - weight)
        rows = self._sorted(held.remove(_IS_REST)).with_columns(pl.min_horizontal(weight, room))
        return self._own(rows.filter(weight > 0))

    def _sorted(self, rows: pl.DataFrame) -> pl.DataFrame:
        """With a number for each group."""
        node = self.node
        order = [*map(SortKey, (*node.keys, _IS_REST)), *node.order, *map(SortKey, node.schema)]
        group = pl.struct(map(col, node.keys)).rle_id() if node.keys else pl.lit(0)
        return sorted_by(rows.lazy(), order).collect().with_columns(group.alias(_GROUP))

    @staticmethod
    def _running(value: pl.Expr) -> pl.Expr:
        """The sum so far in each group. `cum_sum().over` is far slower."""
        total, is_first = value.cum_sum(), pl.col(_GROUP).ne_missing(pl.col(_GROUP).shift())
        return total - pl.when(is_first).then(total - value).forward_fill()

    def _own(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.select(*map(col, self.node.schema), WEIGHT)

    def _marked(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.select(*map(col, self.node.schema), pl.lit(False).alias(_IS_REST), WEIGHT)
