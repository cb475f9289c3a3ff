"""The decoded columns of data files in the cache, and their sort orders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.reshape import with_large_offsets
from dagster_lake.model.schema import identity
from dagster_lake.storage.cache.columns import can_be_encoded, column_arrays, values_at
from dagster_lake.storage.cache.entry import CheckedArray, DamagedEntryError, Integers
from dagster_lake.storage.cache.folder import Cache
from dagster_lake.storage.parallel import fetched_property, ordered_map
from dagster_lake.storage.parquet_reader import TINY_ROWS, DataFile, data_file_of
from dagster_lake.table.scan.key_index import hash_identity

_ODD = 0x9E3779B1
_VALUES_AT_ONCE = 2**24
_MOST_BYTES = 2**29
"""Of the columns that are decoded at once. An entry with no arrays marks those that had more."""


@dataclass(frozen=True)
class CachedFile:
    """Where a method gives None, the data file must be read instead."""

    _cache: Cache
    _file: DataFile
    _rows: int

    @classmethod
    def of(cls, file_slice: FileSlice) -> Self | None:
        """A tiny file is read as fast as its entries would be."""
        file = data_file_of(file_slice) if (file_slice.rows or 0) > TINY_ROWS else None
        return cls(file.store.cache, file, file_slice.rows or 0) if file and file.store.cache else None

    def columns(self, schema: pa.Schema, *, fills: bool) -> "CachedColumns | None":
        if not schema.names or not all(can_be_encoded(with_large_offsets(field.type)) for field in schema):
            return None
        names = {field.name: self._name("column", field) for field in schema}
        found = {name: self._cache.get(self._url, entry) for name, entry in names.items()}
        absent = [field for field in schema if found[field.name] is None]
        for fields in batched_by_size(
            absent if fills else (), lambda _: self._rows, _VALUES_AT_ONCE, strict=True
        ):
            if not self._cache.has_room(self._rows * 8 * len(fields)):
                return None
            decoded = self._decoded(pa.schema(fields))
            for name in (field.name for field in fields):
                self._cache.put(self._url, names[name], column_arrays(decoded[name]) if decoded else ())
                found[name] = self._cache.get(self._url, names[name])
        entries = [each for each in found.values() if each]
        if len(entries) < len(schema):
            return None
        return CachedColumns(schema, entries, lambda name: self._cache.drop(self._url, names[name]))

    def positions_of(self, field: pa.Field, keys: Integers) -> tuple[Integers, int] | None:
        """Of the rows whose value has one of these `sort_keys`. Then how many rows the file has."""
        name = self._name(f"order {hash_identity()}", field)
        if (order := self._cache.get(self._url, name)) is None and self._cache.has_room(self._rows * 9):
            self._cache.put(self._url, name, self._order(field))
            order = self._cache.get(self._url, name)
        try:
            return (order[1].take(order[0].places_of(keys)), len(order[0])) if order else None
        except DamagedEntryError:
            self._cache.drop(self._url, name)
            return None

    def _order(self, field: pa.Field) -> Sequence[Integers]:
        blocks = self._file.blocks(pa.schema([field]))
        parts = ordered_map(
            lambda block: sort_keys(pl.Series(block.read()[0])),
            blocks,
            self._file.store.io_concurrency or None,
        )
        # Each key above its position, since NumPy sorts one array far faster than it finds its order.
        entries = np.concatenate(list(parts)).astype(np.int64) << 32
        entries |= np.arange(len(entries))
        entries.sort()
        return [(entries >> 32).astype(np.int32), entries.astype(np.int32)]

    def _decoded(self, schema: pa.Schema) -> pa.Table | None:
        tables, size = [], 0
        for table in ordered_map(
            lambda block: block.read(), self._file.blocks(schema), self._file.store.io_concurrency or None
        ):
            if (size := size + table.nbytes) > _MOST_BYTES:
                return None
            tables.append(table.cast(_as_read(schema)))
        return pa.concat_tables(tables)

    def _name(self, kind: str, field: pa.Field) -> str:
        """A field's metadata says which stored column it is, and what a file without that has."""
        constant = self._file.constants.get(identity(field))
        value = None if constant is None else pa.record_batch([pa.repeat(constant, 1)], ["value"]).serialize()
        notes = sorted((field.metadata or {}).items())
        return repr([kind, self._identity, field.name, str(field.type), notes, value and value.to_pybytes()])

    @fetched_property
    def _identity(self) -> str:
        return self._file.store.content_id(self._file.path)

    @cached_property
    def _url(self) -> str:
        return self._file.store.url_of(self._file.path)


@dataclass(frozen=True)
class CachedColumns:
    _schema: pa.Schema
    _entries: Sequence[Sequence[CheckedArray]]
    _drop: Callable[[str], None]

    @property
    def rows(self) -> int:
        return len(self._entries[0][0])

    def take(self, positions: Integers) -> pa.Table | None:
        """None if one is damaged, which the next read mends."""
        values = {}
        for field, arrays in zip(_as_read(self._schema), self._entries, strict=True):
            try:
                values[field.name] = values_at(arrays, field.type, positions)
            except DamagedEntryError:
                self._drop(field.name)
                return None
        return pa.table(values)


def sort_keys(values: pl.Series) -> Integers:
    """Of 32 bits, and equal for equal values. Small numbers stay as they are, so that neighbours do."""
    if values.dtype.is_integer() or values.dtype.is_temporal():
        numbers = values.to_physical().cast(pl.Int64, strict=False).fill_null(0).to_numpy()
    else:
        numbers = values.hash().to_numpy().view(np.int64)
    return (numbers + (numbers >> 32) * _ODD).astype(np.int32)


def _as_read(schema: pa.Schema) -> pa.Schema:
    return pa.schema((field.name, with_large_offsets(field.type)) for field in schema)
