"""A development lake reads production, and changes nothing there."""

import uuid
from datetime import timedelta
from pathlib import Path

import dagster as dg
import polars as pl
import pytest

from dagster_lake import (
    Audit,
    Changes,
    Expect,
    InputError,
    LakeComponent,
    LakeResource,
    StorageError,
    TableNotFoundError,
    build_maintenance_defs,
    build_mirror_asset,
    create_table,
    lake_asset,
    lake_source,
    lake_view,
)
from tests import services
from tests.checks import tuples
from tests.orchestration.harness import QUIET, Pipeline
from tests.safety.proxy import proxy


def rows(*ids):
    return pl.DataFrame({"id": ids, "at": ids}, {"id": int, "at": int})


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def assets(batches, factor=1, **place):
    @lake_asset(mode="append", **place)
    def events():
        return rows(*batches.pop(0))

    @lake_asset(
        mode="merge", primary_key="id", sequence_by="at", audits=[Audit.references("id", "events", "id")]
    )
    def orders(events: Changes):
        return events.upserts.with_columns(amount=pl.col("id") * factor)

    @lake_view
    def total(orders):
        return orders.select(pl.sum("amount"))

    return [events, orders, total]


@pytest.fixture
def production(tmp_path, format, instance):
    return Pipeline(tmp_path / "production" / "lake", format, instance)


@pytest.fixture
def dev(tmp_path, production):
    return Pipeline(tmp_path / "dev", None, production.instance, defer_to=production.lake)


def test_a_change_is_tried_on_productions_rows(production, dev, tmp_path, format):
    released, changed = assets([[1, 2], [3], [4], [5]]), assets([[7]], factor=10)
    production.run(*released)
    before = contents(tmp_path / "production")
    told = dev.run(*changed, select=changed[1:])
    assert (dev.rows("total"), dev.lake.table("orders").format) == ([(30,)], format)
    assert contents(tmp_path / "production") == before
    assert tuples(dev.lake.table("total").diff(production.lake.table("total")).deletes) == [(3,)]

    production.run(*released)
    told = dev.run(*changed, select=changed[1:])
    assert (told["orders"]["refresh"], dev.rows("total")) == ("incremental", [(60,)])

    for _ in range(2):
        production.run(*released)
    assert production.lake.table("events").expire(timedelta(0), force=True).held_by == []
    told = dev.run(*changed, select=changed[1:])["orders"]
    assert (told["refresh"], dev.rows("total")) == ("full", [(150,)])
    assert "history at the cursor is gone" in told["refresh_reason"]

    told = dev.run(*changed)["orders"]
    assert (told["refresh"], dev.rows("total")) == ("full", [(70,)])
    assert "'events' now comes from the development lake" in told["refresh_reason"]

    Path(dev.lake.table("orders").uri).rename(tmp_path / "gone")
    told = dev.run(*changed, select=changed[2:])["total"]
    assert (told["refresh"], dev.rows("total")) == ("full", [(15,)])
    assert "'orders' now comes from production" in told["refresh_reason"]


def test_a_consumer_of_changes_rebuilds_when_a_lookup_moves(production, dev):
    @lake_asset
    def rates():
        return pl.DataFrame({"rate": [rate]})

    @lake_asset(mode="append")
    def priced(events: Changes, rates: pl.LazyFrame):
        return events.upserts.select("id").join(rates, how="cross")

    production.source("events", rows(1))
    every, rate = [dg.AssetSpec("events"), rates, priced], 2
    production.run(*every[1:])
    assert [dev.run(*every, select=[priced])["priced"]["refresh"] for _ in range(2)] == ["full", "unchanged"]
    rate = 3
    told = dev.run(*every, select=[rates, priced])["priced"]
    assert (dev.rows("priced"), "'rates'" in told["refresh_reason"]) == ([(1, 3)], True)
    assert dev.run(*every, select=[priced])["priced"]["refresh"] == "unchanged"


@pytest.mark.parametrize("place", ["uri", "catalog_table", "catalog"])
def test_every_write_goes_under_the_development_root(tmp_path, instance, place, format):
    (folder := tmp_path / "production").mkdir()
    catalog = {"type": "sql", "uri": f"sqlite:///{folder}/catalog.db", "warehouse": folder.as_uri()}
    settings = {} if place == "uri" else {"catalog": catalog}
    format = format if place == "uri" else "iceberg"
    own = {"uri": {"uri": str(folder / "elsewhere")}, "catalog_table": {"catalog_table": "shop.events"}}.get(
        place, {}
    )
    rules = {"expect": [Expect("small", "id < 9", on_violation="quarantine")]}
    production = Pipeline(folder / "lake", format, instance, **settings)
    dev = Pipeline(tmp_path / "dev", format, instance, defer_to=folder / "lake", **settings)
    every = assets([[1, 2, 9], [3, 10], [4]], **own, **rules)
    every.append(
        build_mirror_asset("events", "iceberg" if format == "delta" else "delta", key="m", uri=folder / "m")
    )
    production.run(*every)
    before = contents(folder)

    def upkeep():
        maintenance = build_maintenance_defs(every, older_than=timedelta(0), force=True)
        defs = dg.Definitions.merge(dg.Definitions(every, resources=dev.resources), maintenance)
        assert defs.resolve_job_def("lake_maintenance").execute_in_process(QUIET, instance).success

    dev.run(*every, select=every[1:])
    assert dev.rows("m", "id") == dev.rows("events", "id") == [(1,), (2,)]
    upkeep()
    table = dev.lake.table("events")
    writes = [lambda: table.append(rows(5)), table.compact, lambda: table.expire(timedelta(0), force=True)]
    for write in writes + [lambda: table.create_tag("x")] * (format == "iceberg"):
        with pytest.raises(StorageError, match="a development lake only reads it"):
            write()
    for _ in range(2):
        dev.run(*every)
    result = dev.lake.rollback(every, before_run=dev.lake.table("events").history()[0].run_id)
    assert {each.table for each in result.tables if each.is_changed} == {"events", "orders", "total"}
    upkeep()
    assert (dev.rows("orders", "id"), dev.rows("events_quarantine", "id")) == ([(3,)], [(10,)])
    assert contents(folder) == before


