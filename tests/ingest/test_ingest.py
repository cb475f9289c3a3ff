"""Each landed file is loaded exactly once."""

import os
from contextlib import nullcontext
from datetime import date, timedelta
from unittest.mock import patch

import dagster as dg
import polars as pl
import pytest
from deltalake import DeltaTable

from dagster_lake import (
    Changes,
    ConflictError,
    Expect,
    GapError,
    InputError,
    build_ingest_asset,
    create_table,
    lake_asset,
)
from dagster_lake.ingest.ingestion import Ingestion
from tests.checks import assert_others_agree, files_of, untouched
from tests.orchestration.harness import QUIET
from tests.other_writers import as_another_engine


@pytest.fixture
def landing(tmp_path):
    (folder := tmp_path / "landing [new]").mkdir()
    return folder


def drop(folder, name, *ids):
    (path := folder / name).parent.mkdir(exist_ok=True)
    path.write_text("id,name\n" + "".join(f"{each},n{each}\n" for each in ids))
    return path


def test_new_and_late_files_are_loaded_once_and_flow_downstream(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing)

    @lake_asset(mode="merge", primary_key="id")
    def silver(bronze: Changes):
        return bronze.upserts

    assert pipeline.run(bronze)["bronze"]["refresh"] == "unchanged"
    drop(landing, "header.csv")  # It cannot tell the columns' types.
    assert pipeline.run(bronze)["bronze"]["files_loaded"] == 0
    drop(landing, "b.csv", 1, 2)
    drop(landing, ".c.csv", 9)
    assert pipeline.run(bronze, silver)["bronze"]["files_loaded"] == 2
    os.utime(drop(landing, "2001/a.csv", 3), (1, 1))
    late = pipeline.run(bronze, silver)
    assert (late["bronze"]["rows_inserted"], late["silver"]["rows_read"]) == (1, 1)

    table = pipeline.lake.table("bronze")
    table.compact()
    table.expire(timedelta(0), force=True)
    with untouched(table):
        idle = pipeline.run(bronze, full_refresh="true")["bronze"]
    assert (idle["refresh"], idle["data_version"]) == ("unchanged", late["bronze"]["data_version"])
    assert pipeline.rows("silver", "id", "source_file") == [(1, "b.csv"), (2, "b.csv"), (3, "2001/a.csv")]
    assert_others_agree(table)


def test_a_changed_file_is_reported_and_one_that_was_sent_again_is_not(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing)
    for name in ("a.csv", "b.csv"):
        drop(landing, name, 1)
    pipeline.run(bronze)
    os.utime(drop(landing, "a.csv", 2), (5, 5))
    os.utime(drop(landing, "b.csv", 1), (5, 5))
    for _ in range(2):
        shown = pipeline.run(bronze)["bronze"]
        assert (shown["files_changed"], shown["refresh"]) == (1, "unchanged")
        assert shown["file_problems"].startswith("'a.csv' has changed")
    assert pipeline.rows("bronze", "id") == [(1,), (1,)]
    drop(landing, "a.csv", 1)
    assert pipeline.run(bronze)["bronze"]["files_changed"] == 0


def test_a_bad_file_fails_the_run_or_is_set_aside_until_it_is_mended(pipeline, landing):
    drop(landing, "a.csv", 1)
    drop(landing, "b.csv", 2, "3,4")
    (landing / "c.pdf").touch()
    with pytest.raises(InputError, match=r"bronze: 'b.csv', line 3: .*Nothing was loaded"):
        pipeline.run(build_ingest_asset("bronze", landing))
    assert pipeline.rows("bronze") is None

    bronze = build_ingest_asset("bronze", landing, on_bad_file="set_aside")
    result = dg.materialize([bronze], QUIET, resources=pipeline.resources)
    [check] = result.get_asset_check_evaluations()
    assert not check.passed
    assert [line[:15] for line in check.metadata["lake/file_problems"].value.splitlines()] == [
        "'b.csv', line 3",
        "'c.pdf' is not ",
    ]
    assert pipeline.rows("bronze", "id") == [(1,)]
    drop(landing, "b.csv", 2, 3)
    assert pipeline.run(bronze)["bronze"]["files_set_aside"] == 0
    assert pipeline.rows("bronze", "id") == [(1,), (2,), (3,)]


