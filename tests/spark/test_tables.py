"""Each write is made twice, with a Polars frame and with a Spark frame, and must end the same."""

import os
import signal
from dataclasses import asdict
from pathlib import Path

import polars as pl
import pytest

from dagster_lake import ClusterError, InputError, StorageError, create_table
from dagster_lake.table.transaction import row_deletes
from tests.checks import assert_others_agree, assert_rows, tuples
from tests.spark.conftest import ENGINE
from tests.table.samples import EVERY_TYPE
from tests.test_public_api import run_example

pytestmark = pytest.mark.part("spark")


def rows(ids, seq):
    id = pl.col("id")
    return pl.DataFrame({"id": ids}).with_columns(
        part=(id + seq) % 3,
        v=pl.when(id % 7 == seq).then(pl.lit("D")).otherwise(pl.lit("x")),
        seq=seq + id % 2,
    )


def fetched(frame):
    return pl.DataFrame(frame.toArrow())


def counts(result):
    return {name: value for name, value in asdict(result).items() if name.startswith("rows_")}


EVENTS = {"sequence_by": "seq", "delete_when": "v = 'D'"}
WRITES = [
    ("append", rows(range(100, 200), 3), {}),
    ("merge", pl.concat([rows(range(50, 250), 4), rows(range(0, 120), 1)]), EVENTS),
    ("merge", rows(range(0, 250), 2), EVENTS),  # Late, so deleted keys must stay deleted.
    ("overwrite", rows(range(300, 400), 5).filter(part=1), {"where": "part = 1"}),
    ("merge", rows(range(0, 400, 2), 6), {"delete_missing": True, "skip_unchanged": True}),
    ("overwrite", rows(range(9), 6), {}),
]


def test_writes_end_as_they_do_on_polars(make_table, spread, row_updates):
    here, there = (
        make_table(rows(range(100), 2), primary_key="id", partition_by="part", row_updates=row_updates)
        for _ in range(2)
    )
    for method, frame, options in WRITES:
        expected = getattr(here, method)(frame, **options)
        assert counts(getattr(there, method)(spread(frame), **options)) == counts(expected), method
        assert tuples(there.scan()) == tuples(here.scan()), method
        if method == "merge":
            assert_others_agree(there)
    assert len(there.history()) == len(here.history())


def test_a_history_ends_as_it_does_on_polars(folder, format, spread):
    times = {"valid_from": pl.Int64, "valid_to": pl.Int64}
    schema = pl.Schema({**rows([0], 0).schema, **times})
    here, there = (create_table(f"{folder}/{name}", schema, format, ["id", "valid_from"]) for name in "ab")
    for frame in (rows(range(100), 4), rows(range(50, 150), 2)):
        here.merge_history(frame, "id", **EVENTS)
        there.merge_history(spread(frame), "id", **EVENTS)
    assert tuples(there.scan()) == tuples(here.scan()) != []


def test_snapshots_and_changes_are_those_of_polars(make_table, session, row_updates, monkeypatch):
    monkeypatch.setattr("dagster_lake.table.spark.read.BUCKET_ROWS", 150)
    table = make_table(rows(range(200), 2), primary_key="id", row_updates=row_updates)
    first, pinned = table.version, table.snapshot().to_spark(session)
    table.merge(rows(range(150, 250), 4), **EVENTS)
    table.compact()
    table.delete("id < 10")
    assert_rows(fetched(pinned), table.scan(first))
    assert_rows(fetched(table.snapshot().to_spark(session)), table.scan())
    for net, views in ((True, ("frame", "upserts", "deletes")), (False, ("frame",))):
        changes = table.changes(first, net=net)
        for view in views:
            assert_rows(fetched(getattr(changes.to_spark(session), view)), getattr(changes, view))


def test_every_type_goes_through_spark_unchanged(make_table, session, format):
    table = make_table(EVERY_TYPE.rename({} if format == "hudi" else {"string": "a.b"}))
    before = table.scan().collect()
    table.append(table.snapshot().to_spark(session))
    assert_rows(table.scan(), pl.concat([before, before]))


@pytest.mark.parametrize("order", [{}, {"zorder_by": ["id", "seq"]}], ids=["packing", "zorder"])
def test_executors_compact(make_table, session, order, monkeypatch):
    monkeypatch.setattr(row_deletes, "SMALL_FILE_ROWS", 0)
    table = make_table(rows(range(100), 2), primary_key="id", partition_by="part")
    table.merge(rows(range(80, 200), 2).with_columns(v=pl.lit("y")))
    version, before = table.version, tuples(table.scan())
    assert table.compact(spark=session, **order).committed
    assert tuples(table.scan()) == before
    assert table.changes(version).is_empty
    assert_others_agree(table)


def test_a_failed_job_commits_nothing_and_keeps_its_error(make_table, spread):
    table = make_table(rows(range(10), 2), primary_key="id")
    version = table.version
    with pytest.raises(InputError, match=r"table0.*key"):
        table.merge(spread(pl.concat([rows(range(5), 3), rows(range(5), 4)])))
    broken = spread(rows(range(20, 30), 2)).where("id < 29 or cast(v as int) = 1")
    with pytest.raises(ClusterError, match="nothing was committed"):
        table.append(broken)
    assert table.version == version


if ENGINE == "cluster":

    def test_an_executor_killed_in_mid_merge_leaves_the_right_table(make_table, spread, tmp_path):
        here, there = (make_table(rows(range(200), 2), primary_key="id") for _ in range(2))
        driver = os.getpid()

        def is_deleted(values):
            """It runs in the task that writes the merge's files."""
            if len(values) and os.getpid() != driver and not take("first") and take("killed"):
                daemon = Path(f"/proc/{os.getppid()}/stat").read_text()
                executor = int(daemon.rpartition(")")[2].split()[1])
                assert b"CoarseGrainedExecutorBackend" in Path(f"/proc/{executor}/cmdline").read_bytes()
                os.kill(executor, signal.SIGKILL)
                os._exit(1)
            return values == "D"

        def take(name):
            try:
                (tmp_path / name).touch(exist_ok=False)
            except FileExistsError:
                return False
            return True

        source = rows(range(100, 600), 4)
        here.merge(source, **EVENTS)
        condition = pl.col("v").map_batches(is_deleted, pl.Boolean, is_elementwise=True)
        there.merge(spread(source), sequence_by="seq", delete_when=condition)
        assert (tmp_path / "killed").exists()
        assert tuples(there.scan()) == tuples(here.scan())
        assert_others_agree(there)

    def test_an_executor_that_sees_another_folder_says_so(spread):
        table = create_table("memory://only-on-the-driver", rows([0], 0).schema)
        with pytest.raises(StorageError, match="executor could not reach its storage"):
            table.append(spread(rows([1], 0)))
        assert tuples(table.scan()) == []

    def test_an_executor_with_other_packages_says_so(make_table, spread, monkeypatch):
        table, frame = make_table(rows([0], 0)), spread(rows([1], 0))
        monkeypatch.setattr(pl, "__version__", "2.0.0")
        with pytest.raises(ClusterError, match="Install the driver's versions on every executor"):
            table.append(frame)


@pytest.mark.parametrize("name", ["Snapshot.to_spark", "Changes.to_spark"])
def test_a_docstrings_example_runs(session, name, tmp_path, monkeypatch):
    run_example(name, tmp_path, monkeypatch, spark=session)
