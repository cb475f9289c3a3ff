"""Rows that were never copied have no stored lineage, and take it from their file's metadata."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dagster_lake.model.file_slice import Block
from dagster_lake.model.schema import ROW_ID, ROW_VERSION


def with_lineage_defaults(
    blocks: list[Block], schema: pa.Schema, first_row_id: int | None, version: int | None
) -> list[Block]:
    if ROW_ID not in schema.names or first_row_id is None:
        return blocks
    return [
        replace(block, read=partial(_read, block, first_row_id + block.offset, version)) for block in blocks
    ]


def _read(block: Block, first: int, version: int | None) -> pa.Table:
    rows = block.read()
    defaults = {
        ROW_ID: pa.array(np.arange(first, first + block.rows, dtype=np.int64)),
        ROW_VERSION: pa.scalar(version, pa.int64()),
    }
    for name in defaults.keys() & rows.column_names:
        rows = rows.set_column(rows.column_names.index(name), name, pc.coalesce(rows[name], defaults[name]))
    return rows
