"""What long histories and many files cost, and what an import does."""

import json
import os
import statistics
import subprocess
import sys
import uuid
from dataclasses import replace
from datetime import timedelta

import dagster as dg
import polars as pl

from benchmarks.contest import Contender, contest
from benchmarks.data import SCHEMA, built, parts
from benchmarks.pipelines import medallion
from benchmarks.soak import QUIET
from dagster_lake import LakeIOManager, LakeResource, create_table, open_table
from dagster_lake.model.commit import FileChanges, Operation
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.model.statistics import statistic
from dagster_lake.table.transaction.attempt import Write
from dagster_lake.table.transaction.commit import commit

COMMITS, FILES, WANTED = 10_000, 100_000, 5_000_050


class Described(Write):
    """Metadata for files that are never opened."""

    def __init__(self, numbers):
        self._numbers = numbers

    def file_changes(self, attempt):
        [file] = attempt.stage([next(parts(100, 100))])
        ends = [pl.col(statistic(end, ("id",))) for end in ("min", "max")]
        statistics = pl.concat([file.statistics] * len(self._numbers))
        statistics = statistics.with_columns(end + pl.Series(self._numbers) * 100 for end in ends)
        files = [
            replace(file, path=f"data/{uuid.uuid4()}.parquet", statistics=row)
            for row in statistics.iter_slices(1)
        ]
        return FileChanges(Operation.APPEND, added=files)


def long_history(format, uri):
    """A hundred commits bring the files. The others are written by hand, since they change nothing."""
    table = create_table(uri, SCHEMA, format, table_properties={"delta.checkpointInterval": str(COMMITS)})
    for start in range(0, FILES, 1_000):
        commit(table._handle, Described(range(start, start + 1_000)))
    if format == "delta":
        for version in range(table.version + 1, COMMITS):
            (uri / f"_delta_log/{version:020}.json").write_text('{"commitInfo":{"operation":"WRITE"}}')
        table.set_properties({"a": "checkpoint"})
        return
    metadata = table._handle.head().native
    first = metadata.json["snapshots"][0]
    older = [{**first, "snapshot-id": number, "sequence-number": 0} for number in range(1, COMMITS - 99)]
    (uri / metadata.path).write_text(
        json.dumps(metadata.json | {"snapshots": older + metadata.json["snapshots"]})
    )


def our_plan(clock, uri):
    with clock:
        return len(matching_slices(open_table(uri)._handle.head(), pl.col("id") == WANTED))


def deltalake_plan(clock, uri):
    from deltalake import DeltaTable

    with clock:
        return len(DeltaTable(uri).file_uris(file_pruning_predicate=f"id = {WANTED}"))


def pyiceberg_plan(clock, uri):
    from pyiceberg.table import StaticTable

    with clock:
        return len(list(StaticTable.from_metadata(uri).scan(f"id = {WANTED}").plan_files()))


def planning(folder):
    for format, peer, plan in (
        ("delta", "deltalake", deltalake_plan),
        ("iceberg", "PyIceberg", pyiceberg_plan),
    ):
        uri = built(folder, f"long-{format}", lambda uri, format=format: long_history(format, uri))
        contenders = {"ours": Contender(our_plan, [uri]), peer: Contender(plan, [uri])}
        contest(f"Open and prune, {format}", contenders, warm_up=list(contenders) * (format == "delta"))


def requests(_):
    """Ticks on a short history and on one whose listing has two pages. Ten span a checkpoint interval."""
    from tests import services
    from tests.safety.proxy import proxy

    rows = next(parts(1_000, 1_000))
    with services.bucket("s3") as direct, proxy(direct) as (options, seen):
        for format, commits in (("delta", 1_100), ("iceberg", 1_100), ("hudi", 350)):
            lake = LakeResource(root=f"s3://tables/{format}", format=format, storage_options=options)

            instance = dg.DagsterInstance.ephemeral()  # It has the last preview, which an idle run repeats.

            def tick(rows, lake=lake, instance=instance):
                seen.clear()
                dg.materialize(medallion(rows), QUIET, instance, {"io_manager": LakeIOManager(lake=lake)})
                return len(seen), sum(
                    method == "GET" and path.endswith(".parquet") and "checkpoint" not in path
                    for method, path, _ in seen
                )

            def count(label, format=format):
                busy = statistics.mean(tick(rows)[0] for _ in range(10))
                idle, data_files = tick(rows.clear())
                print(
                    f"Requests, {format:8} {label:20} {busy:4.0f}; idle {idle}, {data_files} for data",
                    flush=True,
                )

            for _ in range(10):
                tick(rows)
            count("after 10 ticks")
            table = open_table(f"{lake.root}/silver", direct)
            for number in range(commits):
                table.set_properties({"number": str(number)})
            tick(rows)
            count(f"{commits:,} commits later")
            table.expire(timedelta(0), force=True)
            count("after an expiry")


def imports(folder):
    """With compiled modules at hand, as after an installation."""
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
    }
    for statement in ("import dagster_lake", "from dagster_lake import LakeIOManager, lake_asset"):
        code = f"import dagster, polars, time; t = time.time(); {statement}; print(time.time() - t)"
        seconds = statistics.median(
            float(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(5)
        )
        print(f"{statement}: {seconds:.3f} s beyond Dagster and Polars")


CASES = [planning, requests, imports]
