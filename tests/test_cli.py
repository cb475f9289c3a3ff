"""The `dagster-lake` command."""

import json
import os
import pty
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

from dagster_lake import create_table
from dagster_lake.cli.main import main
from dagster_lake.cli.output import show
from dagster_lake.table.metadata.holds import place_hold
from tests.checks import tuples, untouched

PROGRAM = Path(sys.executable).with_name("dagster-lake")
SALES = pl.DataFrame({"id": range(200), "region": ["eu", "us"] * 100, "amount": 1})


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def told(*arguments):
    result = run(*arguments, "--output", "json")
    assert (result.exit_code, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.fixture
def sales(make_table):
    """With one row deleted by its newest commit."""
    table = make_table(SALES, primary_key="id")
    table.before = table.version
    table.delete("id = 0")
    return table


def test_sql_joins_formats_and_travels_in_time(sales, tmp_path):
    regions = create_table(tmp_path / "it's here", {"region": pl.String, "name": pl.String}, "iceberg")
    regions.append(pl.DataFrame({"region": ["eu"], "name": ["Europe"]}))
    [*_, written] = [each.timestamp for each in sales.history() if each.version == sales.before]
    for pin, total in (
        ("", 99),
        (f"VERSION AS OF {sales.before}", 100),
        (f"timestamp as of '{written}'", 100),
    ):
        query = f"""
            WITH named AS (SELECT * FROM '{tmp_path}/it''s here' r WHERE r.name IS DISTINCT FROM 'FROM ''x''')
            SELECT name, sum(table0.amount) AS total FROM '{sales.uri}' {pin} JOIN named USING (region)
            GROUP BY name;"""
        assert told("sql", query) == [{"name": "Europe", "total": total}]


def test_each_output_keeps_text_as_text(tmp_path):
    text = '[bold]\x1b[2J,"x"'
    pl.DataFrame({"a": [text, None], "b": [b"\x01", None], "c": [[1], None]}).write_parquet(
        tmp_path / "a.parquet"
    )
    query = f"SELECT * FROM '{tmp_path}'"
    assert told("sql", query) == [{"a": text, "b": "01", "c": [1]}, {"a": None, "b": None, "c": None}]
    assert run("sql", query, "-o", "csv").stdout_bytes == b'a,b,c\n"[bold]\x1b[2J,""x""",01,[1]\n,,\n'
    assert run("sql", query).stdout.split() == ["a", "b", "c", '[bold]\\x1b[2J,"x"', "01", "[1]"]
    assert told("sql", f"{query} WHERE a = ''") == []
    assert "Give its folder" in run("describe", tmp_path / "a.parquet").stderr
    assert told("convert", tmp_path, "--format", "iceberg")["format"] == "iceberg"


def test_describe_history_changes_and_holds(sales, format):
    shown = told("describe", sales.uri)
    assert (shown["format"], shown["version"], shown["rows"]) == (format, str(sales.version), 199)
    assert (shown["columns"]["region"], shown["primary_key"]) == ("string", ["id"])
    assert told("describe", sales.uri, "--version", sales.before)["rows"] == 200

    delete, append, *_ = told("history", sales.uri)
    assert (delete["operation"], delete["rows_deleted"], len(delete["files_added"])) == ("delete", 1, 1)
    assert append["files_added"] == sales.snapshot().files()["path"].to_list()
    assert told("history", sales.uri, "--limit", 1) == [delete]

    [change] = told("changes", sales.uri, "--since", sales.before)
    assert (change["id"], change["_change_type"], change["_commit_version"]) == (
        0,
        "delete",
        str(sales.version),
    )

    place_hold(sales._handle, "reader", sales._handle.head(), None)
    assert told("holds", sales.uri) == [
        {"holder": "reader", "version": str(sales.version), "lapses_at": None}
    ]
    for command in ("describe", "history", "files", "changes", "holds"):
        for output in ("table", "csv"):
            assert len(run(command, sales.uri, "-o", output).stdout.splitlines()) > 1
    assert told("holds", sales.uri, "--release", "reader") == []
    sales.expire(timedelta(0), force=True)
    assert [each["version"] for each in told("history", sales.uri)] == [str(sales.version)]


def test_files_shows_the_chain_to_the_deleted_rows(sales, format):
    chains = {
        "delta": ["data", "deletion vector"],
        "iceberg": ["metadata", "manifest list", "delete manifest", "manifest", "data", "position deletes"],
        "hudi": ["data", "log"],
    }
    listed = told("files", sales.uri)
    assert [each["kind"] for each in listed] == chains[format]
    assert all(Path(sales.uri, each["path"]).is_file() for each in listed)
    assert (listed[-2]["rows"], listed[-2]["dead_rows"]) == (200, 1)


@pytest.mark.parametrize("format", ["hudi"])
def test_history_shows_an_unfinished_instant(sales, format):
    Path(sales.uri, ".hoodie/timeline/29990101000000000.deltacommit.requested").touch()
    assert [each["state"] for each in told("history", sales.uri)][:2] == ["requested", "completed"]


def test_maintenance_does_what_its_dry_run_says(sales):
    forced = ["--older-than", "0s", "--force"]
    with untouched(sales):
        assert told("restore", sales.uri, "--version", sales.before, "--dry-run")["rows_inserted"] == 1
        assert told("compact", sales.uri, "--purge", "--dry-run")["files_to_rewrite"] == 1
    assert told("compact", sales.uri, "--purge", "--target-size", "64mb")["files_removed"] == 1
    assert told("restore", sales.uri, "--version", sales.before)["committed"]
    with untouched(sales):
        to_delete = told("expire", sales.uri, *forced, "--dry-run")
    assert to_delete["versions_expired"]
    assert told("expire", sales.uri, *forced)["files_deleted"] == to_delete["files_deleted"]
    assert tuples(sales.scan()) == tuples(SALES.lazy())


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["describe", "$/none"], 1, "no such table"),
        (["describe", "$", "--version", "77"], 1, "version 77"),
        (["expire", "$", "--older-than", "1m"], 1, "force"),
        (["sql", "SELECT nothing FROM '$'"], 1, "nothing"),
        (["sql", "SELECT * FROM '$' WHERE"], 1, "cannot be parsed"),
        (["sql", "DELETE FROM '$'"], 1, "only reads"),
        (["sql", "SELECT region::int FROM '$'", "-o", "json"], 1, "eu"),
        (["expire", "$", "--older-than", "7"], 2, "like 7d"),
        (["restore", "$"], 2, "--version"),
        (["describe", "$", "--storage-option", "hunter2"], 2, "KEY=VALUE"),
    ],
)
def test_a_failure_is_a_message_and_an_exit_code(sales, arguments, code, cause):
    result = run(*(each.replace("$", sales.uri) for each in arguments))
    assert (result.exit_code, result.stdout) == (code, "")
    assert cause in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.part("stores")
