"""Spell the `stats` of `add` actions. A bound may be wide or absent, never wrong."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.delta.metadata.values import (
    LAST_CHARACTER,
    STATISTICS_SECTIONS,
    has_bounds,
    has_plain_year,
)
from dagster_lake.model.schema import FieldPath, fields_along, is_pattern, leaf, stored_name
from dagster_lake.model.statistics import Measure, statistic
from dagster_lake.model.types import shape

_PREFIX_LENGTH = 32
_MEASURES: dict[str, Measure] = {"minValues": "min", "maxValues": "max", "nullCount": "nulls"}

_Source = Callable[[str, FieldPath, FieldPath], tuple[pl.Expr, pl.DataType] | None]


def spell_new_statistics(measured: pl.DataFrame, schema: pa.Schema) -> pl.Series:
    """`stats` for files that we wrote."""

    dtypes = measured.schema

    def value(section: str, path: FieldPath, _: FieldPath) -> tuple[pl.Expr, pl.DataType] | None:
        name = statistic(_MEASURES[section], path)
        if name not in dtypes:
            return None
        found = pl.col(name)
        if section != "nullCount" and statistic("nans", path) in dtypes:
            # Engines disagree on where NaN sorts.
            found = pl.when(pl.col(statistic("nans", path)) == 0).then(found)
        return found, dtypes[name]

    return _spell(measured, schema, pl.col("len"), pl.lit(True), value)


def spell_parsed_statistics(parsed: pl.Series, schema: pa.Schema) -> pl.Series:
    """`stats` from a checkpoint's `stats_parsed`."""
    frame = parsed.struct.unnest()

    def value(section: str, path: FieldPath, stored: FieldPath) -> tuple[pl.Expr, pl.DataType] | None:
        dtype: Any = parsed.dtype
        for name in (section, *stored):
            dtype = dict(dtype.to_schema()).get(name) if isinstance(dtype, pl.Struct) else None
        if dtype is None or any(map(is_pattern, stored)):
            return None
        if isinstance(dtype, pl.Datetime):  # INT96 does not say whether it has a zone. The table does.
            dtype = pl.Datetime("us", getattr(fields_along(schema, path)[-1].type, "tz", None))
            return leaf((section, *stored)).cast(dtype), dtype
        return leaf((section, *stored)), dtype

    count = pl.col("numRecords") if "numRecords" in frame.columns else pl.lit(None, pl.Int64)
    tight = pl.col("tightBounds") if "tightBounds" in frame.columns else pl.lit(None, pl.Boolean)
    text = _spell(frame, schema, count, tight, value)
    return text.zip_with(parsed.is_not_null(), text.clear(len(text)))


def loosened(stats: str | None, rows: int) -> str:
    """`stats` for a file that has a deletion vector."""
    start, (rest, _, tight) = f'{{"numRecords":{rows},', (stats or "").rpartition(',"tightBounds":')
    if rest.startswith(start) and tight in ("true}", "false}"):  # As we and Spark spell them.
        return f'{rest},"tightBounds":false}}'
    known = json.loads(stats or "{}", parse_float=_Verbatim)
    return _dump({**known, "numRecords": rows, "tightBounds": False})


def _spell(
    frame: pl.DataFrame, schema: pa.Schema, count: pl.Expr, tight: pl.Expr, source: _Source
) -> pl.Series:
    def members(section: str, fields: Iterable[pa.Field], path: FieldPath, stored: FieldPath) -> pl.Expr:
        spelled = {}
        for field in fields:
            below = (*path, field.name), (*stored, stored_name(field))
            if types.is_struct(field.type):
                spelled[stored_name(field)] = members(section, field.type, *below)
            elif shape(field.type) == "leaf" and (found := source(section, *below)):
                spelled[stored_name(field)] = _json_value(*found, section)
        return _json_object(spelled)

    sections = {name: members(name, schema, (), ()) for name in STATISTICS_SECTIONS}
    whole = {"numRecords": count.cast(pl.String), **sections, "tightBounds": tight.cast(pl.String)}
    return frame.with_columns(stats=_json_object(whole))["stats"]


def _json_object(members: dict[str, pl.Expr]) -> pl.Expr:
    pairs = [pl.lit(f"{json.dumps(name)}:") + value for name, value in members.items()]
    return pl.format(
        "{}{}{}",
        pl.lit("{"),
        pl.concat_str([pl.lit(None, pl.String), *pairs], separator=",", ignore_nulls=True),
        pl.lit("}"),
    )


def _json_value(value: pl.Expr, dtype: pl.DataType, section: str) -> pl.Expr:
    if not has_bounds(dtype):
        return pl.lit(None, pl.String)
    if dtype == pl.String:
        short = value.str.head(_PREFIX_LENGTH)
        if section == "maxValues":
            is_cut = value.str.len_chars() > _PREFIX_LENGTH
            is_above = value.str.slice(_PREFIX_LENGTH, 1) != LAST_CHARACTER
            short = pl.when(~is_cut).then(value).when(is_above).then(short + LAST_CHARACTER)
        quoted = pl.struct(v=short).struct.json_encode().str.slice(len('{"v":')).str.strip_suffix("}")
        return pl.when(short.is_not_null()).then(quoted)
    if dtype.is_temporal():
        value = pl.when(has_plain_year(value)).then(value)
        if isinstance(dtype, pl.Datetime):
            zone = "Z" if dtype.time_zone else ""
            return value.dt.to_string(f'"%Y-%m-%dT%H:%M:%S%.3f{zone}"')
        return value.dt.to_string('"%Y-%m-%d"')
    if dtype.is_float():
        # Some engines sort -0.0 below 0.0.
        zero = pl.lit("-0.0" if section == "minValues" else "0.0")
        return (
            pl.when(value == 0)
            .then(zero)
            .when(value.is_finite())
            .then(value.cast(pl.Float64).cast(pl.String))
        )
    return value.cast(pl.String)


class _Verbatim(str):
    """A JSON number, kept as it was spelled."""


def _dump(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{_dump(inner)}" for key, inner in value.items()) + "}"
    return value if isinstance(value, _Verbatim) else json.dumps(value)
