"""Window functions, as expressions over the sorted rows of one partition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from dagster_lake.model.filters.expressions import expression_of, parse_node
from dagster_lake.views.plan.trees import col, kind, operands
from dagster_lake.views.sql.algebra.conditions import any_of
from dagster_lake.views.sql.algebra.rows import ROW_NUMBER
from dagster_lake.views.sql.scalars.arithmetic import quotient
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.signatures import fixed
from dagster_lake.views.sql.scalars.types import BIGINT, DOUBLE
from dagster_lake.views.sql.scalars.values import Value, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError

FAR = 2**60
"""Beyond any position of a row. That is where nulls lie in a RANGE."""
_UNBOUNDED = 4 * FAR
_SIZE = pl.len().cast(BIGINT, strict=False)


@dataclass(frozen=True)
class Frame:
    """The rows whose position is from `low` to `high` away from that of the current row."""

    store: Callable[[Value], str]
    take: Callable[[pl.Expr], pl.Expr]
    """Gives a column for an expression over the partition."""
    take_of_peers: Callable[[pl.Expr], pl.Expr]
    """The same for an expression over the rows that the order leaves tied. It may use what `take` gave."""
    order: Sequence[str]
    unit: str
    low: int | None
    high: int | None
    measure: str | None = None
    """The column of positions, in a RANGE with offsets."""
    ignores_nulls: bool = False

    @property
    def starts_peers(self) -> pl.Expr:
        return any_of([ROW_NUMBER == 1, *(col(each).ne_missing(col(each).shift()) for each in self.order)])

    @property
    def position(self) -> pl.Expr:
        if self.measure:
            return col(self.measure)
        return ROW_NUMBER if self.unit == "rows" else self.starts_peers.cast(BIGINT, strict=False).cum_sum()

    @property
    def is_running(self) -> bool:
        return (self.low, self.high) == (None, 0)

    @property
    def first(self) -> pl.Expr:
        """The index of its first row."""
        return ROW_NUMBER * 0 if self.low is None else self._count_below(self.low)

    @property
    def end(self) -> pl.Expr:
        """The index after its last row."""
        return ROW_NUMBER * 0 + _SIZE if self.high is None else self._count_below(self.high + 1)

    def _count_below(self, offset: int) -> pl.Expr:
        return self.position.search_sorted(self.position + offset, "left").cast(BIGINT, strict=False)

    def running(self, values: pl.Expr) -> pl.Expr:
        """They are of the rows up to the current one. This form can go on from stored rows."""
        so_far = self.take(values)
        return so_far if self.unit == "rows" else self.take_of_peers(so_far.max_by(self.take(ROW_NUMBER)))

    def over_rows(self, compute: Callable[["Frame"], pl.Expr]) -> pl.Expr:
        """In a RANGE, any offset from null leads to the other nulls."""
        own = compute(self)
        if self.measure is None or (self.low or 0) <= 0 <= (self.high or 0):
            return self.take(own)
        of_nulls = compute(replace(self, low=self.low and 0, high=self.high and 0))
        return pl.when(self.position.abs() == FAR).then(self.take(of_nulls)).otherwise(self.take(own))

    def aggregated(self, aggregate: pl.Expr) -> pl.Expr:
        if self.low is None and self.high is None:
            return self.take(aggregate)
        so_far = _cumulative(aggregate, reverse=self.low is not None)
        if so_far is None or None not in (self.low, self.high):
            return self.over_rows(lambda frame: frame._rolling(aggregate))
        if self.is_running:
            return self.running(so_far)
        return self.over_rows(
            lambda frame: _at(
                so_far, frame.end - 1 if self.low is None else frame.first, frame.first < frame.end
            )
        )

    def _rolling(self, aggregate: pl.Expr) -> pl.Expr:
        before = -_UNBOUNDED if self.low is None else self.low - 1
        period = (_UNBOUNDED if self.high is None else self.high) - before
        rolled = aggregate.rolling(self.position, period=f"{max(period, 1)}i", offset=f"{before}i")
        return rolled if period > 0 else pl.when(ROW_NUMBER < 0).then(rolled)


def _at(values: pl.Expr, index: pl.Expr, is_there: pl.Expr) -> pl.Expr:
    return values.gather(pl.when(is_there).then(index))


def _cumulative(aggregate: pl.Expr, *, reverse: bool) -> pl.Expr | None:
    tree = parse_node(aggregate)
    if kind(tree) == "Len":
        return _SIZE + 1 - ROW_NUMBER if reverse else ROW_NUMBER
    if (
        kind(tree) not in ("Agg.Sum", "Agg.Count", "Agg.Min", "Agg.Max")
        or kind(operands(tree)[0]) != "Column"
    ):
        return None
    x = expression_of(operands(tree)[0])
    if kind(tree) == "Agg.Sum":
        return x.fill_null(0).cum_sum(reverse=reverse)
    if kind(tree) == "Agg.Count":
        return x.cum_count(reverse=reverse)
    rank = x.rank("dense", descending=kind(tree) == "Agg.Min")  # Texts have no `cum_max`.
    return (
        pl.when(rank == rank.cum_max(reverse=reverse))
        .then(x)
        .fill_null(strategy="backward" if reverse else "forward")
    )


def _rank(frame: Frame) -> Value:
    return Value(frame.take(pl.when(frame.starts_peers).then(ROW_NUMBER).forward_fill()), BIGINT)


def _dense_rank(frame: Frame) -> Value:
    return Value(frame.take(replace(frame, unit="groups", measure=None).position), BIGINT)


def _share(part: pl.Expr, whole: pl.Expr) -> Value:
    return Value(quotient(part.cast(DOUBLE, strict=False), whole.cast(DOUBLE, strict=False)), DOUBLE)


def _percent_rank(frame: Frame) -> Value:
    return _share(_rank(frame).expr - 1, (frame.take(_SIZE) - 1).clip(lower_bound=1))


def _cumulative_share(frame: Frame) -> Value:
    return _share(frame.take(replace(frame, unit="groups", measure=None, high=0).end), frame.take(_SIZE))


def _tile(frame: Frame, count: Value) -> Value:
    """The first tiles have one more row than the others."""
    if (tiles := fixed(count, BIGINT)) is None or tiles < 1:
        raise MistakeError("`ntile` takes a positive number.")
    index, rows = frame.take(ROW_NUMBER) - 1, frame.take(_SIZE)
    size, larger = rows // tiles, rows % tiles
    tile = pl.when(index < larger * (size + 1)).then(index // (size + 1)).otherwise((index - larger) // size)
    return Value(tile + 1, BIGINT)


def _shifted(
    frame: Frame, value: Value, offset: Value | None, default: Value | None, direction: int
) -> Value:
    if (rows := 1 if offset is None else fixed(offset, BIGINT)) is None:
        return constant(None, value.dtype)
    x, rows = col(frame.store(value)), rows * direction
    if frame.ignores_nulls and rows:
        index = x.cum_count().cast(BIGINT, strict=False) - rows - 1
        index += x.is_null().cast(BIGINT, strict=False) * int(rows > 0)
        found = frame.take(_at(x.drop_nulls(), index, (index >= 0) & (index < x.count())))
        is_there = found.is_not_null()
    else:
        found, is_there = frame.take(x.shift(rows)), pl.lit(True)
        if default is not None:
            number = frame.take(ROW_NUMBER) - rows
            is_there = number > 0 if rows >= 0 else number <= frame.take(_SIZE)
    if default is None:
        return Value(found, value.dtype)
    dtype = default.dtype if value.dtype == pl.Null else value.dtype
    return Value(
        pl.when(is_there)
        .then(cast(Value(found, value.dtype), dtype).expr)
        .otherwise(cast(default, dtype).expr),
        dtype,
    )


def _nth(frame: Frame, value: Value, number: int | None) -> Value:
    """None is the last."""
    x = col(frame.store(value))
    if number is None and frame.ignores_nulls and frame.is_running:
        return Value(frame.running(x.forward_fill()), value.dtype)

    def compute(frame: Frame) -> pl.Expr:
        values, first, end = x, frame.first, frame.end
        if frame.ignores_nulls:
            counts = x.cum_count().cast(BIGINT, strict=False)
            first, end = (_at(counts, each - 1, each > 0).fill_null(0) for each in (first, end))
            values = x.drop_nulls()
        index = end - 1 if number is None else first + (number - 1)
        return _at(values, index, (index >= first) & (index < end))

    return Value(frame.over_rows(compute), value.dtype)


WINDOW_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "row_number": lambda frame: Value(frame.take(ROW_NUMBER), BIGINT),
    "rank": _rank,
    **dict.fromkeys(("dense_rank", "rank_dense"), _dense_rank),
    "percent_rank": _percent_rank,
    "cume_dist": _cumulative_share,
    "ntile": _tile,
    "lag": lambda frame, value, offset=None, default=None: _shifted(frame, value, offset, default, 1),
    "lead": lambda frame, value, offset=None, default=None: _shifted(frame, value, offset, default, -1),
    **dict.fromkeys(("first_value", "first"), lambda frame, value: _nth(frame, value, 1)),
    **dict.fromkeys(("last_value", "last"), lambda frame, value: _nth(frame, value, None)),
    "nth_value": lambda frame, value, number: _nth(frame, value, fixed(number, BIGINT) or 0),
}
