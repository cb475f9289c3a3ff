"""The operators of a planned query. Each gives its rows at the new pins, and how they changed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from dagster_lake.model.errors import GapError
from dagster_lake.model.schema import columns
from dagster_lake.table.frames.multiset import cancelled, join_on, without
from dagster_lake.views.aggregation import Grouping
from dagster_lake.views.lookup import key_values, with_keys
from dagster_lake.views.recording import Step, replay


class Delta(NamedTuple):
    old: pl.DataFrame
    new: pl.DataFrame

    @property
    def is_empty(self) -> bool:
        return self.old.is_empty() and self.new.is_empty()

    def net(self) -> "Delta":
        return Delta(*cancelled(self.old, self.new.select(columns(self.old.columns))))


@dataclass
class Evaluation:
    """One refresh. Without `changes`, it computes everything."""

    scans: Mapping[str, pl.LazyFrame]
    changes: Mapping[str, Delta] | None = None
    read_state: Callable[[int], pl.DataFrame] | None = None
    new_states: dict[int, pl.DataFrame] = field(default_factory=dict)
    deltas: dict["Operator", Delta] = field(default_factory=dict)
    sums: dict["Operator", pl.DataFrame] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Operator(ABC):
    schema: pl.Schema
    inputs: Sequence["Operator"]

    @abstractmethod
    def rows(self, run: Evaluation) -> pl.LazyFrame: ...

    @abstractmethod
    def _delta(self, run: Evaluation) -> Delta: ...

    def describe(self) -> str | None:
        return None

    @property
    def is_from_state(self) -> bool:
        """Whether its rows can be had without reading a table."""
        return bool(self.inputs) and all(each.is_from_state for each in self.inputs)

    def walk(self) -> Iterator["Operator"]:
        for each in self.inputs:
            yield from each.walk()
        yield self

    def delta(self, run: Evaluation) -> Delta:
        if self not in run.deltas:
            if self.inputs and all(each.delta(run).is_empty for each in self.inputs):
                run.deltas[self] = Delta(*[pl.DataFrame(schema=self.schema)] * 2)
            else:
                run.deltas[self] = self._delta(run)
        return run.deltas[self]

    def new_rows(self, run: Evaluation, keys: Sequence[pl.Expr], wanted: pl.DataFrame) -> pl.DataFrame:
        if keys and wanted.is_empty():
            return pl.DataFrame(schema=self.schema)
        return with_keys(self.rows(run), keys, wanted).collect()

    def both_rows(self, run: Evaluation, keys: Sequence[pl.Expr], wanted: pl.DataFrame) -> Delta:
        """The old rows with those keys are worked out from the new ones, which saves a second read."""
        new = self.new_rows(run, keys, wanted)
        went, came = (with_keys(side.lazy(), keys, wanted).collect() for side in self.delta(run))
        old = without(pl.concat([new, went]), came, new.columns)
        if old.height != new.height + went.height - came.height:
            raise GapError("a part of its query gave other rows than it did before.")
        return Delta(old, new)


@dataclass(frozen=True, eq=False)
class Scan(Operator):
    source: str

    def rows(self, run: Evaluation) -> pl.LazyFrame:
        return run.scans[self.source]

    def _delta(self, run: Evaluation) -> Delta:
        assert run.changes is not None
        return run.changes[self.source]


@dataclass(frozen=True, eq=False)
class RowWise(Operator):
    steps: tuple[Step, ...]

    def rows(self, run: Evaluation) -> pl.LazyFrame:
        return replay(self.steps, self.inputs[0].rows(run))

    def _delta(self, run: Evaluation) -> Delta:
        return Delta(*(replay(self.steps, side.lazy()).collect() for side in self.inputs[0].delta(run)))


@dataclass(frozen=True, eq=False)
class Union(Operator):
    how: Any

    def rows(self, run: Evaluation) -> pl.LazyFrame:
        return pl.concat([each.rows(run) for each in self.inputs], how=self.how)

    def _delta(self, run: Evaluation) -> Delta:
        sides = zip(*(each.delta(run) for each in self.inputs), strict=True)
        return Delta(*(pl.concat(side, how=self.how) for side in sides))


@dataclass(frozen=True, eq=False)
class Join(Operator):
    options: Mapping[str, Any]
    keys: tuple[Sequence[pl.Expr], Sequence[pl.Expr]]

    def describe(self) -> str:
        return "Each side's changed rows were joined to their partners on the other."

    def rows(self, run: Evaluation) -> pl.LazyFrame:
        left, right = self.inputs
        return left.rows(run).join(right.rows(run), **self.options)

    def _delta(self, run: Evaluation) -> Delta:
        if self.options["how"] == "full":
            return self._by_keys(run)
        # First the rows of the side that is kept change, against the old other side. Then that one does.
        own = int(self.options["how"] == "right")
        kept, other = self.inputs[own], self.inputs[1 - own]
        first, second = kept.delta(run).net(), other.delta(run).net()
        first_keys, second_keys = self._matchable(first, own), self._matchable(second, 1 - own)

        def joined(rows: pl.DataFrame, partners: pl.DataFrame) -> pl.DataFrame:
            return self._joined(partners, rows) if own else self._joined(rows, partners)

        partners = other.both_rows(run, self.keys[1 - own], first_keys).old
        parts = [Delta(joined(first.old, partners), joined(first.new, partners))]
        if (rows := kept.new_rows(run, self.keys[own], second_keys)).height:
            is_inner = self.options["how"] == "inner"
            sides = second if is_inner else other.both_rows(run, self.keys[1 - own], second_keys)
            parts.append(Delta(joined(rows, sides.old), joined(rows, sides.new)))
        return Delta(*(pl.concat(side) for side in zip(*parts, strict=True))).net()

    def _by_keys(self, run: Evaluation) -> Delta:
        touched = [
            key_values(each.delta(run).net(), keys) for each, keys in zip(self.inputs, self.keys, strict=True)
        ]
        wanted = pl.concat(touched, how="vertical_relaxed").unique()
        left, right = (
            each.both_rows(run, keys, wanted) for each, keys in zip(self.inputs, self.keys, strict=True)
        )
        return Delta(self._joined(left.old, right.old), self._joined(left.new, right.new)).net()

    def _joined(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        return left.lazy().join(right.lazy(), **self.options).collect()

    def _matchable(self, delta: Delta, side: int) -> pl.DataFrame:
        keys = key_values(delta, self.keys[side])
        return keys if self.options["nulls_equal"] else keys.drop_nulls()


@dataclass(frozen=True, eq=False)
class Sums(Operator):
    grouping: Grouping
    slot: int

    @property
    def is_from_state(self) -> bool:
        return True

    def describe(self) -> str:
        return "The changed rows were applied to their groups."

    def rows(self, run: Evaluation) -> pl.LazyFrame:
        if self not in run.sums:
            if run.read_state is None:
                run.new_states[self.slot] = self.grouping.accumulate(self.inputs[0].rows(run))
            else:
                self.delta(run)
            state = run.new_states.get(self.slot)
            run.sums[self] = self.grouping.results(self._old_state(run) if state is None else state)
        return run.sums[self].lazy()

    def _delta(self, run: Evaluation) -> Delta:
        grouping, (old, new) = self.grouping, self.inputs[0].delta(run)
        change = grouping.combine([grouping.accumulate(old.lazy(), -1), grouping.accumulate(new.lazy())])
        if change.is_empty():
            return Delta(*[pl.DataFrame(schema=self.schema)] * 2)
        state = self._old_state(run)
        before = join_on(state, change, grouping.keys, "semi")
        after = grouping.combine([before, change])
        if not grouping.is_possible(after):
            raise GapError("it would take rows out of a group that it never had.")
        run.new_states[self.slot] = pl.concat([join_on(state, change, grouping.keys, "anti"), after])
        return Delta(grouping.results(before), grouping.results(after))

    def _old_state(self, run: Evaluation) -> pl.DataFrame:
        assert run.read_state is not None
        return run.read_state(self.slot)


@dataclass(frozen=True, eq=False)
class Recompute(Operator):
    """Steps whose result for a key depends only on the rows with that key. With no keys, on all rows."""

    steps: tuple[Step, ...]
    keys: Sequence[pl.Expr]
    needs_order: bool
    """Whether the same rows in another order could give other values, if only by rounding."""

    def describe(self) -> str:
        if not self.keys:
            return f"`{self.steps[-1].method}` was worked out again from the groups."
        names = ", ".join(each.meta.output_name() for each in self.keys)
        return f"Only the touched values of ({names}) were recomputed."

    def rows(self, run: Evaluation) -> pl.LazyFrame:
        return self._applied(self.inputs[0].rows(run))

    def touched(self, run: Evaluation) -> pl.DataFrame:
        return key_values(self.inputs[0].delta(run).net(), self.keys)

    def recomputed(self, run: Evaluation, touched: pl.DataFrame) -> pl.LazyFrame:
        return self._applied(self.inputs[0].new_rows(run, self.keys, touched).lazy())

    def _delta(self, run: Evaluation) -> Delta:
        sides = self.inputs[0].both_rows(run, self.keys, self.touched(run))
        return Delta(*(self._applied(side.lazy()).collect() for side in sides)).net()

    def _applied(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """A row is taken back by its values, so they must come out the same each time."""
        if self.needs_order:
            rows = rows.sort(pl.struct(columns(self.inputs[0].schema)).hash())
        return replay(self.steps, rows)
