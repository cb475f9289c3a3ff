"""What follows a commit can only warn, since a failed step would be run again and write again."""

from unittest.mock import patch

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, Expect, build_ingest_asset, explain_view, lake_asset, lake_view
from tests.checks import untouched

PANIC = pl.exceptions.PanicException("out of range")


def log_of(pipeline):
    [run] = pipeline.instance.get_runs(limit=1)
    return " ".join(entry.user_message for entry in pipeline.instance.all_logs(run.run_id))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("orchestration.execution.reporting.markdown", PANIC),
        ("orchestration.execution.reporting.data_version", OSError("out of range")),
        ("table.incremental.cursors.Cursors._hold", ValueError("out of range")),
        ("table.transaction.commit.indexed_columns", PANIC),
    ],
)
def test_a_failure_after_the_commit_is_a_warning(pipeline, function, error):
    @lake_asset(mode="append", expect=[Expect("large", "id > 5")])
    def out(source: Changes):
        patches.start()
        return source.upserts

    @lake_asset
    def report(out: pl.LazyFrame):
        return out

    source, patches = pipeline.source("source", pl.DataFrame({"id": [1]})), patch.dict({})
    pipeline.run(out)
    source.append(pl.DataFrame({"id": [2]}))
    patches = patch(f"dagster_lake.{function}", side_effect=error)
    if function.endswith("_hold"):  # Only the hold that is renewed after the commit.
        patches = patch(
            f"dagster_lake.{function}",
            lambda *_, releases_older=False, **__: releases_older and _raise(error),
        )
    try:
        told = pipeline.run(out, report)["out"]
    finally:
        patches.stop()
    assert "The write is committed, but" in told["warnings"]
    assert "out of range" in log_of(pipeline)
    assert pipeline.rows("out") == pipeline.rows("report") == [(1,), (2,)]


def _raise(error):
    raise error


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.delete("id = 1"),
        lambda table: table.overwrite(table.scan().drop("name"), schema_mode="overwrite"),
    ],
)
def test_an_idle_run_previews_nothing_that_was_erased(pipeline, edit):
    pipeline.source("source", pl.DataFrame({"id": [1, 2], "name": ["Erased", "Other"]}))
    people = lake_asset(name="people", mode="append")(lambda: batches.pop() if batches else None)
    batches = [pipeline.lake.table("source").scan()]
    assert "Erased" in pipeline.run(people)["people"]["preview"]
    edit(pipeline.lake.table("people"))
    assert "Erased" not in pipeline.run(people)["people"]["preview"]


@pytest.mark.below_dagster
def test_explaining_a_view_writes_nothing(pipeline):
    source = pipeline.source("source", pl.DataFrame({"id": [1]}))
    view = lake_view(name="view")(lambda source: source.filter(pl.col("id") > 0))
    pipeline.run(view)
    source.append(pl.DataFrame({"id": [2]}))
    with untouched(source), untouched(pipeline.lake.table("view")):
        holds = source.holds()
        assert explain_view(view, pipeline.lake).startswith("incremental")
        assert source.holds() == holds


@pytest.mark.parametrize("exists", [False, True])
def test_a_landing_folder_that_is_missing_is_reported_and_an_empty_one_is_not(pipeline, tmp_path, exists):
    if exists:
        (tmp_path / "landing").mkdir()
    result = dg.materialize([build_ingest_asset("sales", tmp_path / "landing")], resources=pipeline.resources)
    [check] = result.get_asset_check_evaluations()
    assert (check.passed, "no folder" in str(check.metadata)) == (exists, not exists)
