"""Where each of a table's columns comes from, for one data file."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from dagster_lake.model.errors import DamagedTableError, SchemaError
from dagster_lake.model.reshape import absent_values, by_stored_field, reshape_column, with_large_offsets
from dagster_lake.model.schema import SchemaKey, identity
from dagster_lake.model.types import children, shape


class _Match(NamedTuple):
    sources: Mapping[str, int]
    wanted: Sequence[int]
    leaves: Sequence[int]
    targets: Mapping[str, pa.DataType]
    """The types that need no conversion."""
    is_as_stored: bool
    """Whether the file has all the columns, in order and with those types."""


class FileColumns:
    def __init__(
        self, path: str, stored: pa.Schema, schema: pa.Schema, constants: Mapping[str, pa.Scalar]
    ) -> None:
        """`constants` gives, by field identity, the values that metadata holds."""
        self._path = path
        self._schema = schema
        self._constants = constants
        match = _matched(SchemaKey(stored), SchemaKey(schema), frozenset(constants))
        self.sources, self._targets = match.sources, match.targets
        self._is_as_stored = match.is_as_stored
        self.wanted = match.wanted
        """The file's columns to read, by number."""
        self.leaves = match.leaves
        """The same as Parquet numbers them. A name with a dot in it would be taken for a nested field."""

    def filler(self, field: pa.Field) -> pa.Scalar:
        """The value of a column that is not read from the file."""
        constant = self._constants.get(identity(field))
        if constant is None:
            return absent_values(field, 1)[0]
        return reshape_column(pa.chunked_array([pa.repeat(constant, 1)]), field, by_stored_field)[0]

    def assemble(self, held: Sequence[pa.ChunkedArray], rows: int) -> pa.Table:
        if self._is_as_stored:
            return pa.Table.from_arrays(held, list(self.sources))
        values = {}
        for field in self._schema:
            if field.name in self.sources:
                source = held[self.wanted.index(self.sources[field.name])]
                if source.type == self._targets.get(field.name):
                    values[field.name] = source
                    continue
                try:
                    values[field.name] = reshape_column(source, field, by_stored_field)
                except SchemaError as error:
                    raise DamagedTableError(
                        f"in {self._path}, {error.message} Read a version whose schema fits the file."
                    ) from error
            elif (constant := self._constants.get(identity(field))) is not None:
                values[field.name] = reshape_column(
                    pa.chunked_array([pa.repeat(constant, rows)]), field, by_stored_field
                )
            else:
                values[field.name] = absent_values(field, rows)
        return pa.table(values)


@lru_cache(maxsize=64)
def _matched(file: SchemaKey, table: SchemaKey, constant: frozenset[str]) -> _Match:
    """A table's files have few schemas, and matching one takes longer than reading a small file."""
    stored, schema = list(file.schema), table.schema
    sources = {
        field.name: index
        for field in schema
        if identity(field) not in constant and (index := by_stored_field(field, stored)) is not None
    }
    wanted = set(sources.values())
    owners = (index for index, field in enumerate(stored) for _ in range(_leaf_count(field.type)))
    leaves = [leaf for leaf, owner in enumerate(owners) if owner in wanted]
    targets = {field.name: with_large_offsets(field.type) for field in schema if shape(field.type) == "leaf"}
    is_as_stored = len(sources) == len(schema) and list(sources.values()) == sorted(wanted)
    is_as_stored &= all(stored[index].type == targets.get(name) for name, index in sources.items())
    return _Match(sources, sorted(wanted), leaves, targets, is_as_stored)


def _leaf_count(dtype: pa.DataType) -> int:
    if isinstance(dtype, pa.BaseExtensionType):
        dtype = dtype.storage_type
    return sum(_leaf_count(field.type) for field in children(dtype)) or 1
