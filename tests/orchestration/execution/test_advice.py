"""What an error advises about an asset leads to the right rows."""

import re

import dagster as dg
import polars as pl
import pytest

from dagster_lake import (
    Changes,
    GapError,
    LakeError,
    UnsupportedError,
    build_ingest_asset,
    create_table,
    lake_asset,
)
from tests.table.write.test_advice import follow

pytestmark = pytest.mark.below_dagster


def rows(*ids):
    return pl.DataFrame({"id": ids, "shop": [f"s{each}" for each in ids], "amt": ids})


def follower(function=lambda frame: frame, reading=None, **options):
    @lake_asset(**{"mode": "append", **options}, ins={"source": dg.AssetIn(metadata=reading)})
    def out(source: Changes):
        return function(source.upserts)

    return out


def refusal(pipeline, asset, advice, **tags):
    with pytest.raises(LakeError, match=advice) as caught:
        pipeline.run(asset, **tags)
    return caught.value.message


LAYOUTS = [
    ({"mode": "merge", "primary_key": "id"}, {"primary_key": ["id", "shop"]}),
    ({"mode": "append", "partition_by": "shop"}, {"partition_by": "id"}),
]


@pytest.mark.parametrize("format", ["delta", "hudi"])
@pytest.mark.parametrize(("before", "change"), LAYOUTS)
def test_a_new_key_or_partitioning_by_a_copy(pipeline, tmp_path, format, before, change):
    def out(*ids, **options):
        return lake_asset(name="out", **before | options)(lambda: rows(*ids))

    pipeline.run(out(1, 2))
    refusal(pipeline, out(3, **change), "create a new table with the new setting, append .* its `uri`")
    old = pipeline.lake.table("out")
    create_table(tmp_path / "new", rows(1).schema, format, **change).append(old.scan())
    pipeline.run(out(3, **change, uri=tmp_path / "new"))
    assert pipeline.rows("out") == rows(1, 2, 3).rows()


@pytest.mark.parametrize("format", ["delta", "hudi"])
@pytest.mark.parametrize(("before", "change"), LAYOUTS)
def test_or_by_a_full_refresh(pipeline, before, change):
    source = pipeline.source("source", rows(1, 2))
    pipeline.run(follower(**before))
    source.append(rows(3))
    changed = follower(**before | change)
    refusal(pipeline, changed, "can run a full refresh")
    pipeline.run(changed, full_refresh="out")
    source.append(rows(4))
    pipeline.run(changed)
    assert pipeline.rows("out") == rows(1, 2, 3, 4).rows()


@pytest.mark.parametrize("format", ["delta", "iceberg", "hudi"])
def test_a_follower_goes_on_after_its_column_is_renamed(pipeline):
    source = pipeline.source("source", rows(1))
    pipeline.run(follower())
    source.append(rows(2))

    def run(**reading):
        pipeline.run(follower(lambda frame: frame.rename({"amt": "amount"}), reading))

    follow(pipeline.lake.table("out"), run)
    try:
        run()
    except GapError as gap:  # The rows were rewritten.
        run(start_version=int(re.search(r"reflected version (\d+)", gap.message)[1]))
    assert pipeline.rows("out", "id", "shop", "amount") == rows(1, 2).rows()


@pytest.mark.parametrize("format", ["delta", "iceberg", "hudi"])
def test_an_ingest_goes_on_after_its_files_rename_a_column(pipeline, tmp_path):
    (folder := tmp_path / "landing").mkdir()
    ingest = build_ingest_asset("out", str(folder))
    rows(1).write_csv(folder / "1.csv")
    pipeline.run(ingest)
    rows(2).rename({"amt": "amount"}).write_csv(folder / "2.csv")
    follow(pipeline.lake.table("out"), lambda: pipeline.run(ingest))
    pipeline.run(ingest)
    assert pipeline.rows("out", "id", "shop", "amount") == rows(1, 2).rows()


