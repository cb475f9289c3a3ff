"""Editors, mypy and `help` see every option of every public call, and each call has an example that runs."""

import inspect
import re
import shutil
import subprocess
import sys
import textwrap
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import polars as pl
import pytest
import yaml

import dagster_lake
from dagster_lake import LakeError, LakeResource, create_table, lake_asset, lake_source, lake_view

PROJECT = Path(__file__).parent.parent
EXPORTS = {name: getattr(dagster_lake, name) for name in dagster_lake.__all__}
CALLS = {
    name: each
    for name, each in EXPORTS.items()
    if not (inspect.isclass(each) and issubclass(each, LakeError))
}
CALLS |= {
    f"{name}.{member}": getattr(owner, member)
    for name, owner in CALLS.items()
    if inspect.isclass(owner)
    for member in vars(owner)
    if inspect.isroutine(getattr(owner, member, None))
    and not member.startswith(("_", "model_"))
    and member not in ("build_defs", "settings", "load_input", "handle_output")  # These serve Dagster.
}

# The same program, once as it should be and once with each fault in place of the text before it.
PROGRAM = """
from datetime import timedelta
from pathlib import Path
import dagster as dg
import polars as pl
from dagster_lake import *

@lake_asset(mode="merge", primary_key="id", audits=[Audit.unique("id")], automation_condition=on_new_data())
def orders(events: Changes) -> pl.LazyFrame:
    return events.upserts

@lake_view(incremental="require", cluster_by=["id"])
def totals(orders: pl.LazyFrame) -> pl.LazyFrame:
    return orders

@lake_view
def bare(orders: pl.LazyFrame) -> pl.LazyFrame:
    return orders

lake = LakeResource(root=Path("lake"), storage_options={})
dev = LakeResource(root="dev", defer_to=lake)
manager = LakeIOManager(lake=lake, preview_rows=0)
source = lake_source("payments", catalog_table="finance.payments", owners=["team:finance"])
files = build_ingest_asset("files", "landing", schema_mode="merge")
mirror = build_mirror_asset(orders, "iceberg", table_properties={})
sensor = build_lake_sensor([source], run_tags={})
nightly = build_maintenance_defs([orders], older_than=timedelta(days=1), when_needed=True)
chosen = build_maintenance_defs([orders], policies={orders: {"purge": True}})
rows: pl.LazyFrame = lake.load(orders, columns=["id"])
table = create_table("t", {"id": pl.Int64}, bloom_filters="id")
table.set_layout(target_size=1)
table.merge(rows, skip_unchanged=True)
everything = dg.Definitions(assets=[orders, totals, bare, source, files, mirror], sensors=[sensor])
"""
FAULTS = {
    "primary_key=": "primary_keys=",
    'incremental="require"': 'incremental="always"',
    "storage_options=": "storage_option=",
    "preview_rows=": "preview=",
    "owners=": "owner=",
    "schema_mode=": "mode=",
    "table_properties={}": 'primary_key="id"',
    "run_tags=": "tags=",
    "timedelta(days=1)": "1",
    '"purge"': '"purged"',
    "columns=": "column=",
    "bloom_filters=": "bloom_filter=",
    "target_size=": "target_sise=",
    "skip_unchanged=": "skip=",
}


@pytest.mark.part("typing")
@pytest.mark.smoke
def test_mypy_takes_a_right_program_and_rejects_each_misspelt_option(tmp_path):
    wrong = PROGRAM
    for right, fault in FAULTS.items():
        assert PROGRAM.count(right) == 1
        wrong = wrong.replace(right, fault)
    (tmp_path / "right.py").write_text(PROGRAM)
    (tmp_path / "wrong.py").write_text(wrong)
    command = [sys.executable, "-m", "mypy", tmp_path / "right.py", tmp_path / "wrong.py"]
    printed = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True).stdout
    faulty = [at for at, line in enumerate(PROGRAM.splitlines(), 1) if any(each in line for each in FAULTS)]
    found = {(name, int(line)) for name, line in re.findall(r"(\w+)\.py:(\d+): error", printed)}
    assert found == {("wrong", line) for line in faulty}, printed