def test_productions_start_version_and_quarantine_are_not_the_development_lakes(production, dev):
    source = production.source("source", rows(1))
    ins = {"source": dg.AssetIn(metadata={"start_version": source.version})}
    source.append(rows(2, 9))

    def copy(most):
        @lake_asset(
            mode="append", ins=ins, expect=[Expect("small", f"id < {most}", on_violation="quarantine")]
        )
        def copy(source: Changes):
            return source.upserts

        return copy

    production.run(copy(5))
    assert dev.rows("copy_quarantine", "id") == [(9,)]
    dev.run(dg.AssetSpec("source"), changed := copy(10), select=[changed])
    assert (dev.rows("copy", "id"), dev.rows("copy_quarantine")) == ([(1,), (2,), (9,)], None)


def test_a_moved_lookup_that_is_loaded_too_late_is_an_error(production, dev):
    @lake_asset(mode="append", deps=["rates"])
    def priced(events: Changes, lake: LakeResource):
        return events.upserts.join(lake.load("rates"), "id")

    every = [*(dg.AssetSpec(name) for name in ("events", "rates")), priced]
    for name in ("events", "rates"):
        production.source(name, rows(1))
    dev.run(*every, select=[priced])
    create_table(f"{dev.lake.root}/rates", rows().schema)
    with pytest.raises(InputError, match="'rates' now comes from the development lake"):
        dev.run(*every, select=[priced])


def test_an_outside_source_is_read_where_it_is_and_gets_no_hold(production, dev):
    outside = production.source("outside", rows(1))

    @lake_asset(mode="append")
    def copy(payments: Changes):
        return payments.upserts

    dev.run(lake_source("payments", uri=outside.uri), copy, select=[copy])
    assert (dev.rows("copy"), outside.holds()) == ([(1, 1)], [])
    with pytest.raises(TableNotFoundError, match=r"dev/nowhere.*Materialize"):
        dev.lake.table("nowhere")


@pytest.mark.part("stores")
@pytest.mark.smoke
def test_read_only_keys_are_enough_and_no_write_is_even_tried(buckets, format, instance, monkeypatch):
    root, released, changed = f"s3://tables/{uuid.uuid4().hex}", assets([[1, 2], [3]]), assets([], factor=10)
    production = Pipeline(f"{root}/production", format, instance, storage_options=buckets("s3"))
    monkeypatch.setenv("READER_SECRET", services.READER["secret"])
    with proxy(buckets("s3") | services.READER) as (options, requests):
        reader = LakeResource(
            root=production.lake.root, storage_options=options | {"secret": dg.EnvVar("READER_SECRET")}
        )
        dev = Pipeline(f"{root}/dev", format, instance, storage_options=buckets("s3"), defer_to=reader)
        for expected in (30, 60):
            production.run(*released)
            dev.run(*changed, select=changed[1:])
            assert dev.rows("total") == [(expected,)]
        assert {each.method for each in requests} <= {"GET", "HEAD"}
        with pytest.raises(StorageError, match="Access Denied"):
            reader.table("events").append(rows(9))
    assert not any(
        services.READER["secret"] in repr(instance.get_run_by_id(each)) for each in instance.get_run_ids()
    )


def test_the_settings_can_come_from_the_environment_and_from_yaml(production, tmp_path, monkeypatch):
    every = assets([[1]])
    production.run(*every)
    monkeypatch.setenv("PRODUCTION", production.lake.root)
    dev = Pipeline(tmp_path / "dev", None, production.instance, defer_to=dg.EnvVar("PRODUCTION"))
    dev.run(*every, select=every[2:])
    component = LakeComponent.resolve_from_dict({"root": dev.lake.root, "defer_to": production.lake.root})
    lake = component.build_defs(None).resources["lake"]
    assert [Path(lake.table(name).uri).parent.name for name in ("orders", "total")] == ["lake", "dev"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"root": "lake", "defer_to": "./lake/"}, "apart"),
        ({"root": "lake", "defer_to": "lake/production"}, "apart"),
        ({"root": "s3://b/lake/dev", "defer_to": "s3a://b/lake"}, "apart"),
        ({"catalog": {"type": "sql"}, "defer_to": "lake"}, "only under its `root`"),
        ({"root": "a", "defer_to": LakeResource(root="b", defer_to="c")}, "itself a development lake"),
        ({"root": "a", "defer_to": ""}, "names no place"),
    ],
)
def test_a_lake_that_could_reach_production_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        LakeResource(**settings).table("orders")
