"""Every reader finds an asset's table in one place, and no two assets write one table."""

import dagster as dg
import polars as pl
import pytest

from dagster_lake import (
    Expect,
    InputError,
    LakeIOManager,
    LakeResource,
    build_lake_sensor,
    build_maintenance_defs,
    create_table,
    lake_asset,
    lake_source,
)
from tests.orchestration.automation.test_sources import Watch
from tests.orchestration.harness import QUIET, shown

QUARANTINES = {"expect": [Expect("positive", "n > 0", on_violation="quarantine")]}


def asset(key, n=1, **options):
    return lake_asset(key=key.split("/"), **options)(lambda: pl.DataFrame({"n": [n]}))


def catalog(folder):
    return {"type": "sql", "uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}


def materialize(lake, assets, selection=None, **resources):
    resources = {"lake": lake, "io_manager": LakeIOManager(lake=lake), **resources}
    return dg.materialize(assets, selection=selection, resources=resources, run_config=QUIET)


def test_all_readers_follow_an_asset_that_moves_away_and_back(pipeline, tmp_path):
    home, source = asset("orders", 3), lake_source("orders")
    copy = lake_asset(name="copy")(lambda orders: orders)
    watch = Watch(pipeline, [source, copy], build_lake_sensor([source]))
    pipeline.run(asset("orders", 1))
    for writer, n, uri in (
        (asset("orders", 2, uri=tmp_path / "moved"), 2, f"{tmp_path}/moved"),
        (home, 3, f"{pipeline.lake.root}/orders"),
    ):
        pipeline.run(writer)
        names = "orders", dg.AssetSpec("orders", metadata={"team": "shop"}), source, home, writer
        assert {pipeline.lake.table(each).uri for each in names} == {uri}
        assert pipeline.lake.load(source, pl.DataFrame).rows() == [(n,)]
        assert watch.tick(runs=False) == [("copy", None)]
        pipeline.run(source, copy)
        assert pipeline.rows("copy") == [(n,)]
        seen = pipeline.instance.fetch_observations(source.key, limit=2).records
        assert [each.asset_observation.metadata["dagster/uri"].value for each in seen] == [uri, uri]


def test_a_table_that_another_writer_made_can_be_left_behind(pipeline, tmp_path):
    pipeline.source("orders", pl.DataFrame({"n": [1]}))
    materialize(pipeline.lake, [asset("orders", 2, uri=tmp_path / "moved")])
    assert pipeline.rows("orders") == [(2,)]


def test_a_key_that_has_passed_to_a_source_finds_the_sources_table(pipeline, tmp_path):
    pipeline.run(asset("orders", uri=tmp_path / "former"))
    table = create_table(f"{pipeline.lake.root}/orders", {"n": pl.Int64}, pipeline.lake.format)
    assert pipeline.rows("orders") == [(1,)]
    table.append(pl.DataFrame({"n": [2]}))
    assert pipeline.rows("orders") == [(2,)]


def test_maintenance_by_key_finds_the_table_of_a_lake_with_no_root(tmp_path):
    lake, orders = LakeResource(catalog=catalog(tmp_path)), asset("orders", catalog_table="shop.sold")
    materialize(lake, [orders])
    defs = dg.Definitions.merge(
        dg.Definitions([orders], resources={"lake": lake}),
        build_maintenance_defs(["orders"], health_checks=False),
    )
    told = shown(defs.resolve_job_def("lake_maintenance").execute_in_process(QUIET))
    assert told["orders_compaction"]["files_after"] == 1


@pytest.mark.parametrize(
    ("settings", "one", "other"),
    [
        ({}, ("a", {"uri": "out"}), ("b", {"uri": "file://{}/x/../out/"})),
        ({}, ("a", {"uri": "{}/link/b"}), ("b", {})),
        ({}, ("a", {"uri": "memory://bucket/t/"}), ("b", {"uri": "memory://bucket/t"})),
        ({"layout": "dagster-deltalake"}, ("eu/shop/a", {}), ("us/shop/a", {})),
        ({"catalog": catalog}, ("a", {"catalog_table": "b"}), ("b", {})),
        ({"catalog": catalog}, ("a.b/c", {}), ("a/b/c", {})),
        ({}, ("a", QUARANTINES), ("a_quarantine", {"uri": "out"})),
        ({}, ("a", {"uri": "out", **QUARANTINES}), ("b", {"uri": "out_quarantine"})),
    ],
)
def test_two_assets_with_one_table_are_refused(tmp_path, monkeypatch, settings, one, other):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "lake")
    settings = {name: each(tmp_path) if callable(each) else each for name, each in settings.items()}
    lake = LakeResource(root=tmp_path / "lake", **settings)
    assets = [
        asset(key, **{name: each.format(tmp_path) if name == "uri" else each for name, each in given.items()})
        for key, given in (one, other)
    ]
    for first, second in (assets, assets[::-1]):
        names = (each.key.to_user_string() for each in (first, second))
        with pytest.raises(InputError, match="asset {} and .*asset {} have the same .*Rename".format(*names)):
            materialize(lake, assets, [first])
    assert not list(tmp_path.glob("**/*.parquet"))


def test_assets_clash_whichever_way_the_lake_writes_them(tmp_path):
    lake, uri = LakeResource(root=tmp_path), str(tmp_path / "a")

    @dg.asset(metadata={"uri": uri}, io_manager_key="memory")
    def stores_itself(lake: LakeResource) -> dg.MaterializeResult:
        return lake.store(pl.DataFrame({"n": [1]}))

    resources = {"memory": dg.InMemoryIOManager(), "second": LakeIOManager(lake=lake, preview_rows=0)}
    for other in (stores_itself, asset("b", uri=uri, io_manager_key="second")):
        with pytest.raises(InputError, match="have the same folder"):
            materialize(lake, [asset("a"), other], ["a"], **resources)


def test_only_what_the_lake_writes_can_clash(tmp_path):
    lake = LakeResource(root=tmp_path / "lake", layout="dagster-deltalake")

    @dg.asset(key=["report", "shop", "a"])
    def report(lake: LakeResource) -> dg.MaterializeResult:
        return dg.MaterializeResult()

    written = [asset("us/shop/a", 2), asset("us/shop/a_quarantine")]
    moved = asset("eu/shop/a", uri=tmp_path / "moved")
    others = [
        report,
        moved,
        lake_source("source/shop/a"),
        asset("memory/shop/a", io_manager_key="memory"),
        asset("far/shop/a", io_manager_key="far"),
    ]
    far = LakeIOManager(lake=LakeResource(root=tmp_path / "far", layout="dagster-deltalake"))
    materialize(lake, [moved])
    materialize(lake, [*written, *others], written, memory=dg.InMemoryIOManager(), far=far)
    assert [lake.load(key, pl.DataFrame).item() for key in ("eu/shop/a", "us/shop/a")] == [1, 2]


def test_a_renamed_asset_keeps_its_table(pipeline):
    pipeline.run(asset("old", mode="append"))
    pipeline.run(asset("new", 2, mode="append", uri=f"{pipeline.lake.root}/old"))
    assert pipeline.rows("new") == [(1,), (2,)]