def test_the_files_go_with_their_rows_through_a_restore_and_a_lost_record(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing)
    drop(landing, "a.csv", 1)
    first = pipeline.run(bronze)["bronze"]["version"]
    drop(landing, "b.csv", 2)
    pipeline.run(bronze)
    (table := pipeline.lake.table("bronze")).restore(first)
    assert pipeline.run(bronze)["bronze"]["files_loaded"] == 1
    for path in files_of(table):
        if path.suffix == ".state":
            path.unlink()
    drop(landing, "c.csv", 3)
    pipeline.run(bronze)
    table.delete("id = 1")
    pipeline.run(bronze)
    assert pipeline.rows("bronze", "id") == [(2,), (3,)]


@pytest.mark.parametrize("is_ours_ahead", [False, True])
def test_two_runs_at_once_load_a_file_once(pipeline, landing, is_ours_ahead):
    bronze, real = build_ingest_asset("bronze", landing), Ingestion.commit
    drop(landing, "a.csv", 1)
    second = drop(landing, "b.csv", 2)

    def overtaken(*arguments):
        with patch.object(Ingestion, "commit", real):
            pipeline.run(build_ingest_asset("bronze", landing, pattern="A.*" if is_ours_ahead else "*"))
        return real(*arguments)

    with patch.object(Ingestion, "commit", overtaken):
        if is_ours_ahead:
            with pytest.raises(ConflictError, match="Run it again"):
                pipeline.run(bronze)
        else:
            assert pipeline.run(bronze)["bronze"]["refresh"] == "unchanged"
    pipeline.run(bronze)
    assert pipeline.rows("bronze", "id", "source_file") == [(1, "a.csv"), (2, second.name)]


def test_it_takes_the_options_of_a_lake_asset(pipeline, landing):
    drop(landing, "a.csv", 1, -2)
    rule = Expect("positive", "id > 0", on_violation="quarantine")
    options = {"schema_overrides": {"id": pl.Int32}, "file_column": "file", "partition_by": "name"}
    bronze = build_ingest_asset("raw/bronze", landing, expect=[rule], schema_mode="merge", **options)
    pipeline.run(bronze)
    (landing / "b.jsonl").write_text('{"id": 3, "name": "c", "extra": true}\n')
    pipeline.run(bronze)
    assert pipeline.rows("raw/bronze", "id", "file", "extra") == [(1, "a.csv", None), (3, "b.jsonl", True)]
    assert pipeline.rows("raw/bronze_quarantine", "id") == [(-2,)]


@pytest.mark.parametrize(
    "option",
    [{"mode": "merge"}, {"on_bad_file": "skip"}, {"encoding": "x"}, {"time_zone": "x"}, {"dayfirst": 1}],
)
def test_a_wrong_option_is_refused_when_definitions_load(option):
    with pytest.raises(InputError, match=f"bronze: .*{min(option)}"):
        build_ingest_asset("bronze", "landing", **option)


def test_a_table_does_not_load_its_own_files(pipeline, tmp_path):
    with pytest.raises(InputError, match="its own files"):
        pipeline.run(build_ingest_asset("bronze", tmp_path))


@pytest.mark.part("stores")
@pytest.mark.parametrize("format", ["delta"])
def test_files_come_from_a_bucket(pipeline, place, format):
    bronze = build_ingest_asset("bronze", str(folder := place("s3")))
    for id in (2, 1):
        (folder / f"day {id}" / "a.csv").write_text(f"id\n{id}\n")
        assert pipeline.run(bronze)["bronze"]["files_loaded"] == 1
    assert pipeline.rows("bronze") == [(1, "day 1/a.csv"), (2, "day 2/a.csv")]


@pytest.mark.parametrize("by_another_engine", [False, True])
def test_an_overwrite_brings_no_deleted_row_back_unless_it_leaves_none(pipeline, landing, by_another_engine):
    bronze = build_ingest_asset("bronze", landing)
    for id in (1, 2, 3):
        drop(landing, f"{id}.csv", id)
    pipeline.run(bronze)
    (table := pipeline.lake.table("bronze")).delete("id = 1")
    may_be_delete = by_another_engine and table.format == "iceberg"
    for condition, wanted in (
        (pl.col("id") != 2, [(3,)]),
        (False, [] if may_be_delete else [(1,), (2,), (3,)]),
    ):
        with as_another_engine(table.uri) if by_another_engine else nullcontext(table) as writer:
            writer.overwrite(table.scan().filter(condition))
        pipeline.run(bronze)
        assert pipeline.rows("bronze", "id") == wanted


