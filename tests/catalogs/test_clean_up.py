"""Other engines delete every file of an Iceberg table that its metadata does not name."""

import json
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
from pyiceberg.catalog import load_catalog

from dagster_lake import InputError, UnsupportedError, create_table, lake_asset, open_table
from dagster_lake.formats.iceberg.metadata.manifests import Files
from dagster_lake.storage.store import Store
from tests.catalogs.shop import Shop, rows
from tests.checks import assert_others_agree, assert_rows, pyiceberg_table
from tests.orchestration.harness import Pipeline

NAMES = ["events", "orders", "totals"]


@pytest.fixture(params=["folder", "catalog"])
def shop(request, tmp_path, instance):
    catalog = (
        {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db"} if request.param == "catalog" else None
    )
    return Shop(Pipeline(tmp_path / "lake", "iceberg", instance, catalog=catalog))


def theirs(shop, name):
    if catalog := shop.pipeline.lake.catalog:
        return load_catalog("default", **catalog).load_table(f"shop.{name}")
    return pyiceberg_table(shop.table(name))


def clean_up(shop):
    """By the rule of Trino's `remove_orphan_files`."""
    for name in NAMES:
        table = theirs(shop, name)
        manifests = [each for snapshot in table.snapshots() for each in snapshot.manifests(table.io)]
        named = [
            table.metadata_location,
            "version-hint.text",
            *(each.metadata_file for each in table.metadata.metadata_log),
            *(each.statistics_path for each in table.metadata.statistics),
            *(each.manifest_list for each in table.snapshots()),
            *(each.manifest_path for each in manifests),
            *(
                entry.data_file.file_path
                for each in manifests
                for entry in each.fetch_manifest_entry(table.io)
            ),
        ]
        for path in Path(shop.table(name).uri).rglob("*"):
            if path.is_file() and path.name not in {Path(each).name for each in named}:
                path.unlink()


def attached_state(shop, name):
    return {
        Path(each.statistics_path).name
        for each in theirs(shop, name).metadata.statistics
        if "/state/" in each.statistics_path
    }


def test_state_and_holds_outlast_it(shop):
    shop.tick(rows([1, 2, 3]))
    shop.tick(rows([1], 5, is_gone=True))
    deleted = {name: shop.table(name).version for name in NAMES}
    clean_up(shop)
    for batch in (rows([1], 3), rows([2], 7, is_gone=True)):
        shop.tick(batch, count=1)
    clean_up(shop)
    assert len(shop.table("events").expire(timedelta(0), force=True).held_by) == 1
    assert shop.tick(rows([4], 8))["shop/totals"]["refresh"] == "incremental"
    assert shop.totals() == [(1, 3), (8, 4)]

    clean_up(shop)
    shop.table("orders").restore(deleted["orders"])
    shop.tick(rows([1], 4))
    assert shop.totals() == [(1, 3), (8, 4)]


def test_the_metadata_names_no_more_than_its_snapshots_need(shop):
    for at in range(3):
        shop.tick(rows([at, 10 + at], at).vstack(rows([20 + at], at, is_gone=True)))
    assert len(attached_state(shop, "orders")) == 3
    for name in NAMES:
        shop.table(name).expire(timedelta(0), force=True)
        assert attached_state(shop, name) == {
            each.name for each in Path(shop.table(name).uri).glob("_lake/state/*")
        }
    assert len(attached_state(shop, "orders")) == 1
    [hold] = shop.table("events").holds()
    shop.table("events").release_hold(hold.holder)
    assert (shop.table("events").holds(), theirs(shop, "events").metadata.statistics) == ([], [])


def test_state_goes_with_the_snapshots_that_another_engine_expires(tmp_path):
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}"}
    table = create_table("shop.t", rows([1]).schema, primary_key="id", catalog=catalog)
    for at in range(16):
        if at == 14:
            other = load_catalog("default", **catalog).load_table("shop.t")
            other.maintenance.expire_snapshots().by_ids(
                [each.snapshot_id for each in other.snapshots()[:-1]]
            ).commit()
        table.merge(rows([at], 5, is_gone=True), sequence_by="at", delete_when="is_gone")
    assert len(other.refresh().metadata.statistics) == len(other.snapshots()) == 3
    assert table.merge(rows([0], 4), sequence_by="at", delete_when="is_gone").rows_inserted == 0


def test_an_idle_run_names_what_an_earlier_release_left(shop):
    with (
        patch("dagster_lake.formats.iceberg.write.publish.unattached_state", return_value={}),
        patch("dagster_lake.table.metadata.holds._attachments", return_value=None),
    ):
        shop.tick(rows([1, 2]))
        shop.tick(rows([1], 5, is_gone=True))
    assert not any(theirs(shop, name).metadata.statistics for name in NAMES)
    for path in Path(shop.table("orders").uri).glob("_lake/state/*"):
        path.rename(path.with_suffix(".parquet"))
    shop.tick(None)
    clean_up(shop)
    assert len(shop.table("events").holds()) == 1
    assert shop.tick(rows([1], 3))["shop/orders"]["refresh"] == "incremental"
    assert shop.totals() == [(1, 2)]


