"""`make test-spark` runs this suite once for each LAKE_TEST_SPARK: "cluster" on S3, and "sail" on disk."""

import json
import os
import uuid

import pytest

from dagster_lake import LakeIOManager, LakeResource
from dagster_lake.table.spark import executor
from tests.spark import engines

ENGINE = os.environ.get("LAKE_TEST_SPARK", "cluster")


@pytest.fixture(scope="session")
def remote():
    if ENGINE != "sail":
        yield None
        return
    with engines.sail() as url:
        yield url


@pytest.fixture(scope="session")
def session(remote, tmp_path_factory, buckets):
    if remote:
        yield (connected := executor.spark_session(remote))
        connected.stop()
        return
    keys = {"spark.executorEnv.FSSPEC_S3": json.dumps(buckets("s3"))}
    with engines.local_cluster(tmp_path_factory.mktemp("spark"), **keys) as started:
        yield started


@pytest.fixture
def folder(session, place):
    return place("s3" if ENGINE == "cluster" else "disk")


@pytest.fixture
def pipeline(pipeline, folder, format, remote):
    pipeline.lake = LakeResource(root=f"{folder}/{uuid.uuid4().hex}", format=format, spark_remote=remote)
    pipeline.resources = {"lake": pipeline.lake, "io_manager": LakeIOManager(lake=pipeline.lake)}
    return pipeline


@pytest.fixture
def spread(session):
    """A Polars frame as a Spark frame of two partitions."""

    def spread(frame):
        rows = session.createDataFrame((frame if frame.height else frame.clear(1)).to_arrow())
        return (rows if frame.height else rows.limit(0)).repartition(2)

    return spread


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    """Tiny tables get several tasks and buckets, as large ones do."""
    monkeypatch.setattr(executor, "TASK_BYTES", 10_000)
    monkeypatch.setattr("dagster_lake.table.spark.write.BUCKET_BYTES", 8_000)  # It imports pyspark.