@pytest.mark.parametrize("format", ["delta"])
def test_the_files_go_back_with_another_engines_restore(pipeline, landing, format):
    bronze = build_ingest_asset("bronze", landing)
    for id in (1, 2):
        drop(landing, f"{id}.csv", id)
    pipeline.run(bronze)
    version = (table := pipeline.lake.table("bronze")).overwrite(table.scan().filter(id=2)).version
    drop(landing, "3.csv", 3)
    pipeline.run(bronze)
    DeltaTable(table.uri).restore(version)
    pipeline.run(bronze)
    assert pipeline.rows("bronze", "id") == [(2,), (3,)]


def test_the_rows_of_another_asset_tell_their_files(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing, file_column="file")
    drop(landing, "1.csv", 1)
    pipeline.run(bronze)
    pipeline.source("copy", pl.DataFrame({"id": [2], "name": "n2", "file": "2.csv"}))

    @lake_asset(name="bronze", mode="append")
    def other(copy: Changes):
        return copy.upserts

    pipeline.run(other, full_refresh="true")
    drop(landing, "2.csv", 2)
    pipeline.run(bronze)
    assert pipeline.rows("bronze", "id") == [(1,), (2,)]


def test_a_lost_list_of_files_is_reported(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing)
    drop(landing, "1.csv", 1)
    pipeline.run(bronze)
    for path in files_of(pipeline.lake.table("bronze")):
        if path.suffix == ".state":
            path.unlink()
    assert "list of loaded files was lost" in pipeline.run(bronze)["bronze"]["warnings"]
    assert "warnings" not in pipeline.run(bronze)["bronze"]


def test_a_young_file_waits_and_the_run_says_how_it_read_the_others(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing, min_age=timedelta(minutes=5))
    (old := landing / "old.csv").write_bytes("id;name\n1;Zoë\n".encode("cp1252"))
    os.utime(old, (1, 1))
    young = drop(landing, "young.csv", 2)
    told = pipeline.run(bronze)["bronze"]
    assert (told["files_loaded"], told["files_waiting"]) == (1, 1)
    assert told["files_read_as"] == "1 as CSV, cp1252, delimiter ';', header on line 1"
    os.utime(young, (1, 1))
    assert pipeline.run(bronze)["bronze"]["files_waiting"] == 0
    assert pipeline.rows("bronze", "id", "name") == [(1, "Zoë"), (2, "n2")]


def test_a_column_without_values_takes_the_type_of_its_first_objects(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing, partition_by="shop")

    @lake_asset(mode="merge", primary_key="id")
    def silver(bronze: Changes):
        return bronze.upserts.select("id")

    (landing / "a.jsonl").write_text(
        '{"id": 1, "shop": 1, "items": [], "old": null, "to": {"geo": null, "n": 1}}'
    )
    first = pipeline.run(bronze, silver)["bronze"]["version"]
    (landing / "b.jsonl").write_text(
        '{"id": 2, "shop": 2, "items": [{"sku": "A", "qty": 3}], "old": {"id": 1}, '
        '"to": {"geo": [1.5], "n": 2}}'
    )
    table = pipeline.lake.table("bronze")
    with pytest.raises(GapError, match=r"'items' (changed from string|was replaced)"):
        pipeline.run(bronze, silver)
    for _ in ("first", "after a restore"):
        pipeline.run(bronze, silver, full_refresh="true")
        assert table.scan().sort("id").drop("source_file").collect().rows() == [
            (1, 1, [], None, {"geo": None, "n": 1}),
            (2, 2, [{"sku": "A", "qty": 3}], {"id": 1}, {"geo": [1.5], "n": 2}),
        ]
        assert pipeline.rows("silver", "id") == [(1,), (2,)]
        assert pipeline.run(bronze)["bronze"]["files_loaded"] == 0
        assert table.partition_by == ["shop"]
        assert_others_agree(table)
        table.restore(first)


