"""Partition paths: the folder that a row belongs in, and the values that a folder stands for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.hudi.metadata.config import (
    DROPS_PARTITION_COLUMNS,
    HIVE_STYLE,
    PARTITION_FIELDS,
    SLASHED_DATES,
    URL_ENCODED,
    Config,
)
from dagster_lake.model.errors import unsupported
from dagster_lake.model.schema import column

_NULL = "__HIVE_DEFAULT_PARTITION__"
_ESCAPED = {each: f"%{ord(each):02X}" for each in [*map(chr, range(32)), *"\"#%'*/:=?\\\x7f{[]^"]}
_LONGEST_NAME = 255


def can_partition_by(dtype: pa.DataType) -> bool:
    """Hudi's own writers spell other types in more than one way."""
    return types.is_integer(dtype) or dtype in (pa.string(), pa.bool_(), pa.date32())


def partition_path(config: Config, values: Mapping[str, pa.Scalar]) -> str:
    if not values:
        return ""
    row = pl.DataFrame(pa.table({name: pa.repeat(value, 1) for name, value in values.items()}))
    return row.select(pl.concat_str([_folder(config, name) for name in values], separator="/")).item()


def partition_checks(config: Config, schema: pa.Schema) -> dict[str, pl.Expr]:
    checks = {}
    for name in config.names(PARTITION_FIELDS):
        if schema.field(name).type == pa.string():
            value, folder = column(name), _folder(config, name)
            rule = f"Hudi's rule for the partition column {name!r}, whose value"
            checks[f"{rule} is read back as null if it is empty or {_NULL}"] = value.is_null() | ~value.is_in(
                ["", _NULL]
            )
            checks[f"{rule} must make a plain folder name of at most {_LONGEST_NAME} bytes"] = (
                folder.str.len_bytes() <= _LONGEST_NAME
            ) & ~folder.str.contains(r"(^|/)(\.|/|$|_lake$)|\x00")
    return checks


def partition_values(config: Config, schema: pa.Schema, paths: Sequence[str]) -> dict[str, pa.Array]:
    """By column, the value of each path. Empty unless the paths say so for certain."""
    names = config.names(PARTITION_FIELDS)
    parts = [path.split("/", len(names) - 1) if len(names) == 1 else path.split("/") for path in paths]
    is_plain = config.key_generator in ("simple", "complex") and not config.flag(SLASHED_DATES)
    if not is_plain or any(len(each) != len(names) for each in parts) or not set(names) <= set(schema.names):
        return {}
    values = {}
    for number, name in enumerate(names):
        texts = [each[number].removeprefix(f"{name}=" if config.flag(HIVE_STYLE) else "") for each in parts]
        held = [
            None if text == _NULL else unquote(text) if config.flag(URL_ENCODED) else text for text in texts
        ]
        if can_partition_by(dtype := schema.field(name).type):
            with suppress(pa.ArrowInvalid):  # Then the files' own values serve.
                values[name] = pa.array(held, pa.string()).cast(dtype)
    return values


def dropped_values(config: Config, schema: pa.Schema, path: str) -> dict[str, pa.Scalar]:
    """The values of partition columns that the table leaves out of its files."""
    if not config.flag(DROPS_PARTITION_COLUMNS):
        return {}
    values = partition_values(config, schema, [path])
    if len(values) < len(config.names(PARTITION_FIELDS)):
        raise unsupported(f"partition columns that only the folder name {path!r} holds", "read")
    return {name: each[0] for name, each in values.items()}


def _folder(config: Config, name: str) -> pl.Expr:
    text = column(name).cast(pl.String).replace("", None).fill_null(_NULL)
    text = text.str.replace_many(_ESCAPED) if config.flag(URL_ENCODED) else text
    return pl.lit(f"{name}=") + text if config.flag(HIVE_STYLE) else text