def test_a_late_event_revives_no_key_after_a_column_is_converted(pipeline):
    def run(cast, **tags):
        cdc = {"mode": "merge", "primary_key": "id", "sequence_by": "amt", "delete_when": "amt = 5"}
        pipeline.run(follower(lambda frame: frame.cast(cast), **cdc), **tags)

    source, cast = pipeline.source("source", rows(1, 2)), {"shop": pl.Binary}
    source.append(rows(1).with_columns(amt=pl.lit(5, pl.Int64)))
    run({})
    source.append(rows(1).with_columns(amt=pl.lit(3, pl.Int64)))
    with pytest.raises(LakeError, match="a full refresh afterwards"):
        run(cast)
    follow(pipeline.lake.table("out"), lambda: run(cast), cast)
    with pytest.raises(GapError, match="Only a rebuild"):
        run(cast)
    run(cast, full_refresh="true")
    assert pipeline.rows("out", "id") == [(2,)]


@pytest.mark.parametrize("keeps_rows", [False, True])
def test_a_follower_gains_partitions(pipeline, keeps_rows):
    source = pipeline.source("source", rows(1, 2))
    pipeline.run(follower(lambda frame: frame.drop("shop")))
    reading, shops = {"partition_expr": "shop"}, dg.StaticPartitionsDefinition(["s1", "s2"])
    options = {"partitions_def": shops, "partition_expr": "shop", "schema_mode": "merge"}
    refusal(pipeline, follower(reading=reading, **options), "in no partition", partition="s1")
    table = pipeline.lake.table("out")
    if keeps_rows:
        table.add_columns({"shop": pl.String})
        table.update({"shop": pl.format("s{}", "id")}, "true")
        refusal(pipeline, follower(reading=reading, **options), "start_version", partition="s1")
        reading["start_version"] = source.version
    else:
        table.delete("true")
    source.append(rows(1))
    for shop in ("s1", "s2"):
        pipeline.run(follower(reading=reading, **options), partition=shop)
    assert pipeline.rows("out", "id", "shop", "amt") == rows(1, 1, 2).rows()


def test_a_gap_says_what_forbids_the_full_refresh(pipeline):
    source = pipeline.source("source", rows(1))
    guarded = follower(allow_full_refresh=False)
    pipeline.run(guarded)
    pipeline.lake.table("out").overwrite(rows(9))
    source.append(rows(2))
    refusal(
        pipeline, guarded, "removing allow_full_refresh=False and running with the tag", full_refresh="true"
    )
    pipeline.run(follower(), full_refresh="true")
    assert pipeline.rows("out") == rows(1, 2).rows()


def test_a_pin_before_the_cursor_is_reached_by_a_full_refresh(pipeline):
    source = pipeline.source("source", rows(1))
    pinned = follower(reading={"version": source.version})
    source.append(rows(2))
    pipeline.run(follower())
    message = refusal(pipeline, pinned, "To go back, run a full refresh")
    pipeline.run(follower(reading={"version": int(re.search(r"version (\d+) is consumed", message)[1])}))
    assert pipeline.rows("out") == rows(1, 2).rows()
    pipeline.run(pinned, full_refresh="true")
    assert pipeline.rows("out") == rows(1).rows()


@pytest.mark.parametrize("way", ["apply", "ignore"])
def test_overlooked_deletes_are_applied_or_ignored(pipeline, way):
    source = pipeline.source("source", rows(1, 2), primary_key="id")
    pipeline.run(follower())
    source.delete("id = 1")
    source.append(rows(3))
    refusal(pipeline, follower(), r'return `source.frame` .* mode="merge".*"changes": "appends"')

    @lake_asset(name="out", mode="merge", primary_key="id")
    def applies(source: Changes):
        return source.frame

    try:
        pipeline.run(applies if way == "apply" else follower(reading={"changes": "appends"}))
    except UnsupportedError:  # Hudi cannot give stored rows a key.
        refusal(pipeline, applies, "can run a full refresh")
        pipeline.run(applies, full_refresh="true")
    assert pipeline.rows("out") == rows(*{"apply": (2, 3), "ignore": (1, 2, 3)}[way]).rows()
