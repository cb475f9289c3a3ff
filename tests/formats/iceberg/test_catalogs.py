from datetime import timedelta
from unittest.mock import patch

import dagster as dg
import polars as pl
import pytest
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table.update import SetPropertiesUpdate

from dagster_lake import (
    Changes,
    CommitUnknownError,
    InputError,
    LakeIOManager,
    LakeResource,
    StorageError,
    TableExistsError,
    TableNotFoundError,
    UnsupportedError,
    create_table,
    lake_asset,
    lake_view,
    open_table,
)
from tests import services
from tests.checks import assert_rows, before_publish, tuples
from tests.orchestration.harness import QUIET, shown

pytestmark = pytest.mark.xdist_group("catalogs")
needs_server = pytest.mark.part("catalogs")


def rows(ids, v):
    return pl.DataFrame({"id": ids}).with_columns(v=pl.lit(v), point=pl.struct(x="id"))


def on_s3(endpoint):
    keys = {"access-key-id": services.KEY, "secret-access-key": services.SECRET, "region": "us-east-1"}
    return {
        "s3.endpoint": endpoint,
        **{f"{scope}.{key}": value for scope in ("s3", "client") for key, value in keys.items()},
    }


def sqlite(folder):
    return {"type": "sql", "uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}


def s3_options(endpoint):
    return {"key": services.KEY, "secret": services.SECRET, "endpoint_url": endpoint}


@pytest.fixture(
    scope="module",
    params=[
        "sqlite",
        pytest.param("postgresql", marks=needs_server),
        pytest.param("rest", marks=[needs_server, pytest.mark.smoke]),
        pytest.param("iceberg's rest", marks=needs_server),
        pytest.param("glue", marks=needs_server),
    ],
)
def lake(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("warehouse")
    if request.param == "sqlite":
        yield LakeResource(catalog=sqlite(folder))
    elif request.param == "postgresql":
        with services.postgresql() as url:
            yield LakeResource(catalog={**sqlite(folder), "uri": url})
    elif request.param == "iceberg's rest":
        with services.iceberg_rest(f"file://{folder}") as endpoint:
            yield LakeResource(catalog={"type": "rest", "uri": endpoint})
    elif request.param == "rest":
        with services.seaweedfs() as (s3, rest):
            # Its table buckets refuse a `_lake/` folder, so the tables go in an ordinary one.
            services.aws_client("s3", s3).create_bucket(Bucket="plain")
            signing = {
                "rest.sigv4-enabled": "true",
                "rest.signing-name": "s3",
                "rest.signing-region": "us-east-1",
            }
            catalog = {"type": "rest", "uri": rest, "prefix": "lake", **signing, **on_s3(s3)}
            yield LakeResource(root="s3://plain", catalog=catalog, storage_options=s3_options(s3))
    else:
        with services.moto() as endpoint:
            catalog = {"type": "glue", "glue.endpoint": endpoint, "warehouse": "s3://lake", **on_s3(endpoint)}
            yield LakeResource(catalog=catalog)


def test_a_pipeline_runs_in_a_catalog_beside_pyiceberg(lake):
    batches = [rows(range(200), "a"), rows([1, 300], "b"), rows([2], "gone")]

    @lake_asset(mode="append", key_prefix="shop")
    def events():
        return batches.pop(0)

    @lake_asset(mode="merge", primary_key="id", sequence_by="v", delete_when="v = 'gone'", key_prefix="shop")
    def orders(events: Changes):
        return events.upserts

    @lake_view(incremental="require")
    def totals(orders):
        return orders.group_by("v").len()

    theirs = load_catalog("default", **lake.catalog)
    while batches:
        run = dg.materialize(
            [events, orders, totals], resources={"io_manager": LakeIOManager(lake=lake)}, run_config=QUIET
        )
        if len(batches) == 1:
            outside = theirs.load_table("shop.events")
            outside.append(rows([400], "c").to_arrow().cast(outside.schema().as_arrow()))
            lake.table("shop/orders").compact()
            lake.table("shop/orders").expire(timedelta(0), force=True)
    assert (shown(run)["totals"]["refresh"], shown(run)["totals"]["table_name"]) == (
        "incremental",
        "default.totals",
    )
    assert tuples(lake.table("totals").scan()) == [("a", 198), ("b", 2), ("c", 1)]
    assert_rows(theirs.load_table("shop.orders").scan().to_arrow(), lake.table("shop/orders").scan())


def test_a_catalogs_table_evolves_races_and_expires(lake):
    catalog, location = lake.catalog, lake.root and f"{lake.root}/direct/table"
    with pytest.raises(TableNotFoundError, match=r"direct\.table"):
        open_table("direct.table", catalog=catalog)
    table = create_table(
        "direct.table",
        rows([1], "a").schema,
        primary_key="id",
        partition_by="v",
        catalog=catalog,
        location=location,
    )
    with pytest.raises(TableExistsError):
        create_table("direct.table", rows([1], "a").schema, catalog=catalog)
    first = table.append(rows([1], "a")).version
    table.create_tag("first")
    with before_publish(table, lambda: open_table("direct.table", catalog=catalog).merge(rows([2], "b"))):
        assert table.merge(rows([2], "c")).rows_updated == 1
    table.set_layout(partition_by="bucket(2, id)", sort_by="id desc")
    table.rename_column("v", "w")
    table.append(rows([3], "d").rename({"v": "w"}).with_columns(extra=1), schema_mode="merge")
    assert len(table.expire(timedelta(0), force=True).files_deleted) == 1

    theirs = load_catalog("default", **catalog).load_table("direct.table")
    assert tuples(table.scan(), "id", "w") == [(1, "a"), (2, "c"), (3, "d")]
    assert_rows(theirs.scan().to_arrow(), table.scan())
    assert {snapshot.snapshot_id for snapshot in theirs.snapshots()} == {first, table.version}
    assert_rows(table.scan(version="first"), rows([1], "a"))


def test_two_expiries_at_once_both_succeed(tmp_path):
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}"}
    table = create_table("ns.table", rows([1], "a").schema, catalog=catalog)
    for id in range(3):
        table.append(rows([id], "a"))
    real, others = SqlCatalog.commit_table, [open_table("ns.table", catalog=catalog)]

    def commit_table(*arguments):
        while others:
            others.pop().expire(timedelta(0), force=True)
        return real(*arguments)

    with patch.object(SqlCatalog, "commit_table", commit_table):
        table.expire(timedelta(0), force=True)
    assert not others
    assert len(table.history()) == 1
    assert tuples(table.scan(), "id") == [(0,), (1,), (2,)]


def test_a_catalogs_table_is_read_but_never_written_by_folder(lake):
    location, endpoint = lake.root and f"{lake.root}/ns/table", lake.catalog.get("s3.endpoint")
    table = create_table("ns.table", rows([1], "a").schema, catalog=lake.catalog, location=location)
    table.append(rows([1], "a"))
    by_folder = open_table(table.uri, endpoint and s3_options(endpoint))
    assert_rows(by_folder.scan(), rows([1], "a"))
    for write in (
        lambda: by_folder.append(rows([2], "b")),
        lambda: by_folder.expire(timedelta(0), force=True),
    ):
        with pytest.raises(UnsupportedError, match="belongs to a catalog"):
            write()


def test_formats_mix_under_one_root(tmp_path):
    bronze = lake_asset(name="bronze", mode="append", format="delta")(lambda: rows([1], "a"))
    gold = lake_view(name="gold")(lambda bronze: bronze.group_by("v").len())
    lake = LakeResource(root=tmp_path / "lake", catalog=sqlite(tmp_path))
    for _ in range(2):
        dg.materialize([bronze, gold], resources={"io_manager": LakeIOManager(lake=lake)}, run_config=QUIET)
    assert [lake.table(name).format for name in ("bronze", "gold")] == ["delta", "iceberg"]
    assert open_table("gold", catalog=sqlite(tmp_path)).uri == str(tmp_path / "lake" / "gold")
    assert tuples(lake.table("gold").scan()) == [("a", 2)]


def materialize_orders(lake, key, format):
    orders = lake_asset(name="orders", mode="append", format=format)(lambda: rows([key], "a"))
    dg.materialize([orders], resources={"io_manager": LakeIOManager(lake=lake)}, run_config=QUIET)


def test_adding_a_catalog_does_not_hide_the_tables_under_the_root(tmp_path):
    materialize_orders(LakeResource(root=tmp_path / "lake"), 1, "iceberg")
    lake = LakeResource(root=tmp_path / "lake", catalog=sqlite(tmp_path))
    materialize_orders(lake, 2, "iceberg")
    assert_rows(lake.table("orders").scan(), rows([1, 2], "a"))


def test_another_format_does_not_start_a_second_table_beside_the_catalogs(tmp_path):
    lake = LakeResource(root=tmp_path / "lake", catalog=sqlite(tmp_path))
    materialize_orders(lake, 1, "iceberg")
    with pytest.raises(InputError, match="its format is iceberg, not delta"):
        materialize_orders(lake, 2, "delta")


def test_a_delta_table_needs_a_folder(tmp_path):
    with pytest.raises(InputError, match="Give the resource a `root`"):
        materialize_orders(LakeResource(catalog=sqlite(tmp_path), format="delta"), 1, None)


def test_a_catalog_that_fails_is_not_taken_for_no_table_and_keeps_its_secrets(tmp_path):
    settings = {"type": "sql", "uri": f"sqlite://user:hunter2@/{tmp_path}/catalog.db"}
    with pytest.raises(StorageError, match="the catalog could not load it") as raised:
        open_table("ns.table", catalog=settings)
    assert "hunter2" not in str(raised.value)


def test_a_commit_that_may_still_land_keeps_its_files(tmp_path):
    table = create_table("ns.table", rows([1], "a").schema, catalog=sqlite(tmp_path))
    real, in_flight = SqlCatalog.commit_table, []

    def commit_table(catalog, theirs, *arguments):
        in_flight.append((catalog, theirs, *arguments))
        real(catalog, theirs, (), (SetPropertiesUpdate(updates={"owner": "them"}),))
        raise TimeoutError

    with patch.object(SqlCatalog, "commit_table", commit_table), pytest.raises(CommitUnknownError):
        table.append(rows([1], "a"))
    real(*in_flight[0])
    assert_rows(table.scan(), rows([1], "a"))


def test_expiry_spares_another_table_in_the_same_folder(tmp_path):
    for name in ("old", None):
        table = create_table("ns.table", rows([1], "a").schema, catalog=sqlite(tmp_path))
        table.append(rows([1], "a"))
        table.append(rows([2], "a"))
        if name:
            load_catalog("default", **sqlite(tmp_path)).rename_table("ns.table", f"ns.{name}")
    table.expire(timedelta(0), force=True)
    assert_rows(open_table("ns.old", catalog=sqlite(tmp_path)).scan(), rows([1, 2], "a"))