def parameters_of(call):
    return inspect.signature(call).parameters


def test_dagsters_own_arguments_are_all_declared():
    assert parameters_of(dg.asset).keys() - {"compute_fn", "kwargs"} <= parameters_of(lake_asset).keys()
    assert parameters_of(dg.asset).keys() - {"compute_fn", "kwargs"} <= parameters_of(lake_view).keys()
    assert (
        parameters_of(dg.AssetSpec).keys() - {"partitions_def", "kwargs"} <= parameters_of(lake_source).keys()
    )


@pytest.mark.parametrize("name", CALLS)
def test_every_option_is_described(name):
    call = CALLS[name]
    if hasattr(call, "model_fields"):
        assert [key for key, each in call.model_fields.items() if not each.description] in ([], ["lake"])
    elif not inspect.isclass(call) or call in (dagster_lake.Expect, dagster_lake.Audit):
        dagsters = {*parameters_of(dg.asset), *parameters_of(dg.AssetSpec), "compute_kind", "is_virtual"}
        passes_on = name in ("lake_asset", "lake_view", "lake_source") or name.startswith("build_sql")
        passes_on |= name.endswith("_asset")
        wanted = parameters_of(call).keys() - {"self", "function", *(dagsters if passes_on else ())}
        assert wanted <= set(re.findall(r"^    (\w+): ", inspect.getdoc(call), re.MULTILINE))


def write_model(folder):
    (folder / "models").mkdir()
    (folder / "models" / "all_orders.sql").write_text("FROM orders")


def example_of(call):
    [_, rest] = inspect.getdoc(call).split("Example::\n")
    return textwrap.dedent(rest.partition("\nKeyword Args:")[0])


@pytest.mark.parametrize("name", [name for name in CALLS if name.endswith("Component")])
def test_a_components_example_builds(name, tmp_path):
    write_model(tmp_path)
    example = yaml.safe_load(example_of(CALLS[name]))
    assert example["type"] == f"dagster_lake.{name}"
    component = CALLS[name].resolve_from_dict(example["attributes"])
    built = component.build_defs(SimpleNamespace(path=tmp_path))
    assert built.resources or built.assets


@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith(("Component", ".to_spark"))])
def test_a_calls_example_runs(name, tmp_path, monkeypatch):
    run_example(name, tmp_path, monkeypatch)


def run_example(name, folder, monkeypatch, **names):
    """tests/spark runs those of `to_spark`."""
    monkeypatch.chdir(folder)
    write_model(Path(folder))
    names |= {"Path": Path, "__file__": str(Path(folder) / "definitions.py")}
    rows = pl.DataFrame(
        {"order_id": [1, 2], "region": ["EU", "US"], "amount": [9.5, 3.0], "updated_at": [1, 2]},
        schema_overrides={"order_id": pl.Int32},
    )
    table = create_table(
        "lake/orders", rows.schema, "delta" if "constraint" in name else "iceberg", "order_id"
    )
    table.append(rows)
    Path("exports/orders").mkdir(parents=True)
    rows.write_parquet("exports/orders/all.parquet")

    @lake_view
    def revenue(orders):
        return orders.group_by("region").agg(pl.col("amount").sum())

    names |= {"table": table, "rows": rows, "lake": LakeResource(root="lake"), "revenue": revenue}
    names |= {"dg": dg, "pl": pl, "datetime": datetime, "timedelta": timedelta, "UTC": UTC}
    example = example_of(CALLS[name])
    assert name.rpartition(".")[2].lower() in example.lower()
    exec(example, EXPORTS | names)


def test_tables_work_without_loading_dagster_even_from_a_zip_as_spark_ships_it(tmp_path):
    zipped = shutil.make_archive(tmp_path / "package", "zip", PROJECT, "dagster_lake")
    program = f"""
import sys
sys.path.insert(0, {zipped!r})
from dagster_lake import __file__, open_table, union
assert __file__.startswith({zipped!r}) and "dagster" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