@pytest.mark.parametrize("is_outside", [False, True])
def test_new_files_go_where_the_properties_say(tmp_path, row_updates, is_outside):
    home = tmp_path / "table"
    data, metadata = ((tmp_path if is_outside else home) / name for name in ("rows", "lists"))
    places = {"write.data.path": str(data), "write.metadata.path": f"file://{metadata}"}
    table = create_table(
        home,
        rows([1]).schema,
        "iceberg",
        "id",
        "at",
        row_updates=row_updates,
        table_properties=places | {"write.object-storage.enabled": "true"},
    )
    table.append(rows(range(100)))
    neighbour = create_table(tmp_path / "other", rows([1]).schema, "iceberg", table_properties=places)
    neighbour.append(rows([7]))
    table.merge(rows([1], 2))
    assert_others_agree(table)
    assert not [*home.glob("data/**/*"), *home.glob("metadata/*.avro")]
    assert len(list(data.glob("[01][01][01][01]/*/*/*/at=2/*.parquet"))) == 1

    table.delete("id < 100")
    table.compact(purge=True)
    table.expire(timedelta(0), force=True)
    assert len(list(data.rglob("*.parquet"))) == 1
    assert_rows(neighbour.scan(), rows([7]))


def test_a_file_elsewhere_that_is_not_ours_is_never_deleted(tmp_path):
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}"}
    places = {"write.data.path": f"file://{tmp_path}/rows"}
    table = create_table("shop.t", rows([1]).schema, catalog=catalog, table_properties=places)
    load_catalog("default", **catalog).load_table("shop.t").append(rows([1]).to_arrow())
    table.overwrite(rows([2]))
    table.expire(timedelta(0), force=True)
    assert len(list(tmp_path.glob("rows/*"))) == 2
    with pytest.raises(InputError, match=r"write\.data\.path is 's3://other'"):
        table.set_properties({"write.data.path": "s3://other"})


@pytest.mark.parametrize(
    "spelling", ["C:/lake/t", "file:/C:/lake/t", "C:\\lake\\t", "wasbs://c@a.blob.core.windows.net/t"]
)
def test_a_table_that_was_copied_from_another_system_is_read(tmp_path, spelling):
    """Its manifests spell the place in another way than its metadata."""
    place = "abfss://c@a.dfs.core.windows.net/t" if "://" in spelling else "file:///C:/lake/t"
    assert Files(Store(tmp_path), place).local(f"{spelling}/data/a.parquet") == "data/a.parquet"
    assert Store(tmp_path).inside(f"{spelling}/data/a.parquet") is None
    table = create_table(tmp_path / "t", rows([1]).schema, "iceberg")
    with (
        patch.object(Files, "recorded", lambda _, path: f"{spelling}/{path}"),
        patch.object(Files, "is_moved", False),
    ):
        table.append(rows([1]))
    newest = tmp_path / "t/metadata/v2.metadata.json"
    newest.write_text(json.dumps(json.loads(newest.read_text()) | {"location": place}))
    assert_rows(open_table(tmp_path / "t").scan(), rows([1]))


@pytest.mark.parametrize("format", ["delta", "iceberg", "hudi"])
def test_orphans_are_not_the_files_that_another_table_keeps_here(tmp_path, format):
    places = {"write.data.path": f"{tmp_path}/a/data"}
    host = create_table(tmp_path / "a", rows([1]).schema, format)
    guest = create_table(tmp_path / "b", rows([1]).schema, "iceberg", table_properties=places)
    for table in (host, guest):
        table.append(rows([1]))
    assert host.remove_orphans(timedelta(0), force=True) == []
    assert_rows(guest.scan(), rows([1]))


def test_a_hold_counts_when_the_metadata_has_lost_its_name(tmp_path, instance):
    shop = Shop(Pipeline(tmp_path, "iceberg", instance))
    for id in (1, 2):
        shop.tick(rows([id]), count=2)
    newest = Path(theirs(shop, "events").metadata_location.removeprefix("file://"))
    newest.write_text(json.dumps(json.loads(newest.read_text()) | {"statistics": []}))
    assert [hold.version for hold in shop.table("events").holds()] == [shop.table("events").version]


def test_an_empty_folder_table_is_not_taken_for_a_free_place(tmp_path, instance):
    create_table(tmp_path / "shop/events", rows([1]).schema)
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db"}
    Shop(Pipeline(tmp_path, None, instance, catalog=catalog)).tick(rows([1]), count=1)
    assert_rows(open_table(tmp_path / "shop/events").scan(), rows([1]))


@pytest.mark.parametrize("metadata", ["shared/metadata", "shared/lists", "lists"])
def test_orphans_are_not_removed_from_a_location_that_two_tables_have(tmp_path, metadata):
    def create(name, place):
        table = create_table(
            f"shop.{name}",
            rows([1]).schema,
            catalog={"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db"},
            location=f"file://{tmp_path}/{place}",
            table_properties={"write.metadata.path": f"file://{tmp_path}/{metadata}"},
        )
        table.append(rows([1]))
        return table

    one, other, apart = create("one", "shared"), create("other", "shared"), create("apart", "apart")
    with pytest.raises(UnsupportedError, match="another table"):
        one.remove_orphans(timedelta(0), force=True)
    assert apart.remove_orphans(timedelta(0), force=True) == []
    assert_rows(other.scan(), rows([1]))


def test_an_asset_does_not_leave_its_folder_for_a_strangers_table_of_its_name(tmp_path, instance):
    def run(catalog, id, **place):
        @lake_asset(key_prefix="shop", **place)
        def events():
            return rows([id])

        Pipeline(tmp_path / "lake", None, instance, catalog=catalog).run(events)

    catalog, folder = (
        {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db"},
        tmp_path / "lake/shop/events",
    )
    listed = create_table("shop.events", rows([1]).schema, catalog=catalog, location=f"file://{tmp_path}/t")
    listed.append(rows([100]))
    run(None, 1)
    with pytest.raises(InputError, match="`uri` or a `catalog_table`"):
        run(catalog, 2)
    run(catalog, 3, uri=str(folder))
    assert_rows(listed.scan(), rows([100]))
    run(catalog, 4, catalog_table="shop.events")
    run(catalog, 5)
    assert_rows(listed.scan(), rows([5]))
    assert_rows(open_table(folder).scan(), rows([3]))
