"""Rules for new rows, their checks, and the quarantine."""

from datetime import timedelta
from unittest.mock import patch

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, ConstraintError, Expect, InputError, LakeIOManager, lake_asset, lake_view
from dagster_lake.table.write.quarantine import Quarantine


def rows(*values):
    return pl.DataFrame(values, {"id": pl.Int64, "v": pl.Int64}, orient="row")


def checks(pipeline):
    """Of the last run."""
    logs = pipeline.instance.all_logs(
        pipeline.instance.get_runs(limit=1)[0].run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION
    )
    return {each.check_name: each for each in (log.dagster_event.event_specific_data for log in logs)}


def copy(*expect, **options):
    @lake_asset(expect=expect, **{"mode": "append", **options})
    def out(source: Changes) -> pl.LazyFrame:
        return source.frame if options.get("mode") == "merge" else source.upserts

    return out


POSITIVE = Expect("positive", "v > 0", on_violation="quarantine")


def test_rules_warn_drop_and_quarantine_and_null_is_a_violation(pipeline):
    pipeline.source("source", rows((1, 1), (2, 200), (3, None), (4, -1), (None, 5)))
    out = copy(
        Expect("small", pl.col("v") < 100),
        POSITIVE,
        Expect("has_id", "id IS NOT NULL", on_violation="drop"),
        Expect("fine", "1 = 1", on_violation="fail"),
    )
    pipeline.run(out)
    assert pipeline.rows("out") == [(1, 1), (2, 200)]
    assert pipeline.rows("out_quarantine", "id", "_violations") == [
        (3, ["small", "positive"]),
        (4, ["positive"]),
    ]
    told = checks(pipeline)
    assert {name: (each.passed, each.metadata["lake/violations"].value) for name, each in told.items()} == {
        "small": (False, 2),
        "positive": (False, 2),
        "has_id": (False, 1),
        "fine": (True, 0),
    }
    assert (told["small"].metadata["lake/rows_checked"].value, told["small"].severity.value) == (5, "WARN")
    assert "200" in told["small"].metadata["lake/sample"].value
    pipeline.run(out)
    assert all(each.passed for each in checks(pipeline).values())


def test_a_failed_batch_is_never_visible_and_comes_again(pipeline):
    source, out = (
        pipeline.source("source", rows((1, 1))),
        copy(POSITIVE, Expect("small", "v < 100", on_violation="fail")),
    )
    pipeline.resources["io_manager"] = LakeIOManager(lake=pipeline.lake, preview_rows=0)
    pipeline.run(out)
    source.append(rows((2, 2), (3, -3), (4, 400)))
    with pytest.raises(ConstraintError, match="1 of 3 rows break the expectation 'small'"):
        pipeline.run(out)
    failed = checks(pipeline)["small"]
    assert (failed.passed, failed.severity.value, "lake/sample" in failed.metadata) == (False, "ERROR", False)
    assert (pipeline.rows("out"), pipeline.rows("out_quarantine")) == ([(1, 1)], None)
    source.delete("id = 4")
    pipeline.run(out)
    assert (pipeline.rows("out", "id"), pipeline.rows("out_quarantine", "id")) == ([(1,), (2,)], [(3,)])


class Killed(BaseException):
    """Unlike an error, it ends the step even after the commit."""


@pytest.mark.parametrize("is_delivered", [False, True])
def test_quarantined_rows_arrive_once_whatever_crashes(pipeline, is_delivered):
    source, out, real = pipeline.source("source", rows((1, -1))), copy(POSITIVE), Quarantine._deliver

    def crash(*arguments):
        if is_delivered:
            real(*arguments)
        raise Killed

    for id in (2, 3):
        with patch.object(Quarantine, "_deliver", crash), pytest.raises(Killed):
            pipeline.run(out)
        source.append(rows((id, -1)))
    pipeline.lake.table("out").expire(timedelta(0), force=True)
    for _ in range(2):
        pipeline.run(out)
    assert pipeline.rows("out_quarantine", "id") == [(1,), (2,), (3,)]


