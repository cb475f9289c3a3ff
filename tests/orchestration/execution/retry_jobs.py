"""Jobs that Dagster can load again in another process. Files in TEST_FOLDER make their steps fail."""

import os
import signal
from pathlib import Path

import dagster as dg
import polars as pl

from dagster_lake import Changes, LakeIOManager, LakeResource, lake_asset


class FailingAfterCommit(LakeIOManager):
    def handle_output(self, context, obj):
        super().handle_output(context, obj)
        for trigger in Path(os.environ["TEST_FOLDER"]).glob(f"*.{context.step_key}"):
            trigger.unlink()
            if trigger.stem == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if trigger.stem == "retry":
                raise dg.RetryRequested(max_retries=1)
            raise dg.Failure("failed after the commit")


@lake_asset(mode="append")
def bronze():
    return pl.DataFrame({"id": [1, 2]})


@lake_asset(mode="append")
def silver(bronze: Changes):
    return bronze.upserts


def lake():
    return LakeResource(root=dg.EnvVar("TEST_FOLDER"), format=dg.EnvVar("TEST_FORMAT"))


def _job(executor):
    resources = {"io_manager": FailingAfterCommit(lake=lake())}
    defs = dg.Definitions(
        [bronze, silver], resources=resources, jobs=[dg.define_asset_job("tick")], executor=executor
    )
    return defs.resolve_job_def("tick")


def job():
    return _job(dg.in_process_executor)


def multiprocess_job():
    return _job(dg.multiprocess_executor)
