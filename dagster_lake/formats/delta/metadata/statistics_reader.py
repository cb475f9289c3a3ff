"""Read the `stats` of `add` actions, trusting them only as far as every writer is right."""

import math
from collections.abc import Iterable, Sequence

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.delta.metadata.values import (
    LAST_CHARACTER,
    STATISTICS_SECTIONS,
    has_bounds,
    parse_value,
)
from dagster_lake.model.schema import (
    OPAQUE,
    FieldPath,
    annotation,
    fields_along,
    is_pattern,
    leaf,
    polars_schema,
    stored_name,
    stored_path,
)
from dagster_lake.model.statistics import statistic
from dagster_lake.storage.parallel import ordered_map

_DECODED_AT_ONCE = 2000
"""The parser uses one core, and some twenty times the text's size in memory."""

# Writers put the count first, where it is found without parsing the rest.
_LEADING_COUNT = pl.col("stats").str.extract(r'^\{"numRecords":(\d+)')
_OTHER_COUNT = pl.when(_LEADING_COUNT.is_null()).then("stats").str.json_path_match("$.numRecords")
ROW_COUNT = pl.coalesce(_LEADING_COUNT, _OTHER_COUNT).cast(pl.Int64, strict=False)


def read_bounds(stats: pl.Series, schema: pa.Schema, paths: Sequence[FieldPath]) -> pl.DataFrame:
    measures: dict[str, pl.Expr] = {}
    for path in paths:
        dtype, stored = _polars_type(fields_along(schema, path)[-1]), stored_path(schema, path)
        nulls = leaf(("nullCount", *stored)).cast(pl.Int64, strict=False)
        measures |= {
            statistic("min", path): _bound(leaf(("minValues", *stored)), dtype, -1),
            statistic("max", path): _bound(leaf(("maxValues", *stored)), dtype, 1),
            statistic("may_be_null", path): nulls.ne_missing(0),
            statistic("may_be_present", path): (nulls != pl.col("numRecords")).fill_null(True),
            # Some writers' maximum ignores NaN, and the log does not count them.
            statistic("may_be_nan", path): pl.lit(dtype.is_float()),
        }
    wanted = [field for field in schema if any(path[0] == field.name for path in paths)]
    return _decode(stats, wanted).with_columns(**measures).select(*map(pl.col, measures))


def parse_statistics(stats: pl.Series, schema: pa.Schema) -> pl.Series:
    """`stats_parsed` for a checkpoint. Decimals are left out, since JSON parsers round them."""

    def section(name: str, fields: Iterable[pa.Field], parent: FieldPath) -> pl.Expr | None:
        members = {}
        for field in fields:
            path = (*parent, stored_name(field))
            if is_pattern(path[-1]) or annotation(field, OPAQUE):
                continue
            if types.is_struct(field.type):
                members[path[-1]] = section(name, field.type, path)
            elif name == "nullCount":
                members[path[-1]] = leaf((name, *path)).cast(pl.Int64, strict=False)
            elif has_bounds(dtype := _polars_type(field)) and not dtype.is_decimal():
                members[path[-1]] = parse_value(leaf((name, *path)), dtype)
        present = [value.alias(key) for key, value in members.items() if value is not None]
        return pl.struct(present) if present else None

    sections = [
        value.alias(name) for name in STATISTICS_SECTIONS if (value := section(name, schema, ())) is not None
    ]
    return _decode(stats, schema).select(pl.struct("numRecords", "tightBounds", *sections)).to_series()


def _bound(text: pl.Expr, dtype: pl.DataType, outward: int) -> pl.Expr:
    """A bound that holds whichever writer spelled it."""
    if not has_bounds(dtype):
        return pl.lit(None, dtype)
    if dtype.is_float() or dtype.is_decimal():
        # Decimals pass through floats, and a float32 that was widened keeps its short spelling.
        number = text.cast(pl.Float64, strict=False).fill_nan(None)
        number += outward * (number.abs() * 1e-6 + (1e-44 if dtype.is_float() else 0))
        limit = (
            10.0 ** ((dtype.precision or 38) - dtype.scale) * 0.99
            if isinstance(dtype, pl.Decimal)
            else math.inf
        )
        return pl.when(number.abs() < limit).then(number).cast(dtype, strict=False)
    if outward > 0 and dtype == pl.String:
        return text.str.strip_suffix("\ufffd") + LAST_CHARACTER * 2  # It may be a prefix of the maximum.
    if isinstance(dtype, pl.Datetime):
        return parse_value(text, dtype) + pl.duration(microseconds=999 * outward)
    return parse_value(text, dtype)


def _decode(stats: pl.Series, fields: Iterable[pa.Field]) -> pl.DataFrame:
    def texts(inner: Iterable[pa.Field]) -> pl.Struct:
        # A variant is a struct to us, and one value to its statistics.
        known = (each for each in inner if not annotation(each, OPAQUE))
        return pl.Struct(
            {stored_name(f): texts(f.type) if types.is_struct(f.type) else pl.String for f in known}
        )

    sections = dict.fromkeys(STATISTICS_SECTIONS, texts(fields))
    dtype = pl.Struct({"numRecords": pl.Int64, "tightBounds": pl.Boolean, **sections})

    def decoded(start: int) -> pl.Series:
        some = stats.slice(start, _DECODED_AT_ONCE)
        try:
            return some.str.json_decode(dtype)
        except pl.exceptions.PolarsError:
            # Statistics are optional: ones that do not parse count as absent, and cost speed alone.
            return pl.Series(stats.name, [None] * len(some), dtype=dtype)

    return pl.concat(ordered_map(decoded, range(0, max(1, len(stats)), _DECODED_AT_ONCE))).struct.unnest()


def _polars_type(field: pa.Field) -> pl.DataType:
    return polars_schema(pa.schema([field]))[field.name]
