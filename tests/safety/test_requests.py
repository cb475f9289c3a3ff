"""What work in a bucket costs, counted at a server that answers after a delay."""

import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from statistics import mean

import dagster as dg
import polars as pl
import pytest

from benchmarks.buckets import DELAY, DELTA_OPERATIONS, delta_pair, ticking
from dagster_lake import (
    Changes,
    StorageError,
    build_maintenance_defs,
    build_mirror_asset,
    create_table,
    lake_asset,
    open_table,
)
from dagster_lake.storage.cache.memory import MEMORY
from dagster_lake.storage.store import Store
from tests.checks import tuples
from tests.orchestration.harness import QUIET, Pipeline
from tests.safety.effort import PROCESSES
from tests.safety.proxy import in_series, proxy

pytestmark = pytest.mark.part("stores")

MOST = {"delta": (55, 30, 20), "iceberg": (75, 45, 20), "hudi": (100, 60, 25)}
"""For a tick: its requests, those in series, and the requests of one with nothing new."""
NOW = {"older_than": timedelta(0), "force": True}

behind_a_long_delay = pytest.mark.parametrize("delay", [0.2])
"""A slow machine takes longer than the usual delay to send dozens of requests, which then look serial."""


@pytest.fixture
def delay():
    return DELAY


@pytest.fixture
def server(place, buckets, delay):
    """Tables are written directly. Gives their root, and the options and requests of a slow proxy."""
    with proxy(buckets("s3"), delay=delay) as (options, requests):
        yield str(place("s3")), options, requests


def rows(ids, v=0):
    return pl.DataFrame({"id": list(ids), "v": v})


def afresh(requests):
    """As in a new process."""
    MEMORY.clear()
    requests.clear()


def fetched_twice(requests):
    files = (each for each in requests if each.method == "GET" and "?" not in each.path)
    counts = Counter(
        (each.path, each.range) for each in files if not each.path.endswith((".properties", "/lock"))
    )
    return [file for file, count in counts.items() if count > 1]


@pytest.mark.smoke
def test_a_tick_costs_few_requests(server, format):
    root, options, requests = server
    tick, counts = ticking(root, format, options), []
    for number in range(1, 11):  # They span a checkpoint.
        requests.clear()
        tick(number)
        counts.append((len(requests), in_series(requests)))
    requests.clear()
    tick(None)
    found = *map(mean, zip(*counts, strict=True)), len(requests)
    assert all(count <= most for count, most in zip(found, MOST[format], strict=True)), found


def test_a_step_in_a_new_process_fetches_nothing_twice(server, format, buckets):
    root, options, requests = server
    tick = ticking(root, format, buckets("s3"))
    for number in range(1, 12):
        tick(number)
    for step in ("bronze", "silver", "gold"):
        afresh(requests)
        tick(12, options, step)
        assert any(each.method == "PUT" for each in requests)
        assert fetched_twice(requests) == [], step
        if format == "delta":
            listings = Counter(each.path for each in requests if "_delta_log/&" in each.path)
            assert list(listings.values()) == [1] * (1 + (step != "bronze"))


@pytest.mark.parametrize("commits", [3, 14])
def test_delta_takes_no_more_requests_than_deltalake(server, buckets, commits):
    root, options, requests = server
    uris = delta_pair(root, buckets("s3"), commits)
    # It holds the interpreter while it waits for our proxy.
    with ProcessPoolExecutor(1, PROCESSES, max_tasks_per_child=1) as pool:
        for name, operations in DELTA_OPERATIONS.items():
            counts = []
            for operation, uri in zip(operations, uris, strict=True):
                requests.clear()
                pool.submit(operation, uri, options).result()
                counts.append((len(requests), in_series(requests)))
            assert all(ours <= theirs for ours, theirs in zip(*counts, strict=True)), (name, counts)


