"""With a `cache_dir`, assets give the same rows and read less."""

import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from dagster_lake import Changes, InputError, LakeIOManager, LakeResource, create_table, lake_asset, lake_view
from tests.safety.proxy import proxy

pytestmark = pytest.mark.below_dagster

ROWS = 12_000
id, shop, note = map(pl.col, ("id", "shop", "note"))
SHOPS = pl.select(shop=pl.int_range(1000)).with_columns(region=shop % 3)


def orders(count=ROWS, note="first"):
    return pl.select(id=pl.int_range(count)).with_columns(
        shop=id * 7919 % 1000, note=pl.format(f"{note} {{}}", id)
    )


def joined(source, shops):
    return source.join(shops, on="shop").group_by("region").agg(id.sum(), note.str.len_bytes().sum())


view = lake_view(name="view")(joined)


@lake_asset(mode="merge", primary_key="id")
def copy(source: Changes):
    return source.frame


def with_lake(pipeline, **settings):
    pipeline.lake = LakeResource(**{"root": pipeline.lake.root, "format": pipeline.lake.format, **settings})
    pipeline.resources = {"lake": pipeline.lake, "io_manager": LakeIOManager(lake=pipeline.lake)}


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def cache(pipeline, tmp_path):
    with_lake(pipeline, cache_dir=tmp_path / "cache")
    pipeline.source("source", orders(), primary_key="id", row_updates="merge_on_read")
    pipeline.source("shops", SHOPS, primary_key="shop")
    pipeline.run(view, copy)
    return tmp_path / "cache"


def tick(pipeline, number):
    source, shops = map(pipeline.lake.table, ("source", "shops"))
    source.merge(orders(note=f"tick {number}").filter(id % 997 == number))
    source.delete(id == 5000 + number)
    shops.merge(SHOPS.filter(shop == 500 + number).with_columns(region=pl.lit(7, pl.Int64)))
    told = pipeline.run(view, copy)
    source, shops = (pipeline.lake.table(name).scan().collect() for name in ("source", "shops"))
    for name, expected in (("view", joined(source, shops)), ("copy", source)):
        assert_frame_equal(
            pipeline.lake.table(name).scan().collect(), expected, check_row_order=False, check_dtypes=False
        )
    return told


def test_old_rows_and_partners_come_from_the_cache(pipeline, cache):
    assert not entries(cache)
    tick(pipeline, 1)
    told = tick(pipeline, 2)
    for name, cached in (("view", 14 + 12), ("copy", 14)):  # The old rows, and the orders of one shop.
        read = told[name]["inputs"]["source"]
        assert (told[name]["refresh"], read["rows_from_cache"]) == ("incremental", cached)
        assert cached < read["rows_read"] <= told[name]["rows_read"] < ROWS / 5


MISHAPS = {
    "deleted": lambda content, other: None,
    "empty": lambda content, other: b"",
    "cut": lambda content, other: content[: len(content) // 2 // 68 * 68],
    "zeroed": lambda content, other: (
        content[:64] + bytes(len(content) * 64 // 68 - 64) + content[len(content) * 64 // 68 :]
    ),
    "another's": lambda content, other: other,
}


@pytest.mark.part("pipelines")
@pytest.mark.parametrize("mishap", MISHAPS)
def test_damage_changes_no_result_and_is_mended(pipeline, cache, mishap):
    tick(pipeline, 1)
    contents = [path.read_bytes() for path in entries(cache)]
    for path, content, other in zip(
        entries(cache), contents, np.roll(np.array(contents, object), 1), strict=True
    ):
        damaged = MISHAPS[mishap](content, other)
        path.unlink() if damaged is None else path.write_bytes(damaged)
    tick(pipeline, 2)
    assert tick(pipeline, 3)["view"]["inputs"]["source"]["rows_from_cache"] == 14 + 12


@pytest.mark.part("pipelines")
@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_column_that_takes_the_name_of_another_is_not_taken_for_it(pipeline, cache):
    source = pipeline.lake.table("source")
    if source.format == "delta":
        source.set_properties({"delta.columnMapping.mode": "name"})
    tick(pipeline, 1)
    source.drop_column("note")
    version = source.merge(orders().tail(1), schema_mode="merge").version
    source.delete(id == 7)
    assert source.changes(version).deletes.select(id, note).collect().rows() == [(7, None)]


def test_erasure_reaches_the_cache(pipeline, cache):
    source = pipeline.lake.table("source")
    version = source.version
    source.delete(id == 4242)
    assert source.changes(version).deletes.collect()["note"].to_list() == ["first 4242"]
    assert any(b"first 4242" in path.read_bytes() for path in entries(cache))
    source.compact(purge=True)
    pipeline.run(view, copy)
    source.expire(timedelta(0), force=True)
    assert not any(b"first 4242" in path.read_bytes() for path in entries(cache))


def test_a_cache_that_is_too_small_or_cannot_be_written_only_costs_time(pipeline, cache):
    with_lake(pipeline, cache_dir=cache, cache_size="0.125 Mi")
    tick(pipeline, 1)
    assert 0 < sum(path.stat().st_size for path in entries(cache)) <= 128 * 1024
    shutil.rmtree(cache)
    cache.write_text("a file")
    assert "Correct `cache_dir`" in tick(pipeline, 2)["view"]["warnings"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cache_dir": "s3://bucket/cache"}, "local folder"),
        ({"cache_dir": "cache", "cache_size": "much"}, "cache_size"),
        ({"cache_dir": "cache", "cache_size": "10"}, "a unit"),
        ({"cache_dir": "$HOME/cache"}, "EnvVar"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(InputError, match=words):
        LakeResource(root="lake", **settings)


@pytest.mark.smoke
@pytest.mark.part("stores")
def test_in_a_bucket_nothing_large_is_fetched_again(pipeline, place, buckets, tmp_path):
    root, noise = place("s3"), np.random.default_rng(0).random(200_000)
    with proxy(buckets("s3")) as (options, requests):
        with_lake(pipeline, root=str(root), storage_options=options, cache_dir=tmp_path / "cache")
        pipeline.source(
            "source", orders(200_000).with_columns(noise=noise), primary_key="id", row_updates="merge_on_read"
        )
        source, fetched = pipeline.lake.table("source"), []
        for number in range(3):
            requests.clear()
            version = source.version
            source.merge(orders(200_000).with_columns(noise=-1.0).filter(id % 20_000 == number))
            old = source.changes(version).frame.filter(_change_type="update_preimage").sort("id").collect()
            assert old["noise"].to_list() == noise[number::20_000].tolist()
            fetched.append(
                sum(each.received for each in requests if each.method == "GET" and "?" not in each.path)
            )
        assert fetched[2] < fetched[0] / 10
        # A table that is made anew has log files of the same names.
        root.fs.rm(f"{root}/source", recursive=True)
        create_table(f"{root}/source", SHOPS.schema, pipeline.lake.format).append(SHOPS)
        assert_frame_equal(pipeline.lake.table("source").scan().collect(), SHOPS, check_row_order=False)
