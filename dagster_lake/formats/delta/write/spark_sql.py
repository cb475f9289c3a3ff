"""Spark SQL, as constraints and generated columns hold it, turned into Polars expressions.

Polars' own SQL differs in quoting, case, rounding and nulls, and a generated column that is computed
differently corrupts the table. So only forms that are checked against Spark are accepted.
"""

from __future__ import annotations  # Older sqlglot has no `exp.Expr`.

import operator
import re
from collections.abc import Callable
from decimal import Decimal
from functools import reduce

import polars as pl
import sqlglot
from polars.exceptions import PolarsError
from sqlglot import exp
from sqlglot.errors import SqlglotError

from dagster_lake.model.schema import column

_Binary = Callable[[pl.Expr, pl.Expr], pl.Expr]

_COMPARISONS: dict[str, _Binary] = {
    "eq": operator.eq,
    "neq": operator.ne,
    "lt": operator.lt,
    "lte": operator.le,
    "gt": operator.gt,
    "gte": operator.ge,
    "nullsafeeq": pl.Expr.eq_missing,
}
_OF_TWO: dict[str, _Binary] = {
    "and": operator.and_,
    "or": operator.or_,
    "startswith": lambda text, part: text.str.starts_with(part),
    "endswith": lambda text, part: text.str.ends_with(part),
    "contains": lambda text, part: text.str.contains(part, literal=True),
    "left": lambda text, count: text.str.head(count.clip(lower_bound=0)),
    "right": lambda text, count: text.str.tail(count.clip(lower_bound=0)),
    "nullif": lambda value, other: pl.when(value == other).then(None).otherwise(value),
}
_OF_ONE: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "paren": lambda value: value,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": pl.Expr.abs,
    "floor": pl.Expr.floor,
    "ceil": pl.Expr.ceil,
    "sqrt": lambda value: value.cast(pl.Float64).sqrt(),
    "isnan": lambda value: value.is_nan().fill_null(False),
    "upper": lambda text: text.str.to_uppercase(),
    "lower": lambda text: text.str.to_lowercase(),
    "length": lambda text: text.str.len_chars().cast(pl.Int32),
    "year": lambda time: time.dt.year(),
    "quarter": lambda time: time.dt.quarter(),
    "month": lambda time: time.dt.month(),
    "day": lambda time: time.dt.day(),
    "dayofmonth": lambda time: time.dt.day(),
    "hour": lambda time: time.dt.hour(),
    "minute": lambda time: time.dt.minute(),
    "second": lambda time: time.dt.second(),
}
_TYPES: dict[str, pl.DataType] = {
    "TINYINT": pl.Int8(),
    "SMALLINT": pl.Int16(),
    "INT": pl.Int32(),
    "BIGINT": pl.Int64(),
    "FLOAT": pl.Float32(),
    "DOUBLE": pl.Float64(),
    "TEXT": pl.String(),
    "DATE": pl.Date(),
    "TIMESTAMP": pl.Datetime("us", "UTC"),
    "TIMESTAMPTZ": pl.Datetime("us", "UTC"),
    "TIMESTAMPNTZ": pl.Datetime("us"),
}
_PERIODS = {
    "YEAR": "1y",
    "QUARTER": "1q",
    "MONTH": "1mo",
    "WEEK": "1w",
    "DAY": "1d",
    "HOUR": "1h",
    "MINUTE": "1m",
}


class UntranslatableError(Exception):
    """The part of the text that cannot be evaluated as Spark would."""


def translate(text: str, schema: pl.Schema, dtype: pl.DataType) -> pl.Expr:
    """The expression's value as `dtype`. Times are taken in UTC, as in a Spark session set to it."""
    try:
        translator = _Translator(schema)
        value = translator.value(_parsed(text))
        if (dtype == pl.Boolean) != (translator.type_of(value) == pl.Boolean):
            raise UntranslatableError(f"it gives {translator.type_of(value)}, not {dtype}")
        result = translator.cast(value, dtype)
        pl.DataFrame(schema=schema).select(result)
    except (SqlglotError, PolarsError) as error:
        raise UntranslatableError(re.sub(r"\x1b\[\d+m", "", str(error).partition("\n")[0])) from error
    return result


