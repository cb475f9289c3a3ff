"""The nodes of a plan. Each stands for a bag of rows, and two that are spelled alike are equal.

Their expressions name every column, and give one column each.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, NamedTuple

import polars as pl

from dagster_lake.model.filters.expressions import is_repeatable, parse_node
from dagster_lake.table.frames.spill import packed_frame
from dagster_lake.views.plan.trees import NotIncrementalError, col, no_rows, shown, spelled

JoinKind = Literal["inner", "left", "full", "semi", "anti"]
TotalFunction = Literal["len", "sum", "spread"]


class SortKey(NamedTuple):
    column: str
    descending: bool = False
    nulls_last: bool = False

    def reversed(self) -> "SortKey":
        return SortKey(self.column, not self.descending, not self.nulls_last)


class Total(NamedTuple):
    """`len` counts rows. `sum` adds up one column. `spread` adds up the squared distances from the mean.

    That takes four columns: whether there is a value, the value, its square, and the square's rounding error.
    """

    function: TotalFunction
    columns: tuple[str, ...]
    dtype: pl.DataType


def spell(value: Any) -> Any:
    """In full, so that any change to it can be seen."""
    if isinstance(value, pl.Expr):
        if not is_repeatable(tree := parse_node(value)):
            raise NotIncrementalError(f"`{shown(value)}` calls Python code or draws random values")
        return spelled(tree)
    if isinstance(value, pl.DataFrame):
        return packed_frame(value.rechunk())
    if isinstance(value, Node):
        return value.digest
    if isinstance(value, Mapping):
        return [(spell(key), spell(inner)) for key, inner in value.items()]
    return list(map(spell, value)) if isinstance(value, list | tuple) else value


def digest_of(*values: Any) -> str:
    return hashlib.sha256(repr(spell(values)).encode()).hexdigest()[:24]


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    inputs: tuple["Node", ...]
    _: KW_ONLY
    step: str = field(compare=False)
    """What the user called it."""
    obstacle: str = ""
    """Why it cannot be refreshed from changes."""
    schema: pl.Schema = field(init=False, compare=False)
    digest: str = field(init=False, compare=False)
    depth: int = field(init=False, compare=False)
    is_small: bool = field(init=False, compare=False)
    """Whether it comes from groups alone, so that all its rows can be had without reading a table."""

    def __post_init__(self) -> None:
        own = [getattr(self, each.name) for each in fields(self) if each.compare]
        from_groups = bool(self.inputs) and all(each.is_small for each in self.inputs)
        vars(self).update(
            digest=digest_of(type(self).__name__, own),
            schema=pl.Schema(self._schema()),
            depth=max((each.depth + 1 for each in self.inputs), default=0),
            is_small=from_groups or isinstance(self, Values | Totals | Aggregate | Limit),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def _schema(self) -> Mapping[str, pl.DataType]:
        return self.inputs[0].schema

    def _empty(self) -> pl.LazyFrame:
        return no_rows(self.inputs[0].schema)

    def _of_input(self, names: Iterable[str]) -> dict[str, pl.DataType]:
        return {name: self.inputs[0].schema[name] for name in names}


def named(columns: Mapping[str, pl.Expr]) -> list[pl.Expr]:
    return [value.alias(name) for name, value in columns.items()]


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    source: str
    columns: Mapping[str, pl.DataType]

    def _schema(self) -> Mapping[str, pl.DataType]:
        return self.columns


@dataclass(frozen=True, eq=False, repr=False)
class Values(Node):
    """Rows that are written in the query."""

    rows: pl.DataFrame

    def _schema(self) -> Mapping[str, pl.DataType]:
        return self.rows.schema


@dataclass(frozen=True, eq=False, repr=False)
class Project(Node):
    kept: tuple[str, ...]
    computed: Mapping[str, pl.Expr]
    """From each row alone, and the same each time."""

    def _schema(self) -> Mapping[str, pl.DataType]:
        return {**self._of_input(self.kept), **self._empty().select(named(self.computed)).collect_schema()}


@dataclass(frozen=True, eq=False, repr=False)
class Filter(Node):
    predicate: pl.Expr


@dataclass(frozen=True, eq=False, repr=False)
class Explode(Node):
    columns: tuple[str, ...]
    options: Mapping[str, Any]
    position: str | None
    """The column that numbers the values of each list."""

    def apply(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        names = list(self.columns)
        if self.position:
            values = col(names[0])
            length = (values.list if self.inputs[0].schema[names[0]] == pl.List else values.arr).len()
            rows, names = (
                rows.with_columns(pl.int_ranges(length).alias(self.position)),
                [*names, self.position],
            )
        return rows.explode(pl.selectors.by_name(names), **self.options)

    def _schema(self) -> Mapping[str, pl.DataType]:
        return self.apply(self._empty()).collect_schema()


@dataclass(frozen=True, eq=False, repr=False)
class Union(Node):
    """Of inputs with the same columns."""


@dataclass(frozen=True, eq=False, repr=False)
class Join(Node):
    """Its inputs share no name, and their keys have the same types. With no keys, all rows match."""

    how: JoinKind
    keys: tuple[tuple[str, ...], tuple[str, ...]]
    nulls_equal: bool
    conditions: tuple[pl.Expr, ...] = ()
    """What else the pairs of an inner join must meet."""

    def _schema(self) -> Mapping[str, pl.DataType]:
        left, right = self.inputs
        return left.schema if self.how in ("semi", "anti") else {**left.schema, **right.schema}


@dataclass(frozen=True, eq=False, repr=False)
class AsOfJoin(Node):
    keys: tuple[tuple[str, ...], tuple[str, ...]]
    on: tuple[str, str]
    right_order: tuple[SortKey, ...]
    options: Mapping[str, Any]

    def _schema(self) -> Mapping[str, pl.DataType]:
        return {**self.inputs[0].schema, **self.inputs[1].schema}


@dataclass(frozen=True, eq=False, repr=False)
class Totals(Node):
    """Aggregates that a row can be added to and taken from. With none, the distinct keys.

    With no keys it has one row, even over no rows.
    """

    keys: tuple[str, ...]
    totals: Mapping[str, Total]

    def _schema(self) -> Mapping[str, pl.DataType]:
        return self._of_input(self.keys) | {name: total.dtype for name, total in self.totals.items()}


@dataclass(frozen=True, eq=False, repr=False)
class Aggregate(Node):
    """Any aggregates, which need all the rows of their group."""

    keys: tuple[str, ...]
    order: tuple[SortKey, ...]
    columns: Mapping[str, pl.Expr]

    def apply(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        values = named(self.columns)
        return rows.group_by(map(col, self.keys)).agg(values) if self.keys else rows.select(values)

    def _schema(self) -> Mapping[str, pl.DataType]:
        return self.apply(self._empty()).collect_schema()


@dataclass(frozen=True, eq=False, repr=False)
class Window(Node):
    """Its input, with more columns that come from the rows with the same keys."""

    keys: tuple[str, ...]
    order: tuple[SortKey, ...]
    columns: Mapping[str, pl.Expr]
    tie: str | None = None
    """That one of the columns which numbers the rows that its order leaves tied."""

    def _schema(self) -> Mapping[str, pl.DataType]:
        return self._empty().with_columns(named(self.columns)).collect_schema()


@dataclass(frozen=True, eq=False, repr=False)
class Limit(Node):
    """The first rows of each key. The other columns break ties, so the same rows always give the same."""

    keys: tuple[str, ...]
    order: tuple[SortKey, ...]
    count: int


@dataclass(frozen=True, eq=False, repr=False)
class Call(Node):
    """A step that the plan cannot look into, over all rows of its inputs."""

    order: tuple[SortKey, ...]
    """That of the first input."""
    spelling: str
    apply: Callable[..., pl.LazyFrame] = field(compare=False)
    position: str | None
    """The column that numbers its rows."""

    def numbered(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        rows = self.apply(*inputs)
        return rows.with_row_index(self.position) if self.position else rows

    def _schema(self) -> Mapping[str, pl.DataType]:
        return self.numbered(*(no_rows(each.schema) for each in self.inputs)).collect_schema()


def in_order(*roots: Node) -> list[Node]:
    """Each node once, after its inputs."""
    done: dict[Node, None] = {}
    waiting = list(reversed(roots))
    while waiting:
        if missing := [each for each in waiting[-1].inputs if each not in done]:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def sorted_by(rows: pl.LazyFrame, order: Iterable[SortKey]) -> pl.LazyFrame:
    keys: dict[str, SortKey] = {}
    for key in order:
        keys.setdefault(key.column, key)
    if not keys:
        return rows
    names, descending, nulls_last = zip(*keys.values(), strict=True)
    return rows.sort(map(col, names), descending=descending, nulls_last=nulls_last)
