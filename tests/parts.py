"""A pytest plugin that chooses the tests of a run. `make test-PART` sets LAKE_TEST_PART.

Unset, a run is quick: it gives each test one table format, and skips the tests that are marked with a part.
"""

import os
import re
import zlib
from collections import Counter

import pytest

FORMATS = ["delta", "iceberg", "hudi"]

PARTS = {
    "pipelines": "run long pipelines",
    "processes": "start many processes",
    "stores": "need servers for S3 and Azure",
    "catalogs": "need catalog servers",
    "interop": "need Spark with the formats' JARs",
    "trino": "need Trino",
    "spark": "need Spark or Sail",
    "neighbours": "need dg or other integrations",
    "browser": "need Chromium",
    "typing": "need mypy",
}
"""The values of `pytest.mark.part`, each with the reason why a quick run skips its tests."""

PART = os.environ.get("LAKE_TEST_PART", "quick")
IS_THOROUGH = PART not in ("quick", "smoke")
"""Whether tests run in every format, through Dagster, and with more examples."""


def format_for(item):
    """A test's format in a run that has time for only one, chosen by the test's name."""
    name = re.sub("|".join(FORMATS), "", item.name)
    return FORMATS[zlib.crc32(name.encode()) % len(FORMATS)]


def has_its_format(item):
    """False for the cases of a shared test that a quick run leaves to `make test-formats`."""
    if any("format" in mark.args[0] for mark in item.iter_markers("parametrize")):
        return True  # The test names its formats itself.
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("format") in (None, format_for(item))


def can_move_to_a_bucket(item):
    """The table suite runs on any store."""
    return (
        item.path.is_relative_to(item.config.rootpath / "tests" / "table")
        and "folder" in item.fixturenames
        and not item.get_closest_marker("on_disk")
    )


def _part_of(item):
    mark = item.get_closest_marker("part")
    if mark and mark.args[0] not in PARTS:
        raise pytest.UsageError(f"{item.nodeid} is in no known part. Choose from {', '.join(PARTS)}.")
    return mark.args[0] if mark else "formats"


def _is_selected(item):
    part = _part_of(item)
    if PART == "quick":
        return has_its_format(item)
    if PART == "smoke":
        return item.get_closest_marker("smoke") is not None and has_its_format(item)
    if PART == "stores" and can_move_to_a_bucket(item):
        return has_its_format(item)
    return PART in (part, "all")


def pytest_configure():
    if PART not in (known := ["quick", "smoke", "formats", *PARTS, "all"]):
        raise pytest.UsageError(f"LAKE_TEST_PART is {PART!r}. Choose from {', '.join(known)}.")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_selected(item)])
    items[:] = filter(_is_selected, items)
    for item in items if PART == "quick" else ():
        if (part := _part_of(item)) in PARTS:
            item.add_marker(pytest.mark.skip(reason=f"they {PARTS[part]} (make test-{part})"))


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in sorted(reasons.items()):
        terminalreporter.write_line(f"{count:3} skipped: {reason.removeprefix('Skipped: ')}")
    if PART == "quick":
        terminalreporter.write_line("Each shared test ran in one table format (make test-formats runs all).")
    elif reasons:
        terminalreporter.write_line("Only `make test` may skip a test.", red=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if PART != "quick" and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
