"""Where each of a table's columns comes from, for one data file."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from dagster_lake.model.errors import DamagedTableError, SchemaError
from dagster_lake.model.reshape import absent_values, by_stored_field, reshape_column, roomy
from dagster_lake.model.schema import identity
from dagster_lake.model.types import shape


class FileColumns:
    def __init__(
        self, path: str, stored: Sequence[pa.Field], schema: pa.Schema, constants: Mapping[str, pa.Scalar]
    ) -> None:
        """`constants` gives, by field identity, the values that metadata holds."""
        self._path = path
        self._schema = schema
        self._constants = constants
        self.sources = {
            field.name: index
            for field in schema
            if identity(field) not in constants and (index := by_stored_field(field, stored)) is not None
        }
        self.wanted = sorted(set(self.sources.values()))
        """The file's columns to read, by number."""
        self._targets = {field.name: roomy(field.type) for field in schema if shape(field.type) == "leaf"}

    def filler(self, field: pa.Field) -> pa.Scalar:
        """The value of a column that is not read from the file."""
        constant = self._constants.get(identity(field))
        if constant is None:
            return absent_values(field, 1)[0]
        return reshape_column(pa.chunked_array([pa.repeat(constant, 1)]), field, by_stored_field)[0]

    def assemble(self, held: Sequence[pa.ChunkedArray], rows: int) -> pa.Table:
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
