"""Text as the value that DuckDB reads it as."""

import re
from decimal import Decimal

import polars as pl

from dagster_lake.views.sql.scalars.types import (
    BIGINT,
    BOOLEAN,
    DATE,
    HUGEINT,
    INTERVAL,
    MONTHS,
    MOST_DIGITS,
    TIME,
    TIMESTAMP,
    TIMESTAMPTZ,
    digits_and_scale,
    type_name,
)
from dagster_lake.views.sql.scalars.units import MONTHS_IN, TICKS_IN, unit_named
from dagster_lake.views.sql.scalars.values import Value, checked, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError, refused

_SPACES = " \t\n\v\f\r"
_TRUTHS = dict.fromkeys(("true", "t", "1", "yes", "y"), True) | dict.fromkeys(
    ("false", "f", "0", "no", "n"), False
)
_CLOCK = r"(?<hour>[0-9]{1,2}):(?<minute>[0-9]{1,2})(?::(?<second>[0-9]{1,2})(?:\.(?<part>[0-9]*))?)?"
_DAY = r"(?<year>[0-9]{4})(?<one>[-/])(?<month>[0-9]{1,2})(?<other>[-/])(?<day>[0-9]{1,2})"
_ZONE = r"(?:Z| UTC|(?<sign>[+-])(?<hours>[0-9]{2})(?::?(?<minutes>[0-9]{2}))?)?"
_MOMENT = rf"^{_DAY}(?:[ T]{_CLOCK.removesuffix(')?')}{_ZONE})?)?$"
"""A time zone can only follow seconds."""
_RARE_NUMBER = r"(?i)^[+-]?(0[xb]|[0-9.]+e)|^[+-]$|^\+-"
_RARE_MOMENT = r"(?i)^-?(inf|epoch)|^-?[0-9]{2,}[-/\\ ][0-9]{1,2}[-/\\ ][0-9]{1,2}"
_RARE_CLOCK = r"[0-9]:"
"""Forms that DuckDB may read, and we do not. TRY_CAST must not give null for them."""


def read(text: Value, to: pl.DataType, *, is_strict: bool) -> pl.Expr | None:
    x = text.expr.str.strip_chars(_SPACES)
    if to == BOOLEAN:
        result = text.expr.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=BOOLEAN)
        is_rare = None
    elif to.is_numeric():
        x = x.str.replace_all(r"([0-9])_([0-9])", "$1$2").str.replace_all(r"([0-9])_([0-9])", "$1$2")
        result = x.cast(to, strict=False) if to.is_float() else _exact_number(x, to)
        is_rare = None if to.is_float() else x.str.contains(_RARE_NUMBER)
    elif to in (DATE, TIMESTAMP, TIMESTAMPTZ):
        form, end = (rf"^{_DAY}(?:[^0-9(][^(]*)?$", "[^0-9]") if to == DATE else (_MOMENT, r"[\sT]")
        result = _moment(x.str.extract_groups(form), to)
        is_rare = x.str.contains(f"{_RARE_MOMENT}(?:{end}|$)") & ~x.str.contains(form)
    elif to == TIME:
        ticks = _ticks(x.str.extract_groups(f"^{_CLOCK}$"))
        result, is_rare = (ticks * 1000).cast(TIME, strict=False), x.str.contains(_RARE_CLOCK)
    else:
        return None
    if is_strict:
        message = f"cannot be cast to {type_name(to)}, for which TRY_CAST would give null"
        return checked(result, result.is_null() & x.is_not_null(), message, text.expr)
    if is_rare is None:
        return result
    message = f"is a form of {type_name(to)} that a SQL view cannot read. Rewrite or leave out such texts"
    return checked(result, result.is_null() & is_rare, message, text.expr)


def scaled_to(whole: pl.Expr, to: pl.Decimal, *, is_strict: bool) -> pl.Expr:
    """The decimal with these digits."""
    step = pl.lit(Decimal(1).scaleb(-to.scale), pl.Decimal(MOST_DIGITS, to.scale))
    return (whole.cast(pl.Decimal(to.precision, 0), strict=is_strict) * step).cast(to, strict=False)


