"""Refresh random queries along random histories, and compare each result with the query on plain frames.

`python -m tests.views.histories 5000` tries that many fresh ones. A second number is the first seed.
"""

import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import polars as pl
from polars.testing import assert_frame_equal

from dagster_lake import create_table
from dagster_lake.storage import plain_reader
from dagster_lake.storage.cache.folder import Cache
from dagster_lake.table.api.table import Table
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import DEFAULT_HOLD_AGE
from dagster_lake.table.metadata.spec import TableSpec
from dagster_lake.table.metadata.time_travel import resolve_state
from dagster_lake.table.scan import cached_columns, spool
from dagster_lake.table.state import run_file, runs
from dagster_lake.table.transaction import commit
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.write.expectations import ExpectationValidator
from dagster_lake.views.operators import first_rows
from dagster_lake.views.refresh import ViewPolicy, ViewRefresh, view_input
from tests.parts import FORMATS
from tests.views.grammar import SCHEMA, START, Query, k, n, random_rows, rounded, t

QUERIES_A_HISTORY = 20
_TINY = [
    *((module, "BLOCK_ROWS", 2) for module in (run_file, runs)),
    (runs, "_LOWEST_ROWS", 2),
    (first_rows, "_FEWEST_SPARE", 1),
    (first_rows, "_MOST_SPARE", 1),
    (first_rows, "_LARGE", 0),
]
"""So that a few rows fill several blocks and levels, and use up a reserve."""
_IN_PIECES = [(spool, "PIECE_BYTES", 300), (spool, "MEMORY_BYTES", 2000), (first_rows, "_BATCH_ROWS", 2)]
_CACHED = [(cached_columns, "TINY_ROWS", 0), (plain_reader, "_SPARSE", 1)]


def refresh(target, tables, query, pins=(None, None)):
    """As a step would, without Dagster's overhead."""
    sources = [
        Source(f"t{at}", each._handle, resolve_state(each._handle, pins[at], None))
        for at, each in enumerate(tables)
    ]
    policy = ViewPolicy(DEFAULT_HOLD_AGE, False, True, "overwrite")
    result = query(*map(view_input, sources))
    view = ViewRefresh(target, sources, result, policy, CommitOptions(TableSpec()), ExpectationValidator())
    assert list(view.origins()) == result.collect_schema().names()
    return view.run()


class History:
    """Two tables, and the versions at which a view refreshes. At the last, each has one row."""

    def __init__(self, folder, format, seed, steps=3):
        chance = random.Random(seed)
        self.folder, self.format = Path(folder), format
        self.tables = [
            create_table(self.folder / name, SCHEMA, format, row_updates=how)
            for name, how in (("a", "merge_on_read"), ("b", "copy_on_write"))
        ]
        for table, size in zip(self.tables, (20, 10), strict=True):
            table.append(random_rows(chance, size))
        self.pins, self.frames = [], []
        self._pin()
        for _ in range(steps - 1):
            for side in chance.choices([0, 1], k=3):
                self._change(chance, side)
            self._pin()
        for table in self.tables:
            table.append(random_rows(chance, 1).with_columns(k=k.fill_null(0), n=7), schema_mode="merge")
            table.delete(n.ne_missing(7))
        self._pin()

    def _pin(self):
        self.pins.append([table.version for table in self.tables])
        self.frames.append([table.scan().collect().rechunk().lazy() for table in self.tables])

    def _change(self, chance, side):
        table, key = self.tables[side], k.eq_missing(chance.choice([0, 1, 2, 3, None]))
        recent = random_rows(chance, 2).with_columns(
            t=pl.lit(START + timedelta(hours=chance.randrange(100, 130)))
        )
        chance.choice(
            [
                lambda: table.append(random_rows(chance, 3), schema_mode="merge"),
                lambda: table.append(recent, schema_mode="merge"),
                lambda: table.append(random_rows(chance, 1).with_columns(extra=1), schema_mode="merge"),
                lambda: table.delete(key),
                lambda: table.delete(t > START + timedelta(4)),
                lambda: table.update({"n": n % 5 + 1, "g": chance.choice(["a", "c"])}, key),
                lambda: table.update({"k": chance.choice([1, None])}, n == 2),
                table.compact,
                lambda: table.restore(chance.choice(self.pins)[side]),
            ]
        )()

    def check(self, query, seed, compare=None):
        """Gives how many results were compared, and how many a tie left open."""
        chance, seen = random.Random(seed), Counter()
        target = TableHandle.at(self.folder / f"view{seed}", None, self.format)
        with ExitStack() as stack:
            for setting in _TINY if chance.random() < 0.7 else ():
                stack.enter_context(patch.object(*setting))
            cache = Cache(str(self.folder / "cache"), 2**30)
            cached = [*_CACHED, *((each._handle.store, "cache", cache) for each in self.tables)]
            for setting in {1: _IN_PIECES, 2: cached}.get(seed % 4, ()):
                stack.enter_context(patch.object(*setting))
            for step, (pins, frames) in enumerate(zip(self.pins, self.frames, strict=True)):
                if chance.random() < 0.05:  # A crash between the state and the commit.
                    with (
                        patch.object(commit, "publish", side_effect=KeyboardInterrupt),
                        suppress(KeyboardInterrupt),
                    ):
                        refresh(target, self.tables, query, pins)
                outcome = refresh(target, self.tables, query, pins)
                assert outcome.kind != "full" or outcome.reason == "The view is new.", outcome.reason
                try:
                    seen[(compare or _compared)(query, Table(target).scan(), frames)] += 1
                except AssertionError as error:
                    error.add_note(f"{self.format}, seed {seed}, refresh {step}: {query}")
                    raise
        assert outcome.kind == "incremental"
        return seen


def _compared(query, actual, frames):
    try:
        _assert_same(actual, query(*frames))
    except AssertionError:
        if query.has_ties and _is_open(query, frames):
            return "open"
        raise
    return "compared"


def _in_order(rows):
    rows = rows.collect()
    return rows.sort(rounded(rows).select("k", "g", "n", "t", "x"))


def _assert_same(actual, expected):
    assert_frame_equal(_in_order(actual), _in_order(expected), rel_tol=1e-6, abs_tol=1e-7)


def _is_open(query, frames):
    try:
        for _ in range(60):
            _assert_same(query(*frames, shuffled=True), query(*frames))
    except AssertionError:
        return True
    return False


def main(count, first_seed=None, *, make=Query, compare=None):
    first, seen = random.randrange(10**9) if first_seed is None else first_seed, Counter()
    os.fsync, history = os.fstat, None
    with ExitStack() as folders:
        for seed in range(first, first + count):
            if history is None or seed % QUERIES_A_HISTORY == 0:
                folders.close()
                number = seed // QUERIES_A_HISTORY
                folder = folders.enter_context(tempfile.TemporaryDirectory())
                history = History(folder, FORMATS[number % len(FORMATS)], number)
            query = make(seed, depth=1 + seed % 3)
            try:
                seen += history.check(query, seed, compare)
            except (Exception, pl.exceptions.PanicException):
                seen["failed"] += 1
                print(f"FAILED {seed}: {query}\n{traceback.format_exc(-4)}", flush=True)
    print(f"{count} queries from the seed {first}: {dict(seen)}")
    return bool(seen["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
