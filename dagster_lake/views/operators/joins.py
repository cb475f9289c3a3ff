"""Joins. The change of each side meets the other side's rows with the same keys."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from itertools import chain
from typing import Any, TypeVar

import polars as pl

from dagster_lake.model.filters.expressions import literal_at
from dagster_lake.table.frames.multiset import WEIGHT, consolidated, negated
from dagster_lake.table.scan.reader import lazy_frame
from dagster_lake.table.scan.spool import Spool, by_key, summed
from dagster_lake.views.operators.operator import Operator, Stored, check_present
from dagster_lake.views.operators.wanted import Wanted
from dagster_lake.views.plan.nodes import AsOfJoin, Filter, Join, Node, Scan, SortKey, in_order, sorted_by
from dagster_lake.views.plan.trees import col, column_name, used_columns

COPIES = "-rows0", "-rows1"
"""How the names of a join's stored sides end."""

_LEFT, _RIGHT = 0, 1
_OTHER_WEIGHT = "_lake_other_weight"
_FAR_FEWER = 10
_JOINED_BYTES = 48 * 2**20
"""Each join of a chain could store the same rows again, so only so many are."""

_Node = TypeVar("_Node", Join, AsOfJoin)


def _tables(node: Node) -> list[Scan]:
    return [each for each in in_order(node) if isinstance(each, Scan)]


def may_be_stored(side: Node) -> bool:
    """Whether it may have far fewer rows than finding them would read."""
    waiting = [side]
    while waiting:
        if (node := waiting.pop()).is_small:
            continue
        is_join = isinstance(node, Join) and node.how in ("inner", "semi")
        if isinstance(node, Filter) or (isinstance(node, Join) and node.how == "semi"):
            return True
        waiting += node.inputs if is_join or len(node.inputs) == 1 else ()
    return False


def _resumed(rows: pl.LazyFrame, begun: Iterator[pl.DataFrame]) -> pl.LazyFrame:
    """Its first use goes on with batches that were begun."""
    waiting = [begun]
    return lazy_frame(
        "", rows.collect_schema(), lambda *_: waiting.pop() if waiting else rows.collect_batches()
    )


class _TwoSided(Operator[_Node]):
    @cached_property
    def _copies(self) -> list[Stored]:
        sides = enumerate(self.node.inputs)
        return [self.stored(self.node.keys[at], each.schema, COPIES[at]) for at, each in sides]

    def _started(self, side: int, rows: pl.LazyFrame, *, is_needed_again: bool = False) -> pl.LazyFrame:
        node, other = self.node.inputs[side], self.node.inputs[1 - side]
        is_candidate = may_be_stored(node) and bool(_tables(other)) and self.resources.frames is None
        if not is_candidate and not is_needed_again:
            return rows
        tables = [self.resources.inputs[each.source] for each in _tables(node)] if is_candidate else []
        few, batches = Spool(rows.collect_schema()), iter(rows.collect_batches())

        def is_few() -> bool:
            is_light = len(tables) == 1 or few.size <= _JOINED_BYTES
            return is_light and any(few.height * _FAR_FEWER <= each.row_count for each in tables)

        for batch in batches:
            few.add(batch)
            if not is_few() and not is_needed_again:
                return _resumed(rows, chain(few, batches))
        if is_few():
            self._copies[side].start(few)
        return few.lazy()

    def _followed(self, changes: Sequence[Spool]) -> list[Spool]:
        changes = [each.thinned() for each in changes]
        for copy, change in zip(self._copies, changes, strict=True):
            for rows in change if copy.exists else ():
                copy.add(rows)
        return changes

    def _found(self, side: int, wanted: Wanted) -> pl.LazyFrame:
        if wanted.is_nothing:
            return self.inputs[side].empty().lazy()
        return (
            self._copies[side].find(wanted).lazy()
            if self._copies[side].exists
            else self.inputs[side].find(wanted)
        )

    def _rows(self, side: int, wanted: Wanted) -> Spool:
        if self._copies[side].exists and not wanted.is_nothing:
            return self.inputs[side].spooled([self._copies[side].find(wanted)])
        return self.inputs[side].fetch(wanted)

    def _partners(self, side: int, wanted: Wanted) -> Spool:
        return (
            self._rows(side, wanted)
            if self._copies[side].exists
            else self.looked_up(self.inputs[side], wanted)
        )

    def _matching(self, side: int, *others: pl.DataFrame, nulls_equal: bool = False) -> Wanted:
        """The rows of a side that have the keys of some rows of the other."""
        own, other = self.node.keys[side], self.node.keys[1 - side]
        if not own:
            return Wanted.everything() if any(map(len, others)) else Wanted.nothing()
        wanted = Wanted.like(
            pl.concat(each.select(map(col, dict.fromkeys(other))) for each in others), other, own
        )
        return wanted if nulls_equal else wanted.without_nulls()


