"""Credentials that run out, and buckets that are not plain S3. The catalog is Iceberg's own REST server."""

import gc
import json
import pickle
import uuid
from datetime import timedelta
from urllib.request import Request, urlopen

import dagster as dg
import fsspec
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from dagster_lake import (
    Changes,
    CommitUnknownError,
    StorageError,
    UnsupportedError,
    build_maintenance_defs,
    create_table,
    lake_asset,
    open_table,
)
from dagster_lake.formats.catalogs.access import catalog_store
from dagster_lake.formats.catalogs.directory import aws_credentials
from dagster_lake.storage.cache.memory import MEMORY
from dagster_lake.storage.store import Store
from tests import services
from tests.catalogs.shop import Shop, rows
from tests.checks import assert_rows, before_publish
from tests.orchestration.harness import QUIET, Pipeline, shown

pytestmark = [pytest.mark.part("catalogs"), pytest.mark.xdist_group("catalogs")]


def new_table(catalog, schema=None, **options):
    return create_table(
        f"n{uuid.uuid4().hex}.t", schema or rows([1]).schema, catalog=catalog.settings, **options
    )


def stored(moto, table):
    listed = services.aws_client("s3", moto).list_objects_v2(Bucket="lake", Prefix=table.uri.split("/", 3)[3])
    return {each["Key"] for each in listed.get("Contents", ())}


def test_a_write_and_a_lazy_scan_outlast_their_credentials(bucket, vending):
    bucket.takes_own_keys = False
    large = pl.DataFrame({"id": np.random.default_rng(0).integers(0, 2**62, 1_500_000)})
    table = new_table(vending, large.schema)

    def batches():
        for _ in range(2):
            yield from large.to_arrow().to_batches()
            bucket.tokens.clear()

    table.append(pa.RecordBatchReader.from_batches(large.to_arrow().schema, batches()))
    lazy, store = table.scan(), pickle.dumps(table._handle.store)
    for read, expected in [
        (lambda: lazy.select(pl.col("id").max()).collect().item(), large["id"].max()),
        (lambda: len(pickle.loads(store).names("data")), 1),  # As a worker does.
    ]:
        bucket.tokens.clear()
        MEMORY.clear()
        assert read() == expected


def test_renewals_leak_no_clients(bucket, vending):
    client_class = fsspec.get_filesystem_class("s3")

    def clients():
        gc.collect()
        return sum(isinstance(each, client_class) for each in gc.get_objects())

    table, before = new_table(vending), clients()
    for id in range(5):
        bucket.tokens.clear()
        table.append(rows([id]))
    assert clients() - before <= 1
    assert_rows(table.scan(), rows(range(5)))


def test_own_keys_count_where_the_catalog_gives_only_an_endpoint(bucket, vending):
    vending.gives_keys = False
    table = new_table(vending, storage_options={"key": "own", "secret": "own-secret"})
    table.append(rows([1]))
    assert_rows(table.scan(), rows([1]))


@pytest.mark.parametrize("status", [400, 403])
def test_a_refused_commit_is_a_plain_failure_that_leaves_no_file(moto, vending, status):
    table = new_table(vending, primary_key="id")
    table.append(rows([1, 2]))
    before, vending.refusals = stored(moto, table), [status] * 2
    with pytest.raises(StorageError, match="the catalog refused to commit"):
        table.merge(rows([1], 2, is_gone=True), sequence_by="at", delete_when="is_gone")
    assert stored(moto, table) == before

    vending.refusals = [502, status, status]
    with pytest.raises(CommitUnknownError):  # The first try may still land.
        table.append(rows([3]))
    assert stored(moto, table) > before


def test_a_refusal_of_a_commit_that_landed_deletes_nothing(vending):
    table, vending.refusals = new_table(vending), [-400]
    assert table.append(rows([1])).committed
    MEMORY.clear()
    assert_rows(table.scan(), rows([1]))


def test_a_catalog_that_takes_no_attachments_still_takes_the_rows(vending, caplog):
    table, vending.refusals = new_table(vending, primary_key="id"), [400]
    table.merge(rows([1], 2, is_gone=True).vstack(rows([2])), sequence_by="at", delete_when="is_gone")
    assert table.scan().collect()["id"].to_list() == [2]
    assert "may delete its state" in caplog.text


