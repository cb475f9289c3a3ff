"""Read text as numbers, dates and truth values. What a reading cannot keep exactly, it leaves null."""

import re
from dataclasses import dataclass

import polars as pl

from dagster_lake.ingest.plain_forms import WHOLE, cast_plain, form_of

GUESSED = (pl.Boolean(), pl.Int64(), pl.Float64(), pl.Date(), pl.Datetime("us"), pl.Datetime("us", "UTC"))
"""The types that a new column may get, in the order in which they are tried."""
MISSING = ["", "NA", "N/A", "n/a", "NULL", "null", "\\N"]
"""In a column that is not text."""

_TRUTH = {"true": True, "false": False}
_DECLARED_TRUTH = {**_TRUTH, "yes": True, "no": False, "y": True, "n": False, "1": True, "0": False}
_DECLARED_TRUTH |= {"t": True, "f": False}
_CURRENCY = "[$€£¥₹]"
_GAPS = " \u00a0\u202f'\u2019"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    **{name[:size]: at for at, name in enumerate(_MONTHS.split(), 1) for size in (3, None)},
    "sept": 9,
}
_NUMBER_LIKE = f"[-+0-9.,eE{_GAPS}{_CURRENCY[1:-1]}]+|NaN|nan|-?(?:inf|Inf|Infinity)"
_MOMENT = (
    r"^(?:(?P<y1>\d{4})[-/.](?P<m1>\d\d?)[-/.](?P<d1>\d\d?)"
    r"|(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?P<y2>\d{4}|\d\d)"
    r"|(?P<d3>\d\d?)\.?[- ](?P<m3>[A-Za-z]{3,9})\.?,?[- ](?P<y3>\d{4}|\d\d)"
    r"|(?P<m4>[A-Za-z]{3,9})\.? (?P<d4>\d\d?)(?:st|nd|rd|th)?,? (?P<y4>\d{4}))"
    r"(?:(?:T|,? +)(?P<h>\d\d?):(?P<min>[0-5]\d)(?::(?P<s>[0-5]\d)(?:[.,](?P<f>\d{1,6})0*)?)?"
    r"(?:[ \u202f]?(?P<half>[AaPp])\.?[Mm]\.?)?"
    r" ?(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<zh>[01]\d)(?::?(?P<zm>[0-5]\d))?)?)?$"
)


