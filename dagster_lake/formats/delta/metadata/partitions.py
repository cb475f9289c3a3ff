"""Partition values in the log, and the folders named after them."""

from collections.abc import Mapping, Sequence
from urllib.parse import quote

import polars as pl
import pyarrow as pa

from dagster_lake.formats.delta.metadata.actions import damaged_log
from dagster_lake.formats.delta.metadata.values import has_plain_year, parse_value, spell_value
from dagster_lake.model.errors import ConstraintError, InputError
from dagster_lake.model.schema import column, polars_schema, project, stored_name
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import shape, type_name

_LONGEST_FOLDER_PART = 100


def check_partitioning(table: TableMetadata) -> None:
    for name in table.partition_by:
        if name not in table.schema.names:
            raise InputError(
                f"it cannot be partitioned by {name!r}: Delta partitions by whole columns, and there is "
                "none of that name. Add the value as a column."
            )
        if shape(dtype := table.schema.field(name).type) != "leaf":
            raise InputError(
                f"it cannot be partitioned by {name!r}, a {type_name(dtype)}. Choose a plain column."
            )
    if len(set(table.partition_by)) < len(table.partition_by):
        raise InputError("`partition_by` names a column twice. Name it once.")
    if len(table.partition_by) == len(table.schema):
        raise InputError("it needs a column that is not a partition column. Partition by fewer.")


def parse_partitions(files: pl.DataFrame, table: TableMetadata) -> pl.DataFrame:
    """The typed partition values of each file."""
    schema = project(table.schema, table.partition_by)
    parsed = pl.DataFrame(height=files.height)
    for field, dtype in zip(schema, polars_schema(schema).dtypes(), strict=True):
        text = files.select(text=pl.col("partitionValues").map.get(stored_name(field)).replace("", None))
        values = text.with_columns(value=parse_value(pl.col("text"), dtype))
        wrong = values.filter(pl.col("value").is_null() & pl.col("text").is_not_null())
        if wrong.height:
            cause = f"{wrong['text'][0]!r} is not {type_name(field.type)}"
            raise damaged_log(f"with the partition values of {field.name!r}", cause)
        parsed = parsed.with_columns(values["value"].alias(field.name))
    return parsed


def spell_partitions(
    partitions: Sequence[Mapping[str, pa.Scalar]], table: TableMetadata
) -> list[dict[str, str | None]]:
    """`partitionValues` for each of the partitions."""
    spelled: list[dict[str, str | None]] = [{} for _ in partitions]
    for name in table.partition_by if partitions else ():
        values = pl.Series("value", pa.concat_arrays([pa.repeat(each[name], 1) for each in partitions]))
        for each, text in zip(spelled, _spell(name, values), strict=True):
            each[stored_name(table.schema.field(name))] = text
    return spelled


def spell_partition(partition: Mapping[str, pa.Scalar], table: TableMetadata) -> dict[str, str | None]:
    """Whole numbers and text need no query, which counts when a write has thousands of partitions."""
    values = {name: partition[name].as_py() for name in partition if _is_plain(partition[name].type)}
    if len(values) < len(partition) or "" in values.values():
        return spell_partitions([partition], table)[0]
    return {
        stored_name(table.schema.field(name)): None if value is None else str(value)
        for name, value in values.items()
    }


def _is_plain(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_large_string(dtype)


def partition_folder(values: Mapping[str, str | None]) -> str:
    """Only a convention: readers take the values from the log, so long ones may be cut."""
    return "".join(
        f"{_escape(name)}={'__HIVE_DEFAULT_PARTITION__' if value is None else _escape(value)}/"
        for name, value in values.items()
    )


def _spell(name: str, values: pl.Series) -> pl.Series:
    value, dtype, frame = column("value"), values.dtype, values.to_frame()

    def refuse(what: str, why: str) -> ConstraintError:
        return ConstraintError(f"the partition column {name!r} holds {what}, {why}. Replace that value.")

    if dtype.is_temporal() and not frame.select(has_plain_year(value).all()).item():
        raise refuse("a year outside 1 to 9999", "which other engines cannot read back")
    try:
        text = frame.select(spell_value(value, dtype)).to_series()
    except pl.exceptions.PolarsError as error:
        raise refuse("bytes that are not UTF-8", "which the Delta log cannot hold") from error
    if (text == "").any():
        raise refuse("an empty string", "which Delta reads back as null")
    return text


def _escape(text: str) -> str:
    while len(escaped := quote(text, safe="")) > _LONGEST_FOLDER_PART:
        text = text[: min(len(text) - 1, _LONGEST_FOLDER_PART)]
    # Engines take a name that starts with `_` or `.` for a hidden one.
    return f"%{ord(text[0]):02X}{escaped[1:]}" if text.startswith(("_", ".")) else escaped
