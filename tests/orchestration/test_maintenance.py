from datetime import UTC, datetime, timedelta

import dagster as dg
import polars as pl
import pytest

from benchmarks.soak import soak
from dagster_lake import Changes, Expect, InputError, build_maintenance_defs, lake_asset
from dagster_lake.table.metadata.holds import place_hold
from tests.checks import files_of
from tests.orchestration.harness import QUIET, shown

ROWS = pl.DataFrame({"id": range(200)})
NOW = {"older_than": timedelta(0), "force": True}


def appending(name, **options):
    return lake_asset(name=name, key_prefix="shop", mode="append", **options)(lambda: ROWS)


def definitions(pipeline, assets, **options):
    defs = dg.Definitions.merge(
        dg.Definitions(assets=assets, resources=pipeline.resources), build_maintenance_defs(assets, **options)
    )
    dg.Definitions.validate_loadable(defs)
    return defs


def run(pipeline, defs, job="lake_maintenance", config=None, **options):
    return defs.resolve_job_def(job).execute_in_process(
        {**QUIET, **(config or {})}, pipeline.instance, **options
    )


def test_each_table_gets_maintenance_assets_a_job_and_a_schedule(pipeline):
    used, unused = appending("a"), appending("b")
    defs = definitions(pipeline, [used, unused], cron_schedule="0 3 * * *")
    parents = {
        spec.key.path[-1]: {dep.asset_key.path[-1] for dep in spec.deps}
        for spec in defs.resolve_all_asset_specs()
    }
    assert (parents["a_compaction"], parents["a_expiry"]) == ({"a"}, {"a", "a_compaction"})
    [schedule] = defs.schedules
    tick = schedule.evaluate_tick(
        dg.build_schedule_context(
            scheduled_execution_time=datetime.now(UTC), repository_def=defs.get_repository_def()
        )
    )
    assert (schedule.cron_schedule, len(tick.run_requests)) == ("0 3 * * *", 1)

    for _ in range(3):
        pipeline.run(used)
    result = run(pipeline, defs)
    told = shown(result)
    assert (told["shop/a_compaction"]["files_removed"], told["shop/a_compaction"]["files_added"]) == (3, 1)
    assert told["shop/a_expiry"]["versions_expired"] == 0
    assert "skipped" in told["shop/b_expiry"]
    assert [each.passed for each in result.get_asset_check_evaluations()] == [True] * 8


def test_a_policy_applies_to_its_selection_and_runs_report_sizes(pipeline):
    hot, cold, own = appending("hot", group_name="hot"), appending("cold"), appending("own", group_name="hot")
    policies = [("group:hot", NOW), (own, {"keep_last": 99})]
    defs = definitions(pipeline, [hot, cold, own], policies=policies, health_checks=False)
    for _ in range(2):
        pipeline.run(hot, cold, own)
    told, table = shown(run(pipeline, defs)), pipeline.lake.table(hot)
    expired = [told[f"shop/{name}_expiry"]["versions_expired"] for name in ("hot", "cold", "own")]
    assert expired[0] >= 2
    assert expired[1:] == [0, 0]
    compaction, expiry = told["shop/hot_compaction"], told["shop/hot_expiry"]
    assert (compaction["files_before"], compaction["files_after"]) == (2, 1)
    assert compaction["bytes_after"] == table.snapshot().files()["size"].sum() < compaction["bytes_before"]
    assert (expiry["files_after"], expiry["bytes_after"]) == (
        len(files_of(table)),
        sum(files_of(table).values()),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"older_then": timedelta(1)}, "older_than"),
        ({"older_than": 7}, "older_than is 7. Input should be a valid timedelta"),
        ({"older_than": timedelta(0)}, "force=True"),
        ({"policies": {"shop/a": {"keep_last": 0}}}, "shop/a: .*keep_last"),
        ({"policies": {"shop/b": {}}}, "matches none"),
        ({"policies": {"group:none": {}}}, "matches none"),
    ],
)
def test_a_bad_policy_is_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        build_maintenance_defs([appending("a")], **options)


def test_the_sensor_runs_only_what_a_table_needs(pipeline):
    busy, quiet = appending("busy"), appending("quiet", primary_key="id")
    limits = {"max_small_files": 2, "max_old_versions": 4}
    defs = definitions(pipeline, [busy, quiet, appending("absent")], when_needed=True, **limits, **NOW)

    def tick():
        context = dg.build_sensor_context(
            pipeline.instance, definitions=defs, resources={"lake": pipeline.lake}
        )
        requests = defs.resolve_sensor_def("lake_maintenance_sensor").evaluate_tick(context).run_requests
        for request in requests:
            run(pipeline, defs, asset_selection=list(request.asset_selection))
        return {
            each.tags["lake/upkeep_reason"]: [key.path[-1] for key in each.asset_selection]
            for each in requests
        }

    pipeline.run(busy, quiet)
    pipeline.run(busy)
    assert tick() == {}
    pipeline.run(busy)
    assert tick() == {"3 small files": ["busy_compaction", "busy_expiry"]}
    pipeline.lake.table(quiet).delete("id < 60")
    assert tick() == {"30% dead rows": ["quiet_compaction", "quiet_expiry"]}
    for _ in range(5):
        pipeline.lake.table(busy).overwrite(ROWS)
    assert tick() == {"5 old versions": ["busy_expiry"]}
    assert tick() == {}


