"""An input of a refresh: the version that it is pinned at, and which of its rows are read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import takewhile
from operator import and_
from typing import Literal
from urllib.parse import quote

import polars as pl

from dagster_lake.model.errors import InputError
from dagster_lake.model.filters.predicate import condition
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import polars_schema
from dagster_lake.table.changes.commit_range import ChangeMode
from dagster_lake.table.incremental.cursor_records import COMMIT, CURSOR, KEYS, SCHEMA, START
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import commit_identity
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.scan import narrowed, scan_state
from dagster_lake.table.scan.shared_scan import SharedScan

PinnedBy = Literal["user", "upstream"] | None

_TELLING = 2**16
"""A commit's identity ends like its version, since an earlier release can move a cursor and leave that."""


@dataclass(frozen=True)
class Source:
    """An input of a refresh, pinned at `state`."""

    name: str
    handle: TableHandle
    state: TableState
    pinned_by: PinnedBy = None
    columns: Sequence[str] | None = None
    where: str | None = None
    mode: ChangeMode = "net"
    start_version: int | None = None
    scope: Scope | None = None
    """The partitions to read."""
    matches_target: bool = False
    """Whether the keys of `scope` are the target's, each of which needs only its own."""
    meter: ReadMeter = field(default_factory=ReadMeter)
    can_move: bool = False
    """Between production and a development lake."""
    shared: SharedScan = field(default_factory=SharedScan)
    _identities: dict[int, int | None] = field(default_factory=dict)

    @cached_property
    def where_condition(self) -> pl.Expr | None:
        """Parsed once, since `now()` would differ each time."""
        return (
            None if self.where is None else condition(self.where, polars_schema(self.state.metadata.schema))
        )

    @cached_property
    def scope_condition(self) -> pl.Expr | None:
        return self.scope.condition(self.state.metadata.schema) if self.scope else None

    @property
    def condition(self) -> pl.Expr | None:
        parts = [each for each in (self.where_condition, self.scope_condition) if each is not None]
        return reduce(and_, parts) if parts else None

    def scan(self, *, is_named: bool = False) -> pl.LazyFrame:
        return narrowed(
            scan_state(
                self.handle.name, self.state, self.meter, self.shared, self.name if is_named else None
            ),
            self.state.metadata.schema,
            self.columns,
            self.condition,
        )

    @property
    def origin(self) -> str:
        """Of one that can move."""
        return "production" if self.handle.store.is_read_only else "the development lake"

    @property
    def cursor_prefix(self) -> str:
        return f"{CURSOR}{quote(self.name, safe='')}/"

    @property
    def cursor_name(self) -> str:
        return f"{self.cursor_prefix}{self.state.table_id}"

    @property
    def commit_name(self) -> str:
        return f"{COMMIT}{quote(self.name, safe='')}"

    def identity_of(self, state: TableState) -> int | None:
        if state.version not in self._identities:
            found = commit_identity(self.handle, state)
            self._identities[state.version] = found and found - found % _TELLING + state.version % _TELLING
        return self._identities[state.version]

    def is_commit(self, state: TableState, identity: int | None) -> bool:
        """Whether its version still names the commit that was consumed. Old cursors have no identity."""
        if identity is None or (identity - state.version) % _TELLING:
            return True
        return self.identity_of(state) in (None, identity)

    @property
    def schema_name(self) -> str:
        return f"{SCHEMA}{quote(self.name, safe='')}"

    @property
    def start_name(self) -> str:
        return f"{START}{quote(self.name, safe='')}"

    @property
    def skipped_name(self) -> str:
        return f"skipped/{quote(self.name, safe='')}"

    @property
    def keys_name(self) -> str:
        return f"{KEYS}{quote(self.name, safe='')}"


def is_behind(source: Source, consumed: TableState) -> bool:
    if consumed.order <= source.state.order:
        return False
    later = takewhile(
        lambda each: each.order >= consumed.order, source.handle.format.commits(source.handle.head())
    )
    if all(each.version != consumed.version for each in later):
        return False  # It was rolled back, which is a gap.
    if source.pinned_by == "user":
        raise InputError(
            f"input {source.name!r} is pinned at version {source.state.version}, but version "
            f"{consumed.version} is consumed already. Pin that or a later one. To go back, run a full "
            "refresh with the tag lake/full_refresh=true."
        )
    return True