def test_a_column_without_values_takes_the_type_of_its_first_numbers_and_dates(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing)
    (landing / "a.jsonl").write_text(
        '{"id": 1, "n": null, "day": null, "ids": [], "to": {"a": null, "b": "x"}}'
    )
    first = pipeline.run(bronze)["bronze"]["version"]
    (landing / "b.csv").write_text("id,n,day,ids,to\n2,,31.01.2025,,\n")
    pipeline.run(bronze)
    (landing / "c.jsonl").write_text('{"id": 3, "n": 1.5, "ids": [7], "to": {"a": true, "b": 5}}')
    table = pipeline.lake.table("bronze")
    for _ in ("first", "after a restore"):
        pipeline.run(bronze)
        assert table.scan().sort("id").drop("source_file").collect().rows() == [
            (1, None, None, [], {"a": None, "b": "x"}),
            (2, None, date(2025, 1, 31), None, None),
            (3, 1.5, None, [7], {"a": True, "b": "5"}),
        ]
        assert_others_agree(table)
        table.restore(first)


@pytest.mark.parametrize("story", ["declared", "created", "emptied", "filled by hand"])
def test_a_column_that_is_meant_as_text_stays_text(pipeline, landing, story):
    bronze = build_ingest_asset("bronze", landing)
    if story == "created":
        create_table(
            f"{pipeline.lake.root}/bronze", {"id": int, "zip": str, "source_file": str}, pipeline.lake.format
        )
    (landing / "a.csv").write_text(f"id,zip\n1,{'01234' * (story == 'emptied')}\n")
    declared = {"zip": pl.String} if story == "declared" else {}
    pipeline.run(build_ingest_asset("bronze", landing, schema_overrides=declared))
    if story in ("emptied", "filled by hand"):
        pipeline.lake.table("bronze").update(
            {"zip": pl.lit(None if story == "emptied" else "x", str)}, "id = 1"
        )
    (landing / "b.csv").write_text("id,zip\n2,90210\n")
    pipeline.run(bronze)
    assert pipeline.rows("bronze", "id", "zip")[-1] == (2, "90210")


@pytest.mark.parametrize(
    ("first", "later", "dtype"), [('"007"', "5", pl.Int64), ('"x"', '{"a": 1}', pl.Struct({"a": pl.Int64}))]
)
def test_a_type_that_is_declared_late_takes_only_a_blank_column(pipeline, landing, first, later, dtype):
    (landing / "a.jsonl").write_text(f'{{"id": 1, "n": {first}, "blank": null}}')
    pipeline.run(build_ingest_asset("bronze", landing))
    (landing / "b.jsonl").write_text(f'{{"id": 2, "n": {later}, "blank": 1}}')
    with pytest.raises(InputError, match="'n'"):
        pipeline.run(build_ingest_asset("bronze", landing, schema_overrides={"n": dtype}))
    assert pipeline.rows("bronze", "n") == [(first.strip('"'),)]
    (landing / "b.jsonl").write_text('{"id": 2, "blank": 1}')
    pipeline.run(build_ingest_asset("bronze", landing, schema_overrides={"blank": pl.Float64}))
    assert pipeline.rows("bronze", "id", "n", "blank") == [(1, first.strip('"'), None), (2, None, 1.0)]


def test_a_type_without_values_does_not_settle_a_blank_column(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing)
    (landing / "a.csv").write_text("id,n\n1,\n")
    pipeline.run(bronze)
    pl.DataFrame({"id": [2], "n": [None]}, {"id": int, "n": float}).write_parquet(landing / "b.parquet")
    pipeline.run(bronze)
    (landing / "c.csv").write_text("id,n\n3,true\n")
    pipeline.run(bronze)
    assert pipeline.rows("bronze", "id", "n") == [(1, None), (2, None), (3, True)]


def test_objects_in_a_column_that_holds_text_are_refused(pipeline, landing):
    bronze = build_ingest_asset("bronze", landing)
    (landing / "a.jsonl").write_text('{"id": 1, "items": ["A"]}')
    pipeline.run(bronze)
    (landing / "b.jsonl").write_text('{"id": 2, "items": [{"sku": "A"}]}')
    with pytest.raises(InputError, match=r"'b\.jsonl'.*'items'"):
        pipeline.run(bronze)
    assert pipeline.rows("bronze", "id") == [(1,)]