def _exact_number(x: pl.Expr, to: pl.DataType) -> pl.Expr:
    """One digit past the scale decides how it rounds."""
    scale = digits_and_scale(to)[1]
    parts = x.str.extract_groups(r"^(?<sign>[+-]?)(?<whole>[0-9]*)(?:\.(?<part>[0-9]*))?$").struct
    fraction = parts.field("part").fill_null("").str.pad_end(scale + 1, "0")
    digits = (pl.lit("0") + parts.field("whole") + fraction.str.head(scale)).cast(HUGEINT, strict=False)
    digits += (fraction.str.slice(scale, 1) >= "5").cast(HUGEINT, strict=False)
    whole = pl.when(x.str.contains("[0-9]")).then(
        digits * pl.when(x.str.starts_with("-")).then(-1).otherwise(1)
    )
    return (
        scaled_to(whole, to, is_strict=False) if isinstance(to, pl.Decimal) else whole.cast(to, strict=False)
    )


def _number(parts: pl.Expr, name: str) -> pl.Expr:
    return parts.struct.field(name).cast(BIGINT, strict=False)


def _ticks(parts: pl.Expr) -> pl.Expr:
    """Microseconds since midnight."""
    hour, minute, second = (
        _number(parts, "hour"),
        _number(parts, "minute"),
        _number(parts, "second").fill_null(0),
    )
    part = parts.struct.field("part").fill_null("").str.pad_end(6, "0").str.head(6).cast(BIGINT, strict=False)
    ticks = ((hour * 60 + minute) * 60 + second) * TICKS_IN["second"] + part
    return pl.when((minute < 60) & (second < 60) & (ticks <= TICKS_IN["day"])).then(ticks)


def _moment(parts: pl.Expr, to: pl.DataType) -> pl.Expr:
    field = parts.struct.field
    day = pl.concat_str(map(field, ("year", "month", "day")), separator="-").str.to_date(
        "%Y-%m-%d", strict=False
    )
    day = pl.when(field("one") == field("other")).then(day)
    if to == DATE:
        return day
    ticks = pl.when(field("hour").is_null()).then(0).otherwise(_ticks(parts))
    if to == TIMESTAMPTZ:
        ahead = (_number(parts, "hours") * 60 + _number(parts, "minutes").fill_null(0)).fill_null(0)
        ticks -= pl.when(field("sign") == "-").then(-ahead).otherwise(ahead) * TICKS_IN["minute"]
    return (day.cast(BIGINT, strict=False) * TICKS_IN["day"] + ticks).cast(to, strict=False)


def interval_of(text: str) -> Value:
    """Such as '1 month 2 days'."""
    months, ticks, amount = Decimal(0), Decimal(0), r"([+-]?\d+(?:\.\d+)?)\s*([A-Za-z]+)\s*"
    if (
        not (whole := re.fullmatch(rf"\s*((?:{amount})*)(?:(\d+):([0-5]\d)(?::([0-5]\d))?)?", text))
        or not text.strip()
    ):
        raise MistakeError(f"{text!r} is not an interval. Write it like '1 day 2 hours'.")
    clock = zip(whole.groups("0")[3:], ("hour", "minute", "second"), strict=True)
    for count, name in [*re.findall(amount, whole[1]), *clock]:
        unit = unit_named(name, [*MONTHS_IN, *TICKS_IN])
        if "." in count and unit in MONTHS_IN:
            raise refused(f"a fraction of a {unit}", None, "Give it in whole months or days")
        months, ticks = (
            months + Decimal(count) * MONTHS_IN.get(unit, 0),
            ticks + Decimal(count) * TICKS_IN.get(unit, 0),
        )
    if abs(months) >= 2**31 or abs(ticks) >= 2**63:
        raise MistakeError(f"the interval {text!r} is too long.")
    rest = constant(int(ticks), INTERVAL)
    if not months:
        return rest
    parts = pl.struct(_lake_months=pl.lit(int(months), BIGINT), _lake_rest=rest.expr)
    return Value(parts, MONTHS, True, {"_lake_months": int(months), "_lake_rest": int(ticks)})