@dataclass(frozen=True)
class Reading:
    """One way to take a column's text."""

    dtype: pl.DataType
    way: str | bool | None
    """The decimal mark of a number, or whether a date has its day first."""
    is_guess: bool = False
    """For a column with no type yet, where a code must not pass for a number."""
    time_zone: str | None = None

    def may_fit(self, value: str) -> bool:
        """A glance that spares most text the work of `of`."""
        if self.dtype == pl.Boolean:
            return value.lower() in (_TRUTH if self.is_guess else _DECLARED_TRUTH)
        if self.dtype.is_numeric():
            return re.fullmatch(_NUMBER_LIKE, value) is not None
        return not self.is_guess or re.match(_MOMENT, value) is not None

    def of(self, text: pl.Series) -> pl.Series:
        first = text.drop_nulls().first()
        form = form_of(first) if isinstance(first, str) else None
        is_exact = self.way != "," or form == WHOLE
        # A time zone changes what a time without one means.
        if not (form and self.dtype in form.dtypes and is_exact and not self.time_zone):
            return self._spelled(text)
        values = cast_plain(_where(is_plain := form.has(text), text), self.dtype)
        others = (~is_plain).arg_true()
        return values.scatter(others, self._spelled(text[others])) if len(others) else values

    def _spelled(self, text: pl.Series) -> pl.Series:
        if self.dtype == pl.Boolean:
            known = _TRUTH if self.is_guess else _DECLARED_TRUTH
            return text.str.to_lowercase().replace_strict(known, default=None, return_dtype=pl.Boolean)
        if self.dtype.is_numeric():
            return self._number(text)
        return self._time(text) if self.dtype == pl.Time else self._moment(text)

    def _number(self, text: pl.Series) -> pl.Series:
        if not self.is_guess and (signs := text.str.extract(f"({_CURRENCY})").drop_nulls()).len():
            sign = f"[{signs[0]}]"  # Amounts in another currency do not add up with these.
            text = text.str.replace(f"^([-+]?){sign}[{_GAPS}]?|[{_GAPS}]?{sign}$", "${1}")
        point, other = (r"\.", ",") if self.way == "." else (",", r"\.")
        first = "[1-9][0-9]{0,2}"
        grouped = f"{first}(?:(?:{other}[0-9]{{3}})+|(?:[{_GAPS}][0-9]{{3}})+)"
        sign, whole = "-?" if self.is_guess else "[+-]?", f"(?:0|[1-9][0-9]*|{grouped})"
        fraction, power = f"{point}[0-9]+", "[eE][+-][0-9]+" if self.is_guess else "[eE][+-]?[0-9]+"
        if self.dtype.is_integer():
            shape = f"{whole}(?:{point}0+)?" if not self.is_guess else whole
        else:
            shape = f"(?:{whole}|{whole}?{fraction})(?:{power})?|{whole}{fraction}[eE][0-9]+"
        is_number = text.str.contains(f"^{sign}(?:{shape})$")
        if self.is_guess:  # Groups that no fraction follows may be a telephone number or an address.
            is_number &= ~text.str.contains(f"^[0-9]+([{_GAPS}][0-9]+)+$|^[0-9]+(\\.[0-9]+){{2,}}$")
        plain = text.str.replace_all(f"[{_GAPS}]|{other}", "").str.replace(",", ".", literal=True)
        if self.dtype.is_integer():
            values = plain.str.replace(r"\.0+$", "").cast(self.dtype, strict=False)
        elif isinstance(self.dtype, pl.Decimal):
            values = plain.cast(self.dtype, strict=False)
            power_of = plain.str.extract("[eE](.*)").cast(pl.Int32, strict=False).fill_null(0)
            places = plain.str.extract(r"\.([0-9]*?)0*(?:[eE]|$)").str.len_bytes().fill_null(0)
            is_number &= places.cast(pl.Int32) - power_of <= self.dtype.scale
        else:
            values = plain.cast(self.dtype, strict=False)
            digits = plain.str.replace_all(r"[eE].*|[^0-9]", "").str.strip_chars("0").str.len_bytes()
            is_exact = plain.str.contains("[.eE]") | (
                values.abs() <= 2 ** (53 if self.dtype == pl.Float64 else 24) - 1
            )
            # An amount must keep its cents. A long fraction is taken to be a float that was printed.
            is_amount = (digits > 15) & ~plain.str.contains(r"[eE]|\.[0-9]{5}") & (self.dtype == pl.Float64)
            is_exact &= (
                ~is_amount
                | (values.cast(pl.String).str.strip_chars_end("0") == plain.str.strip_chars_end("0"))
                | ~plain.str.contains(".", literal=True)
            )
            is_number &= is_exact & values.is_finite()
            is_number &= digits <= 17 if self.is_guess else is_number
            is_number |= text.str.contains(r"^(?:NaN|nan|-?(?:inf|Inf|Infinity))$")
        return _where(is_number, values)

    def _time(self, text: pl.Series) -> pl.Series:
        moments = Reading(pl.Datetime("us"), True)._moment("2000-01-01 " + text)
        return moments.dt.time().alias(text.name)

    def _moment(self, text: pl.Series) -> pl.Series:
        if not self.is_guess:
            text = text.str.replace(r"^(\d{4})(\d\d)(\d\d)$", "${1}-${2}-${3}")
        found = self._parts(text.str.extract_groups(_MOMENT).struct.unnest())
        local, offset = pl.col("local"), pl.col("offset")
        value: pl.Expr
        if self.dtype == pl.Date:
            is_day = ~pl.col("has_time") if self.is_guess else local == local.dt.truncate("1d")
            value = pl.when(is_day & offset.is_null()).then(local.dt.date())
        elif getattr(self.dtype, "time_zone", None):
            value = (local - offset).dt.replace_time_zone("UTC")
            if self.time_zone:
                zone = "UTC" if self.is_guess else self.time_zone  # A change of clocks must not make it text.
                placed = local.dt.replace_time_zone(zone, ambiguous="null", non_existent="null")
                value = pl.when(offset.is_null()).then(placed.dt.convert_time_zone("UTC")).otherwise(value)
        else:
            value = pl.when(offset.is_null() & pl.lit(not (self.is_guess and self.time_zone))).then(local)
        return found.select(value.alias(text.name)).to_series()

    def _parts(self, groups: pl.DataFrame) -> pl.DataFrame:
        def number(*names: str) -> pl.Expr:
            return pl.coalesce(names).cast(pl.Int64, strict=False)

        named = pl.coalesce("m3", "m4").str.to_lowercase().replace_strict(_MONTH_NUMBERS, default=None)
        year, hour = number("y1", "y2", "y3", "y4"), number("h").fill_null(0)
        is_short = pl.coalesce("y2", "y3").str.len_bytes().eq_missing(2)
        year = pl.when(is_short).then(year + pl.when(year < 69).then(2000).otherwise(1900)).otherwise(year)
        month = pl.coalesce(number("m1", "b" if self.way else "a"), named)
        day = pl.format(
            "{}-{}-{}",
            year.cast(pl.String).str.zfill(4),
            month,
            number("d1", "a" if self.way else "b", "d3", "d4"),
        )
        half = pl.col("half").str.to_lowercase()
        hour = (
            pl.when(half.is_null())
            .then(hour)
            .when(hour.is_between(1, 12))
            .then(hour % 12 + (half == "p") * 12)
        )
        time = pl.duration(
            hours=pl.when(hour < 24).then(hour),
            minutes=number("min").fill_null(0),
            seconds=number("s").fill_null(0),
            microseconds=pl.col("f").str.pad_end(6, "0").cast(pl.Int64).fill_null(0),
        )
        minutes = (number("zh") * 60 + number("zm").fill_null(0)).fill_null(0)
        offset = pl.duration(minutes=pl.when(pl.col("sign") == "-").then(-minutes).otherwise(minutes))
        # A version such as 1.2.10 is no date.
        may_be_code = is_short & pl.col("mark").is_in([".", "-"]).fill_null(False) & pl.lit(self.is_guess)
        return groups.select(
            local=pl.when(~may_be_code).then(
                day.str.to_date("%Y-%m-%d", strict=False).cast(pl.Datetime("us")) + time
            ),
            has_time=pl.col("h").is_not_null(),
            offset=pl.when(pl.col("zone").is_not_null()).then(offset),
        )


def can_be_spelled(dtype: pl.DataType) -> bool:
    return dtype == pl.Boolean or dtype.is_numeric() or dtype in (pl.Date, pl.Datetime, pl.Time)


def setting_of(dtype: pl.DataType) -> str | None:
    """The one that decides between a type's ways."""
    return "decimal" if dtype.is_numeric() else "day_first" if dtype in (pl.Date, pl.Datetime) else None


def depends_on_way(text: pl.Series, dtype: pl.DataType) -> bool:
    return bool(text.str.contains("[.,]" if dtype.is_numeric() else r"^\d\d?[-/.]\d").any())


def has_short_year(text: pl.Series) -> pl.Series:
    """Then the year could as well come first, unless there are dots."""
    return text.str.contains(r"^\d\d?[-/]\d\d?[-/]\d\d(?:\D|$)").fill_null(False)


def _where(keep: pl.Series, values: pl.Series) -> pl.Series:
    return pl.select(pl.when(keep).then(values)).to_series().alias(values.name)
