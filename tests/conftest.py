import json
import os
import re
import uuid
import zlib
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
from dagster_lake.table import removal
from tests import services
from tests.checks import IS_COMPLETE_RUN
from tests.orchestration.harness import Pipeline

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # It would ask Google about each bucket.
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "true"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

FORMATS = ["delta", "iceberg", "hudi"]


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture(params=["merge_on_read", "copy_on_write"])
def row_updates(request, monkeypatch):
    """Both ways to change a row. Tiny tables get masks and Polars' reader here, as large ones do."""
    monkeypatch.setattr(plain_reader, "FEWEST_ROWS", 0)
    monkeypatch.setattr(plain_reader, "_SPARSE", 2)
    monkeypatch.setattr(removal, "SMALL_FILE_ROWS", 0)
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
def folder(request, place, format):
    """The table suite runs on LAKE_TEST_STORE, or in a complete run with one format of each test on S3."""
    if request.path.parent.name != "table" or request.node.get_closest_marker("on_disk"):
        return place("disk")
    is_its_turn = IS_COMPLETE_RUN and format == _turn_of(request.node)
    return place(os.environ.get("LAKE_TEST_STORE") or ("s3" if is_its_turn else "disk"))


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
def pipeline(tmp_path, format, instance):
    instance.wipe()
    return Pipeline(tmp_path / "lake", format, instance)


def pytest_collection_modifyitems(items):
    """To stay quick, a short run gives each shared test one of the formats, by its name."""
    skip = pytest.mark.skip(reason="a short run gives each test one format, and .ci/run all three")
    for item in () if IS_COMPLETE_RUN else items:
        parameters = getattr(item, "callspec", None) and item.callspec.params
        if parameters and not _names_formats(item) and parameters.get("format") not in (None, _turn_of(item)):
            item.add_marker(skip)


def _turn_of(item):
    name = re.sub("|".join(FORMATS), "", item.name)
    return FORMATS[zlib.crc32(name.encode()) % len(FORMATS)]


def _names_formats(item):
    return any("format" in mark.args[0] for mark in item.iter_markers("parametrize"))


def pytest_terminal_summary(terminalreporter):
    if IS_COMPLETE_RUN and terminalreporter.stats.get("skipped"):
        terminalreporter.write_line("Skipping is not allowed in this run.", red=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if IS_COMPLETE_RUN and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
