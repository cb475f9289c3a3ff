"""All of TPC-H as SQL views, against DuckDB and Polars, which compute it again from the same files."""

import os
import shutil
import statistics
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import dagster as dg
import polars as pl

from benchmarks.contest import worker
from benchmarks.soak import QUIET
from benchmarks.tpch_lake import KEYS, dimensions, newest, scattered, tpch_lake
from dagster_lake import LakeIOManager, LakeResource, build_sql_view, open_table
from tests.checks import duckdb_with
from tests.sql.duck import assert_same, rows_of

SCALE = float(os.environ.get("BENCH_SCALE", 10))
_EARLIER_TICKS, _TIMED_TICKS = 2, 3
_SHARES = (0.0001, 0.001, 0.01, 0.1, 0.5)
_NEW_ORDERS = int(1_500 * SCALE)


@cache
def queries():
    return dict(duckdb_with("tpch").execute("FROM tpch_queries()").fetchall())


def refresh(clock, root, number, settings, tags):
    view = build_sql_view(f"q{number}", queries()[number])
    resources = {"io_manager": LakeIOManager(lake=LakeResource(root=root, **settings))}
    with clock:
        run = dg.materialize(
            [view, *map(dg.AssetSpec, KEYS)], QUIET, instance := _instance(), resources, tags=tags
        )
    times = {
        each.dagster_event_type: each.timestamp for each in instance.all_logs(run.run_id) if each.step_key
    }
    clock.seconds = times[dg.DagsterEventType.STEP_SUCCESS] - times[dg.DagsterEventType.STEP_START]
    [event] = run.get_asset_materialization_events()
    return event.materialization.metadata["lake/refresh"].value


@cache
def _instance():
    return dg.DagsterInstance.ephemeral()


def in_duckdb(clock, root, number, saved):
    connection, text = duckdb_with("delta"), queries()[number]
    with clock:
        for name in KEYS:
            if name in text:
                connection.execute(f"CREATE VIEW {name} AS FROM delta_scan('{root}/{name}')")
        rows = rows_of(connection, text)
    rows.write_ipc(saved)


def in_polars(clock, root, number):
    text = queries()[number]
    with clock:
        tables = {name: pl.scan_delta(f"{root}/{name}") for name in KEYS if name in text}
        return pl.SQLContext(tables).execute(text).collect(engine="streaming").height


class _Lake:
    def __init__(self, folder, scale, workers):
        self.root, self._saved, self._ticks = tpch_lake(folder, scale), folder / "expected.arrow", 0
        self._ours, self._duckdb, self._polars = workers

    def change(self, how, amount):
        self._ticks += 1
        how(self.root, amount, self._ticks)

    def refresh(self, number, settings=None, **tags):
        """Its seconds, peak memory and kind."""
        return self._ours(refresh, self.root, number, settings or {}, tags)

    def ticks(self, how, amount, **settings):
        """For each view whose inputs changed, the median seconds."""
        seconds = {}
        for tick in range(_EARLIER_TICKS + _TIMED_TICKS):
            self.change(how, amount)
            for number in queries():
                took, _, kind = self.refresh(number, settings)
                if tick >= _EARLIER_TICKS and kind != "unchanged":
                    seconds.setdefault(number, []).append(took)
                if tick >= _EARLIER_TICKS and kind == "full":
                    print(f"Q{number} chose a full refresh of {self.root.name}", flush=True)
        return {number: statistics.median(each) for number, each in seconds.items()}

    def peers(self, number):
        """Their seconds. DuckDB's result must be the view's."""
        duckdb, _, _ = self._duckdb(in_duckdb, self.root, number, self._saved)
        polars, _, height = self._polars(in_polars, self.root, number)
        assert_same(self.rows(number), expected := pl.read_ipc(self._saved.read_bytes()))
        assert height == expected.height
        return {"DuckDB": duckdb, "Polars": polars}

    def rows(self, number):
        return open_table(self.root / f"q{number}").scan().collect()

    def state_mib(self, number):
        return (
            sum(each.stat().st_size for each in Path(self.root, f"q{number}/_lake/state").glob("*")) / 2**20
        )


def _compare(name, ours, others, notes=lambda number: ""):
    """`others` gives the seconds of those that a query is compared with. The fastest counts."""
    ratios = []
    for number, seconds in ours.items():
        theirs = others(number)
        ratios.append(min(theirs.values()) / seconds)
        listed = " ".join(f"{label} {each:7.3f} s" for label, each in theirs.items())
        print(
            f"{name:22} Q{number:<2} {seconds:7.3f} s  {listed} {ratios[-1]:7.2f} times {notes(number)}",
            flush=True,
        )
    mean = statistics.geometric_mean(ratios)
    print(
        f"{name:22} the others take {mean:.2f} times as long, and at least {min(ratios):.2f} times",
        flush=True,
    )


def _built(folder, scale, stack):
    lake = _Lake(folder, scale, [stack.enter_context(worker()) for _ in range(3)])
    lake.refresh(11)  # Loads the code.
    shutil.rmtree(lake.root / "q11")
    return lake, {number: lake.refresh(number) for number in queries()}


def tpch(folder):
    with ExitStack() as stack:
        lake, builds = _built(folder, SCALE, stack)
        _compare(
            "First build",
            {number: seconds for number, (seconds, _, _) in builds.items()},
            lake.peers,
            lambda number: (
                f"peak {builds[number][1] / 2**20:5.0f} MiB, state {lake.state_mib(number):6.1f} MiB"
            ),
        )
        cache_dir = folder / "tpch-cache"
        stack.callback(shutil.rmtree, cache_dir)
        ways = {"Newest": {}, "Newest, cached": {"cache_dir": cache_dir}}
        large = {}
        for name, settings in ways.items():
            large[name] = lake.ticks(newest, _NEW_ORDERS, **settings)
            _compare(name, large[name], lake.peers)
        _compare("Scattered, cached", lake.ticks(scattered, 0.001, cache_dir=cache_dir), lake.peers)
        _compare("Dimensions, cached", lake.ticks(dimensions, 100, cache_dir=cache_dir), lake.peers)
        lake, _ = _built(folder, SCALE / 10, stack)
        for name, settings in ways.items():
            small = lake.ticks(newest, _NEW_ORDERS, **settings)
            _compare(name, large[name], lambda number, small=small: {"a tenth of the rows": small[number]})


def tpch_shares(folder):
    def in_full(number):
        rows = lake.rows(number)
        seconds, _, _ = lake.refresh(number, **{"lake/full_refresh": "true"})
        assert_same(rows, lake.rows(number))
        return {"our full refresh": seconds}

    with ExitStack() as stack:
        lake, _ = _built(folder, SCALE, stack)
        for share in _SHARES:
            lake.change(scattered, share)
            turns = {number: lake.refresh(number) for number in queries()}
            _compare(
                f"Scattered, {share:.2%}",
                {number: seconds for number, (seconds, _, kind) in turns.items() if kind != "unchanged"},
                in_full,
                lambda number, turns=turns: f"{turns[number][2]:11} peak {turns[number][1] / 2**20:5.0f} MiB",
            )


CASES = [tpch, tpch_shares]