@pytest.mark.parametrize("format", ["delta"])
def test_the_program_reads_a_bucket_and_draws_progress_on_a_terminal(buckets, format):
    options = buckets("s3")
    table = create_table("s3://tables/command", SALES.schema, format, storage_options=options)
    for part in SALES.iter_slices(100):
        table.append(part)
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in options.items()}
    screen, terminal = pty.openpty()
    printed = subprocess.check_output(
        [
            PROGRAM,
            "compact",
            table.uri,
            "-o",
            "json",
            *(f"--storage-option={k}={v}" for k, v in texts.items()),
        ],
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    assert json.loads(printed)["files_removed"] == 2
    assert b"Compacting" in os.read(screen, 2**16)


def test_text_is_exact_in_a_pipe_and_harmless_on_a_terminal_and_in_a_spreadsheet(
    tmp_path, monkeypatch, capfdbinary
):
    rows = pl.DataFrame({"=name": ["=1+1", " @x", "\x1b[2J\u009b", "plain"], "n": -1})

    def shown(output, is_terminal=False):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal, raising=False)
        show(rows, output)
        return capfdbinary.readouterr().out

    assert pl.read_csv(shown("csv")).equals(rows)
    assert json.loads(text := shown("json", is_terminal=True).decode()) == rows.to_dicts()
    assert not {"\x1b", "\u009b"} & set(text + shown("csv", is_terminal=True).decode())
    assert shown("spreadsheet").decode().splitlines()[:3] == [
        '\ufeff"\'=name","n"',
        '"\'=1+1",-1',
        '"\' @x",-1',
    ]
