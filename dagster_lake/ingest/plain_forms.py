"""Values as programs write them. All of one form fit the same types, so one example can stand for them."""

import re
from typing import NamedTuple

import polars as pl
import pyarrow as pa


class Form(NamedTuple):
    pattern: str
    example: str
    dtypes: tuple[pl.DataType, ...]
    """Those that `cast_plain` can give it, with a point for the decimal mark."""

    def has(self, text: pl.Series) -> pl.Series:
        return text.str.contains(f"^(?:{self.pattern})$")


_DAY = (
    "[12][0-9]{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    "|[12][0-9](?:0[48]|[2468][048]|[13579][26])-02-29"
)
_MOMENT = rf"(?:{_DAY})[T ](?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{{1,6}})?"
_FRACTIONS = [
    r"0\.0{0,20}[0-9]{1,17}",
    r"[1-9][0-9]{0,2}\.(?:[0-9]{1,2}|[0-9]{4})",
    r"[1-9][0-9]{3,10}\.[0-9]{1,4}",
    *(rf"[1-9][0-9]{{{count - 1}}}\.[0-9]{{5,{17 - count}}}" for count in range(1, 13)),
    r"[1-9]\.[0-9]{1,16}e[+-][0-9]{1,2}",
]
"""With no more digits than a float keeps."""

WHOLE = Form("-?(?:0|[1-9][0-9]{0,14})", "12", (pl.Int64(), pl.Float64()))
FORMS = (
    WHOLE,
    Form(f"-?(?:{'|'.join(_FRACTIONS)})", "0.5", (pl.Float64(),)),
    Form(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", "1.234", (pl.Float64(),)),  # It may be a thousand.
    Form("-?(?:[1-9][0-9]{16,17}|[1-8][0-9]{18})", "12345678901234567", (pl.Int64(),)),
    Form("0[0-9]+", "007", ()),
    Form("true|false|True|False|TRUE|FALSE", "true", (pl.Boolean(),)),
    Form(_DAY, "2025-01-31", (pl.Date(),)),
    Form(_MOMENT, "2025-01-31 10:00:00", (pl.Datetime("us"),)),
    Form(
        f"{_MOMENT}(?:Z|[+-][01][0-9](?::?[0-5][0-9])?)", "2025-01-31 10:00:00Z", (pl.Datetime("us", "UTC"),)
    ),
)


def form_of(value: str) -> Form | None:
    return next((each for each in FORMS if re.fullmatch(each.pattern, value)), None)


def cast_plain(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    """For values whose forms all allow that type."""
    if dtype == pl.Boolean:
        return text.str.len_bytes() == len("true")
    if dtype.is_numeric():
        return text.cast(dtype)
    # Arrow's parser takes each of these spellings, and Polars' one format at a time.
    wanted = pa.date32() if dtype == pl.Date else pa.timestamp("us", getattr(dtype, "time_zone", None))
    return pl.Series(text.name, text.to_arrow().cast(wanted))
