import json
import os
import uuid
from contextlib import ExitStack
from functools import cache
from itertools import count

import dagster as dg
import fsspec
import pytest
from hypothesis import HealthCheck, settings
from upath import UPath

from dagster_lake import create_table
from dagster_lake.storage import plain_reader
from dagster_lake.table.transaction import row_deletes
from tests import services
from tests.orchestration.below_dagster import PipelineBelowDagster
from tests.orchestration.harness import Pipeline
from tests.parts import FORMATS, IS_THOROUGH, PART, can_move_to_a_bucket

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # It would ask Google about each bucket.
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "true"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _quick_runs_do_not_wait_for_the_disk(monkeypatch):
    """Syncing takes a seventh of the time, and only a power cut could show the difference."""
    if not IS_THOROUGH:
        monkeypatch.setattr(os, "fsync", os.fstat)  # It still fails on a closed file.


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture(params=["merge_on_read", "copy_on_write"])
def row_updates(request, monkeypatch):
    """Both ways to change a row. Tiny tables get masks and Polars' reader here, as large ones do."""
    monkeypatch.setattr(plain_reader, "FEWEST_ROWS", 0)
    monkeypatch.setattr(plain_reader, "_SPARSE", 2)
    monkeypatch.setattr(row_deletes, "SMALL_FILE_ROWS", 0)
    return request.param


@pytest.fixture(scope="session")
def buckets():
    """Gives the storage options for a protocol, whose server starts when it is first needed."""
    with ExitStack() as servers:
        yield cache(lambda protocol: servers.enter_context(services.bucket(protocol)))


@pytest.fixture
def place(tmp_path, buckets, monkeypatch):
    """Gives an empty folder on "disk" or in a bucket, whose keys this process and its children find."""

    def place(store):
        if store == "disk":
            return tmp_path
        name = {"az": "abfs"}.get(store, store)
        monkeypatch.setitem(fsspec.config.conf, name, buckets(store))
        monkeypatch.setenv(f"FSSPEC_{name.upper()}", json.dumps(buckets(store)))
        return UPath(f"{store}://tables/{uuid.uuid4().hex}", use_listings_cache=False)

    return place


@pytest.fixture
def folder(request, place):
    """The table suite runs on LAKE_TEST_STORE, which `make test-stores` takes to be S3."""
    store = os.environ.get("LAKE_TEST_STORE", "s3" if PART == "stores" else "disk")
    return place(store if can_move_to_a_bucket(request.node) else "disk")


@pytest.fixture
def make_table(folder, format):
    """Create a table for a frame's schema, and append the frame."""
    numbers = count()

    def make(rows, **options):
        table = create_table(f"{folder}/table{next(numbers)}", rows.schema, format=format, **options)
        table.append(rows)
        return table

    return make


@pytest.fixture(scope="session")
def instance():
    """Wiping one takes far less time than making one."""
    return dg.DagsterInstance.ephemeral()


@pytest.fixture
def pipeline(request, tmp_path, format, instance):
    marks = {mark.name for mark in request.node.iter_markers()}
    if "below_dagster" in marks and "through_dagster" not in marks and not IS_THOROUGH:
        return PipelineBelowDagster(tmp_path / "lake", format, instance)
    instance.wipe()
    return Pipeline(tmp_path / "lake", format, instance)