def test_a_writer_whose_attachments_were_refused_still_sees_holds(vending, instance):
    table, vending.takes_statistics = new_table(vending, primary_key="id"), False
    table.merge(rows([1], 2, is_gone=True).vstack(rows([2])), sequence_by="at", delete_when="is_gone")
    key = table._handle.name.split(".")

    @lake_asset(mode="merge", primary_key="id", key_prefix=key[0], ins={"source": dg.AssetIn(key)})
    def follower(source: Changes):
        return source.upserts

    pipeline = Pipeline(None, None, instance, catalog=vending.settings)
    for id in (3, 4):
        table.append(rows([id]))
        pipeline.run(follower, dg.AssetSpec(key), select=[follower])
    assert [hold.version for hold in table.holds()] == [table.version]


def test_every_snapshot_is_loaded_whatever_the_settings_ask(vending):
    vending.settings["snapshot-loading-mode"] = "refs"
    table = new_table(vending)
    table.append(rows([1]))
    first = table.version
    table.overwrite(rows([2]))
    assert table.remove_orphans(timedelta(0), force=True) == []
    assert_rows(table.scan(version=first), rows([1]))


@pytest.mark.parametrize("spelled", [dict, json.dumps])
def test_an_endpoint_in_client_kwargs_gets_the_vended_keys(bucket, spelled):
    given = aws_credentials("vended", "secret", bucket.vend())
    options = {"client_kwargs": spelled({"endpoint_url": bucket.options["endpoint_url"]})}
    store = catalog_store("s3://lake/t", options, settings={}, given=given, vend=lambda: given)
    assert store.client.fs.client_kwargs["endpoint_url"] == bucket.options["endpoint_url"]


def test_a_path_in_another_azure_account_is_out_of_reach():
    home = "abfss://c@one.dfs.core.windows.net/t"
    store = Store(home, {"account_key": "a2V5"})  # No request is made.
    assert store.inside("wasbs://c@one.blob.core.windows.net/t/a.parquet") == "a.parquet"
    elsewhere = "abfss://c@other.dfs.core.windows.net/t/a.parquet"
    assert store.inside(elsewhere) is None
    with pytest.raises(StorageError, match="another file system"):
        store.resolve(elsewhere)


def test_a_pipeline_runs_in_a_bucket_that_neither_lists_nor_deletes(bucket, vending, instance):
    bucket.kind = "table"
    shop = Shop(Pipeline(None, None, instance, catalog=vending.settings), f"n{uuid.uuid4().hex}")
    shop.tick(rows([1, 2, -1]))
    first = shop.table("orders").version
    shop.tick(rows([1], 5, is_gone=True))
    shop.tick(rows([1, 3], 3))
    assert shop.totals() == [(1, 2), (3, 3)]
    assert shop.table("orders_quarantine").scan().collect()["id"].to_list() == [-1]

    orders, name = shop.table("orders"), f"{shop.prefix}.events"
    assert (len(orders.history()), len(orders.holds())) == (3, 1)
    assert orders.scan(version=first).collect()["id"].sort().to_list() == [1, 2]
    assert orders.changes(first).deletes.collect()["id"].to_list() == [1]
    events = open_table(name, catalog=vending.settings)
    with before_publish(events, lambda: open_table(name, catalog=vending.settings).append(rows([8]))):
        events.append(rows([9]))
    assert events.compact().committed
    with pytest.raises(UnsupportedError, match="neither lists nor deletes"):
        events.expire()

    upkeep = build_maintenance_defs(shop.assets, "0 0 * * *")
    defs = dg.Definitions.merge(dg.Definitions(shop.assets, resources=shop.pipeline.resources), upkeep)
    run = defs.resolve_job_def(upkeep.schedules[0].job_name).execute_in_process(QUIET)
    assert sum("cleans up by itself" in each.get("skipped", "") for each in shown(run).values()) == 3
    shop.tick(None)
    assert shop.totals() == [(1, 19), (3, 3)]


@pytest.mark.parametrize("name", ["fast--use1-az4--x-s3", "behind-a-gateway"])
def test_a_directory_bucket_lists_whole_folders_in_any_order(moto, bucket, format, name):
    bucket.kind, count = "directory", 42 if (format, name) == ("delta", "behind-a-gateway") else 3
    urlopen(Request(f"{moto}/{name}", method="PUT")).close()
    options = bucket.options
    table = create_table(f"s3://{name}/{uuid.uuid4().hex}", rows([1]).schema, format, storage_options=options)
    for id in range(count):
        table.append(rows([id]))
    table.expire(timedelta(0), force=True)
    MEMORY.clear()
    assert_rows(open_table(table.uri, options).scan(), rows(range(count)))
