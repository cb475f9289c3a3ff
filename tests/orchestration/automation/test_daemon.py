"""With the real daemon, an outside append reaches gold, and an idle lake starts no run."""

import os
import sys
from pathlib import Path

import dagster as dg
import polars as pl
import pytest

from dagster_lake import create_table, open_table
from tests.checks import tuples
from tests.parts import FORMATS
from tests.services import eventually, running

ROW = pl.DataFrame({"group": ["a"], "v": [1]})


@pytest.mark.part("processes")
def test_gold_follows_an_outside_table_and_then_rests(tmp_path):
    (tmp_path / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
    own = {"DAGSTER_HOME": str(tmp_path), "LAKE_ROOT": str(tmp_path), "LAKE_FORMATS": " ".join(FORMATS)}
    tables = [create_table(tmp_path / "outside" / format, ROW.schema, format) for format in FORMATS]
    command = [
        Path(sys.executable).with_name("dagster-daemon"),
        "run",
        "-m",
        "tests.orchestration.automation.automated",
    ]

    def ticks():
        states = instance.all_instigator_state()
        assert len(states) == 2
        return [instance.get_ticks(each.instigator_origin_id, each.selector_id) for each in states]

    def after_idle_ticks():
        """The runs so far, once both sensors have looked twice more."""
        before = [len(each) for each in eventually(ticks)]

        def have_ticked():
            assert all(len(each) > count + 2 for each, count in zip(ticks(), before, strict=True))

        eventually(have_ticked)
        return instance.get_runs()

    def runs_at_rest():
        """A change that is seen while a run is under way is owed one more run."""
        runs = instance.get_runs()
        assert all(run.is_success for run in runs)
        assert len(after_idle_ticks()) == len(runs)
        return len(runs)

    def gold_is(total):
        assert all(
            tuples(open_table(tmp_path / format / "gold").scan()) == [("a", total)] for format in FORMATS
        )
        assert all(run.is_success for run in instance.get_runs())

    with (
        dg.DagsterInstance.from_config(str(tmp_path)) as instance,
        running(command, env=os.environ | own, cwd=Path(__file__).parents[3]),
    ):
        after_idle_ticks()
        for total in (1, 2):
            for table in tables:
                table.append(ROW)
            eventually(lambda total=total: gold_is(total))
        runs = eventually(runs_at_rest)
        assert all(table.compact().committed for table in tables)
        assert len(after_idle_ticks()) == runs