@behind_a_long_delay
def test_masks_are_fetched_side_by_side(server, format):
    root, options, requests = server
    stored = rows(range(4000)).with_columns(part=pl.col("id") // 200)
    table = create_table(root, stored.schema, format, "id", "part")
    since = table.append(stored).version
    table.delete("id % 200 = 0")
    for read, count in ((lambda table: table.scan(), 3980), (lambda table: table.changes(since).deletes, 20)):
        afresh(requests)
        assert read(open_table(root, options)).collect().height == count
        assert in_series(requests) <= 16
        assert fetched_twice(requests) == []


@behind_a_long_delay
def test_long_changes_read_each_commit_once_and_an_expiry_deletes_in_batches(server, format):
    root, options, requests = server
    table = create_table(root, rows([0]).schema, format)
    since = table.append(rows([0])).version
    for id in range(1, 41):
        table.append(rows([id]))
    afresh(requests)
    assert open_table(root, options).changes(since).upserts.collect().height == 40
    assert fetched_twice(requests) == []
    assert in_series(requests) <= 30
    table.compact()
    afresh(requests)
    assert len(open_table(root, options).expire(**NOW).files_deleted) == 41
    # Hudi's readers need its completed instants to go in order.
    singles = [
        each for each in requests if each.method in ("DELETE", "HEAD") and not each.path.endswith("commit")
    ]
    assert len(singles) <= 12
    assert tuples(open_table(root).scan(), "id") == sorted(((id,) for id in range(41)), key=repr)


def test_a_file_that_a_batch_could_not_delete_is_an_error(buckets):
    def tamper(method, path, forward):
        failure = b"<DeleteResult><Error><Key>b</Key><Code>AccessDenied</Code></Error></DeleteResult>"
        return (200, {}, failure) if method == "POST" else forward()

    with proxy(buckets("s3"), tamper) as (options, _), pytest.raises(StorageError, match="b: AccessDenied"):
        Store(f"s3://tables/{uuid.uuid4().hex}", options).delete(["a", "b"])


def test_a_listing_tells_which_of_many_files_exist(server):
    root, options, requests = server
    names = [f"f/{number:03}" for number in range(300)]
    Store(root).put_new(dict.fromkeys(set(names) - {"f/001", "f/298"}, b"1"))
    store = Store(root, options)
    assert store.existing(["f/000", "f/001", "f/002", "f/298", "f/299", "g"]) == ["f/000", "f/002", "f/299"]
    requests.clear()
    assert len(store.existing(names)) == 298
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("format", "target"), [("delta", "iceberg"), ("iceberg", "delta"), ("hudi", "delta")]
)
def test_watching_a_healthy_table_costs_the_same_at_any_age(server, format, target, instance):
    root, options, requests = server
    pipeline, costs = Pipeline(root, format, instance, storage_options=options), []
    table, mirror = pipeline.source("orders", rows([0])), build_mirror_asset("orders", target)
    upkeep = build_maintenance_defs([dg.AssetSpec("orders")], when_needed=True, max_small_files=1000)
    defs = dg.Definitions.merge(
        dg.Definitions([dg.AssetSpec("orders")], resources=pipeline.resources), upkeep
    )

    def sense():
        context = dg.build_sensor_context(instance, definitions=defs, resources={"lake": pipeline.lake})
        assert not defs.resolve_sensor_def("lake_maintenance_sensor").evaluate_tick(context).run_requests

    def check():
        checks = [key for each in upkeep.asset_checks for key in each.check_keys]
        job = defs.resolve_job_def("lake_maintenance").get_subset(
            asset_selection=set(), asset_check_selection=set(checks)
        )
        assert len(job.execute_in_process(QUIET, instance).get_asset_check_evaluations()) == 4

    def rest():
        assert pipeline.run(mirror)[f"orders_{target}"]["refresh"] == "unchanged"

    for commits in (10, 40):
        for id in range(commits):
            table.set_properties({"id": f"{commits} {id}"})
        pipeline.run(mirror)
        costs.append([])
        for watch in (sense, check, rest):
            afresh(requests)
            watch()
            costs[-1].append(len(requests))
            assert {each.method for each in requests} <= {"GET", "HEAD"} or watch is rest
    assert all(old <= min(young + 2, 30) for young, old in zip(*costs, strict=True)), costs


def test_the_holds_of_a_backfill_grow_with_its_partitions(server, format, instance):
    root, options, requests = server
    pipeline, keys = (
        Pipeline(root, format, instance, storage_options=options),
        [f"k{at:02}" for at in range(40)],
    )
    source = pipeline.source("source", pl.DataFrame({"key": keys}))

    @lake_asset(
        mode="append",
        partitions_def=dg.StaticPartitionsDefinition(keys),
        partition_expr="key",
        backfill_policy=dg.BackfillPolicy.single_run(),
        ins={"source": dg.AssetIn(metadata={"partition_expr": "key"})},
    )
    def copy(source: Changes):
        return source.upserts

    for partition, count in (((keys[0], keys[-1]), 40), ((keys[0], keys[-1]), 40), (keys[7], 1)):
        source.append(pl.DataFrame({"key": keys}))
        requests.clear()
        pipeline.run(copy, partition=partition)
        own = [each for each in requests if "/source/_lake/" in each.path or each.method == "POST"]
        assert len(own) <= 2 * count + 6
        assert sum(each.received for each in own) <= 2000 + 800 * count
        assert in_series(own) <= 12
    assert Counter(hold.version == source.version for hold in source.holds()) == {True: 1, False: 39}


@pytest.mark.parametrize("anew", ["delta", "iceberg", "hudi"])
def test_a_table_made_anew_is_not_taken_for_the_one_that_is_remembered(server, place, format, anew):
    root, options, _ = server
    for own, first in ((format, 0), (anew, 100)):
        # Through another endpoint, as by another process.
        table = create_table(root, rows([0]).schema, own)
        for id in range(first, first + 3):
            table.append(rows([id]))
        open_table(root, options).append(rows([first + 3]))
        assert tuples(open_table(root, options).scan(), "id") == [(first + at,) for at in range(4)]
        place("s3").fs.rm(root, recursive=True)
