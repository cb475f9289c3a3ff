"""A view's state through a purge, damage and an upgrade."""

from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest

from dagster_lake import lake_view
from dagster_lake.table.state import runs
from dagster_lake.table.state.run_file import RunFile
from dagster_lake.views import refresh
from tests.checks import assert_rows

pytestmark = pytest.mark.below_dagster


def latest(source):
    return source.sort("id").unique("g", keep="last")


view = lake_view(name="view")(latest)


@pytest.fixture
def source(pipeline, monkeypatch):
    monkeypatch.setattr(runs, "_LOWEST_ROWS", 2)
    rows = pl.DataFrame({"id": range(12)}).with_columns(g=pl.col("id") % 4, name=pl.format("name {}", "id"))
    table = pipeline.source("source", rows, primary_key="id")
    pipeline.run(view)
    return table


def state_files(pipeline):
    return list(Path(pipeline.lake.table("view").uri, "_lake/state").iterdir())


def stored_names(pipeline):
    store = pipeline.lake.table("view")._handle.store
    files = [RunFile(store, int(path.stem, 16)) for path in state_files(pipeline)]
    return {name for run in files for block in run.read(run.index) for name in block["name"]}


def test_a_purge_erases_a_row_that_was_only_in_reserve(pipeline, source):
    source.delete("id = 1")
    pipeline.run(view)
    table = pipeline.lake.table("view")
    table.expire(timedelta(0), force=True)
    assert "name 1" in stored_names(pipeline)
    table.compact(purge=True)
    table.expire(timedelta(0), force=True)
    assert "name 1" not in stored_names(pipeline)
    source.delete("id = 9")
    assert pipeline.run(view)["view"]["refresh"] == "incremental"
    assert_rows(table.scan(), latest(source.scan().collect()))


@pytest.mark.parametrize("place", [0, 30, -20])
def test_a_damaged_state_file_rebuilds_the_view(pipeline, source, place):
    [path] = state_files(pipeline)
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    source.delete("id = 9")
    assert "missing or damaged" in pipeline.run(view)["view"]["refresh_reason"]
    source.delete("id = 5")
    assert pipeline.run(view)["view"]["refresh"] == "incremental"
    assert_rows(pipeline.lake.table("view").scan(), latest(source.scan().collect()))


def test_state_of_another_form_rebuilds_the_view_once(pipeline, source, monkeypatch):
    monkeypatch.setattr(refresh, "_CURRENT_FORMAT", refresh._CURRENT_FORMAT + 1)
    assert "Another release" in pipeline.run(view)["view"]["refresh_reason"]
    assert pipeline.run(view)["view"]["refresh"] == "unchanged"
