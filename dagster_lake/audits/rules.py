"""What an audit can ask of a table."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import polars as pl

from dagster_lake.model.commit import Mark
from dagster_lake.model.errors import InputError
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.scan.scan import scan_state
from dagster_lake.table.transaction.proposal import Proposal
from dagster_lake.views.sql.query import check_text
from dagster_lake.views.sql.result import sql_result
from dagster_lake.views.sql.syntax.text import SqlText

SAMPLE_ROWS = 20
_THIS = "this"


@dataclass(frozen=True)
class Subject:
    """What is judged."""

    table: Proposal
    scope: Scope | None
    others: Callable[[str], Proposal]
    """The table of an asset, at the run's pin. For the asset's own key, it is `table`."""


@dataclass(frozen=True)
class Verdict:
    violations: int = 0
    sample: pl.DataFrame = field(default_factory=pl.DataFrame)
    marks: Mapping[str, Mark] = field(default_factory=dict)
    """For the commit to store, so that the next audit need look only at what has changed."""
    is_news: bool = False
    """Whether the table's history lacks those marks."""


class Rule(ABC):
    assets: Sequence[str] = ()
    """The keys of the tables that it reads besides."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def judge(self, subject: Subject) -> Verdict: ...


class FrameQuery(Rule):
    def __init__(self, query: Callable[[pl.LazyFrame], Any]) -> None:
        self._query = query

    def describe(self) -> str:
        return "Its query returns no row."

    def judge(self, subject: Subject) -> Verdict:
        if not isinstance(rows := self._query(subject.table.scan()), pl.LazyFrame | pl.DataFrame):
            raise InputError(f"it gave a {type(rows).__name__}. Return a Polars frame of the violations.")
        return _each_a_violation(rows.lazy())


class SqlQuery(Rule):
    def __init__(self, sql: str) -> None:
        check_text(text := SqlText(sql))
        self._text, self._keys = text, {table: "/".join(table) for table in text.tables}
        self.assets = [key for key in self._keys.values() if key.lower() != _THIS]

    def describe(self) -> str:
        return f"`` {' '.join(self._text.text.split())} `` returns no row."

    def judge(self, subject: Subject) -> Verdict:
        tables = {
            key: subject.others(key) if key in self.assets else subject.table for key in self._keys.values()
        }
        frames = {key: each.scan() for key, each in tables.items()}
        return _each_a_violation(sql_result(self._text, self._keys, frames))


class RowCount(Rule):
    def __init__(self, max_drop: float) -> None:
        if isinstance(max_drop, bool) or not isinstance(max_drop, int | float) or not 0 <= max_drop <= 1:
            raise InputError(f"max_drop is {max_drop!r}. Give a share from 0 to 1, as in 0.1 for a tenth.")
        self._max_drop = Fraction(str(max_drop))

    def describe(self) -> str:
        return f"A write takes away at most {float(self._max_drop * 100):g}% of the rows."

    def judge(self, subject: Subject) -> Verdict:
        table, changes = subject.table, subject.table.changes
        if table.base is None or not changes.deleted:
            return Verdict()
        drop, before = changes.deleted - changes.inserted, table.base.row_count()
        if subject.scope:
            own = subject.scope.condition(table.schema)
            drop = _count(table.removed().filter(own)) - _count(table.added().filter(own))
            before = _count(scan_state(table.handle.name, table.base).filter(own)) if drop > 0 else 0
        if drop <= self._max_drop * before:
            return Verdict()
        return Verdict(drop, pl.DataFrame({"rows_before": before, "rows_after": before - drop}))


def _count(rows: pl.LazyFrame) -> int:
    return int(rows.select(pl.len()).collect(engine="streaming").item())


def _each_a_violation(rows: pl.LazyFrame) -> Verdict:
    count, sample = 0, pl.DataFrame(schema=rows.collect_schema())
    for batch in rows.collect_batches():
        count += batch.height
        sample = pl.concat([sample, batch.head(SAMPLE_ROWS - sample.height)], rechunk=True)
    return Verdict(count, sample)
