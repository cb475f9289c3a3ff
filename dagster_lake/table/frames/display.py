"""Values as people read them."""

from collections.abc import Callable

import polars as pl

from dagster_lake.model.filters.expressions import calendar_cycles
from dagster_lake.model.schema import column

_Leaf = Callable[[pl.Expr, pl.DataType], pl.Expr | None]
"""Gives None for values that stay as they are."""


def texts(values: pl.Series) -> list[str | None]:
    """Spelled by Polars, since Python's own types cannot hold every date."""
    if values.dtype == pl.Binary:
        return values.bin.encode("hex").to_list()
    values = _with_spelled_times(values)
    if values.dtype.is_nested():
        with pl.Config(fmt_str_lengths=60, fmt_table_cell_list_len=20):
            return [
                None if is_null else str(values.slice(at, 1)).splitlines()[-2].strip()
                for at, is_null in enumerate(values.is_null())
            ]
    return (
        values.dt.to_string("polars") if values.dtype == pl.Duration else values.cast(pl.String)
    ).to_list()


def examples(rows: pl.DataFrame) -> list[dict[str, object]]:
    """A few rows for a message, with dates and timestamps as text."""
    return pl.DataFrame([_with_spelled_times(values) for values in rows]).to_dicts()


def spelled_time(value: pl.Expr, dtype: pl.DataType, pattern: str = "iso") -> pl.Expr:
    """A date or a timestamp as text, also where Polars' own calendar ends. `pattern` starts with the year."""
    cycles, near = calendar_cycles(value, dtype)
    is_far = value.dt.year().is_null()
    text = pl.when(is_far).then(near).otherwise(value).dt.to_string(pattern)
    year = text.str.head(4).cast(pl.Int64, strict=False) + 400 * cycles
    # DuckDB and PostgreSQL mean infinity by the ends of the range.
    ticks, end = value.to_physical(), 2**31 - 1 if dtype == pl.Date else 2**63 - 1
    return (
        pl.when(ticks == end)
        .then(pl.lit("infinity"))
        .when(ticks <= -end)
        .then(pl.lit("-infinity"))
        .when(is_far)
        .then(
            pl.concat_str(pl.when(year > 0).then(pl.lit("+")).otherwise(pl.lit("")), year, text.str.slice(4))
        )
        .otherwise(text)
    )


def with_leaves(rows: pl.LazyFrame, change: _Leaf) -> pl.LazyFrame:
    """Apply `change` to the plain values at every depth."""
    changed = {name: _changed(column(name), dtype, change) for name, dtype in rows.collect_schema().items()}
    return rows.with_columns(value.alias(name) for name, value in changed.items() if value is not None)


def _with_spelled_times(values: pl.Series) -> pl.Series:
    def spelled(value: pl.Expr, dtype: pl.DataType) -> pl.Expr | None:
        return spelled_time(value, dtype) if dtype in (pl.Date, pl.Datetime) else None

    if (text := _changed(pl.first(), values.dtype, spelled)) is None:
        return values
    return values.to_frame().select(text.alias(values.name)).to_series()


def _changed(value: pl.Expr, dtype: pl.DataType, change: _Leaf) -> pl.Expr | None:
    if isinstance(dtype, pl.Map):
        entries = _changed(
            value.map.entries(), pl.List(pl.Struct({"key": dtype.key, "value": dtype.value})), change
        )
        return None if entries is None else entries.list.to_map()
    if isinstance(dtype, pl.List | pl.Array):
        item = _changed(pl.element(), dtype.inner, change)  # type: ignore[arg-type]
        items = value.arr.to_list() if isinstance(dtype, pl.Array) else value
        return None if item is None else items.list.eval(item)
    if isinstance(dtype, pl.Struct):
        # By number, since Polars takes some names for patterns.
        inner = {str(number): field.dtype for number, field in enumerate(dtype.fields)}
        fields = {name: _changed(pl.field(name), each, change) for name, each in inner.items()}  # type: ignore[arg-type]
        if not (changed := [each.alias(name) for name, each in fields.items() if each is not None]):
            return None
        numbered = value.struct.rename_fields(list(inner)).struct.with_fields(changed)
        return numbered.struct.rename_fields([field.name for field in dtype.fields])
    return change(value, dtype)


def writable(value: pl.Expr, dtype: pl.DataType) -> pl.Expr | None:
    """Neither CSV nor JSON has bytes, and Polars' writers cannot spell every time."""
    if dtype == pl.Binary:
        return value.bin.encode("hex")
    if isinstance(dtype, pl.Datetime):
        return spelled_time(value, dtype, "%FT%T%.f%:z" if dtype.time_zone else "%F %T%.f")
    if dtype == pl.Date:
        return spelled_time(value, dtype)
    return value.dt.to_string() if dtype == pl.Duration else None


def as_json(name: str) -> pl.Expr:
    text = pl.struct(v=column(name)).struct.json_encode().str.slice(len('{"v":')).str.strip_suffix("}")
    return pl.when(column(name).is_not_null()).then(text).alias(name)
