"""Processes write, compact, expire and read one table at once. What they saw must fit one serial order."""

import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import fsspec
import polars as pl
import pytest
from deltalake import write_deltalake
from deltalake.exceptions import CommitFailedError

from dagster_lake import create_table, open_table
from tests import services
from tests.checks import assert_others_agree, tuples
from tests.parts import FORMATS
from tests.safety.effort import IS_STRESS, PROCESSES, report

WRITERS, READERS, COMMITS = (8, 2, 1000) if IS_STRESS else (3, 1, 18)
KEPT = 100 if IS_STRESS else 12
"""Versions. A plain read places no hold, so it needs this much time."""
SHARED_KEYS = 300


def rows(ids, v):
    return pl.DataFrame({"id": list(ids), "v": v})


def opened(where):
    uri, catalog, settings = where
    fsspec.config.conf.update(settings)
    return open_table(uri, catalog=catalog)


def write(where, worker):
    table, dice, done = opened(where), random.Random(worker), []
    while len(done) * WRITERS < COMMITS:
        stamp, started = 1000 * (len(done) + 1) + worker, time.monotonic()
        kind = dice.choices(["append", "merge", "compact", "expire"], [4, 4, 1, 1])[0]
        ids = {"append": [stamp], "merge": dice.sample(range(SHARED_KEYS), 40)}.get(kind, [])
        if kind == "expire":
            table.expire(timedelta(0), KEPT, force=True)
        elif (
            result := table.compact() if kind == "compact" else getattr(table, kind)(rows(ids, stamp))
        ).committed:
            seconds, order = time.monotonic() - started, table._handle.format.state(result.version).order
            done.append((order, kind, ids, stamp, getattr(result, "rows_updated", 0), seconds))
    return done


def read(where, finished):
    table, seen = opened(where), []
    while not finished.exists():
        snapshot = table.snapshot()
        seen.append((snapshot._state.order, tuples(snapshot.scan())))
        time.sleep(2 if IS_STRESS else 0.1)
    return seen


@pytest.mark.parametrize(
    ("format", "store"),
    [
        *(pytest.param(each, "disk", marks=pytest.mark.part("processes")) for each in FORMATS),
        *(pytest.param(each, "s3", marks=pytest.mark.part("stores")) for each in FORMATS),
        *(
            pytest.param("iceberg", each, marks=pytest.mark.part("catalogs"))
            for each in ("postgresql", "rest", "rest 3")
        ),
    ],
)
def test_racing_writers_end_as_if_they_had_taken_turns(format, store, place, tmp_path):
    with ExitStack() as stack:
        uri, catalog = f"{place('s3' if store == 's3' else 'disk')}/table", None
        if store == "postgresql":
            url = stack.enter_context(services.postgresql())
            uri, catalog = "races.table", {"type": "sql", "uri": url, "warehouse": f"file://{tmp_path}"}
        if store.startswith("rest"):
            uri, catalog = (
                "races.table",
                {"type": "rest", "uri": stack.enter_context(services.iceberg_rest(f"file://{tmp_path}"))},
            )
        properties = {"format-version": "3"} if store == "rest 3" else None
        table = create_table(
            uri, rows([0], 0).schema, format, "id", table_properties=properties, catalog=catalog
        )
        table.append(rows(range(200), 0))
        first, where, started = (
            table._handle.head().order,
            (uri, catalog, dict(fsspec.config.conf)),
            time.monotonic(),
        )
        with ProcessPoolExecutor(WRITERS + READERS, PROCESSES) as pool:
            readers = [pool.submit(read, where, tmp_path / "finished") for _ in range(READERS)]
            try:
                writes = sorted(
                    each for done in pool.map(write, [where] * WRITERS, range(WRITERS)) for each in done
                )
            finally:
                (tmp_path / "finished").touch()
        reads = [each for reader in readers for each in reader.result()]

        model = dict.fromkeys(range(200), 0)
        states = {first: sorted(model.items(), key=repr)}
        for order, _, ids, stamp, updated, _ in writes:
            assert order not in states
            assert updated == len(model.keys() & ids)
            model |= dict.fromkeys(ids, stamp)
            states[order] = sorted(model.items(), key=repr)
        assert len(writes) >= COMMITS
        assert tuples(table.scan()) == states[writes[-1][0]]
        assert reads
        assert [order for order, seen in reads if seen != states[order]] == []
        if catalog is None:
            assert_others_agree(table)
    waits = pl.Series(each[-1] for each in writes)
    times = {"s median": round(waits.median(), 2), "s longest": round(waits.max(), 1)}
    kinds = Counter(each[1] for each in writes)
    report(
        f"races {format} {store}",
        commits=len(writes),
        **kinds,
        reads=len(reads),
        **times,
        s=round(time.monotonic() - started),
    )


def append_with_deltalake(uri, count):
    done = []
    for id in range(10_000, 10_000 + count):
        try:
            write_deltalake(uri, rows([id], -1), mode="append")
            done.append(id)
        except CommitFailedError:
            pass  # It gives up after some conflicts, and says so.
    return done


@pytest.mark.part("processes")
def test_deltalake_racing_with_us_loses_nothing(tmp_path):
    count = 300 if IS_STRESS else 15
    table = create_table(tmp_path, rows([0], 0).schema, primary_key="id", row_updates="copy_on_write")
    table.append(rows([0], 0))
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        pool.submit(append_with_deltalake, str(tmp_path), 0).result()
        theirs, ours = pool.submit(append_with_deltalake, str(tmp_path), count), 0
        while not theirs.done():
            table.update({"v": pl.col("v") + 1}, "id = 0")
            if (ours := ours + 1) % 5 == 0:
                table.compact()
    assert tuples(table.scan()) == sorted([(0, ours), *((id, -1) for id in theirs.result())], key=repr)
    assert ours
    assert theirs.result()
    assert_others_agree(table)
    report("races with deltalake", theirs=len(theirs.result()), ours=ours)
