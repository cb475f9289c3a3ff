"""A view's state: weighted rows in sorted runs, which are merged as they pile up.

The rows are the sum of all runs, so a refresh adds only what changed. There is at most one run on each level,
and each level holds eight times as many rows as the one below.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, count
from typing import Any, Self

import polars as pl

from dagster_lake.model.errors import GapError
from dagster_lake.table.metadata.partition_scope import Scope, for_each, keys_of, record_name, split_name
from dagster_lake.table.scan.spool import Spool
from dagster_lake.table.state.kinds import GROUPS
from dagster_lake.table.state.run_file import BLOCK_ROWS, RunFile, encoded_run
from dagster_lake.table.state.state import State

_LOWEST_ROWS, _GROWTH = 512, 8


class Runs:
    def __init__(self, keys: Sequence[str], levels: Mapping[int, RunFile]) -> None:
        self._keys, self._runs = keys, levels
        self._added: Spool | None = None
        self._first: dict[int, bytes | None] = {}

    @classmethod
    def of(cls, keys: Sequence[str], rows: Spool) -> Self:
        """New rows, which are only to be saved."""
        runs = cls(keys, {})
        runs._first = {next(at for at in count() if rows.height <= _capacity(at)): _encoded(rows, keys)}
        return runs

    def add(self, change: pl.DataFrame) -> None:
        self._added = self._added or Spool(change.schema)
        self._added.add(change)

    @property
    def stored_rows(self) -> int:
        return sum(run.rows for run in self._runs.values())

    def parts(self, wanted: pl.DataFrame, since: tuple[str, Any] | None = None) -> Iterator[pl.DataFrame]:
        """Frames that hold at least the rows with those values, and with no less than `since` in a column."""
        yield from self._added or ()
        for run in self._runs.values():
            index = run.holding(wanted)
            if since and index.schema[f"max {since[0]}"] != pl.Null:
                index = index.filter(index[f"max {since[0]}"].to_physical() >= since[1])
            yield from run.read(index)

    def step_back(self, wanted: pl.DataFrame, name: str, value: Any) -> Any:
        """A physical value of that column, some blocks before `value`. None if there are not that many."""
        indexes = (run.holding(wanted) for run in self._runs.values())
        blocks = pl.concat(index.select("rows", low=index[f"min {name}"].to_physical()) for index in indexes)
        if blocks.schema["low"] == pl.Null:
            return None
        earlier = blocks.filter(pl.col("low") < value).sort("low", descending=True)
        return earlier.filter(pl.col("rows").cum_sum() >= 2 * BLOCK_ROWS * max(wanted.height, 1))[
            "low"
        ].first()

    def save(self, state: State, name: str, scope: Scope | None) -> None:
        for level, content in self._new_levels.items():
            records = for_each({f"{GROUPS.record}/{name}/{level}": None}, scope)
            if content is None:
                state.drop(records)
            else:
                state.put_bytes(content, *records)

    @cached_property
    def _new_levels(self) -> dict[int, bytes | None]:
        if not (rows := self._added):
            return self._first
        levels: dict[int, bytes | None] = {}
        for level in count():
            if rows.height <= _capacity(level) and (run := self._runs.get(level)):
                rows, levels[level] = (
                    Spool(rows.schema, chain(rows, run.read(run.index))).consolidated(),
                    None,
                )
            if rows.height <= _capacity(level):
                break
        return levels | {level: _encoded(rows if levels else rows.consolidated(), self._keys)}


def _capacity(level: int) -> int:
    return _LOWEST_ROWS * _GROWTH**level


def _encoded(rows: Spool, keys: Sequence[str]) -> bytes:
    return encoded_run(rows.pieces() if rows else [rows.whole()], keys)


def levels_by_name(state: State, scope: Scope | None) -> dict[str, dict[int, RunFile]]:
    """Partitions that were computed together share their files."""
    return {
        name: {level: RunFile(state.store, number) for level, number in files.items()}
        for (name, key), files in _all_levels(state).items()
        if key == keys_of(scope)[0]
    }


def merge_all_runs(state: State) -> None:
    """Until runs are merged, one still holds the rows that another takes away."""
    sharers = defaultdict(list)
    for owner, files in _all_levels(state).items():
        if len(files) > 1:
            sharers[tuple(sorted(files.items()))].append(owner)
    for levels, owners in sharers.items():
        records = [
            [record_name(f"{GROUPS.record}/{name}/{level}", key) for name, key in owners]
            for level, _ in levels
        ]
        runs = [RunFile(state.store, number) for _, number in levels]
        state.drop(record for of_level in records for record in of_level)
        with suppress(GapError):  # Without it, the view is rebuilt or reads its input instead.
            first = next(blocks := (block for run in runs for block in run.read(run.index)))
            rows = Spool(first.schema, chain([first], blocks)).consolidated()
            state.put_bytes(_encoded(rows, runs[0].keys), *records[-1])


def _all_levels(state: State) -> dict[tuple[str, str | None], dict[int, int]]:
    found: dict[tuple[str, str | None], dict[int, int]] = defaultdict(dict)
    for record in state.records(GROUPS):
        plain, key = split_name(record)
        name, _, level = plain.removeprefix(GROUPS.record).removeprefix("/").partition("/")
        if level:  # The first release had one file for each step, and no levels.
            found[name, key][int(level)] = state.files[record]
    return found
