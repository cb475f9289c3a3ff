"""The folder as one listing found it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.formats.parquet.listing import partition_values
from dagster_lake.model.errors import SchemaError
from dagster_lake.model.file_slice import Block, FileSlice
from dagster_lake.model.format import NO_VERSION, TableState
from dagster_lake.model.schema import FieldPath, fields_along
from dagster_lake.model.statistics import Bounds, constant_bounds, statistic
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import children, shape, storable, type_name, widens, with_children
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_footer import Footer, extent_columns, read_footer
from dagster_lake.storage.parquet_reader import DataFile, StoredSlice
from dagster_lake.storage.store import Store


@dataclass(frozen=True, eq=False)
class FolderSlice(StoredSlice):
    store: Store
    constants: Mapping[str, pa.Scalar]

    @property
    def dead_rows(self) -> int:
        return 0

    @property
    def io_concurrency(self) -> int:
        return self.store.io_concurrency

    def data_file(self) -> DataFile:
        return DataFile(self.store, self.path, self.size, self.constants)

    def blocks(self, schema: pa.Schema) -> list[Block]:
        return self.data_file().blocks(schema)

    def file_constants(self) -> Mapping[str, pa.Scalar]:
        return self.constants

    def dead_positions(self) -> BitMap:
        return BitMap()


class FolderState(TableState):
    version = order = NO_VERSION

    def __init__(self, store: Store, sizes: Mapping[str, int]) -> None:
        self._store, self._sizes = store, sizes
        self._footers = list(ordered_map(partial(read_footer, store), sizes, store.io_concurrency))
        stored = _common_schema(dict(zip(sizes, self._footers, strict=True)))
        self._values = partition_values(list(sizes), stored)
        extra = [
            (name, storable(each.type)) for name, each in self._values.items() if name not in stored.names
        ]
        self.table_id, self.records = store.uri, {}
        self.metadata = TableMetadata(pa.schema([*stored, *extra]), partition_by=tuple(self._values))

    def slice_index(self) -> pl.DataFrame:
        rows = [footer.rows for footer in self._footers]
        files = pl.DataFrame({"path": [*self._sizes], "size": [*self._sizes.values()], "rows": rows})
        return files.with_columns(dead_rows=pl.lit(0, pl.Int64))

    def bounds(self, paths: Sequence[FieldPath]) -> Bounds:
        found = []
        for path in paths:
            if path[0] in self._values:
                found += constant_bounds(pl.Series(path[0], self._values[path[0]]))
                continue
            extents = [footer.extents.get(path[0]) for footer in self._footers]
            low, high, nulls = extent_columns(extents, fields_along(self.metadata.schema, path)[-1].type)
            maybe = pl.repeat(True, len(extents), eager=True)
            found += [
                low.alias(statistic("min", path)),
                high.alias(statistic("max", path)),
                nulls.ne_missing(0).alias(statistic("may_be_null", path)),
                maybe.alias(statistic("may_be_present", path)),
                maybe.alias(statistic("may_be_nan", path)),
            ]
        return Bounds(pl.DataFrame(found))

    def slices(self, chosen: pl.Series | None = None) -> list[FileSlice]:
        files = list(enumerate(self._sizes.items()))
        return [
            FolderSlice(
                path, size, self._footers[at].rows, tuple(map(str, own.values())), None, self._store, own
            )
            for at, (path, size) in (files if chosen is None else compress(files, chosen))
            for own in [{name: values[at] for name, values in self._values.items()}]
        ]


def _common_schema(footers: Mapping[str, Footer]) -> pa.Schema:
    common, seen = pa.struct([]), set()
    for path, footer in footers.items():
        if footer.schema not in seen:
            seen.add(footer.schema)
            common = _joined(common, storable(pa.struct(footer.schema)), "", path)
    return pa.schema(common)


def _joined(known: pa.DataType, new: pa.DataType, column: str, path: str) -> pa.DataType:
    """With the fields of both, all nullable, and the wider of two types."""
    known = new if pa.types.is_null(known) else known
    new = known if pa.types.is_null(new) else new
    if shape(known) == shape(new) != "leaf":
        had, has = ({each.name.lower(): each for each in children(dtype)} for dtype in (known, new))
        pairs = ((had.get(name) or has[name], has.get(name) or had[name]) for name in had | has)
        return with_children(
            known,
            [
                pa.field(one.name, _joined(one.type, other.type, f"{column}.{one.name}", path))
                for one, other in pairs
            ],
        )
    if not widens(new, known) and not widens(known, new):
        raise SchemaError(
            f"column {column[1:]!r} is {type_name(new)} in {path}, and {type_name(known)} in the files "
            "before it. Rewrite or move that file."
        )
    return known if widens(new, known) else new