def test_health_checks_warn_and_maintenance_starts_no_work(pipeline):
    events = lake_asset(name="events", mode="append", primary_key="id")(lambda: ROWS)

    @lake_asset(mode="append")
    def copy(events: Changes):
        return events.frame.select("id")

    defs = definitions(pipeline, [events], max_small_files=1, max_lag=timedelta(0))

    def warnings():
        result = run(pipeline, defs, "__ASSET_JOB", asset_selection=[events.key])
        checks = result.get_asset_check_evaluations()
        assert {each.severity for each in checks} == {dg.AssetCheckSeverity.WARN}
        return {each.check_name: each.metadata for each in checks if not each.passed}

    assert warnings() == {}
    pipeline.run(events, copy, select=[copy])
    table = pipeline.lake.table(events)
    table.delete("id < 100")
    place_hold(table._handle, "absent", table._handle.head(), timedelta(hours=1))
    [hold] = [path for path in files_of(table) if b'"absent"' in path.read_bytes()]
    aged = table.holds()[-1].model_copy(update={"renewed_at": datetime.now(UTC) - timedelta(days=1)})
    hold.write_text(aged.model_dump_json())
    found = warnings()
    assert found["lake_small_files"]["lake/small_files"].value == 2
    assert found["lake_dead_rows"]["lake/dead_share"].value == 0.25
    assert found["lake_consumer_lag"]["lake/commits_behind"].value == 2
    assert "absent" in found["lake_holds"]["lake/lapsing"].value

    before = pipeline.run(events, copy, select=[copy])["copy"]
    assert shown(run(pipeline, defs)).keys() == {"events_compaction", "events_expiry"}
    after = pipeline.run(events, copy, select=[copy])["copy"]
    assert (after["refresh"], after["data_version"]) == ("unchanged", before["data_version"])


def test_the_restore_job_brings_back_a_version_and_says_so(pipeline):
    asset = appending("a")
    defs = definitions(pipeline, [asset])
    first, second = (pipeline.run(asset)["shop/a"] for _ in range(2))

    def restore(**config):
        return run(pipeline, defs, "lake_maintenance_restore", {"ops": {"restore": {"config": config}}})

    with pytest.raises(InputError, match="`version` or `timestamp`"):
        restore(asset="shop/a")
    with pytest.raises(InputError, match="Choose from 'shop/a'"):
        restore(asset="a", version="1")
    told = shown(restore(asset="shop/a", version=first["version"]))["shop/a"]
    assert (len(pipeline.rows(asset)), told["rows_deleted"]) == (200, 200)
    assert told["data_version"] not in (first["data_version"], second["data_version"])


def quarantining(**options):
    rows = pl.DataFrame({"id": [1, -1]})
    rule = Expect("positive", "id > 0", on_violation="quarantine")
    return lake_asset(name="t", mode="append", expect=[rule], schema_mode="merge", **options)(lambda: rows)


def file_count(pipeline, name):
    return len(pipeline.lake.table(name).snapshot().files())


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_quarantine_table_is_maintained_with_its_asset(pipeline, tmp_path, is_elsewhere):
    asset = quarantining(uri=tmp_path / "elsewhere" if is_elsewhere else None)
    policy = {"zorder_by": ["id", "extra"], "max_small_files": 1, **NOW}
    maintenance = build_maintenance_defs(["t"], when_needed=True, health_checks=False, **policy)
    defs = dg.Definitions.merge(dg.Definitions(resources=pipeline.resources), maintenance)
    for _ in range(2):
        pipeline.run(asset)
    table = pipeline.lake.table("t")
    table.append(pl.DataFrame({"id": [2], "extra": [1]}), schema_mode="merge")
    table.compact(zorder_by=policy["zorder_by"])
    context = dg.build_sensor_context(pipeline.instance, definitions=defs, resources={"lake": pipeline.lake})
    [request] = defs.resolve_sensor_def("lake_maintenance_sensor").evaluate_tick(context).run_requests
    assert request.tags["lake/upkeep_reason"] == "2 small files in quarantine"
    run(pipeline, defs, asset_selection=list(request.asset_selection))
    stored = files_of(pipeline.lake.table("t_quarantine"))
    assert len([path for path in stored if path.suffix == ".parquet" and "_delta_log" not in path.parts]) == 1
    pipeline.run(asset)
    assert pipeline.rows("t_quarantine", "id") == [(-1,)] * 3


def test_a_table_that_only_has_the_name_of_a_quarantine_is_left_alone(pipeline):
    asset = lake_asset(name="t")(lambda: ROWS)
    pipeline.run(asset)
    pipeline.source("t_quarantine", ROWS).append(ROWS)
    run(pipeline, definitions(pipeline, [asset], health_checks=False))
    assert file_count(pipeline, "t_quarantine") == 2


def test_a_quarantine_table_that_is_listed_is_left_to_its_own_assets(pipeline):
    asset, listed = quarantining(), dg.AssetSpec("t_quarantine")
    for _ in range(2):
        pipeline.run(asset)
    defs = definitions(pipeline, [asset, listed], health_checks=False)
    run(pipeline, defs, asset_selection=[dg.AssetKey("t_compaction")])
    assert [file_count(pipeline, name) for name in ("t", "t_quarantine")] == [1, 2]


@pytest.mark.part("pipelines")
def test_a_short_soak_levels_off(tmp_path, format):
    report = soak(tmp_path, format, ticks=18, lag=3, maintenance_every=3)
    assert report.faults(timed=False, slack=1.5) == []
