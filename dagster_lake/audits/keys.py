"""Rules about keys. Once a table is known to pass one, only what has changed can break it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import polars as pl

from dagster_lake.audits.rules import SAMPLE_ROWS, Rule, Subject, Verdict
from dagster_lake.model.commit import Mark
from dagster_lake.model.digest import digest
from dagster_lake.model.errors import GapError, InputError, SchemaError, VersionNotFoundError, error_context
from dagster_lake.model.schema import columns, identity, listed, polars_schema, project, walk
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.metadata.history import commit_identity
from dagster_lake.table.scan.spool import Spool, by_key
from dagster_lake.table.transaction.proposal import Proposal

_MOST_LOOKUPS = 1_000_000
"""For more changed rows, all keys are compared in pieces."""


class _Key:
    """Some columns of a table, under names and types that it shares with another. Nulls are left out."""

    def __init__(self, table: Proposal, names: Sequence[str]) -> None:
        self.table, self.names = table, names
        with error_context(table.handle.name):
            fields = project(table.schema, names)
        self._stored = polars_schema(fields)
        self.dtypes = {str(at): self._stored[name] for at, name in enumerate(names)}
        self.meaning = [identity(field) for _, field in walk(fields)], repr(self._stored)

    def of(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        values = zip(columns(self.names), self.dtypes.items(), strict=True)
        return rows.select(each.cast(dtype).alias(name) for each, (name, dtype) in values).drop_nulls()

    def rows_with(self, values: pl.DataFrame) -> pl.LazyFrame:
        stored = (
            each.cast(self._stored[name], strict=False).alias(name)
            for each, name in zip(values, self.names, strict=True)
        )
        return self.table.holding(pl.DataFrame(list(stored)).drop_nulls().unique())

    def found(self, values: pl.DataFrame) -> pl.LazyFrame:
        return self.of(self.rows_with(values)).join(values.lazy(), values.columns, "semi")

    def verdict(self, broken: Iterable[pl.LazyFrame]) -> Verdict:
        """Each frame has a row for each row that breaks the rule."""
        count, shown = 0, pl.DataFrame(schema=self.dtypes)
        for rows in map(pl.LazyFrame.collect, broken):
            count, shown = count + rows.height, pl.concat([shown, rows]).unique().head(SAMPLE_ROWS)
        if not count:
            return Verdict()
        return Verdict(count, self.rows_with(shown).sort(columns(self.names)).head(SAMPLE_ROWS).collect())


class Unique(Rule):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = _checked(names)

    def describe(self) -> str:
        return f"No two rows have the same {listed(self._names)}."

    def judge(self, subject: Subject) -> Verdict:
        key = _Key(table := subject.table, self._names)
        name = _name_of("unique", key.meaning)
        pieces: Iterable[pl.LazyFrame]
        if (known := _last_mark(table, name)) is not None and _is_small(table):
            new = key.of(table.added()).unique().collect()
            pieces = [key.found(new)] if new.height else []
        else:
            pieces = (each.lazy() for each in Spool.of(key.of(table.scan())).by_key([*key.dtypes]))
        verdict = key.verdict(each.filter(pl.len().over(*key.dtypes) > 1) for each in pieces)
        return _marked(verdict, name, (), known)


class References(Rule):
    def __init__(self, names: Sequence[str], asset: str, its_names: Sequence[str]) -> None:
        if len(_checked(names)) != len(_checked(its_names)):
            raise InputError(f"{listed(names)} cannot refer to {listed(its_names)}. Name equally many.")
        self._names, self._its_names, self.assets = names, its_names, [asset]

    def describe(self) -> str:
        own, its = listed(self._names), listed(self._its_names)
        return f"Each {own} is null, or is the {its} of a row of {self.assets[0]}."

    def judge(self, subject: Subject) -> Verdict:
        child, parent = _Key(subject.table, self._names), _Key(subject.others(*self.assets), self._its_names)
        child.dtypes = parent.dtypes = _shared_types(child, parent)
        pinned = None if parent.table is child.table else parent.table.base
        name = _name_of("references", child.meaning, parent.meaning, pinned and pinned.table_id)
        mark = (pinned.version, commit_identity(parent.table.handle, pinned) or 0) if pinned else ()
        known = _last_mark(child.table, name)
        lost = None if known is None or not _is_small(child.table) else _lost_since(parent, known)
        if lost is None:
            return _marked(child.verdict(_all_orphans(child, parent)), name, mark, known)
        doubtful = pl.concat([child.of(child.table.added()), lost]).unique().collect()
        missing = doubtful.join(parent.found(doubtful).collect(), doubtful.columns, "anti")
        return _marked(child.verdict([child.found(missing)] if missing.height else []), name, mark, known)


def _checked(names: Sequence[str]) -> Sequence[str]:
    if not names or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
        raise InputError(f"An audit's columns are {names!r}. Name at least one, and each once.")
    return names


def _shared_types(child: _Key, parent: _Key) -> dict[str, pl.DataType]:
    """Only whole numbers can differ in type, since any other cast could make two values one."""
    shared: dict[str, pl.DataType] = {}
    for (at, own), other, name in zip(child.dtypes.items(), parent.dtypes.values(), child.names, strict=True):
        if own != other and not (own.is_integer() and other.is_integer()):
            raise SchemaError(f"{name!r} is {own}, and the column that it refers to is {other}. Cast one.")
        shared[at] = own if own == other else pl.Int64()
    return shared


def _all_orphans(child: _Key, parent: _Key) -> Iterator[pl.LazyFrame]:
    names, sides = [*child.dtypes], [Spool.of(each.of(each.table.scan())) for each in (child, parent)]
    return (own.lazy().join(other.lazy(), names, "anti") for own, other in by_key(sides, [names] * 2))


def _lost_since(parent: _Key, known: Mark) -> pl.LazyFrame | None:
    """At least the values that it has lost since that mark. None if they are unknown, or many."""
    table, handle = parent.table, parent.table.handle
    if not known:  # The table refers to itself.
        return parent.of(table.removed())
    assert table.base is not None
    with suppress(GapError, VersionNotFoundError), error_context(handle.name):
        then = table.base if known[0] == table.base.version else handle.format.state(known[0])
        if then.order > table.base.order or (commit_identity(handle, then) or 0) != known[1]:
            return None
        if then is table.base:
            return pl.LazyFrame(schema=parent.dtypes)
        commits = CommitRange(handle, then.version, table.base)
        lost = parent.of(commits.feed("net", parent.names).of_type("delete", "update_preimage"))
        values = lost.head(_MOST_LOOKUPS).collect()
        return values.lazy() if values.height < _MOST_LOOKUPS else None
    return None


def _is_small(table: Proposal) -> bool:
    return sum(each.rows for each in table.changes.added) + table.changes.deleted <= _MOST_LOOKUPS


def _name_of(*meaning: object) -> str:
    return f"{digest(repr(meaning)):x}"


def _last_mark(table: Proposal, name: str) -> Mark | None:
    """That of the commit which passed, unless any write has changed rows since."""
    for commit in table.handle.format.commits(table.base) if table.base else ():
        if commit.info and (mark := (commit.info.audited or {}).get(name)) is not None:
            return mark
        if commit.changes_rows:
            break
    return None


def _marked(verdict: Verdict, name: str, mark: Mark, known: Mark | None) -> Verdict:
    return verdict if verdict.violations else replace(verdict, marks={name: mark}, is_news=mark != known)
