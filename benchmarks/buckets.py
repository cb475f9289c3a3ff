"""Requests to S3, counted at a server that answers after a delay, and a scan from there."""

import json
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context

import dagster as dg
import polars as pl

from benchmarks.bulk import totals
from benchmarks.contest import Contender, contest
from benchmarks.data import SCHEMA, parts, rows_for
from benchmarks.pipelines import medallion
from benchmarks.soak import QUIET
from dagster_lake import LakeIOManager, LakeResource, create_table, open_table
from dagster_lake.storage.cache.memory import MEMORY
from tests import services
from tests.safety.proxy import in_series, proxy

DELAY = 0.03
_STORED, _CHANGED = 1_000, 100


def batch(number):
    """The first fills the tables, and each later one updates some rows. None has no rows."""
    rows = rows_for(pl.int_range(_STORED, eager=True).to_numpy(), seed=number or 0)
    return rows if number == 0 else rows.sample(_CHANGED if number else 0, seed=number)


def ticking(root, format, options):
    """Runs the first tick, and gives a call for the others."""
    instance = dg.DagsterInstance.ephemeral()  # It has the last preview, which an idle run repeats.

    def tick(number, options=options, step=None):
        resources = {
            "io_manager": LakeIOManager(lake=LakeResource(root=root, format=format, storage_options=options))
        }
        dg.materialize(medallion(batch(number)), QUIET, instance, resources, selection=step)

    tick(0)
    return tick


def job_of_processes():
    number, settings = json.loads(os.environ["BENCH_TICK"])
    resources = {"io_manager": LakeIOManager(lake=LakeResource(**settings))}
    defs = dg.Definitions(medallion(batch(number)), resources=resources, jobs=[dg.define_asset_job("tick")])
    return defs.resolve_job_def("tick")


def requests(_):
    """Means of ten ticks, which span a checkpoint, and then one tick with nothing new."""
    with (
        services.bucket("s3") as direct,
        proxy(direct, delay=DELAY) as (options, seen),
        tempfile.TemporaryDirectory() as home,
        dg.DagsterInstance.local_temp(home, {"telemetry": {"enabled": False}}) as instance,
    ):
        for format in ("delta", "iceberg", "hudi"):
            settings = {"root": f"s3://tables/{format}", "format": format, "storage_options": options}
            tick, numbers = ticking(*settings.values()), count(1)

            def each_run(number, tick=tick):
                MEMORY.clear()
                tick(number)

            def each_step(number, settings=settings):
                os.environ["BENCH_TICK"] = json.dumps([number, settings])
                assert dg.execute_job(dg.reconstructable(job_of_processes), instance, QUIET).success

            for label, run in (
                ("one process", tick),
                ("one for each run", each_run),
                ("one for each step", each_step),
            ):
                counts = []
                for number in [*(next(numbers) for _ in range(10)), None]:
                    seen.clear()
                    run(number)
                    counts.append((len(seen), in_series(seen)))
                total, series = map(statistics.mean, zip(*counts[:-1], strict=True))
                print(
                    f"{format:8} {label:18} {total:4.0f} requests, {series:3.0f} in series; idle {len(seen)}",
                    flush=True,
                )


def in_their_words(options):
    """As deltalake and Polars take them."""
    names = {
        "aws_access_key_id": "key",
        "aws_secret_access_key": "secret",
        "aws_endpoint_url": "endpoint_url",
    }
    return {name: options[ours] for name, ours in names.items()} | {
        "aws_allow_http": "true",
        "aws_region": "us-east-1",
    }


def delta_pair(root, options, commits):
    """Our table and deltalake's, with the same rows, and a checkpoint at every tenth commit."""
    from deltalake import DeltaTable, write_deltalake

    ours, theirs = (
        create_table(f"{root}/ours", SCHEMA, primary_key="id", storage_options=options),
        f"{root}/theirs",
    )
    settings = {"storage_options": in_their_words(options)}
    DeltaTable.create(
        theirs,
        pl.DataFrame(schema=SCHEMA).to_arrow().schema,
        configuration={"delta.checkpointInterval": "10"},
        **settings,
    )
    for rows in parts(commits * _STORED, _STORED):
        ours.append(rows)
        write_deltalake(theirs, rows.to_arrow(), mode="append", **settings)
    return ours.uri, theirs


def _new_rows():
    return batch(0).with_columns(pl.col("id") + 10**6)


def our_append(uri, options):
    open_table(uri, options).append(_new_rows())


def their_append(uri, options):
    from deltalake import write_deltalake

    write_deltalake(uri, _new_rows().to_arrow(), mode="append", storage_options=in_their_words(options))


def our_merge(uri, options):
    open_table(uri, options).merge(batch(1))


def their_merge(uri, options):
    from deltalake import DeltaTable

    merge = DeltaTable(uri, storage_options=in_their_words(options)).merge(
        batch(1).to_arrow(), "t.id = s.id", "s", "t"
    )
    merge.when_matched_update_all().when_not_matched_insert_all().execute()


def our_read(uri, options):
    open_table(uri, options).scan().collect()


def their_read(uri, options):
    from deltalake import DeltaTable

    DeltaTable(uri, storage_options=in_their_words(options)).scan().read_all()


DELTA_OPERATIONS = {
    "append": (our_append, their_append),
    "merge": (our_merge, their_merge),
    "scan": (our_read, their_read),
}


def delta_requests(_):
    with (
        services.bucket("s3") as direct,
        proxy(direct, delay=DELAY) as (options, seen),
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        uris = delta_pair("s3://tables", direct, 14)
        for name, operations in DELTA_OPERATIONS.items():
            for label, operation, uri in zip(("ours", "deltalake"), operations, uris, strict=True):
                seen.clear()
                pool.submit(operation, uri, options).result()
                print(
                    f"Requests, Delta {name:8} {label:10} {len(seen):3}, {in_series(seen):3} in series",
                    flush=True,
                )


def our_scan(clock, uri, options, names):
    with clock:
        return _summary(open_table(uri, options).scan(), names)


def polars_scan(clock, uri, options, names):
    with clock:
        return _summary(
            pl.scan_parquet(f"{uri}/part-*.parquet", storage_options=in_their_words(options)), names
        )


def _summary(rows, names):
    return totals(rows) if names == "some" else rows.collect().shape


def bucket_scans(_):
    with services.bucket("s3") as direct, proxy(direct, delay=DELAY) as (delayed, _):
        table = create_table("s3://tables/scan", SCHEMA, storage_options=direct)
        for rows in parts(10_000_000):
            table.append(rows)
        for label, options in (("no delay", direct), ("30 ms", delayed)):
            for names in ("some", "all"):
                arguments = [table.uri, options, names]
                contenders = {
                    "Polars": Contender(polars_scan, arguments),
                    "ours": Contender(our_scan, arguments),
                }
                contest(
                    f"Scan from S3, {names} columns, {label}", contenders, rounds=5, warm_up=list(contenders)
                )


CASES = [requests, delta_requests, bucket_scans]
