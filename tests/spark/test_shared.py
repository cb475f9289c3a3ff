"""The table suite's own tests of merges and overwrites, with each frame handed over as a Spark frame."""

from functools import partialmethod

import pytest

from dagster_lake import Table
from tests.parts import format_for
from tests.table.api import test_basics
from tests.table.merge import test_cdc, test_upsert

pytestmark = pytest.mark.part("spark")

_LEFT_OUT = (
    "key_hashes",
    "reads_only",
    "mostly_dead",
    "ties_go_to_the_later",
    "keeps_the_first_row",
    "any_delivery",
    "outside_its_condition",
)
"""Those with no frame, those that watch this process, and those that count on a frame's order."""


def _taken(module, wanted=""):
    return {
        name: staticmethod(test)
        for name, test in vars(module).items()
        if name.startswith("test_") and wanted in name and not any(each in name for each in _LEFT_OUT)
    }


TestMerges = type(
    "TestMerges",
    (),
    {**_taken(test_upsert), "table": pytest.fixture(staticmethod(test_upsert.table.__wrapped__))},
)
TestCdc = type(
    "TestCdc", (), {**_taken(test_cdc), "table": pytest.fixture(staticmethod(test_cdc.table.__wrapped__))}
)
TestOverwrites = type("TestOverwrites", (), _taken(test_basics, "overwrite"))


@pytest.fixture
def format(request):
    """A job takes seconds, so the tests take the formats in turn."""
    return format_for(request.node)


@pytest.fixture(autouse=True)
def _on_spark(spread, monkeypatch):
    def write(table, method, rows, *arguments, **options):
        return method(table, spread(rows.lazy().collect()), *arguments, **options)

    for name in ("merge", "merge_history", "overwrite"):
        monkeypatch.setattr(Table, name, partialmethod(write, getattr(Table, name)))
