"""The rows of one SELECT while its expressions are bound. Some of those add steps to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import polars as pl

from dagster_lake.views.plan.nodes import Scan, SortKey, Values
from dagster_lake.views.plan.trees import col, column_name, shown, used_columns
from dagster_lake.views.sql.algebra.conditions import all_of
from dagster_lake.views.sql.algebra.rows import Names, Planned, Rows, computed
from dagster_lake.views.sql.binding.scope import Column, Scope, Table
from dagster_lake.views.sql.scalars.signatures import Function
from dagster_lake.views.sql.scalars.types import BOOLEAN, INTEGER
from dagster_lake.views.sql.scalars.values import FailureError, Failures, Value, folded
from dagster_lake.views.sql.syntax.mistakes import Syntax, located
from dagster_lake.views.sql.syntax.naming import Name
from dagster_lake.views.sql.syntax.references import TableName
from dagster_lake.views.sql.syntax.text import SqlText

_LONGEST_OPERAND = 2000
"""In bytes. A function may repeat its operand, so a longer one becomes a column."""


@dataclass
class Binding:
    """What all parts of a query share."""

    text: SqlText
    scans: Mapping[TableName, Scan]
    query: Callable[["Binding", Syntax, "Block | None"], Table]
    names: Names = field(default_factory=Names)
    definitions: dict[int, Table] = field(default_factory=dict)
    """The parts of WITH clauses, by their ids."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    volatile: str | None = None
    """A function whose value differs from run to run."""
    failures: Failures = field(default_factory=Failures)
    places: list[Syntax] = field(default_factory=list)
    """The expressions that are being bound, the innermost last."""

    @contextmanager
    def at(self, node: Syntax) -> Iterator[None]:
        self.places.append(node)
        with located(node):
            yield
        self.places.pop()

    def one_row(self) -> Rows:
        return Planned(
            (), Values((), pl.DataFrame({self.names.new("row"): [True]}), step="SELECT"), step="SELECT"
        )


class Block:
    def __init__(self, binding: Binding, rows: Rows, scope: Scope, outer: "Block | None") -> None:
        self.binding, self.rows, self.scope, self.outer = binding, rows, scope, outer
        self.order: tuple[SortKey, ...] = ()
        """That of its only source, if that is a query with an ORDER BY."""
        self.aliases: dict[str, Syntax] = {}
        self.expanding: set[str] = set()
        """The aliases that are being bound, and cannot stand for themselves."""
        self.known: dict[int, Value] = {}
        """By the id of their nodes: aggregates, windows and aliases."""
        self.keys: dict[int, Value] | None = None
        """After GROUP BY, by their signatures."""
        self.signatures: dict[int, int] = {}
        self.spellings: dict[object, int] = {}
        self._guards: tuple[pl.Expr, ...] = ()
        self._stored: dict[bytes, str] = {}

    def subquery(self, node: Syntax) -> Table:
        return self.binding.query(self.binding, node, self)

    def store(self, value: Value, *, is_own: bool = False) -> str:
        """A column with the value. With `is_own`, one that nothing else has."""
        spelling = value.expr.meta.serialize()
        name = column_name(value.expr) or self._stored.get(spelling)
        if name is not None and name in self.rows.columns and not is_own:
            return name
        name = self.binding.names.new(min(map(shown, used_columns(value.expr)), default="value"))
        self.rows = computed(
            self.rows, {name: pl.lit(None, INTEGER) if value.dtype == pl.Null else value.expr}
        )
        self._stored[spelling] = name
        return name

    def column(self, name: Name, value: Value, taken: Sequence[Column] = ()) -> Column:
        hidden = self.store(value)
        if any(each.hidden == hidden for each in taken):
            hidden = self.store(replace(value, expr=col(hidden)), is_own=True)
        return Column(name, hidden, value.dtype, value.is_elapsed)

    def applied(self, function: Function, *operands: Value) -> Value:
        operands = tuple(map(self._shortened, operands))
        if all(each.is_constant for each in operands):
            try:
                return folded(function(*operands))
            except FailureError:
                if not self._guards:
                    raise
                return function(*(each.only(self._guard()) for each in operands))  # No row may get here.
        if not (result := function(*operands)).may_fail:
            return result
        self.binding.failures.note(next(reversed(self.binding.places), None), result, operands)
        if self._guards:  # Polars computes every branch for every row.
            return function(*(each if each.is_constant else each.only(self._guard()) for each in operands))
        return result

    def _guard(self) -> pl.Expr:
        return self._shortened(Value(all_of(self._guards), BOOLEAN)).expr

    @contextmanager
    def guarded(self, tests: Sequence[pl.Expr] | None) -> Iterator[None]:
        """What is bound inside is needed only in the rows that meet the tests. With None, in all rows."""
        before, self._guards = self._guards, () if tests is None else (*self._guards, *tests)
        try:
            yield
        finally:
            self._guards = before

    def _shortened(self, value: Value) -> Value:
        if value.is_constant or len(value.expr.meta.serialize()) <= _LONGEST_OPERAND:
            return value
        return replace(value, expr=col(self.store(value)))
