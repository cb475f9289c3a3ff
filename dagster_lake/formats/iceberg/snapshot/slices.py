"""An Iceberg slice: a data file and the delete files that apply to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.formats.iceberg.metadata.manifest_schemas import EQUALITY_DELETES
from dagster_lake.formats.iceberg.metadata.manifests import Entry, Files
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.formats.iceberg.metadata.values import from_raw
from dagster_lake.formats.iceberg.snapshot.deletes import (
    delete_rows,
    deleted_positions,
    equal_positions,
    file_blocks,
)
from dagster_lake.model.capabilities import SupportsDeleteFiles
from dagster_lake.model.errors import UnsupportedError
from dagster_lake.model.file_slice import Block, FileSlice
from dagster_lake.model.schema import STORED_NAME, FieldPath, SchemaKey, annotated, identity, leaf
from dagster_lake.storage.parallel import fetched_property, ordered_map
from dagster_lake.storage.parquet_reader import DataFile, StoredSlice
from dagster_lake.storage.row_lineage import with_lineage_defaults


@dataclass(frozen=True, eq=False)
class IcebergSlice(SupportsDeleteFiles, StoredSlice):
    files: Files
    entry: Entry
    deletes: Sequence[Entry]
    context: "SliceContext"

    @property
    def io_concurrency(self) -> int:
        return self.files.store.io_concurrency

    @property
    def dead_rows(self) -> int:
        match self.deletes:
            case []:
                return 0
            case [only] if only.content != EQUALITY_DELETES and only.only_for:
                return only.file["record_count"]
        return len(self._dead)

    @property
    def has_logs(self) -> bool:
        return bool(self._equalled)

    @property
    def has_scattered_mask(self) -> bool:
        positional = [each for each in self.deletes if each.content != EQUALITY_DELETES]
        shared = (deleted_positions(self.files, each, self.entry) for each in positional if not each.only_for)
        return sum(bool(each.only_for) for each in positional) > 1 or any(shared)

    def data_file(self) -> DataFile | None:
        is_parquet = self.entry.file["file_format"].lower() == "parquet"
        return DataFile(self.files.store, self.path, self.size, self._constants()) if is_parquet else None

    def file_constants(self) -> Mapping[str, pa.Scalar]:
        if (file_format := self.entry.file["file_format"].lower()) != "parquet":
            raise UnsupportedError(
                f"only Parquet files can be shared, and {self.path} is {file_format}. Compact it."
            )
        return self._constants()

    def companions(self) -> list[tuple[str, str]]:
        def kind(delete: Entry) -> str:
            if delete.content == EQUALITY_DELETES:
                return "equality deletes"
            return "deletion vector" if delete.is_vector else "position deletes"

        return [(kind(each), self.files.local(each.path)) for each in self.deletes]

    def _constants(self) -> dict[str, pa.Scalar]:
        return {
            identity(field): from_raw([self.entry.partition.get(number)], field.type)[0]
            for number, field in self.context.constants[self.entry.spec_id].items()
        }

    def blocks(self, schema: pa.Schema) -> list[Block]:
        blocks = file_blocks(self.files, self.entry, schema, self._constants())
        return with_lineage_defaults(blocks, schema, self.entry.file.get("first_row_id"), self.entry.sequence)

    def dead_positions(self) -> BitMap:
        return self._dead

    @fetched_property
    def _dead(self) -> BitMap:
        positional = (each for each in self.deletes if each.content != EQUALITY_DELETES)
        read = partial(deleted_positions, self.files, data=self.entry)
        return self._equalled.union(*ordered_map(read, positional, self.io_concurrency))

    @fetched_property
    def _equalled(self) -> BitMap:
        dead, by_columns = BitMap(), dict[tuple[int, ...], list[Entry]]()
        for delete in self.deletes:
            if delete.content == EQUALITY_DELETES:
                by_columns.setdefault(tuple(delete.file["equality_ids"]), []).append(delete)
        for ids, deletes in by_columns.items():
            found = [self.context.compared[number] for number in ids]
            schema = pa.schema(root for root, _ in found)
            read = partial(delete_rows, self.files, key=SchemaKey(schema))
            keys = pl.concat(ordered_map(read, deletes, self.io_concurrency))
            compared = [leaf((root.name, *path)).alias(root.name) for root, path in found]
            dead |= equal_positions(self.blocks(schema), keys, compared)
        return dead


@dataclass(frozen=True)
class SliceContext:
    """The little of the metadata that a slice needs, wherever it is sent."""

    constants: Mapping[int, Mapping[int, pa.Field]]
    """By spec and partition field, the column whose value that is."""
    compared: Mapping[int, tuple[pa.Field, FieldPath]]
    """By field id, the column to read for an equality delete, and the path within it."""

    @classmethod
    def of(cls, metadata: IcebergMetadata, data: Sequence[Entry], deletes: Sequence[Entry]) -> "SliceContext":
        constants = {
            spec_id: {
                each.id: metadata.find_field(each.source_id)[2]
                for each in metadata.specs[spec_id]
                if each.transform.name == "identity"
            }
            for spec_id in {entry.spec_id for entry in data}
        }
        compared = {}
        for number in {number for entry in deletes for number in entry.file.get("equality_ids") or ()}:
            schema, path, _ = metadata.find_field(number)
            # Under a name of its own, since a dropped column's may have been taken.
            root = annotated(schema.field(path[0]), {STORED_NAME: path[0]}).with_name(f"field {number}")
            compared[number] = root, path[1:]
        return cls(constants, compared)


def iceberg_slice(file_slice: FileSlice) -> IcebergSlice:
    assert isinstance(file_slice, IcebergSlice)
    return file_slice
