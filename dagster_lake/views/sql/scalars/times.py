"""Dates, timestamps and intervals. The time zone is UTC."""

import re
from collections.abc import Callable
from functools import partial
from zoneinfo import available_timezones

import polars as pl

from dagster_lake.views.sql.scalars import arithmetic
from dagster_lake.views.sql.scalars.arithmetic import cut_off, quotient
from dagster_lake.views.sql.scalars.casts import alike, cast
from dagster_lake.views.sql.scalars.reading import interval_of
from dagster_lake.views.sql.scalars.signatures import Fixed, Function, fixed, implicit, typed
from dagster_lake.views.sql.scalars.types import (
    BIGINT,
    DATE,
    DOUBLE,
    INTEGER,
    INTERVAL,
    MONTHS,
    TEXT,
    TIME,
    TIMESTAMP,
    TIMESTAMPTZ,
    type_name,
)
from dagster_lake.views.sql.scalars.units import MONTHS_IN, TICKS_IN, unit_named
from dagster_lake.views.sql.scalars.values import Value, checked, constant, folded
from dagster_lake.views.sql.syntax.mistakes import MistakeError, nearest, refused

_PARTS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "year": lambda x: x.dt.year(),
    "quarter": lambda x: x.dt.quarter(),
    "month": lambda x: x.dt.month(),
    "week": lambda x: x.dt.week(),
    "day": lambda x: x.dt.day(),
    "dayofweek": lambda x: x.dt.weekday() % 7,
    "isodow": lambda x: x.dt.weekday(),
    "dayofyear": lambda x: x.dt.ordinal_day(),
    "isoyear": lambda x: x.dt.iso_year(),
    "yearweek": lambda x: x.dt.iso_year() * 100 + x.dt.week(),
    "decade": lambda x: x.dt.year() // 10,
}
_WITHIN = {
    "hour": "day",
    "minute": "hour",
    "second": "minute",
    "millisecond": "minute",
    "microsecond": "minute",
}
"""The parts of a clock, each with the unit at which it starts again."""
_FIRST_MONDAY, _FIRST_MONTH = 10_959 * TICKS_IN["day"], 2000 * 12
"""Where DuckDB's buckets start: on 2000-01-03, and in January 2000."""
_PRINTED = {
    **{code: f"%{code}" for code in [*"aAbBdHIjmMpSuUVwWyYG%", "-d", "-H", "-I", "-j", "-m", "-M", "-S"]},
    **{"f": "%6f", "g": "%3f", "x": "%Y-%m-%d", "X": "%H:%M:%S", "c": "%Y-%m-%d %H:%M:%S"},
}
_PARSED = {code: f"%{code}" for code in [*"bBdHImMpSY%", "-d", "-H", "-I", "-m", "-M", "-S"]} | {".%f": "%.f"}
_FORMS = {
    **dict.fromkeys("dHImM", "[0-9]{1,2}"),
    **{"S": "[0-5]?[0-9]", "Y": "[0-9]{1,4}", "f": "[0-9]{1,6}", "p": "(?i:am|pm)", "b": "[A-Za-z]{3}"},
    "B": "(?i:may|[a-z]{4,})",
}
"""Polars takes more than these."""
_DEFAULTS = {"Y": "1900", "mbB": "01", "d": "01", "HI": "00", "M": "00"}


def is_of_time(value: Value) -> bool:
    return value.dtype.is_temporal() or value.dtype == MONTHS


def _is_span(value: Value) -> bool:
    return value.dtype in (INTERVAL, MONTHS)


def _ticks(x: pl.Expr) -> pl.Expr:
    return x.cast(BIGINT, strict=False)


def _months_and_ticks(span: Value) -> tuple[Value, Value]:
    if span.dtype == INTERVAL:
        return constant(0, BIGINT), cast_to_ticks(span)
    parts = (Value(_ticks(span.expr.struct.field(each.name)), BIGINT) for each in MONTHS.fields)
    months, ticks = map(folded, parts) if span.is_constant else parts
    return months, ticks


def cast_to_ticks(value: Value) -> Value:
    return constant(value.constant, BIGINT) if value.is_constant else Value(_ticks(value.expr), BIGINT)


def _span(months: Value, ticks: Value, dtype: pl.DataType) -> Value:
    rest = ticks.expr.cast(INTERVAL, strict=False)
    if dtype == INTERVAL:
        return Value(rest, INTERVAL)
    return Value(
        pl.when(months.expr.is_not_null()).then(pl.struct(_lake_months=months.expr, _lake_rest=rest)), MONTHS
    )


