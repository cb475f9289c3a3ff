"""Whether another format's readers would find in a table's files what its own do."""

from collections.abc import Sequence

import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import UnsupportedError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import WriteContext
from dagster_lake.model.reshape import by_name, by_stored_field
from dagster_lake.model.schema import FIELD_ID, FORMER_NAMES, MATCH_BY_ID, annotation, identity, stored_name
from dagster_lake.model.types import children, shape, storable, type_name
from dagster_lake.storage.parquet_footer import Footer


def check_readable(
    files: Sequence[tuple[FileSlice, Footer]], source: pa.Schema, target: WriteContext, format_name: str
) -> None:
    table = target.metadata
    for file_slice, footer in {each[1].schema.serialize().to_pybytes(): each for each in files}.values():
        file = _File(file_slice.path, footer.schema, target, format_name)
        for field in source:
            if field.name in table.partition_by:
                continue
            if (
                identity(field) in file_slice.file_constants()
                and by_stored_field(field, footer.schema) is None
            ):
                raise file.refusal(f"the partition column {field.name!r}, which {file_slice.path} lacks")
            file.check(field, table.schema.field(field.name), footer.schema, field.name)


class _File:
    def __init__(self, path: str, schema: pa.Schema, target: WriteContext, format_name: str) -> None:
        self._path, self._target, self._format_name = path, target, format_name
        self._has_ids = any(annotation(each, FIELD_ID) for each in schema)

    def check(self, theirs: pa.Field, ours: pa.Field, stored: Sequence[pa.Field], name: str) -> None:
        found = {at := by_stored_field(theirs, stored), by_stored_field(ours, stored)}
        if annotation(ours, FORMER_NAMES) is None:
            # With no name mapping, some readers go by the exact name alone, and some by the id alone.
            found |= {by_name(ours.with_name(stored_name(ours)), stored)}
            found |= {None} if annotation(ours, MATCH_BY_ID) and not self._has_ids else set()
        if len(found) > 1:
            raise self.refusal(f"{name!r}, since {self._path} has another name or field id for it")
        if at is not None:
            self._check_type(theirs, ours, stored[at].type, name)

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._format_name} cannot take over {what}. Rewrite such files, or copy the rows."
        )

    def _check_type(self, theirs: pa.Field, ours: pa.Field, dtype: pa.DataType, name: str) -> None:
        if shape(dtype) == "leaf" or shape(dtype) != shape(ours.type):
            if not (_is_portable(dtype) and self._target.reads_as(storable(dtype), ours.type)):
                raise self.refusal(
                    f"{name!r} as {type_name(ours.type)} while {self._path} holds it as {dtype}"
                )
            return
        for at, pair in enumerate(zip(children(theirs.type), children(ours.type), strict=True)):
            if types.is_struct(dtype):
                self.check(*pair, list(dtype), f"{name}.{pair[0].name}")
                continue
            part, wanted = children(dtype)[at], annotation(pair[1], FIELD_ID)
            if self._has_ids and wanted not in (None, annotation(part, FIELD_ID)):
                raise self.refusal(f"{name!r}, since {self._path} has another field id for its inside")
            self._check_type(*pair, part.type, name)


def _is_portable(dtype: pa.DataType) -> bool:
    """We convert these as we read, and other engines do not."""
    dtype = dtype.value_type if types.is_dictionary(dtype) else dtype
    return not (
        types.is_unsigned_integer(dtype)
        or types.is_float16(dtype)
        or isinstance(dtype, pa.BaseExtensionType)
        or (types.is_timestamp(dtype) and dtype.unit == "ns")
        or (types.is_time(dtype) and dtype.unit != "us")
    )
