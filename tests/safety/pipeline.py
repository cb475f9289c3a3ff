"""A job for other processes to run, and to be killed in."""

import os

import dagster as dg
import fsspec
import polars as pl

from dagster_lake import Changes, LakeIOManager, lake_asset, lake_view
from tests.orchestration.execution.retry_jobs import lake
from tests.orchestration.harness import QUIET


@lake_asset(mode="append")
def bronze():
    return pl.DataFrame({"id": range(150), "n": 1})


@lake_asset(mode="append")
def silver(bronze: Changes):
    return bronze.upserts


@lake_view()
def gold(silver: pl.LazyFrame):
    return silver.group_by("id").agg(pl.col("n").sum())


def job():
    resources, jobs = {"io_manager": LakeIOManager(lake=lake())}, [dg.define_asset_job("tick")]
    defs = dg.Definitions(
        [bronze, silver, gold], resources=resources, jobs=jobs, executor=dg.in_process_executor
    )
    return defs.resolve_job_def("tick")


def run(environment, storage, started, selection=None):
    os.environ.update(environment)
    fsspec.config.conf.update(storage)
    with dg.DagsterInstance.from_config(os.environ["TEST_HOME"]) as instance:
        assets = selection and [dg.AssetKey(selection)]
        job()
        started.wait()
        dg.execute_job(dg.reconstructable(job), instance, QUIET, asset_selection=assets)
