"""Values as the log spells them, in partition values and in statistics."""

import polars as pl

STATISTICS_SECTIONS = ("minValues", "maxValues", "nullCount")
LAST_CHARACTER = "\U0010ffff"


def parse_value(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Null where the text is not a value of that type."""
    if dtype == pl.Boolean:
        return text.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)
    if dtype == pl.Date:
        return text.str.to_date("%Y-%m-%d", strict=False)
    if isinstance(dtype, pl.Datetime):
        text = text.str.replace(" ", "T", literal=True).str.replace("Z$", "+00:00")
        bare = text.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False)
        if dtype.time_zone is None:
            # A date that was widened keeps its spelling. Some writers put a `Z` on zoneless times.
            zulu = text.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f+00:00", time_unit="us", strict=False)
            return pl.coalesce(bare, zulu, parse_value(text, pl.Date()).cast(dtype))
        zoned = text.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%:z", time_unit="us", time_zone="UTC", strict=False)
        # The log does not say in which zone a bare time was written.
        return pl.coalesce(zoned, bare.dt.replace_time_zone("UTC"))
    return text.cast(dtype, strict=False)


def spell_value(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """As a partition value."""
    if isinstance(dtype, pl.Datetime):
        return value.dt.to_string("%Y-%m-%dT%H:%M:%S%.6fZ" if dtype.time_zone else "%Y-%m-%d %H:%M:%S%.6f")
    if dtype.is_float():
        return value.cast(pl.String).replace({"inf": "Infinity", "-inf": "-Infinity"})
    return value.cast(pl.String)


def has_plain_year(value: pl.Expr) -> pl.Expr:
    """Engines disagree on how to spell a year of more or fewer than four digits."""
    return value.dt.year().is_between(1, 9999).fill_null(value.is_null())


def has_bounds(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype.is_temporal() or dtype == pl.String
