"""Cursors, full refreshes and gaps."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, ConflictError, GapError, InputError, create_table, lake_asset
from tests.checks import data_files_read, tuples, untouched

pytestmark = pytest.mark.below_dagster


def rows(*ids, v="a"):
    return pl.DataFrame({"id": ids, "v": v}, schema={"id": pl.Int64, "v": pl.String})


def follower(read=None, take=lambda changes: changes.frame, **options):
    options = options if "mode" in options else {"mode": "merge", "primary_key": "id", **options}

    @lake_asset(ins={"source": dg.AssetIn(metadata=read)}, **options)
    def target(source: Changes):
        return take(source)

    return target


def appender(read=None, **options):
    return follower(read, lambda changes: changes.upserts, mode="append", **options)


@pytest.fixture
def source(pipeline):
    return pipeline.source("source", rows(1, 2), primary_key="id")


@pytest.mark.through_dagster
def test_the_first_run_is_full_and_later_ones_read_what_is_new(pipeline, source):
    seen = []
    target = follower(
        take=lambda changes: seen.append((changes.is_full, changes.is_empty)) or changes.upserts
    )
    told = [pipeline.run(target)["target"]]
    source.append(rows(3))
    told.append(pipeline.run(target)["target"])
    with data_files_read() as read, untouched(pipeline.lake.table("target")):
        told.append(pipeline.run(target)["target"])
    assert not read
    assert [(each["refresh"], each["rows_read"]) for each in told][2] == ("unchanged", 0)
    assert [(each["refresh"], each["rows_inserted"]) for each in told[:2]] == [
        ("full", 2),
        ("incremental", 1),
    ]
    assert seen == [(True, False), (False, False), (False, True)]
    assert told[0]["data_version"] != told[1]["data_version"] == told[2]["data_version"]


@pytest.mark.parametrize("changes", ["net", "all"])
def test_returning_the_frame_follows_updates_and_deletes(pipeline, source, changes):
    target = follower({"changes": changes})
    pipeline.run(target)
    source.merge(rows(1, 3, 4, v="b"))
    source.merge(rows(1, v="c"))
    source.delete("id IN (2, 4)")
    pipeline.run(target)
    assert pipeline.rows("target") == [(1, "c"), (3, "b")]


def test_a_row_that_leaves_the_filter_is_deleted(pipeline, source):
    target = follower({"where": "v = 'a'", "columns": ["id"]})
    pipeline.run(target)
    source.merge(rows(1, 3, v="b"))
    pipeline.run(target)
    assert pipeline.rows("target") == [(2,)]


@pytest.mark.parametrize(
    "take", [lambda changes: changes.upserts, lambda changes: changes.frame.select("id", "v")]
)
def test_deletes_cannot_be_overlooked(pipeline, source, take):
    target = follower(take=take)
    pipeline.run(target)
    source.append(rows(3))
    pipeline.run(target)
    source.delete("id = 2")
    with (
        untouched(pipeline.lake.table("target")),
        pytest.raises(InputError, match=r"holds deletes.*\.frame.*appends"),
    ):
        pipeline.run(target)


def test_a_merge_may_take_upserts_alone_or_pick_change_types_itself(pipeline, source):
    pipeline.run(follower())
    source.merge(rows(1, v="b"))
    pipeline.run(follower(take=lambda changes: changes.upserts))
    source.delete("id = 2")
    pipeline.run(follower(take=lambda changes: changes.frame.filter(_change_type="insert").select("id", "v")))
    assert pipeline.rows("target") == [(1, "b"), (2, "a")]


def test_an_append_cannot_overlook_updates_and_never_repeats_a_copied_row(pipeline, source):
    pipeline.run(appender())
    source.overwrite(rows(1, 2, 3))
    pipeline.run(appender())
    assert pipeline.rows("target", "id") == [(1,), (2,), (3,)]
    source.merge(rows(1, v="b"))
    with pytest.raises(InputError, match="holds updates or deletes"):
        pipeline.run(appender())


def test_appends_gives_every_appended_row_of_a_trimmed_source(pipeline, source):
    target = appender({"changes": "appends"})
    pipeline.run(target)
    source.append(rows(3, 4))
    source.delete("id IN (1, 3)")
    pipeline.run(target)
    assert pipeline.rows("target", "id") == [(1,), (2,), (3,), (4,)]


def test_the_cursor_moves_on_without_rows_but_not_on_none(pipeline, source):
    pipeline.run(appender())
    source.append(rows(3))
    pipeline.run(follower(take=lambda changes: None, mode="append"))
    assert pipeline.run(appender())["target"]["rows_inserted"] == 1
    source.append(rows(4))
    pipeline.run(follower(take=lambda changes: changes.upserts.clear(), mode="append"))
    assert pipeline.run(appender())["target"]["refresh"] == "unchanged"


def test_cursors_survive_checkpoints_and_maintenance_on_both_sides(pipeline, source):
    before = pipeline.run(appender())["target"]
    target = pipeline.lake.table("target")
    for number in range(11):
        source.append(rows(10 + number))
        target.append(rows(-number))
    for table in (source, target):
        table.compact()
        table.expire(timedelta(0), force=True)
    assert source.history()[-1].version == int(before["versions_read"].partition("=")[2])
    assert pipeline.run(appender())["target"]["rows_inserted"] == 11
    assert source.expire(timedelta(0), force=True).oldest_version == source.version


def test_compaction_upstream_is_no_change(pipeline, source):
    source.append(rows(3))
    counter = follower(take=lambda changes: changes.upserts.select(pl.len()), mode="append")
    before = pipeline.run(counter)["target"]
    assert source.compact().committed
    after = pipeline.run(counter)["target"]
    assert (after["refresh"], after["data_version"]) == ("unchanged", before["data_version"])
    assert source.holds()[0].version == source.version


def test_restoring_the_target_takes_its_cursor_back(pipeline, source):
    first = int(pipeline.run(appender())["target"]["version"])
    source.append(rows(3))
    pipeline.run(appender())
    pipeline.lake.table("target").restore(first)
    assert pipeline.run(appender())["target"]["rows_inserted"] == 1
    assert pipeline.rows("target", "id") == [(1,), (2,), (3,)]


def test_a_full_refresh_replaces_the_target_in_one_commit(pipeline, source):
    pipeline.run(appender())
    target = pipeline.lake.table("target")
    commits = len(target.history()) + 2
    target.append(rows(99))
    assert (
        pipeline.run(appender(allow_full_refresh=False), full_refresh="true")["target"]["refresh"]
        == "unchanged"
    )
    assert pipeline.run(appender(), full_refresh="true")["target"]["refresh"] == "full"
    assert (pipeline.rows("target", "id"), len(target.history())) == ([(1,), (2,)], commits)
    assert len(source.holds()) == 1


def test_the_tag_never_costs_rows_to_an_asset_without_changes(pipeline):
    bronze = lake_asset(name="bronze", mode="append")(lambda: rows(1))
    pipeline.run(bronze)
    pipeline.run(bronze, full_refresh="true")
    assert len(pipeline.rows("bronze")) == 2


def test_a_first_merge_applies_its_rules_too(pipeline):
    pipeline.source("source", pl.DataFrame({"id": [1, 1, 2, 2], "seq": [2, 1, 1, 2], "op": list("UIID")}))
    pipeline.run(follower(sequence_by="seq", delete_when="op = 'D'"))
    assert pipeline.rows("target") == [(1, 2, "U")]


def expire_past_the_cursor(pipeline, source):
    source.release_hold(source.holds()[0].holder)
    source.append(rows(3))
    source.expire(timedelta(0), force=True)


def recreate_the_source(pipeline, source):
    shutil.rmtree(source.uri)
    pipeline.source("source", rows(7, 8), primary_key="id")


def retype_a_column(pipeline, source):
    source.overwrite(rows(1, v="5").cast({"v": pl.Int32}), schema_mode="overwrite")


def replace_the_target(pipeline, source):
    pipeline.lake.table("target").overwrite(rows(9))
    pipeline.lake.table("target").append(rows(10))


def lose_the_cursor(pipeline, source):
    shutil.rmtree(pipeline.lake.table("target").uri)
    pipeline.run(lake_asset(name="target")(lambda: rows(9)))


def restore_the_source(pipeline, source):
    before = source.version
    source.merge(rows(1, v="z"))
    pipeline.run(follower(sequence_by="v"))
    source.restore(before)


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (expire_past_the_cursor, "history at the cursor is gone"),
        (recreate_the_source, "made anew"),
        (retype_a_column, "its column 'v' "),
        (replace_the_target, "restored or replaced"),
        (lose_the_cursor, "rows but no cursor"),
        (restore_the_source, "sequence_by"),
    ],
)
def test_a_gap_fails_with_the_remedy_or_rebuilds(pipeline, source, cause, message):
    pipeline.run(follower(sequence_by="v"))
    cause(pipeline, source)
    with (
        untouched(pipeline.lake.table("target")),
        pytest.raises(GapError, match=f"{message}.*full_refresh.*start_version"),
    ):
        pipeline.run(follower(sequence_by="v"))
    told = pipeline.run(follower(sequence_by="v", on_gap="rebuild", schema_mode="overwrite"))["target"]
    assert (told["refresh"], message in told["refresh_reason"]) == ("full", True)
    assert pipeline.rows("target") == tuples(source.scan())
    assert pipeline.run(follower(sequence_by="v"))["target"]["refresh"] == "unchanged"


def test_start_version_adopts_a_table_and_acts_only_once(pipeline, source):
    pipeline.run(lake_asset(name="target")(lambda: rows(1, 2)))
    target = appender({"start_version": source.version})
    for number in (3, 4):
        source.append(rows(number))
        pipeline.run(target)
    assert pipeline.rows("target", "id") == [(1,), (2,), (3,), (4,)]
    replace_the_target(pipeline, source)
    with pytest.raises(GapError):
        pipeline.run(target)


def test_start_version_skips_the_backlog_of_a_new_target(pipeline, source):
    target = appender({"start_version": source.version})
    pipeline.run(target)
    source.append(rows(3))
    pipeline.run(target)
    assert pipeline.rows("target", "id") == [(3,)]


def test_a_gap_in_one_input_makes_all_of_them_full(pipeline, source):
    other = pipeline.source("other", rows(5))

    @lake_asset(mode="append", on_gap="rebuild")
    def target(other: Changes, source: Changes):
        return pl.concat([other.upserts, source.upserts])

    pipeline.run(target)
    other.append(rows(6))
    expire_past_the_cursor(pipeline, source)
    pipeline.run(target)
    assert pipeline.rows("target", "id") == [(1,), (2,), (3,), (5,), (6,)]


def test_a_pin_behind_the_cursor_needs_a_full_refresh(pipeline, source):
    pin = f"source={source.version}"
    source.append(rows(3))
    pipeline.run(appender())
    with pytest.raises(InputError, match="consumed already"):
        pipeline.run(appender(), versions=pin)
    pipeline.run(appender(), versions=pin, full_refresh="true")
    assert pipeline.run(appender())["target"]["rows_inserted"] == 1


@pytest.mark.parametrize("falls_behind", [False, True])
def test_two_runs_at_once_apply_each_change_once(pipeline, source, falls_behind):
    def race(changes):
        new = changes.upserts
        if falls_behind:
            source.append(rows(4))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(pipeline.run, appender()).result()
        return new

    pipeline.instance = dg.DagsterInstance.local_temp()
    pipeline.run(appender())
    source.append(rows(3))
    with pytest.raises(ConflictError, match="another run") if falls_behind else nullcontext():
        assert pipeline.run(follower(take=race, mode="append"))["target"]["refresh"] == "unchanged"
    assert pipeline.rows("target") == tuples(source.scan())


@pytest.mark.through_dagster
def test_changes_need_a_lake_output(pipeline, source):
    @dg.asset(io_manager_def=dg.mem_io_manager)
    def target(source: Changes):
        return source.is_empty

    with pytest.raises(InputError, match="stored by LakeIOManager"):
        pipeline.run(target)


def test_a_row_that_was_only_copied_does_not_undo_a_newer_one(pipeline, source):
    latest = follower(take=lambda changes: changes.upserts.unique("v", keep="last"), primary_key="v")
    pipeline.run(latest)
    source.append(rows(3))
    pipeline.run(latest)
    source.merge(rows(1, v="b"))
    pipeline.run(latest)
    assert pipeline.rows("target") == [(1, "b"), (3, "a")]


def test_of_all_changes_a_keys_last_commit_decides_however_they_are_reshaped(pipeline, source):
    target = follower(
        {"changes": "all"}, lambda c: c.frame.with_columns(at="_commit_timestamp").sort("_change_type")
    )
    pipeline.run(target)
    source.merge(rows(1, 3, v="b"))
    source.delete("id = 3")
    pipeline.run(target)
    assert pipeline.rows("target", "id", "v") == [(1, "b"), (2, "a")]


def test_appends_leaves_out_updates_and_restores(pipeline, source):
    target, first = appender({"changes": "appends", "columns": ["v"]}), source.version
    pipeline.run(target)
    source.merge(pl.concat([rows(1, v="updated"), rows(3, v="new")]))
    source.update({"v": "updated"}, "id = 2")
    pipeline.run(target)
    source.append(rows(4, v="undone before it was read"))
    source.restore(first)
    pipeline.run(target)
    assert pipeline.rows("target") == [("a",), ("a",), ("new",)]


def test_a_first_refresh_does_not_erase_rows_that_came_meanwhile(pipeline, source):
    def race(changes):
        new = changes.upserts
        create_table(f"{pipeline.lake.root}/target", rows().schema, format=pipeline.lake.format).append(
            rows(77)
        )
        return new

    with pytest.raises(ConflictError, match="added rows"):
        pipeline.run(follower(take=race, mode="append"))
    assert pipeline.rows("target", "id") == [(77,)]


@pytest.mark.through_dagster
def test_a_finished_step_is_forgotten(pipeline):
    pipeline.source("events", pl.DataFrame({"id": [1]}))
    loaded = []

    @lake_asset(mode="append")
    def copy(events: Changes):
        loaded.append(weakref.ref(events))
        return events.upserts

    pipeline.run(copy)
    gc.collect()
    assert loaded[0]() is None
