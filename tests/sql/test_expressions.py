"""Each expression, over awkward values, has DuckDB's type and value, or fails where DuckDB does."""

import random
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cache
from pathlib import Path

import duckdb
import polars as pl
import pytest

from dagster_lake import InputError
from dagster_lake.views.sql.scalars.aggregates import AGGREGATES
from dagster_lake.views.sql.scalars.functions import FUNCTIONS
from dagster_lake.views.sql.scalars.windows import WINDOW_FUNCTIONS
from tests.parts import IS_THOROUGH
from tests.sql.duck import assert_same, computed, rows_of, with_tables

MOMENTS = [
    datetime(2024, 2, 29, 23, 59, 59, 999999),
    datetime(2023, 1, 31, 12, 30),
    datetime(2021, 1, 3),
    datetime(2024, 12, 30, 1, 2, 3, 450000),
    datetime(2024, 3, 31, 2, 30),
    datetime(2024, 10, 27, 2, 30),
    datetime(1969, 12, 31, 23, 0, 0, 500),
    datetime(2000, 1, 1),
]
TEXTS = [
    "",
    "a",
    "abc",
    "hello",
    "a,b,,c",
    " a b ",
    "ÄßİΣ ﬁΣ",
    "a%_b",
    "l",
    "x\ny",
    "٣",
    "\xa0z\t",
    "a\\b",
    ",",
]
REALS = [0.0, 0.5, 1.5, 2.5, -2.5, 0.1, 49.0, 1000.0, -7.25, 1e-5, 1.5e-7, 1e15, 1e16, 2.675, 1e300]
VALUES = {
    "y": (pl.Int8, [0, 1, -3, 100, 127, -128]),
    "i": (pl.Int32, [0, 1, 2, 7, -7, -2, 49, 15, -25, 1000]),
    "n": (pl.Int32, [0, 1, 2, 3, -1, -2, 8, -7]),
    "huge": (pl.Int32, [2**31 - 1, -(2**31), 5]),
    "b": (pl.Int64, [0, 3, -10, 2**40, 2**53 + 1]),
    "top": (pl.Int64, [2**63 - 1, -(2**63), 5]),
    "d": (
        pl.Decimal(10, 2),
        list(map(Decimal, ["0", "0.5", "1.25", "-1.25", "2.5", "-0.05", "99.95", "12345678.99"])),
    ),
    "e": (pl.Decimal(30, 5), list(map(Decimal, ["0", "3", "-0.00005", "7.77777", "1234567890123456789.5"]))),
    "x": (pl.Float64, [*REALS, float("nan"), float("inf"), float("-inf")]),
    "z": (pl.Float64, [0.0, 0.1, 1.0, 49.0, -3.0, 2.0, 0.5, 7.7, 1000.0]),
    "f": (pl.Float32, [0.0, 0.1, 1.5, -2.5, 1e13, 1e-6]),
    "p": (pl.Boolean, [True, False]),
    "q": (pl.Boolean, [True, False]),
    "s": (pl.String, TEXTS),
    "u": (pl.String, TEXTS),
    "number": (
        pl.String,
        [
            "1",
            " 12 ",
            "-1.5",
            "2.5",
            "+.5",
            "5.",
            "1_000",
            "1_2_3",
            "abc",
            "",
            ".",
            "1,5",
            "99999999999",
            "0.125",
            "-0.004",
            "nan",
            "1 2",
        ],
    ),
    "truth": (pl.String, ["true", "F", "1", "0", "yes", "N", " t", "2", ""]),
    "moment": (
        pl.String,
        [
            "2024-02-29",
            "2023-02-29",
            "2024-1-2 3:4",
            "2024/01/02 03:04:05.1234567",
            "2024-01-02T03:04:05Z",
            " 2024-01-02 03:04:05+02:30 ",
            "2024-01-02 24:00:00",
            "2024-01-02 25:00:00",
            "20240102",
            "2024-01-02x",
            "2024-01-021",
            "02/01",
            "soon",
            "",
        ],
    ),
    "day": (pl.Date, [each.date() for each in MOMENTS]),
    "other": (pl.Date, [date(2024, 2, 29), date(2023, 2, 28), date(2021, 1, 10), date(2025, 3, 30)]),
    "t": (pl.Datetime("us"), MOMENTS),
    "w": (pl.Datetime("us"), MOMENTS),
    "tz": (pl.Datetime("us", "UTC"), [each.replace(tzinfo=UTC) for each in MOMENTS]),
    "l": (pl.List(pl.Int64), [[], [1], [3, None, 1], [2, 2, 7], [None]]),
    "r": (pl.Struct({"A": pl.Int32, "b": pl.String}), [{"A": 1, "b": "x"}, {"A": None, "b": "y"}]),
}

