import os
import random
import time

import dagster as dg
import fsspec
import polars as pl
import pytest

from dagster_lake.formats.hudi.write import lock
from tests.checks import assert_others_agree, tuples
from tests.orchestration.harness import QUIET
from tests.safety import pipeline
from tests.safety.effort import IS_STRESS, PROCESSES, report


@pytest.fixture(
    params=[
        pytest.param("disk", marks=pytest.mark.part("processes")),
        pytest.param("s3", marks=pytest.mark.part("stores")),
    ]
)
def start(request, place, tmp_path, format, monkeypatch):
    environment = {
        "TEST_HOME": str(tmp_path),
        "TEST_FOLDER": str(place(request.param)),
        "TEST_FORMAT": format,
    }
    for pair in environment.items():
        monkeypatch.setenv(*pair)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.1)
    (tmp_path / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")

    def start(count=1, selection=None):
        started = PROCESSES.Barrier(count + 1)
        processes = [
            PROCESSES.Process(
                target=pipeline.run, args=[environment, dict(fsspec.config.conf), started, selection]
            )
            for _ in range(count)
        ]
        for each in processes:
            each.start()
        started.wait(120)
        return processes

    return start


def execute(instance, **options):
    assert dg.execute_job(dg.reconstructable(pipeline.job), instance, QUIET, **options).success


def assert_applied(ticks):
    bronze, silver, gold = (pipeline.lake().table(name) for name in ("bronze", "silver", "gold"))
    assert [each.scan().select(pl.len()).collect().item() for each in (bronze, silver)] == [150 * ticks] * 2
    assert set(tuples(gold.scan(), "n")) == {(ticks,)}
    assert_others_agree(gold)


def test_a_run_killed_at_any_moment_is_re_executed_exactly_once(start, tmp_path, format):
    dice, ticks, kills = random.Random(format), 1, []
    is_remote = "://" in os.environ["TEST_FOLDER"]
    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        execute(instance)
        while len(kills) < (20 if IS_STRESS else 5 if is_remote else 2):
            [process], step = start(), dice.choice(["bronze", "silver", "gold"])
            ticks += 1
            while process.is_alive() and not _has_started(instance, step):
                time.sleep(0.01)
            time.sleep(dice.uniform(0, 0.6 if is_remote else 0.25))
            process.kill()
            process.join()
            [run] = instance.get_runs(limit=1)
            if not run.is_success:
                instance.report_run_failed(run)  # As Dagster's run monitoring does.
                done = instance.get_records_for_run(run.run_id, of_type=dg.DagsterEventType.STEP_SUCCESS)
                if len(done.records) < 3:
                    execute(
                        instance, reexecution_options=dg.ReexecutionOptions.from_failure(run.run_id, instance)
                    )
                    kills.append(step)
            assert_applied(ticks)
    report(f"kills {format}", kills=len(kills))


def _has_started(instance, step):
    runs = instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED]))
    events = (
        instance.get_records_for_run(run.run_id, of_type=dg.DagsterEventType.STEP_START) for run in runs
    )
    return any(each.event_log_entry.step_key == step for found in events for each in found.records)


def test_runs_of_one_asset_at_once_apply_each_change_once(start, tmp_path, format):
    rounds = 5 if IS_STRESS else 1
    with dg.DagsterInstance.from_config(str(tmp_path)) as instance:
        execute(instance)
        for _ in range(rounds):
            execute(instance, asset_selection=[dg.AssetKey("bronze")])
            for process in start(2, "silver"):
                process.join()
        assert all(run.is_success for run in instance.get_runs())
        execute(instance, asset_selection=[dg.AssetKey("gold")])
    assert_applied(1 + rounds)
    report(f"twin runs {format}", rounds=rounds)
