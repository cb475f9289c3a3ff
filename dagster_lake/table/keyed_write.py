"""What both kinds of merge share: a source held in memory, whose rows find stored ones by key."""

from collections.abc import Iterable

import polars as pl
import pyarrow as pa

from dagster_lake.model.definition import Definition
from dagster_lake.model.predicate import Where, condition
from dagster_lake.model.schema import CHANGE_COLUMNS, polars_schema
from dagster_lake.table.conforming import typed
from dagster_lake.table.inserts import FrameWrite
from dagster_lake.table.locating import KeyFinder
from dagster_lake.table.reading import collect
from dagster_lake.table.rows import Rows
from dagster_lake.table.schema_fit import SchemaMode


class KeyedWrite(FrameWrite):
    def __init__(
        self, uri: str, rows: Rows, delete_when: Where | None, schema_mode: SchemaMode, *, replaces_rows: bool
    ) -> None:
        super().__init__(rows.schema, schema_mode, replaces_rows=replaces_rows)
        self._finder = KeyFinder(uri)
        kinds = polars_schema(rows.schema)
        self._is_delete = pl.lit(False) if delete_when is None else condition(delete_when, kinds)
        self._source = collect(typed(rows.batches, rows.schema), rows.schema)

    def _steering(self) -> Iterable[str]:
        return self._is_delete.meta.root_names()

    def _stored_part(self, existing: Definition | None) -> pa.Schema:
        """Change columns, and steering ones that the table has no column for, are not stored."""
        left_out = set(CHANGE_COLUMNS)
        if existing is not None:
            left_out = left_out.union(self._steering()) - set(existing.schema.names)
        return pa.schema([field for field in self._frame_schema if field.name not in left_out])
