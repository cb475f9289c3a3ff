"""Numbers as they are typed."""

from decimal import Decimal

import polars as pl

from dagster_lake.views.sql.scalars.types import BIGINT, DOUBLE, HUGEINT, INTEGER, MOST_DIGITS, fits
from dagster_lake.views.sql.scalars.values import Value, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError


def number_of(text: str, *, is_negative: bool = False) -> Value:
    text, is_negative = text.replace("_", "").removeprefix("-"), is_negative != text.startswith("-")
    (whole, point, fraction), signed = text.partition("."), "-" * is_negative + text
    digits = whole + fraction
    if digits.isdigit() and len(digits) <= MOST_DIGITS + (not point):
        if point:
            return constant(Decimal(signed), pl.Decimal(len(digits), len(fraction)))
        if dtype := next((each for each in (INTEGER, BIGINT, HUGEINT) if fits(int(text), each)), None):
            return constant(int(signed), dtype, is_literal=True)
    try:
        return constant(float(signed), DOUBLE)
    except ValueError:
        raise MistakeError(f"`{text[:40]}` is not a number.") from None