def column_paths(text: str) -> list[tuple[str, ...]]:
    """The columns that the text names, in lower case."""
    try:
        found = sqlglot.parse_one(text, dialect="spark").find_all(exp.Column)
    except SqlglotError as error:
        raise UntranslatableError("it cannot be parsed") from error
    return [tuple(part.name.lower() for part in each.parts) for each in found]


def _parsed(text: str) -> exp.Expr:
    """Refuses what sqlglot, mostly in older releases, reads otherwise than Spark does."""
    tree = sqlglot.parse_one(text, dialect="spark")
    for node in tree.walk():
        left, right = (getattr(each, "key", None) for each in (node.this, node.expression))
        if (node.key == "mod" and (left in {"add", "sub"} or right in {"mul", "div", "intdiv"})) or (
            node.key in _COMPARISONS and right in {*_COMPARISONS, "is", "in", "between", "like", "not"}
        ):
            raise UntranslatableError(f"`{node.sql('spark')}` needs brackets to show its order")
        if isinstance(node, exp.TryCast) and node.this.is_number and node.to.sql() == "DECIMAL":
            raise UntranslatableError(f"`{node.this.name}BD` is not supported")
    return tree


class _Translator:
    def __init__(self, schema: pl.Schema) -> None:
        self._schema = schema

    def type_of(self, value: pl.Expr) -> pl.DataType:
        return pl.LazyFrame(schema=self._schema).select(value).collect_schema().dtypes()[0]

    def value(self, node: exp.Expr) -> pl.Expr:
        key = node.key
        if key in _COMPARISONS:
            return _COMPARISONS[key](*self._alike(node.this, node.expression))
        if key in _OF_TWO:
            return _OF_TWO[key](self.value(node.this), self.value(node.expression))
        if key in _OF_ONE and not node.args.get("decimals"):
            return _OF_ONE[key](self.value(node.this))
        if key in {"add", "sub", "mul", "div", "mod", "intdiv"}:
            return self._arithmetic(node)
        method = getattr(self, f"_on_{key}", None)
        if method is None or (result := method(node)) is None:
            raise UntranslatableError(f"`{node.sql('spark')}` is not supported")
        return result

    def cast(self, value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        held = self.type_of(value)
        if held == dtype or held == pl.Null:
            return value.cast(dtype)
        if held == pl.String and dtype.is_temporal() and value.meta.is_literal():
            zone = getattr(dtype, "time_zone", None)
            return pl.lit(
                pl.select(value.str.to_datetime(time_unit="us", time_zone=zone).cast(dtype)).item(), dtype
            )
        if held.is_decimal() and dtype.is_integer():
            return pl.when(value < 0).then(value.ceil()).otherwise(value.floor()).cast(dtype)
        if held.is_decimal() and isinstance(dtype, pl.Decimal):
            return value.round(dtype.scale, mode="half_away_from_zero").cast(dtype)
        is_alike = (
            (held.is_numeric() and dtype.is_numeric() and not (held.is_float() and dtype.is_decimal()))
            or (held.is_temporal() and dtype.is_temporal())
            or (dtype == pl.String and (held.is_integer() or held in (pl.Date, pl.Boolean)))
            or (held in (pl.String, pl.Boolean) and dtype.is_integer())
        )
        if not is_alike:
            raise UntranslatableError(f"a cast from {held} to {dtype} is not supported")
        return value.cast(dtype)

    def _alike(self, *nodes: exp.Expr) -> list[pl.Expr]:
        """The values under the one type that Spark would compare them as."""
        values = [self.value(node) for node in nodes]
        dtypes = [self.type_of(value) for value in values]
        if times := [dtype for dtype in dtypes if dtype.is_temporal()]:
            widest = max(
                times, key=lambda dtype: (dtype != pl.Date, getattr(dtype, "time_zone", None) is not None)
            )
            return [self.cast(value, widest) for value in values]
        if any(dtype.is_float() for dtype in dtypes) and all(
            dtype.is_numeric() or dtype == pl.Null for dtype in dtypes
        ):
            return values if len(set(dtypes)) == 1 else [value.cast(pl.Float64) for value in values]
        return values

    def _arithmetic(self, node: exp.Expr) -> pl.Expr:
        left, right = self._alike(node.this, node.expression)
        dtypes = [self.type_of(left), self.type_of(right)]
        scales = [dtype.scale for dtype in dtypes if isinstance(dtype, pl.Decimal)]
        is_whole = all(dtype.is_integer() for dtype in dtypes)
        if not all(dtype.is_numeric() for dtype in dtypes) or (
            scales and node.key in {"div", "mod", "intdiv"}
        ):
            raise UntranslatableError(
                f"`{node.sql('spark')}` is not supported on {dtypes[0]} and {dtypes[1]}"
            )
        divisor = pl.when(right != 0).then(right)
        if node.key == "div":
            return left.cast(pl.Float64) / divisor.cast(pl.Float64)
        if node.key in {"mod", "intdiv"}:
            # Spark divides towards zero, and Polars downwards.
            remainder = left.abs() % divisor.abs() * left.sign()
            return remainder if node.key == "mod" else (left - remainder) // divisor
        if is_whole or scales:
            # Wide enough that nothing wraps around or is rounded. The final cast checks the range.
            exact = (
                pl.Decimal(38, sum(scales) if node.key == "mul" else max(scales)) if scales else pl.Int128()
            )
            left, right = left.cast(exact), right.cast(exact)
        return getattr(operator, node.key)(left, right)

    def _on_column(self, node: exp.Column) -> pl.Expr:
        value, names = None, self._schema.names()
        for part in node.parts:
            name = next((name for name in names if name.lower() == part.name.lower()), None)
            if name is None:
                raise UntranslatableError(f"there is no column {node.sql('spark')}")
            value = column(name) if value is None else value.struct.field(name)
            dtype = self.type_of(value)
            names = list(dtype.to_schema()) if isinstance(dtype, pl.Struct) else []
        assert value is not None
        return value

    def _on_literal(self, node: exp.Literal) -> pl.Expr:
        text = node.name
        if node.is_string:
            return pl.lit(text)
        if "e" in text.lower():
            return pl.lit(float(text), pl.Float64)
        return pl.lit(Decimal(text)) if "." in text else pl.lit(int(text), pl.Int64)

    def _on_null(self, node: exp.Null) -> pl.Expr:
        return pl.lit(None)

    def _on_boolean(self, node: exp.Boolean) -> pl.Expr:
        return pl.lit(node.this)

    def _on_is(self, node: exp.Is) -> pl.Expr:
        value = self.value(node.this)
        test = (
            value.is_null()
            if node.expression.key == "null"
            else value.eq_missing(self.value(node.expression))
        )
        return ~test if node.args.get("negate") else test

    def _on_in(self, node: exp.In) -> pl.Expr | None:
        value, *choices = self._alike(node.this, *node.expressions)
        return pl.any_horizontal(value == choice for choice in choices) if choices else None

    def _on_between(self, node: exp.Between) -> pl.Expr:
        value, low, high = self._alike(node.this, node.args["low"], node.args["high"])
        return (value >= low) & (value <= high)

    def _on_like(self, node: exp.Like) -> pl.Expr | None:
        if not node.expression.is_string:
            return None
        wildcards = {"%": ".*", "_": "."}
        pieces = re.findall(r"\\.|.", node.expression.name, re.DOTALL)
        pattern = "".join(wildcards.get(each) or pl.escape_regex(each[-1]) for each in pieces)
        test = self.value(node.this).str.contains(rf"(?s)\A{pattern}\z")
        return ~test if node.args.get("negate") else test

    def _on_regexplike(self, node: exp.RegexpLike) -> pl.Expr | None:
        def as_ascii(escape: re.Match[str]) -> str:
            """Java's classes are ASCII, and Rust's are Unicode."""
            name = {"d": "digit", "s": "space", "w": "word"}.get(escape[1].lower())
            return f"[[:{'^' * escape[1].isupper()}{name}:]]" if name else escape[0]

        pattern = re.sub(r"\\(.)", as_ascii, node.expression.name)
        return self.value(node.this).str.contains(pattern) if node.expression.is_string else None

    def _on_if(self, node: exp.If) -> pl.Expr:
        then, otherwise = self._alike(node.args["true"], node.args.get("false") or exp.Null())
        return pl.when(self.value(node.this)).then(then).otherwise(otherwise)

    def _on_case(self, node: exp.Case) -> pl.Expr:
        result = node.args.get("default") or exp.Null()
        for branch in reversed(node.args["ifs"]):
            test = (
                exp.EQ(this=node.this.copy(), expression=branch.this.copy())
                if node.this
                else branch.this.copy()
            )
            result = exp.If(this=test, true=branch.args["true"].copy(), false=result.copy())
        return self.value(result)

    def _on_coalesce(self, node: exp.Coalesce) -> pl.Expr:
        return pl.coalesce(self._alike(node.this, *node.expressions))

    def _on_concat(self, node: exp.Expr) -> pl.Expr:
        parts = node.expressions or [node.this, node.expression]
        return reduce(operator.add, (self.cast(self.value(part), pl.String()) for part in parts))

    _on_dpipe = _on_concat

    def _on_concatws(self, node: exp.ConcatWs) -> pl.Expr | None:
        separator, *parts = node.expressions
        texts = [self.cast(self.value(part), pl.String()) for part in parts]
        return (
            pl.concat_str(texts, separator=separator.name, ignore_nulls=True) if separator.is_string else None
        )

    def _on_trim(self, node: exp.Trim) -> pl.Expr:
        text, characters = self.value(node.this).str, self.value(node.expression) if node.expression else " "
        sides = {"LEADING": text.strip_chars_start, "TRAILING": text.strip_chars_end}
        return sides.get(str(node.args.get("position")), text.strip_chars)(characters)

    def _on_substring(self, node: exp.Substring) -> pl.Expr | None:
        start, length = node.args["start"], node.args.get("length")
        if not isinstance(start, exp.Literal) or not start.is_int:
            return None
        count = None if length is None else self.value(length).clip(lower_bound=0)
        return self.value(node.this).str.slice(max(int(start.name) - 1, 0), count)

    def _on_round(self, node: exp.Round) -> pl.Expr | None:
        value, places = self.value(node.this), node.args.get("decimals") or exp.Literal.number(0)
        # Spark rounds a float by its shortest decimal spelling, which Polars cannot do.
        if not isinstance(places, exp.Literal) or (self.type_of(value).is_float() and places.name != "0"):
            return None
        return value.round(int(places.name), mode="half_away_from_zero")

    def _on_arraysize(self, node: exp.ArraySize) -> pl.Expr:
        return self.value(node.this).list.len().cast(pl.Int32)

    def _on_cast(self, node: exp.Cast) -> pl.Expr | None:
        name, sizes = (
            node.to.this.name,
            [int(size.name) for size in node.to.expressions if size.name.isdigit()],
        )
        dtype = pl.Decimal(*sizes, *[10, 0][len(sizes) :]) if name == "DECIMAL" else _TYPES.get(name)
        return None if dtype is None else self.cast(self.value(node.this), dtype)

    _on_trycast = _on_cast

    def _on_tsordstodate(self, node: exp.TsOrDsToDate) -> pl.Expr | None:
        return None if node.args.get("format") else self.cast(self.value(node.this), pl.Date())

    def _on_timestrtotime(self, node: exp.TimeStrToTime) -> pl.Expr:
        return self.cast(self.value(node.this), _TYPES["TIMESTAMP"])

    def _on_timetostr(self, node: exp.TimeToStr) -> pl.Expr | None:
        pattern = node.args["format"].name.replace("strict", "")
        is_plain = re.fullmatch(r"(%[YmdHMS]|[-/:. _])*", pattern)
        return self.value(node.this).dt.to_string(pattern) if is_plain else None

    def _on_timestamptrunc(self, node: exp.Expr) -> pl.Expr | None:
        period = _PERIODS.get(node.args["unit"].name.upper())
        dtype = pl.Date() if node.key == "datetrunc" else _TYPES["TIMESTAMP"]
        return self.cast(self.value(node.this), dtype).dt.truncate(period) if period else None

    _on_datetrunc = _on_timestamptrunc
