"""What an error advises about a column leads to the right rows."""

import re

import polars as pl
import pytest

from dagster_lake import LakeError, SchemaError, UnsupportedError
from tests.checks import assert_others_agree, assert_rows

ROWS = pl.DataFrame({"id": [1, 2], "amt": pl.Series([5, 6], dtype=pl.Int32), "note": "a"})


def follow(table, change, cast=None):
    """Do as the errors say, with `cast` for what they leave open."""
    try:
        change()
    except LakeError as error:
        if setting := re.search(r"set its property '(.+)' to '(.+)'", error.message):
            table.set_properties({setting[1]: setting[2]})
            follow(table, change, cast)
        else:
            [call] = re.findall(r"`(table\..+?)`", error.message)
            follow(table, lambda: eval(call.replace("...", "cast"), {"table": table, "cast": cast}))


@pytest.mark.parametrize("format", ["delta", "iceberg", "hudi"])
def test_a_renamed_column_keeps_its_values(make_table):
    table, renamed = make_table(ROWS, primary_key="id"), ROWS.rename({"amt": "amount"})
    with pytest.raises(SchemaError, match=r"rename_column\('amt', 'amount'\).*leaves the old rows null"):
        table.merge(renamed.head(1))
    follow(table, lambda: table.merge(renamed.head(1)))
    table.merge(renamed.head(1))
    assert_rows(table.scan(), renamed)
    follow(table, lambda: table.drop_column("note"))
    assert_rows(table.scan(), renamed.drop("note"))
    assert_others_agree(table)


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Decimal(12, 2), pl.String])
def test_a_converted_column_keeps_its_values(make_table, dtype):
    cast = {"amt": dtype}
    table = make_table(ROWS, primary_key="id")
    follow(table, lambda: table.widen_column("amt", dtype), cast)
    assert_rows(table.scan(), ROWS.cast(cast))
    table = make_table(ROWS, primary_key="id")
    follow(table, lambda: table.merge(ROWS.head(1).cast(cast), schema_mode="merge"), cast)
    assert_rows(table.scan(), ROWS.cast(cast))


@pytest.mark.parametrize("format", ["hudi"])
@pytest.mark.parametrize("name", ["id", "note"])
def test_a_hudi_key_or_partition_is_renamed_by_a_copy(make_table, name):
    table = make_table(ROWS, primary_key="id", partition_by="note")
    with pytest.raises(UnsupportedError, match="Create a new table"):
        table.rename_column(name, "new")
