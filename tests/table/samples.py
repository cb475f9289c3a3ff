"""Values at the edges of every type."""

from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl

NAN, INF = float("nan"), float("inf")
ODD_TEXTS = [
    "a b",
    "a/b",
    "a%2Fb",
    "a=b",
    "a+b",
    "é",
    "..",
    "a:b?c#d",
    "__HIVE_DEFAULT_PARTITION__",
    "x" * 300,
]

_TIMES = [
    datetime(1, 1, 1),
    datetime(9999, 12, 31, 23, 59, 59, 999_999),
    datetime(1969, 12, 31, 23, 59, 59, 999_001),
    datetime(2024, 1, 1, 0, 0, 0, 500),
]
EDGES = {
    "boolean": (pl.Boolean, [True, False]),
    "int8": (pl.Int8, [-128, 127, 0]),
    "int32": (pl.Int32, [-(2**31), 2**31 - 1, 0]),
    "int64": (pl.Int64, [-(2**63), 2**63 - 1, 2**53 + 1, 2**53, 0]),
    "float32": (pl.Float32, [0.1, NAN, -INF, 3.4e38, 0.0]),
    "float64": (pl.Float64, [0.1, NAN, INF, -1.7e308, 5e-324, -0.0]),
    "string": (pl.String, ["", 'q"\\\n', "a" * 32 + "b", "a" * 32 + "\U0010ffffz", "é\U0001f600", "a"]),
    "binary": (pl.Binary, [b"", b"\xff\x00", b"a"]),
    "decimal": (
        pl.Decimal(38, 6),
        [Decimal("9" * 32 + ".999999"), Decimal("-" + "9" * 32), Decimal("0.000001")],
    ),
    "zero": (pl.Decimal(32, 16), [Decimal(0), Decimal("0.1")]),
    "date": (pl.Date, [date(1, 1, 1), date(9999, 12, 31), date(1970, 1, 1)]),
    "instant": (pl.Datetime("us", "UTC"), [time.replace(tzinfo=UTC) for time in _TIMES]),
    "local": (pl.Datetime("us"), _TIMES),
}
NESTED = {
    "list": (pl.List(pl.Struct({"a": pl.Int64})), [[], [None], [{"a": 1}, {"a": None}]]),
    "struct": (
        pl.Struct({"x": pl.Int64, "tags": pl.List(pl.String)}),
        [{"x": 1, "tags": ["t"]}, {"x": None, "tags": None}],
    ),
    "map": (pl.Map(pl.String, pl.List(pl.Int32)), [{}, {"k": [1], "l": None}]),
}
EVERY_TYPE = pl.DataFrame(
    pl.Series(name, [*values, *[None] * (7 - len(values))], dtype=kind)
    for name, (kind, values) in (EDGES | NESTED).items()
)