NUMBERS = ["y", "i", "b", "d", "e", "x", "f", "2", "2.5"]
UNITS = ["year", "quarter", "month", "week", "day", "hour", "minute", "second", "millisecond"]
PARTS = [*UNITS, "microsecond", "dow", "isodow", "doy", "isoyear", "yearweek", "decade", "epoch"]
TYPES = [
    "TINYINT",
    "INTEGER",
    "BIGINT",
    "DECIMAL(5,1)",
    "DECIMAL(38,10)",
    "DOUBLE",
    "FLOAT",
    "BOOLEAN",
    "VARCHAR",
]
GENERATED = [
    *(
        f"{one} {sign} {other}"
        for sign in ["+", "-", "*", "/", "//", "=", "<"]
        for one in NUMBERS
        for other in ["n", "d", "e", "z", "7", "0.3"]
    ),
    *(
        f"{one} % {other}"
        for one in ["y", "i", "b", "d", "e", "z"]
        for other in ["n", "d", "z", "7", "0.3"]
        if "z" not in (one, other) or one in "idz"
    ),
    *(
        f"{how}({one} AS {to})"
        for how in ["CAST", "TRY_CAST"]
        for one in [*"yibdexfp", "number"]
        for to in TYPES
    ),
    *(
        f"{name}({one})"
        for name in ["abs", "sign", "ceil", "floor", "round", "trunc", "-"]
        for one in "yibdexf"
    ),
    *(f"{name}({one}, {places})" for name in ["round", "trunc"] for one in "idexf" for places in [-1, 1, 2]),
    *(
        f"{name}({one}, {other})"
        for name in ["coalesce", "greatest", "least", "nullif"]
        for one in "yidxf"
        for other in ["b", "e", "z", "1", "NULL"]
    ),
    *(f"extract({part} FROM {one})" for part in PARTS for one in ["day", "t", "tz"]),
    *(f"date_trunc('{unit}', {one})" for unit in UNITS for one in ["day", "t", "tz"]),
    *(
        f"{name}('{unit}', {pair})"
        for name in ["date_diff", "date_sub"]
        for unit in UNITS
        for pair in ["day, other", "t, w"]
    ),
    *(f"{one} {sign} INTERVAL (n) {unit}" for one in ["day", "t", "tz"] for sign in "+-" for unit in UNITS),
    *(f"TRY_CAST(moment AS {to})" for to in ["DATE", "TIMESTAMP", "TIMESTAMPTZ"]),
    *(f"{one}::{to}" for one in ["day", "t", "tz"] for to in ["DATE", "TIMESTAMP", "TIMESTAMPTZ", "VARCHAR"]),
    *(
        f"{name}(z)"
        for name in [
            "sqrt",
            "cbrt",
            "ln",
            "log",
            "log2",
            "log10",
            "sin",
            "cos",
            "tan",
            "asin",
            "acos",
            "atan",
            "degrees",
            "radians",
        ]
    ),
]
EXPRESSIONS = Path(__file__).with_name("expressions.txt").read_text(encoding="utf-8").splitlines()


@cache
def awkward():
    chance = random.Random(1)
    columns = {
        name: pl.Series(chance.choices([*values, None], k=1200), dtype=dtype)
        for name, (dtype, values) in VALUES.items()
    }
    rows = pl.DataFrame(columns).with_row_index("id").cast({"id": pl.Int64})
    return rows, with_tables({"v": rows})


def check(expression):
    try:
        _compare(expression)
    except BaseException as error:
        error.add_note(expression)
        raise


def _compare(expression):
    (rows, judge), query = awkward(), f"SELECT id, {expression} FROM v"
    try:
        expected = rows_of(judge, query)
    except (duckdb.DataError, duckdb.InvalidInputException):
        with pytest.raises(InputError):
            computed(query, {"v": rows})
        expected = rows_of(judge, f"SELECT id, TRY({expression}) AS value FROM v WHERE value IS NOT NULL")
        rows = rows.filter(pl.col("id").is_in(expected["c0"].implode()))
    assert_same(computed(query, {"v": rows}), expected, tolerance=1e-14)


@pytest.mark.parametrize("first", range(4))
def test_expressions_mean_what_they_do_in_duckdb(first):
    for expression in [*EXPRESSIONS, *GENERATED][:: 1 if IS_THOROUGH else 7][first::4]:
        check(expression)


@pytest.mark.part("pipelines")
def test_a_constant_can_take_the_place_of_any_column():
    """Polars does not repeat a constant for each row in every function."""
    constants = {
        "s": "'a,l'",
        "u": "'l'",
        "i": "2",
        "n": "2",
        "l": "[2, 7]",
        "z": "2.0e0",
        "day": "DATE '2024-01-31'",
    }
    constants |= {"t": "TIMESTAMP '2024-01-31 01:02:03'", "other": "DATE '2021-01-10'"}
    # DuckDB cuts a text otherwise once it knows it to be ASCII. The other two would be refused.
    left_out = {"substring(s, n, i)", "n IN l", "day + t::TIME"}
    for expression in sorted({*EXPRESSIONS, *(each for each in GENERATED if "month" in each)} - left_out):
        found = list(re.finditer(rf"(?<![%'.\\])\b({'|'.join(constants)})\b(?![('+*]| FROM t)", expression))
        for each in found if len({one[0] for one in found}) > 1 else ():
            check(expression[: each.start()] + constants[each[0]] + expression[each.end() :])


def test_the_reference_lists_every_function():
    page = (Path(__file__).parents[2] / "docs/reference/sql.md").read_text()
    names = {name for name in [*FUNCTIONS, *AGGREGATES, *WINDOW_FUNCTIONS] if name.isidentifier()}
    assert names - set(re.findall(r"`(\w+)`", page)) == {"is"}