class JoinOperator(_TwoSided[Join]):
    """The matched pairs, and the rows that are kept or dropped by whether they have a partner."""

    @cached_property
    def _kept_sides(self) -> list[int]:
        return {"inner": [], "full": [_LEFT, _RIGHT]}.get(self.node.how, [_LEFT])

    @property
    def _has_pairs(self) -> bool:
        return self.node.how not in ("semi", "anti")

    @cached_property
    def _counts(self) -> dict[int, Stored]:
        """For a side whose rows are dear to find, how many have each key."""
        sides = (1 - side for side in self._kept_sides if not self.node.inputs[1 - side].is_small)
        return {
            side: self.stored(keys, {key: self.node.inputs[side].schema[key] for key in keys}, f"-keys{side}")
            for side in sides
            for keys in [self.node.keys[side]]
        }

    def asks(self, changed: Sequence[bool]) -> list[int]:
        asks = [
            0 if self._copies[side].exists else self.lookups + changed[1 - side] for side in (_LEFT, _RIGHT)
        ]
        return asks if self._has_pairs or _RIGHT not in self._counts else [asks[_LEFT], 0]

    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        sides = [
            self._started(side, rows, is_needed_again=side in self._counts)
            if self._has_pairs or side == _LEFT
            else rows
            for side, rows in enumerate(inputs)
        ]
        for side, stored in self._counts.items():
            stored.start(counts := self._counted(side, sides[side]))
            sides[side] = sides[side] if self._has_pairs else counts.lazy()
        return self._joined(sides[_LEFT], sides[_RIGHT], self.node.how)

    def change(self, *changes: Spool) -> Spool:
        parts = self._changed_parts(self._followed(changes))
        change = self.spooled(frame for part in parts for frame in part.collect_batches())
        # A removed row beside a new partner is a pair that never was, on which a later step could fail.
        return change.net() if all(changes) or self._kept_sides else change

    def _changed_parts(self, changes: Sequence[Spool]) -> Iterator[pl.LazyFrame]:
        for side in (_LEFT, _RIGHT):
            found = None
            for number, piece in enumerate(changes[1 - side].pieces() if self._has_pairs else ()):
                partners = self._partners(side, self._wanted(side, piece))
                found = None if number else partners
                if side == _RIGHT:
                    yield self._joined(piece.lazy(), partners.lazy(), "inner")
                else:  # Without the pairs of two changes, which the other side's turn gives.
                    before = pl.concat([partners.lazy(), negated(changes[_LEFT].lazy())])
                    yield self._joined(before, piece.lazy(), "inner")
            if side in self._kept_sides:
                yield from (self._alone(side, each) for each in self._unpaired(side, changes, found))

    def _unpaired(self, side: int, changes: Sequence[Spool], found: Spool | None) -> Iterator[pl.LazyFrame]:
        """First its own rows change, beside the old partners. Then those do. `found` saves a lookup."""
        other, how = 1 - side, "semi" if self.node.how == "semi" else "anti"
        keys = self.node.keys[other]
        counted = self._counted(other, changes[other].lazy())
        for rows in counted if other in self._counts else ():
            self._counts[other].add(rows)
        for piece in changes[side].pieces():
            old, _ = self._presence(other, self._wanted(other, piece), counted)
            yield self._paired(side, piece.lazy(), old.lazy(), how)
        for piece in counted.pieces():
            wanted = Wanted.like(piece, keys)
            old, new = self._presence(
                other, wanted if self.node.nulls_equal else wanted.without_nulls(), counted
            )
            if (flipped := consolidated(new, negated(old))).height:
                own = self._partners(side, self._wanted(side, flipped)) if found is None else found
                yield self._paired(
                    side, own.lazy(), (flipped if how == "semi" else negated(flipped)).lazy(), "inner"
                )

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        side, own = max(
            ((side, self._on_side(side, wanted)) for side in (_LEFT, _RIGHT)[: 1 + self._has_pairs]),
            key=lambda choice: len(choice[1].keys),
        )

        def joined(rows: pl.LazyFrame, partners: Wanted) -> pl.LazyFrame:
            others = (
                self._found(1 - side, partners)
                if self._has_pairs
                else self._key_counts(_RIGHT, partners).lazy()
            )
            left, right = (rows, others) if side == _LEFT else (others, rows)
            return wanted.among(self._joined(left, right, self.node.how))

        if not own.keys:
            return joined(self._found(side, own), own)
        parts = (joined(each.lazy(), self._wanted(1 - side, each)) for each in self._rows(side, own).pieces())
        return self.spooled(frame for part in parts for frame in part.collect_batches()).lazy()

    def _on_side(self, side: int, wanted: Wanted) -> Wanted:
        schema = self.node.inputs[side].schema
        across = (
            dict(zip(self.node.keys[1 - side], self.node.keys[side], strict=True))
            if self.node.how == "inner"
            else {}
        )
        may_be_absent = 1 - side in self._kept_sides

        def own(key: pl.Expr) -> pl.Expr | None:
            if used_columns(key) <= schema.keys():
                return key
            return col(across[name]) if (name := column_name(key)) in across else None

        found = wanted.through(own)
        # A null may stand for a missing partner, which no row of this side tells of.
        is_ambiguous = (
            may_be_absent
            and found.keys
            and found.values.select(pl.all_horizontal(pl.all().is_null()).any()).item()
        )
        return Wanted.everything() if is_ambiguous else found

    def _wanted(self, side: int, *others: pl.DataFrame) -> Wanted:
        return self._matching(side, *others, nulls_equal=self.node.nulls_equal)

    def _counted(self, side: int, rows: pl.LazyFrame) -> Spool:
        keys = rows.select(*map(col, dict.fromkeys(self.node.keys[side])), WEIGHT)
        return summed(keys.collect_batches(), keys.collect_schema(), consolidated)

    def _key_counts(self, side: int, wanted: Wanted) -> pl.DataFrame:
        if side in self._counts and not wanted.is_nothing:
            return self._counts[side].find(wanted)
        return self._counted(side, self._found(side, wanted)).whole()

    def _presence(self, side: int, wanted: Wanted, change: Spool) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Of some keys, those that the side had before this change of its counts, and those it has now."""
        new = self._key_counts(side, wanted)
        old = check_present(consolidated(new, wanted.among(negated(change.lazy())))) if change else new
        return old.with_columns(pl.col(WEIGHT).sign()), new.with_columns(pl.col(WEIGHT).sign())

    def _paired(self, side: int, rows: pl.LazyFrame, others: pl.LazyFrame, how: Any) -> pl.LazyFrame:
        own, other = ([*map(col, self.node.keys[at])] or [pl.lit(0)] for at in (side, 1 - side))
        others = others.rename({WEIGHT: _OTHER_WEIGHT})
        joined = rows.join(
            others, left_on=own, right_on=other, how=how, nulls_equal=self.node.nulls_equal, coalesce=False
        )
        if how in ("semi", "anti"):
            return joined
        return joined.with_columns(pl.col(WEIGHT).fill_null(1) * pl.col(_OTHER_WEIGHT).fill_null(1))

    def _joined(self, left: pl.LazyFrame, right: pl.LazyFrame, how: str) -> pl.LazyFrame:
        if self.node.conditions and not self.node.keys[_LEFT]:  # Polars finds a range among them.
            pairs = left.join(right.rename({WEIGHT: _OTHER_WEIGHT}), how="cross")
            pairs = pairs.with_columns(pl.col(WEIGHT) * pl.col(_OTHER_WEIGHT))
        else:
            pairs = self._paired(_LEFT, left, right, how)
        return self.tidy(reduce(pl.LazyFrame.filter, self.node.conditions, pairs))

    def _alone(self, side: int, rows: pl.LazyFrame) -> pl.LazyFrame:
        absent = self.node.inputs[1 - side].schema
        return self.tidy(rows.with_columns(pl.lit(None, dtype).alias(name) for name, dtype in absent.items()))


class AsOfOperator(_TwoSided[AsOfJoin]):
    def asks(self, changed: Sequence[bool]) -> list[int]:
        return [self.lookups + changed[_RIGHT], self.lookups + any(changed)]

    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        return self._joined(*(self._started(side, rows) for side, rows in enumerate(inputs)))

    def change(self, *changes: Spool) -> Spool:
        pieces = by_key(self._followed(changes), self.node.keys)
        return self.spooled(self._change(left.whole(), right.whole()) for left, right in pieces)

    def _change(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        affected = self._partners(_LEFT, self._within_reach(right)).whole()
        wanted = self._matching(_RIGHT, left, affected)
        new = consolidated(self._partners(_RIGHT, wanted).lazy())
        old = check_present(consolidated(new, wanted.among(negated(right).lazy())))
        before = pl.concat([left, negated(affected.select(map(col, left.columns)))])
        return consolidated(
            self._joined(before.lazy(), old.lazy()), self._joined(affected.lazy(), new.lazy())
        )

    def find(self, wanted: Wanted) -> pl.LazyFrame:
        schema = self.node.inputs[_LEFT].schema
        left = self._rows(
            _LEFT, wanted.through(lambda key: key if used_columns(key) <= schema.keys() else None)
        ).whole()
        return wanted.among(
            self._joined(left.lazy(), self._rows(_RIGHT, self._matching(_RIGHT, left)).lazy())
        )

    def _within_reach(self, right: pl.DataFrame) -> Wanted:
        """The left rows whose partner the changed right rows could be."""
        (own, other), strategy = self.node.on, self.node.options["strategy"]
        right = right.filter(col(other).is_not_null())
        wanted, times = self._matching(_LEFT, right), right.get_column(other).alias("time").sort()
        if wanted.is_nothing or strategy == "nearest" or times.dtype != self.node.schema[own]:
            return wanted
        first, last = literal_at(times, 0), literal_at(times, -1)
        return (
            wanted.also(col(own) >= first, True)
            if strategy == "backward"
            else wanted.also(col(own) > last, False)
        )

    def _joined(self, left: pl.LazyFrame, right: pl.LazyFrame) -> pl.LazyFrame:
        """The other columns break ties, so that the same rows always give the same partner."""
        node, (own, other) = self.node, self.node.on
        order = [SortKey(other), *node.right_order, *map(SortKey, node.inputs[_RIGHT].schema)]
        left_by, right_by = (list(keys) or None for keys in node.keys)
        # Polars leaves out the right side's keys.
        copies = {f"_lake_by_{at}": key for at, key in enumerate(right_by or ())}
        right = sorted_by(right.drop(WEIGHT), order).with_columns(
            col(key).alias(name) for name, key in copies.items()
        )
        joined = left.sort(col(own)).join_asof(
            right,
            left_on=col(own),
            right_on=col(other),
            by_left=left_by,
            by_right=list(copies) or None,
            coalesce=False,
            check_sortedness=False,
            **node.options,
        )
        return self.tidy(joined)
