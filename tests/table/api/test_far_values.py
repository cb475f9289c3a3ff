"""Values at the ends of their types: DuckDB's infinities, far years, and the lowest numbers."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import duckdb
import polars as pl
import pytest
from click.testing import CliRunner

from dagster_lake import ConstraintError, open_table
from dagster_lake.cli.main import main
from dagster_lake.cli.output import show
from dagster_lake.table.frames.display import texts
from tests.checks import assert_others_agree, untouched

SPELLED = ["infinity", "-infinity", "+280000-02-29", "-280000-01-01", "+20000-01-01", "2020-01-01"]


def far_rows(kind):
    given = ["infinity", "-infinity", "280000-02-29", "280001-01-01 (BC)", "20000-01-01", "2020-01-01"]
    query = f"SELECT unnest(range(6)) AS id, unnest({given})::{kind} AS x"
    with duckdb.connect() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        return pl.DataFrame(connection.sql(query).to_arrow_table())


@pytest.mark.on_disk
@pytest.mark.parametrize("kind", ["date", "timestamp", "timestamptz"])
def test_far_times_are_stored_merged_and_printed(make_table, kind):
    rows = far_rows(kind).with_columns(nested=pl.concat_list(pl.struct("x")))
    table = make_table(rows)
    assert table.merge(rows, on="x").rows_updated == rows.height
    assert table.scan().sort("id").collect().equals(rows)
    assert [text.partition(" ")[0] for text in texts(rows["x"])] == SPELLED
    for output in ("table", "csv", "json"):
        printed = CliRunner().invoke(main, ["sql", f"SELECT * FROM '{table.uri}'", "-o", output]).stdout
        assert all(printed.count(each) >= 2 for each in SPELLED)
    cast = CliRunner().invoke(main, ["sql", f"SELECT x::text FROM '{table.uri}'"], catch_exceptions=False)
    assert "infinity" in cast.stdout or "Polars could not evaluate" in cast.stderr
    with untouched(table), pytest.raises(ConstraintError, match=r"a row with \{'x': 'infinity'\}"):
        table.overwrite(rows, pl.col("x").is_null())


def test_ordinary_times_print_as_polars_writes_them(capfd):
    at = pl.Series([datetime(2025, 1, 2, 3, 4, 5, each, UTC) for each in (0, 120_000, 7)] + [None])
    kinds = [pl.Date, pl.Datetime("ms"), pl.Datetime("ns"), pl.Datetime("us", "Asia/Tokyo"), at.dtype]
    rows = pl.DataFrame({str(number): at.cast(kind) for number, kind in enumerate(kinds)})
    assert [texts(each) for each in rows] == [each.cast(pl.String).to_list() for each in rows]
    show(rows, "csv")
    assert capfd.readouterr().out == rows.write_csv()
    show(rows, "json")
    assert json.loads(capfd.readouterr().out) == json.loads(rows.write_json())


@pytest.mark.parametrize("format", ["delta", "iceberg", "hudi"])
def test_a_far_date_is_refused_where_it_must_be_spelled(make_table, format):
    rows = far_rows("date")
    for option in ["partition_by", "primary_key"] if format == "hudi" else ["partition_by"]:
        table = make_table(rows.tail(1), **{option: "x"})
        with untouched(table), pytest.raises(ConstraintError, match=r"'x': 'infinity'"):
            table.append(rows)


@pytest.mark.parametrize("format", ["iceberg"])
@pytest.mark.parametrize(("term", "kind"), [("year(x)", "date"), ("month(x)", "timestamptz")])
def test_far_times_are_found_in_their_partitions(make_table, term, kind):
    rows = far_rows(kind)
    table = open_table(make_table(rows, partition_by=term).uri)
    assert table.snapshot().files().height == rows.height
    found = table.scan().filter(pl.col("x") > pl.lit(rows["x"][-1])).collect()
    assert sorted(found["id"]) == [0, 2, 4]


@pytest.mark.parametrize("format", ["iceberg"])
@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("truncate(256, x)", pl.Series([Decimal("-99.84"), Decimal("-99.85")], dtype=pl.Decimal(4, 2))),
        ("truncate(10, x)", pl.Series([-(2**31) + 8, -(2**31) + 7], dtype=pl.Int32)),
        ("truncate(10, x)", pl.Series([-(2**63) + 8, -(2**63) + 7])),
        ("hour(x)", pl.Series([0, 2**63 - 1]).cast(pl.Datetime("us"))),
    ],
)
def test_a_partition_value_beyond_its_type_is_refused(make_table, term, values):
    rows = values.to_frame("x")
    table = make_table(rows.head(1), partition_by=term)
    with untouched(table), pytest.raises(ConstraintError, match=r"the partition \w+\(.*x\) fits"):
        table.append(rows)
    assert_others_agree(table)
