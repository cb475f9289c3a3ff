"""Record keys: a row's primary key as Hudi's key generators spell it."""

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.hudi.metadata.config import KEY_FIELDS, Config
from dagster_lake.formats.hudi.metadata.partitions import can_partition_by
from dagster_lake.model.schema import column

_PLAIN_SCALE = 6
"""Beyond it, Java spells small decimals with an exponent."""


def can_be_key(dtype: pa.DataType) -> bool:
    return (
        can_partition_by(dtype)
        or types.is_timestamp(dtype)
        or (types.is_decimal(dtype) and dtype.scale <= _PLAIN_SCALE)
    )


def record_key(config: Config, schema: pa.Schema) -> pl.Expr | None:
    """None for a table without a key, whose rows are given one when they are first written."""
    texts = {name: _text(schema.field(name)) for name in config.names(KEY_FIELDS)}
    if not _names_fields(config):
        return next(iter(texts.values()), None)
    pairs = [
        pl.lit(f"{name}:") + text.replace("", "__empty__").fill_null("__null__")
        for name, text in texts.items()
    ]
    return pl.concat_str(pairs, separator=",")


def key_checks(config: Config, schema: pa.Schema) -> dict[str, pl.Expr]:
    checks = {}
    for name in config.names(KEY_FIELDS):
        is_text = schema.field(name).type == pa.string()
        rule = f"Hudi's rule that the key {name!r} is never null{' or empty' * is_text}"
        checks[rule] = column(name) != "" if is_text else column(name).is_not_null()
        if schema.field(name).type == pa.date32():
            rule = f"Hudi's rule that the key {name!r} is spelled out, which so far a date cannot be"
            checks[rule] = column(name).dt.year().is_not_null()
    return checks


def _names_fields(config: Config) -> bool:
    count = len(config.names(KEY_FIELDS))
    return count > 1 or (count == 1 and config.key_generator == "complex")


def _text(field: pa.Field) -> pl.Expr:
    value = column(field.name)
    return (value.to_physical() if types.is_timestamp(field.type) else value).cast(pl.String)
