"""Values as the text that DuckDB prints."""

import polars as pl

from dagster_lake.views.sql.scalars.types import (
    BOOLEAN,
    DATE,
    DOUBLE,
    FLOAT,
    TEXT,
    TIME,
    TIMESTAMP,
    TIMESTAMPTZ,
)


def printed(x: pl.Expr, dtype: pl.DataType) -> pl.Expr | None:
    text = x.cast(TEXT, strict=False)
    if isinstance(dtype, pl.Decimal):
        return text.str.replace(r"^(-?)0", "$1") if dtype.precision == dtype.scale else text
    if dtype.is_integer() or dtype == BOOLEAN:
        return text
    if dtype == FLOAT:  # The shortest digits for a FLOAT, laid out as those of a DOUBLE.
        return printed(text.cast(DOUBLE, strict=False), DOUBLE)
    if dtype == DOUBLE:
        small = text.str.replace(r"^(-?)0\.0000(\d)(\d*)$", "$1$2.${3}e-05").str.replace(
            ".e", "e", literal=True
        )
        return small.str.replace(r"e-(\d)$", "e-0$1").str.to_lowercase()
    if dtype == DATE:
        return text.str.strip_chars_start("+")
    if dtype in (TIMESTAMP, TIMESTAMPTZ, TIME):
        text = x.dt.to_string("%H:%M:%S%.6f" if dtype == TIME else "%Y-%m-%d %H:%M:%S%.6f")
        text = text.str.strip_chars_start("+").str.strip_chars_end("0").str.strip_suffix(".")
        return text + "+00" if dtype == TIMESTAMPTZ else text
    return None
