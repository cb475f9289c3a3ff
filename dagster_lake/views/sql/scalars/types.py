"""DuckDB's types as Polars', and the type that several values have in common."""

from collections.abc import Sequence
from functools import reduce

import polars as pl
from sqlglot import exp

from dagster_lake.views.sql.scalars.values import Value
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, quoted, refused

BOOLEAN, TEXT, DATE, TIME = pl.Boolean(), pl.String(), pl.Date(), pl.Time()
TINYINT, INTEGER, BIGINT, HUGEINT = pl.Int8(), pl.Int32(), pl.Int64(), pl.Int128()
FLOAT, DOUBLE = pl.Float32(), pl.Float64()
TIMESTAMP, TIMESTAMPTZ, INTERVAL = pl.Datetime("us"), pl.Datetime("us", "UTC"), pl.Duration("us")
MONTHS = pl.Struct({"_lake_months": BIGINT, "_lake_rest": INTERVAL})
"""An interval that has months, whose length depends on the date that it is added to."""

MOST_DIGITS, DIGITS_IN_64_BITS = 38, 18
_NAMES: dict[pl.DataType, str] = {
    **{
        BOOLEAN: "BOOLEAN",
        TEXT: "VARCHAR",
        DATE: "DATE",
        TIME: "TIME",
        pl.Binary(): "BLOB",
        pl.Null(): "NULL",
    },
    **{TINYINT: "TINYINT", pl.Int16(): "SMALLINT", INTEGER: "INTEGER", BIGINT: "BIGINT", HUGEINT: "HUGEINT"},
    **{FLOAT: "FLOAT", DOUBLE: "DOUBLE", TIMESTAMP: "TIMESTAMP", TIMESTAMPTZ: "TIMESTAMPTZ"},
    **{INTERVAL: "INTERVAL", MONTHS: "an INTERVAL with months"},
}
_PARSED = {name: dtype for dtype, name in _NAMES.items()} | {
    **{"INT": INTEGER, "INT128": HUGEINT, "TEXT": TEXT, "CHAR": TEXT, "VARBINARY": pl.Binary()},
    **{"TIMESTAMPNTZ": TIMESTAMP, "DATETIME": TIMESTAMP},
}
_BITS: dict[pl.DataType, int] = {
    **{BOOLEAN: 2, TINYINT: 8, pl.Int16(): 16, INTEGER: 32, BIGINT: 64, HUGEINT: 128},
    **{pl.UInt8(): 9, pl.UInt16(): 17, pl.UInt32(): 33, pl.UInt64(): 65},
}
_UNITS = ("ms", "us", "ns")


def type_name(dtype: pl.DataType) -> str:
    if isinstance(dtype, pl.Decimal):
        return f"DECIMAL({dtype.precision},{dtype.scale})"
    if isinstance(dtype, pl.List):
        return f"{type_name(inner_type(dtype))}[]"
    return _NAMES.get(dtype, "STRUCT" if dtype == pl.Struct else str(dtype))


def parsed_type(node: Syntax) -> pl.DataType:
    name, parts = node.this.name, node.expressions
    if name == "DECIMAL":
        digits, scale, *_ = [*(int(each.name) for each in parts), 0] if parts else (18, 3)
        if not 0 <= scale <= digits <= MOST_DIGITS or not digits:
            raise MistakeError(f"a DECIMAL has 1 to {MOST_DIGITS} digits, which include its scale.", node)
        return pl.Decimal(digits, scale)
    if name in ("ARRAY", "LIST") and len(parts) == 1 and not node.args.get("values"):
        return pl.List(parsed_type(parts[0]))
    dtype = _PARSED.get(name) if isinstance(node, exp.DataType) else None
    if dtype is None or (parts and dtype != TEXT and [dtype, parts[0].name] != [TIMESTAMP, "6"]):
        raise refused(f"the type {quoted(node)}", node)
    return dtype


def inner_type(dtype: pl.DataType) -> pl.DataType:
    assert isinstance(dtype, pl.List)
    return dtype.inner if isinstance(dtype.inner, pl.DataType) else dtype.inner()


def held_type(dtype: pl.DataType) -> pl.DataType:
    """That of a column for it. NULL has none of its own."""
    return INTEGER if dtype == pl.Null else dtype


def bits(dtype: pl.DataType) -> int:
    return _BITS[dtype]


def digits_and_scale(dtype: pl.DataType) -> tuple[int, int]:
    """Of the decimal that holds an exact number."""
    if isinstance(dtype, pl.Decimal):
        return dtype.precision or MOST_DIGITS, dtype.scale
    return min(len(str(2 ** (bits(dtype) - 1))), MOST_DIGITS), 0


def fits(number: int, dtype: pl.DataType) -> bool:
    return dtype.is_signed_integer() and -(2 ** (bits(dtype) - 1)) <= number < 2 ** (bits(dtype) - 1)


def common_type(values: Sequence[Value], *, keeps_scale: bool = False) -> pl.DataType:
    """If a decimal would need too many digits, it gives up scale, unless it `keeps_scale`."""
    typed = [each for each in values if each.dtype != pl.Null]
    typed = [each for each in typed if not (each.is_literal and each.dtype == TEXT)] or typed

    def widest(some: Sequence[Value]) -> pl.DataType:
        return reduce(lambda one, other: _wider(one, other, keeps_scale), (each.dtype for each in some), NONE)

    own = widest([each for each in typed if not each.is_literal])
    return own if all(fits(each.constant, own) for each in typed if each.is_literal) else widest(typed)


NONE: pl.DataType = pl.Null()


def _wider(one: pl.DataType, other: pl.DataType, keeps_scale: bool) -> pl.DataType:
    both = one, other
    if one in (other, NONE) or other == NONE:
        return other if one == NONE else one
    if one in _BITS and other in _BITS:
        most = max(map(bits, both))
        return next(each for each in _BITS if each.is_signed_integer() and bits(each) >= most)
    if one.is_numeric() and other.is_numeric():
        if one.is_float() or other.is_float():
            return DOUBLE if DOUBLE in both else FLOAT
        shapes = list(map(digits_and_scale, both))
        whole, scale = max(digits - scale for digits, scale in shapes), max(scale for _, scale in shapes)
        if not keeps_scale and one.is_decimal() and other.is_decimal():
            scale = min(scale, MOST_DIGITS - whole)
        return pl.Decimal(min(whole + scale, MOST_DIGITS), scale)
    if all(each in (pl.Date, pl.Datetime) for each in both):
        times = [each for each in both if isinstance(each, pl.Datetime)]
        unit = max((each.time_unit for each in times), key=_UNITS.index)
        return TIMESTAMPTZ if any(each.time_zone for each in times) else pl.Datetime(unit)
    if one == pl.List and other == pl.List:
        return pl.List(_wider(inner_type(one), inner_type(other), keeps_scale))
    if set(both) == {INTERVAL, MONTHS}:
        return MONTHS
    raise MistakeError(f"{type_name(one)} and {type_name(other)} do not go together. Cast one of them.")
