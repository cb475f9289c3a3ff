import os
import re
import zlib
from itertools import count

import dagster as dg
import pytest
from hypothesis import HealthCheck, settings

from dagster_lake import create_table
from dagster_lake.table import removal
from tests.checks import IS_COMPLETE_RUN
from tests.orchestration.harness import Pipeline

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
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
    """Both ways to change a row. Files of any size get masks, so that tiny tables take that path too."""
    monkeypatch.setattr(removal, "SMALL_FILE_ROWS", 0)
    return request.param


@pytest.fixture
def make_table(tmp_path, format):
    """Create a table for a frame's schema, and append the frame."""
    numbers = count()

    def make(rows, **options):
        table = create_table(tmp_path / f"table{next(numbers)}", rows.schema, format=format, **options)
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
        if parameters and "format" in parameters and not _names_formats(item):
            name = re.sub("|".join(FORMATS), "", item.name)
            if parameters["format"] != FORMATS[zlib.crc32(name.encode()) % len(FORMATS)]:
                item.add_marker(skip)


def _names_formats(item):
    return any("format" in mark.args[0] for mark in item.iter_markers("parametrize"))


def pytest_terminal_summary(terminalreporter):
    if IS_COMPLETE_RUN and terminalreporter.stats.get("skipped"):
        terminalreporter.write_line("Skipping is not allowed in this run.", red=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if IS_COMPLETE_RUN and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
