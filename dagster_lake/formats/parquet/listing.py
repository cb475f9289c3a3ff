"""The data files of a folder, and the values that their `column=value` folders give."""

import re
from collections.abc import Collection, Sequence
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.reshape import with_large_offsets
from dagster_lake.model.schema import listed
from dagster_lake.model.types import type_name
from dagster_lake.storage.store import Store

_NULL = "__HIVE_DEFAULT_PARTITION__"
_UNCOMMITTED = re.compile(r"(.*/)?part-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.parquet")
"""As a write of ours that was to create a table leaves them when it dies."""


def data_files(store: Store, table_signs: Collection[str]) -> dict[str, int]:
    """Their sizes by path. A folder with a table somewhere inside has none."""
    sizes = {}
    for folder in store.walk(lambda parent, name: not parent.is_link and not _is_hidden(name)):
        if folder.path and not set(table_signs).isdisjoint(folder.folders):
            return {}
        for entry in folder.files:
            path = folder.child(entry.name)
            if entry.size and not entry.name.startswith(("_", ".")) and _is_parquet(store, path, entry.name):
                sizes[path] = entry.size
    return {} if all(map(_UNCOMMITTED.fullmatch, sizes)) else dict(sorted(sizes.items()))


def partition_values(paths: Sequence[str], stored: pa.Schema) -> dict[str, pa.Array]:
    """By column, each file's value. A column that the files hold too has the type that it has there."""
    folders = [
        {
            unquote(name): None if text in (_NULL, "") else unquote(text)
            for name, is_pair, text in (part.partition("=") for part in path.split("/")[:-1])
            if is_pair
        }
        for path in paths
    ]
    for path, own in zip(paths, folders, strict=True):
        if own.keys() != folders[0].keys():
            raise InputError(
                f"{paths[0]} is partitioned by {listed(folders[0]) or 'nothing'}, and {path} by "
                f"{listed(own) or 'nothing'}. Move one of them, or open a folder further down."
            )
    texts = {name: pl.Series(name, [each[name] for each in folders], pl.String) for name in folders[0]}
    return {
        name: _as_stored(values, stored.field(name).type) if name in stored.names else _inferred(values)
        for name, values in texts.items()
    }


def _is_hidden(folder: str) -> bool:
    return folder.startswith(("_", ".")) and "=" not in folder


def _is_parquet(store: Store, path: str, name: str) -> bool:
    """Hive and Trino give their files no suffix, and others that of the codec."""
    return name.lower().endswith(".parquet") or store.read(path, 0, 4) == b"PAR1"


def _inferred(texts: pl.Series) -> pa.Array:
    """Only where the text can be had back, so that `007` stays what it is."""
    for values in (texts.cast(pl.Int64, strict=False), texts.str.to_date("%Y-%m-%d", strict=False)):
        if values.count() and values.cast(pl.String).equals(texts):
            return values.to_arrow()
    return texts.to_arrow()


def _as_stored(texts: pl.Series, dtype: pa.DataType) -> pa.Array:
    is_zoned = pa.types.is_timestamp(dtype) and dtype.tz is not None
    marked = texts.str.replace(r"(:\d\d(\.\d+)?)$", "${1}Z").str.replace(r"([+-]\d\d:\d\d)Z$", "${1}")
    try:
        return (marked if is_zoned else texts).to_arrow().cast(with_large_offsets(dtype))
    except pa.ArrowException as error:
        raise SchemaError(
            f"its files hold {texts.name!r} as {type_name(dtype)}, and a folder's name does not ({error}). "
            "Rename that folder."
        ) from error