def interval(count: Value, name: str) -> Value:
    unit = unit_named(name, [*MONTHS_IN, *TICKS_IN])
    if count.is_literal and count.dtype == TEXT:
        if "." in count.constant and unit not in ("second", "millisecond"):  # The parser has lost its quotes.
            raise refused(f"a fraction of a {unit}", None, "Give it in a smaller unit")
        return interval_of(f"{count.constant} {unit}")
    number = cast(count, DOUBLE).expr
    if unit in ("second", "millisecond"):
        return Value(
            (number * float(TICKS_IN[unit])).round().cast(BIGINT).cast(INTERVAL, strict=False), INTERVAL
        )
    whole = Value(number.truncate(0).cast(BIGINT), BIGINT)
    size = arithmetic.multiplied(whole, constant((MONTHS_IN | TICKS_IN)[unit], BIGINT))
    return _span(size, constant(0, BIGINT), MONTHS) if unit in MONTHS_IN else _span(size, size, INTERVAL)


def plus(left: Value, right: Value) -> Value:
    if right.dtype in (DATE, pl.Datetime) and left.dtype not in (DATE, pl.Datetime):
        left, right = right, left
    return _shifted(left, right, arithmetic.added)


def minus(left: Value, right: Value) -> Value:
    if not any(each.dtype in (DATE, pl.Datetime) for each in (left, right)) or not all(
        each.dtype in (DATE, pl.Datetime) or (each.is_literal and each.dtype == TEXT)
        for each in (left, right)
    ):
        return _shifted(left, right, arithmetic.subtracted)
    left, right = alike([left, right])
    if left.dtype == DATE:
        return Value(_ticks(left.expr) - _ticks(right.expr), BIGINT)
    return Value(cast(left, TIMESTAMP).expr - cast(right, TIMESTAMP).expr, INTERVAL, is_elapsed=True)


def _shifted(start: Value, by: Value, combine: Callable[[Value, Value], Value]) -> Value:
    if pl.Null in (start.dtype, by.dtype):
        return constant(None, by.dtype if start.dtype == pl.Null else start.dtype)
    if start.dtype == DATE and by.dtype.is_integer():
        days = combine(cast_to_ticks(start), cast(by, BIGINT))
        return Value(cast(days, INTEGER).expr.cast(DATE, strict=False), DATE)
    if (start.dtype, by.dtype, combine) == (DATE, TIME, arithmetic.added):
        return Value(start.expr.dt.combine(by.expr, "us"), TIMESTAMP)
    if _is_span(start) and _is_span(by):
        months, ticks = map(combine, _months_and_ticks(start), _months_and_ticks(by))
        return _span(months, ticks, alike([start, by])[0].dtype)
    if start.dtype not in (DATE, pl.Datetime) or not _is_span(by):
        raise refused(f"adding or subtracting a {type_name(start.dtype)} and a {type_name(by.dtype)}")
    dtype = TIMESTAMPTZ if getattr(start.dtype, "time_zone", None) else TIMESTAMP
    months, ticks = (combine(constant(0, BIGINT), each) for each in _months_and_ticks(by))
    moment = cast(start, dtype).expr
    if by.dtype == MONTHS:
        moment = moment.dt.offset_by(months.expr.cast(TEXT, strict=False) + "mo")
    return Value(moment + ticks.expr.cast(INTERVAL, strict=False), dtype)


def times(left: Value, right: Value) -> Value:
    span, factor = (left, right) if _is_span(left) else (right, left)
    if not _is_span(span) or not (factor.dtype.is_integer() or factor.dtype == pl.Null):
        raise refused(f"multiplying a {type_name(span.dtype)} by a {type_name(factor.dtype)}")
    months, ticks = (arithmetic.multiplied(each, cast(factor, BIGINT)) for each in _months_and_ticks(span))
    return _span(months, ticks, span.dtype)


def _moment(value: Value) -> pl.Expr:
    """A date stays one, and no cast hides a timestamp from the scans."""
    return value.expr if value.dtype in (DATE, TIMESTAMP, TIMESTAMPTZ) else implicit(value, TIMESTAMP).expr


def _clock(value: Value) -> pl.Expr:
    if value.dtype == TIME:
        return _ticks(value.expr) // 1000
    return _ticks(value.expr if value.dtype == INTERVAL else implicit(value, TIMESTAMP).expr)


