from datetime import timedelta

import dagster as dg
import pytest

from dagster_lake import ConflictError
from tests.orchestration.execution import retry_jobs
from tests.orchestration.harness import QUIET, shown


@pytest.fixture
def run(tmp_path, format, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    monkeypatch.setenv("TEST_FORMAT", format)
    with dg.instance_for_test() as instance:

        def run(trigger=None, *, again=None, from_failure=True, job=retry_jobs.job, tags=None):
            if trigger:
                (tmp_path / trigger).touch()
            options = again and dg.ReexecutionOptions(again.run_id)
            if again and from_failure:
                options = dg.ReexecutionOptions.from_failure(again.run_id, instance)
            return dg.execute_job(dg.reconstructable(job), instance, QUIET, tags, reexecution_options=options)

        yield run


def sizes():
    return [retry_jobs.lake().table(name).scan().collect().height for name in ("bronze", "silver")]


@pytest.mark.parametrize("step", ["bronze", "silver"])
def test_a_step_retry_finds_and_reports_its_commit(run, step):
    run()
    result = run(f"retry.{step}")
    assert result.success
    assert sizes() == [4, 4]
    told = shown(result)[step]
    assert (told["rows_inserted"], told["version"]) == (2, str(retry_jobs.lake().table(step).version))
    assert "earlier attempt" in told["refresh_reason"]


def test_re_execution_from_failure_writes_once_whatever_came_between(run):
    failed = run("fail.bronze")
    assert not failed.success
    run()
    failed_again = run("fail.bronze", again=failed)
    assert run(again=failed_again).success
    assert run(again=failed).success
    assert sizes() == [4, 4]


def test_re_execution_reads_the_version_that_its_upstream_left(run):
    run()
    failed = run("fail.silver")
    bronze = retry_jobs.lake().table("bronze")
    pinned = bronze.version
    bronze.append(bronze.scan())
    assert shown(run(again=failed))["silver"]["versions_read"] == f"bronze={pinned}"


def test_a_step_that_succeeded_writes_again_unless_the_retry_is_automatic(run):
    failed = run("fail.silver")
    run(again=failed, from_failure=False, tags={"dagster/retry_number": "1"})
    assert sizes() == [2, 2]
    run(again=failed, from_failure=False)
    assert sizes() == [4, 4]


def test_a_retry_does_not_guess_when_its_commit_may_have_expired(run):
    run()
    failed = run("fail.bronze")
    bronze = retry_jobs.lake().table("bronze")
    bronze.compact()
    bronze.release_hold(bronze.holds()[0].holder)
    bronze.expire(timedelta(0), force=True)
    assert shown(run("fail.silver", again=failed))["bronze"]["refresh"] == "unchanged"
    run()
    bronze.expire(timedelta(0), force=True)
    retried = run(again=failed)
    if bronze.format == "hudi":  # Its timeline outlasts its versions, so the commit is still found.
        assert shown(retried)["bronze"]["refresh"] == "unchanged"
    else:
        assert ConflictError.__name__ in retried.failure_data_for_node("bronze").error.to_string()
    assert bronze.scan().collect().height == 6


@pytest.mark.part("processes")
def test_a_killed_process_is_re_executed_without_writing_twice(run):
    killed = run("kill.bronze", job=retry_jobs.multiprocess_job)
    assert not killed.success
    assert run(again=killed, job=retry_jobs.multiprocess_job).success
    assert sizes() == [2, 2]


def test_a_manual_re_execution_after_an_automatic_retry_writes_again(run):
    retried = run(again=run("fail.silver"), tags={"dagster/retry_number": "1"})
    run(again=retried, from_failure=False)
    assert sizes() == [4, 4]
