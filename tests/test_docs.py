"""The manual's examples run, its links lead somewhere, and its reference is whole."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import dagster as dg
import polars as pl
import pytest

import dagster_lake
from dagster_lake import LakeError, Table, create_table
from dagster_lake.cli.main import main
from dagster_lake.orchestration.config.dagster_arguments import AssetArguments, SpecArguments
from dagster_lake.orchestration.config.options import InputOptions

PROJECT = Path(__file__).parent.parent
PAGES = [
    "README.md",
    *(path.relative_to(PROJECT).as_posix() for path in sorted(PROJECT.glob("docs/**/*.md"))),
]
PRINTED = {
    "README.md": "EU",
    "docs/guides/tables.md": "update_postimage",
    "docs/guides/partitions.md": "(2, 2)",
    "docs/guides/ingest.md": "1299.50",
    "docs/production/audits.md": "would fail the audit 'unique_email'",
    "docs/production/rollback.md": "[(105,)]\n[(5,)]\n[(12,)]",
    "docs/production/development.md": "update_postimage",
    "docs/guides/mirrors.md": "lake/orders/part-",
}
"""By the pages whose first example is a whole program."""


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)


def run(code, name="__main__", **names):
    exec(compile(code, "example", "exec"), scope := {"__name__": name, **names})
    return scope


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PRINTED)
def test_a_whole_example_runs(page, capsys):
    run(blocks(page)[0])
    assert PRINTED[page] in capsys.readouterr().out


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.part("spark")) if page == "docs/guides/spark.md" else page
        for page in PAGES
        if blocks(page)[page in PRINTED :]
        and not page.endswith("databases-and-apis.md")  # It has its own tests.
    ],
)
def test_the_other_examples_load_beside_the_readmes(page):
    known = {name: getattr(dagster_lake, name) for name in dagster_lake.__all__}
    scope = known | run(blocks("README.md")[0], "definitions")
    if page == "docs/guides/catalogs.md":
        catalog = {"type": "sql", "uri": "sqlite:///catalog.db", "warehouse": Path.cwd().as_uri()}
        create_table("shop.orders", {"id": pl.Int64}, catalog=catalog)
    for code in blocks(page)[page in PRINTED :]:
        before, scope = scope, run(code, **scope)
        assert any(before.get(name) is not value for name, value in scope.items())


def run_in_shell(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(["sh", "-ec", script], env=os.environ | {"PATH": path}, text=True)


@pytest.mark.part("processes")
def test_the_commands_run_after_the_readmes_example():
    run(blocks("README.md")[0])
    assert '"region":"EU"' in run_in_shell(blocks("docs/reference/cli.md", "sh")[0])


@pytest.mark.part("processes")
def test_the_tutorial_prints_what_it_shows():
    """Follows every step in one shell, except the install and the start of the UI."""
    page = (PROJECT / "docs/tutorial.md").read_text()
    (_, install), *steps, (_, start_ui) = re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL)
    assert "pip install" in install
    assert start_ui.startswith("dagster dev")
    script = "".join(
        code if language == "sh" else f"cat >> pipeline.py <<'PYTHON'\n{code}PYTHON\n"
        for language, code in steps
    )
    assert run_in_shell(script) == "".join(blocks("docs/tutorial.md", "text"))

    with dg.DagsterInstance.from_config("dagster_home") as instance:
        records = instance.fetch_materializations(dg.AssetKey("orders"), limit=10, ascending=True).records
    refreshes = [record.asset_materialization.metadata["lake/refresh"].value for record in records]
    assert refreshes == ["full", "incremental", "unchanged"]


def test_the_index_links_to_every_page():
    linked = re.findall(r"\]\(([^)#]+)", (PROJECT / "docs/README.md").read_text())
    assert set(PAGES) - {"README.md", "docs/README.md"} <= {f"docs/{target}" for target in linked}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_pages_and_headings(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (PROJECT / page).read_text()):
        path = (PROJECT / page).parent / (target or Path(page).name)
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if heading else [""]
        assert heading in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles}, target


def options_of(thing):
    if hasattr(thing, "model_fields"):
        return set(thing.model_fields)
    if isinstance(thing, type) and thing is not dagster_lake.Expect:
        return {
            name
            for name in vars(thing)
            if name[0] != "_" and not (thing is Table and callable(vars(thing)[name]))
        }
    parameters = inspect.signature(thing).parameters.values()
    return {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.POSITIONAL_ONLY)} - {
        "self"
    }


def test_the_reference_has_every_option():
    rows = [
        line.split("|")[1:3]
        for line in (PROJECT / "docs/reference/api.md").read_text().splitlines()
        if "| [" in line
    ]
    listed = {
        name: set(re.findall(r"`(\w+)`", row[1])) for row in rows for name in re.findall(r"`(\w+)`", row[0])
    }
    things = {name: getattr(dagster_lake, name) for name in dagster_lake.__all__}
    things |= {name: each for name, each in vars(Table).items() if name[0] != "_" and callable(each)}
    wanted = {
        name: options_of(each)
        for name, each in things.items()
        if not (isinstance(each, type) and issubclass(each, LakeError))
    }
    wanted["AssetIn"] = set(InputOptions.__annotations__)
    # The reference names these by the calls that they come from.
    for name in ("build_sql_view", "build_sql_views"):
        wanted[name] -= wanted["lake_view"] - {"name"}
    wanted["lake_view"] -= wanted["lake_asset"]
    wanted["build_ingest_asset"] -= wanted["lake_asset"]
    for name in ("lake_asset", "build_mirror_asset", "lake_source"):
        wanted[name] -= {*AssetArguments.__annotations__, *SpecArguments.__annotations__}
    assert {name: lack for name in wanted if (lack := wanted[name] - listed[name])} == {}

    page = (PROJECT / "docs/reference/cli.md").read_text()
    for name, command in main.commands.items():
        assert f"| `{name} " in page
        assert [
            flag for each in command.params for flag in each.opts if flag[0] == "-" and f"`{flag}" not in page
        ] == []