def part_of(name: str, value: Value) -> Value:
    part = unit_named(name, [*_PARTS, *_WITHIN, "epoch"])
    if part == "epoch":
        return Value(quotient(_clock(value).cast(DOUBLE, strict=False), pl.lit(1e6)), DOUBLE)
    if _is_span(value):
        if not value.is_elapsed or part not in ("day", *_WITHIN):
            raise refused(f"the {part} of this interval", None, "Use `date_diff`, or `epoch` for its seconds")
        size = _clock(value).abs() % TICKS_IN[_WITHIN[part]] if part in _WITHIN else _clock(value).abs()
        return Value(size // TICKS_IN[part] * _clock(value).sign(), BIGINT)
    if part in _WITHIN:
        return Value(_clock(value) % TICKS_IN[_WITHIN[part]] // TICKS_IN[part], BIGINT)
    return Value(_PARTS[part](_moment(value)).cast(BIGINT, strict=False), BIGINT)


def _zoned(value: Value) -> pl.DataType:
    return TIMESTAMPTZ if value.dtype == TIMESTAMPTZ else TIMESTAMP


def _truncated(name: Value, value: Value) -> Value:
    unit = unit_named(fixed(name, TEXT) or "", ["year", "quarter", "month", *TICKS_IN])
    every = "1w" if unit == "week" else f"{MONTHS_IN[unit]}mo" if unit in MONTHS_IN else f"{TICKS_IN[unit]}us"
    moment = value.expr if value.dtype == TIMESTAMPTZ else implicit(value, TIMESTAMP).expr
    return Value(moment.dt.truncate(every), _zoned(value))


def _month_number(x: pl.Expr) -> pl.Expr:
    return x.dt.year().cast(BIGINT, strict=False) * 12 + x.dt.month() - 1


def _difference(name: str, start: pl.Expr, end: pl.Expr) -> pl.Expr:
    """How many of the unit's boundaries lie between. Weeks alone count whole."""
    unit = unit_named(name, [*MONTHS_IN, *TICKS_IN])
    if unit in MONTHS_IN:
        return _month_number(end) // MONTHS_IN[unit] - _month_number(start) // MONTHS_IN[unit]
    if unit == "week":
        return cut_off(_difference("day", start, end), pl.lit(7, BIGINT))
    return _ticks(end) // TICKS_IN[unit] - _ticks(start) // TICKS_IN[unit]


def _whole_units(name: str, start: pl.Expr, end: pl.Expr) -> pl.Expr:
    unit = unit_named(name, [*MONTHS_IN, *TICKS_IN])
    if unit in TICKS_IN:
        return cut_off(_ticks(end) - _ticks(start), pl.lit(TICKS_IN[unit], BIGINT))
    early, late = pl.min_horizontal(start, end), pl.max_horizontal(start, end)
    months = _month_number(late) - _month_number(early)
    is_short = early.dt.offset_by(months.cast(TEXT, strict=False) + "mo") > late
    return (
        (months - is_short.cast(BIGINT, strict=False))
        // MONTHS_IN[unit]
        * (_ticks(end) - _ticks(start)).sign()
    )


def _bucket(width: Value, value: Value) -> Value:
    width = interval_of(width.constant) if width.is_literal and width.dtype == TEXT else width
    months, ticks = (fixed(each, BIGINT) for each in _months_and_ticks(cast(width, MONTHS)))
    if bool(months) == bool(ticks) or months + ticks < 0:
        raise MistakeError("a bucket is a positive number of months, or of days and less.")
    x, dtype = implicit(value, TIMESTAMP).expr, DATE if value.dtype == DATE else _zoned(value)
    if months:
        first = (_month_number(x) - _FIRST_MONTH) // months * months + _FIRST_MONTH
        return Value(pl.date(first // 12, first % 12 + 1, 1).cast(dtype, strict=False), dtype)
    if TICKS_IN["day"] % ticks == 0:  # The same, in a form by which files are skipped.
        return Value(x.dt.truncate(f"{ticks}us").cast(dtype, strict=False), dtype)
    start = (_ticks(x) - _FIRST_MONDAY) // ticks * ticks + _FIRST_MONDAY
    return Value(start.cast(TIMESTAMP, strict=False).cast(dtype, strict=False), dtype)


def _format(text: str, codes: dict[str, str]) -> str:
    def own(found: re.Match[str]) -> str:
        if (code := codes.get(found[0]) or codes.get(found[0].partition("%")[2])) is None:
            raise refused(f"`{found[0]}` in this format")
        return code if found[0] in codes else found[0].partition("%")[0] + code

    return re.sub(r"\.%f|%-?.?", own, text)


def _printed(first: Value, second: Value) -> Value:
    value, text = (second, first) if first.dtype == TEXT and second.dtype != TEXT else (first, second)
    if not (format := fixed(text, TEXT)):
        raise MistakeError("`strftime` needs a format, such as '%Y-%m'.")
    moment = _moment(value) if not re.search("%-?[cfgHIMpSX]", format) else implicit(value, TIMESTAMP).expr
    return Value(moment.dt.to_string(_format(format, _PRINTED)), TEXT)


def _literal(part: str) -> str:
    return r"\s+" if part.isspace() else pl.escape_regex(part[-1])


def _parsed(x: pl.Expr, format: str, *, is_strict: bool) -> pl.Expr:
    used = set(re.findall("%-?(.)", format))
    missing = {f"|%{codes[0]}": f"|{value}" for codes, value in _DEFAULTS.items() if used.isdisjoint(codes)}
    form = "".join(
        _FORMS.get(each[-1] * (len(each) > 1)) or _literal(each)
        for each in re.findall(r"%-?.|.", format.strip())
    )
    text = pl.when(x.str.contains(rf"^\s*{form}\s*$")).then(x.str.strip_chars()) + "".join(missing.values())
    result = text.str.to_datetime(
        _format(format.strip(), _PARSED) + "".join(missing), time_unit="us", strict=False
    )
    message = f"does not have the format {format!r}. Use `try_strptime` to get null for it"
    return checked(result, result.is_null() & x.is_not_null(), message, x) if is_strict else result


def _made_date(year: pl.Expr, month: pl.Expr, day: pl.Expr) -> pl.Expr:
    parts = (
        each.cast(TEXT, strict=False).str.zfill(size) for each, size in ((year, 4), (month, 2), (day, 2))
    )
    text = pl.concat_str(parts, separator="-")
    result = text.str.to_date("%Y-%m-%d", strict=False)
    return checked(result, result.is_null() & text.is_not_null(), "is not a date", text)


def _milliseconds(value: Value) -> Value:
    if not value.dtype.is_integer():
        return Value(cut_off(_clock(value), pl.lit(1000, BIGINT)), BIGINT)
    ticks = arithmetic.multiplied(cast(value, BIGINT), constant(1000, BIGINT))
    return Value(ticks.expr.cast(TIMESTAMP, strict=False), TIMESTAMP)


def in_zone(name: Value, value: Value) -> Value:
    if (zone := fixed(name, TEXT)) not in (zones := available_timezones()):
        raise MistakeError(f"there is no time zone {zone!r}. {nearest(zone or '', zones)}".strip())
    if value.dtype == TIMESTAMPTZ:
        return Value(value.expr.dt.convert_time_zone(zone).dt.replace_time_zone(None), TIMESTAMP)

    def placed(x: pl.Expr) -> pl.Expr:
        return x.dt.replace_time_zone(zone, ambiguous="latest", non_existent="null").dt.convert_time_zone(
            "UTC"
        )

    # A time that the clocks skip has the offset from before.
    x, day = implicit(value, TIMESTAMP).expr, pl.duration(days=1, time_unit="us")
    return Value(pl.coalesce(placed(x), placed(x - day) + day), TIMESTAMPTZ)


_TWO_MOMENTS: list[pl.DataType | Fixed] = [Fixed(TEXT), TIMESTAMP, TIMESTAMP]
TIMES: dict[str, Function] = {
    **{
        name: partial(part_of, name)
        for name in [*_PARTS, *_WITHIN, "epoch", "dayofmonth", "weekday", "weekofyear"]
    },
    **dict.fromkeys(("date_part", "datepart"), lambda name, x: part_of(fixed(name, TEXT) or "", x)),
    **dict.fromkeys(("date_trunc", "datetrunc"), _truncated),
    **dict.fromkeys(("date_diff", "datediff"), typed(BIGINT, _TWO_MOMENTS, _difference)),
    **dict.fromkeys(("date_sub", "datesub"), typed(BIGINT, _TWO_MOMENTS, _whole_units)),
    **{f"to_{unit}s": lambda count, unit=unit, /: interval(count, unit) for unit in [*MONTHS_IN, *TICKS_IN]},
    "date": lambda x: cast(x, DATE),
    "date_add": plus,
    "time_bucket": _bucket,
    "last_day": typed(DATE, [TIMESTAMP], lambda x: x.dt.date().dt.month_end()),
    "dayname": typed(TEXT, [TIMESTAMP], lambda x: x.dt.to_string("%A")),
    "monthname": typed(TEXT, [TIMESTAMP], lambda x: x.dt.to_string("%B")),
    "strftime": _printed,
    "strptime": typed(TIMESTAMP, [TEXT, Fixed(TEXT)], lambda x, format: _parsed(x, format, is_strict=True)),
    "try_strptime": typed(
        TIMESTAMP, [TEXT, Fixed(TEXT)], lambda x, format: _parsed(x, format, is_strict=False)
    ),
    "make_date": typed(DATE, [BIGINT] * 3, _made_date),
    "make_timestamp": typed(TIMESTAMP, [BIGINT], lambda ticks: ticks.cast(TIMESTAMP, strict=False)),
    "to_timestamp": typed(
        TIMESTAMPTZ, [DOUBLE], lambda x: (x * 1e6).round().cast(BIGINT).cast(TIMESTAMPTZ, strict=False)
    ),
    "epoch_ms": _milliseconds,
    "epoch_us": lambda x: Value(_clock(x), BIGINT),
    "timezone": in_zone,
}
