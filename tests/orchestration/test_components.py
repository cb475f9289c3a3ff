"""A project whose lake is declared in `defs.yaml`, driven by `dg`."""

import json
import subprocess
import sys

import dagster as dg
import polars as pl
import pytest

from dagster_lake import LakeComponent, create_table, open_table
from tests.checks import tuples
from tests.services import with_neighbours

PROJECT = """
[project]
name = "shop"
version = "0"
[tool.dg]
directory_type = "project"
[tool.dg.project]
root_module = "shop"
"""
ASSET = """
from dagster_lake import lake_view

@lake_view()
def my_table(outside_table):
    return outside_table
"""
DEFINITIONS = """
from pathlib import Path
import dagster as dg

defs = dg.load_from_defs_folder(path_within_project=Path(__file__).parent)
"""
COMPONENTS = ["LakeComponent", "LakeMaintenanceComponent", "LakeSourcesComponent", "LakeSqlViewsComponent"]


@pytest.mark.part("neighbours")
def test_components_are_listed_scaffolded_and_run(tmp_path):
    environment = with_neighbours()
    environment |= {"PYTHONPATH": f"{environment['PYTHONPATH']}:{tmp_path}/src", "HOME": str(tmp_path)}
    (tmp_path / ".config").mkdir()
    (tmp_path / ".config" / "dg.toml").write_text("[cli.telemetry]\nenabled = false\n")
    environment["DAGSTER_DG_UPDATE_CHECK_ENABLED"] = "0"
    defs = tmp_path / "src" / "shop" / "defs"
    defs.mkdir(parents=True)
    for path, text in {
        "pyproject.toml": PROJECT,
        defs / "asset.py": ASSET,
        defs / "__init__.py": "",
        defs.parent / "__init__.py": "",
        defs.parent / "definitions.py": DEFINITIONS,
    }.items():
        (tmp_path / path).write_text(text)

    def run(*arguments):
        command = [sys.executable, "-c", "from dagster_dg_cli.cli import main; main()", *arguments]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)

    listed = run("list", "components", "--json")
    assert all(f'"dagster_lake.{name}"' in listed for name in COMPONENTS)
    for name in COMPONENTS:
        run("scaffold", "defs", f"dagster_lake.{name}", name.lower())
    sources = defs / "lakesourcescomponent" / "defs.yaml"
    sources.write_text(sources.read_text().replace("watch: false", "watch: true"))
    found = json.loads(run("list", "defs", "--json"))
    assert [each["name"] for each in (*found["schedules"], *found["sensors"])] == [
        "lake_maintenance_schedule",
        "lake_sensor",
    ]
    create_table(tmp_path / "path/to/table", {"id": pl.Int64}, "hudi").append(pl.DataFrame({"id": [1]}))
    run("launch", "--assets", "my_table,my_table_compaction,my_table_expiry")
    assert tuples(open_table(tmp_path / "lake" / "my_table").scan()) == [(1,)]


def test_a_components_secrets_stay_in_the_environment():
    component = LakeComponent(
        root="s3://bucket", storage_options={"endpoint_url": "x"}, storage_secrets={"secret": "NAME"}
    )
    options = component.build_defs(None).resources["lake"].storage_options
    assert (options["endpoint_url"], type(options["secret"])) == ("x", dg.EnvVar)
    with pytest.raises(ValueError, match="rooot"):
        LakeComponent(rooot="lake")
