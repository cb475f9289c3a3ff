"""What long histories and many files cost, and what an import does."""

import json
import os
import statistics
import subprocess
import sys
import uuid
from dataclasses import replace

import polars as pl

from benchmarks.contest import Contender, contest
from benchmarks.data import SCHEMA, built, parts
from dagster_lake import create_table, open_table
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


CASES = [planning, imports]