def test_an_overwrite_keeps_quarantined_rows_that_are_still_due(pipeline):
    batches = [rows((1, -1)), rows((2, -2), (3, 3))]
    out = lake_asset(name="out", expect=[POSITIVE], uri=f"{pipeline.lake.root}/else/where")(
        lambda: batches.pop(0)
    )
    with patch.object(Quarantine, "deliver"):
        pipeline.run(out)
    pipeline.run(out)
    assert (pipeline.rows("out"), pipeline.rows("out_quarantine", "id")) == ([(3, 3)], [(1,), (2,)])


def test_a_merges_deletes_are_not_judged(pipeline):
    source = pipeline.source("source", rows((1, 1), (2, -2)), primary_key="id")
    pipeline.run(copy(mode="merge", primary_key="id"))
    source.delete("id = 2")
    pipeline.run(copy(POSITIVE, mode="merge", primary_key="id"))
    assert (pipeline.rows("out"), pipeline.rows("out_quarantine")) == ([(1, 1)], None)


def test_a_view_drops_rows_as_a_filter_would(pipeline):
    source = pipeline.source("source", rows((1, 5), (2, -1)))

    def view(*expect):
        return lake_view(name="view", expect=expect, incremental="require")(
            lambda source: source.group_by("id").agg(pl.sum("v"))
        )

    pipeline.run(view(POSITIVE))
    source.append(rows((1, -9), (2, 3)))
    assert pipeline.run(view(POSITIVE))["view"]["refresh"] == "incremental"
    assert (pipeline.rows("view"), pipeline.rows("view_quarantine", "id", "v")) == (
        [(2, 2)],
        [(1, -4), (2, -1)],
    )
    pipeline.run(view())
    assert pipeline.rows("view") == [(1, -4), (2, 2)]


def test_an_asset_keeps_the_history_of_a_table_that_has_no_events(pipeline):
    source = pipeline.source("source", rows((1, 1), (2, 2)), primary_key="id")

    @lake_asset(mode="scd2", primary_key="id", sequence_by="_commit_timestamp")
    def history(source: Changes):
        return source.frame

    pipeline.run(history)
    updated, deleted = (
        source.history()[0].timestamp
        for _ in (
            write() for write in (lambda: source.update({"v": 9}, "id = 1"), lambda: source.delete("id = 2"))
        )
    )
    pipeline.run(history)
    assert pipeline.rows("history", "id", "v", "valid_to") == [(1, 1, updated), (1, 9, None), (2, 2, deleted)]


def test_an_asset_with_expectations_can_be_called_in_a_unit_test():
    result, _ = copy(POSITIVE)(Changes.of(inserts=rows((1, -1))))
    assert result.collect().rows() == [(1, -1)]


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: Expect("has space", "v > 0"), "letters"),
        (lambda: Expect("a", "v > 0", on_violation="skip"), "Choose from"),
        (lambda: copy(POSITIVE, POSITIVE), "one name"),
        (lambda: copy("v > 0"), "list of `Expect`"),
        (lambda: copy(mode="scd2", primary_key="id"), "needs `sequence_by`"),
        (lambda: copy(mode="merge", primary_key="id", delete_missing=True), "all that did not change"),
        (lambda: copy(track_columns=["v"]), 'mode="scd2"'),
    ],
)
def test_a_mistake_is_caught_when_it_is_defined(define, message):
    with pytest.raises(InputError, match=message):
        define()


def test_a_bad_row_in_a_snapshot_does_not_delete_the_good_one(pipeline):
    snapshots = [rows((1, 1), (2, 2), (3, 3)), rows((1, 5), (2, -1))]
    out = lake_asset(name="out", mode="merge", primary_key="id", delete_missing=True, expect=[POSITIVE])(
        lambda: snapshots.pop(0)
    )
    for _ in range(2):
        pipeline.run(out)
    assert pipeline.rows("out") == [(1, 5), (2, 2)]
