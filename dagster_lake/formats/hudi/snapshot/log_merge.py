"""Which rows of a slice its log files override or delete."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.formats.hudi.metadata.config import damaged
from dagster_lake.formats.hudi.metadata.log_blocks import LogBlock, deleted_keys
from dagster_lake.formats.hudi.metadata.schemas import IS_DELETED, OPERATION, RECORD_KEY
from dagster_lake.model.errors import unsupported
from dagster_lake.model.file_slice import Block
from dagster_lake.model.schema import STORED_NAME, polars_schema
from dagster_lake.storage.bitmaps import as_bitmap

_KEY, _AT, _STEP = pl.col("key"), pl.col("at"), pl.col("step")

Part = Callable[[pa.Schema], list[Block]]
"""A base file or a data block, with the offsets that its rows have in the slice."""


@dataclass(frozen=True)
class Merged:
    rows: int
    dead: BitMap
    overrides: pl.DataFrame
    """For each logged row `at` a position that took effect, the position of the row `before` it."""


def merge_logs(
    base: Part, logged: Sequence[Part | LogBlock], ordering: Sequence[pa.Field], partial: BitMap
) -> Merged:
    """`logged` has data as parts and deletes as blocks. `partial` are the rows that lack some columns.

    As in Hudi, the logs are merged with each other first, and the winner then meets the base file's row.
    """
    ranks = [
        pa.field(f"rank{n}", field.type, metadata={STORED_NAME: field.name})
        for n, field in enumerate(ordering)
    ]
    names = [field.name for field in ranks]
    stored = pa.schema([pa.field("key", pa.string(), metadata={STORED_NAME: RECORD_KEY}), *ranks])
    flags = pa.schema([*stored, pa.field(IS_DELETED, pa.bool_()), pa.field(OPERATION, pa.string())])
    is_delete = (pl.col(IS_DELETED) | pl.col(OPERATION).is_in(["D", "-U"])).fill_null(False)
    events = [
        _deletes(each, ranks)
        if isinstance(each, LogBlock)
        else _rows(each(flags), flags).select("key", *names, "at", deletes=is_delete, is_final=pl.lit(False))
        for each in logged
    ]
    blocks = base(stored)
    base_rows = sum(block.rows for block in blocks)
    log = pl.concat([_rows([], stored).with_columns(deletes=False, is_final=False), *events], how="diagonal")
    if log["key"].has_nulls():
        raise unsupported("log files without record keys", "read")
    log, rows = log.with_row_index("step"), base_rows + log["at"].count()

    # A delete without an ordering value ends all that came before it, and yields to all that follows.
    last_final = _STEP.filter("is_final").max().over(_KEY)
    is_open = last_final.is_null() | (last_final < _STEP) | (_STEP.max().over(_KEY) == _STEP)
    contenders = log.filter(is_open).sort(*names, _STEP)
    winners = contenders.unique("key", keep="last")
    keys = winners["key"].implode()
    old = pl.concat(
        [_rows([], stored), *(_rows([block], stored).filter(_KEY.is_in(keys)) for block in blocks)]
    )
    # Sorted together, a base row goes before a logged one of equal rank, and before any final delete.
    both = pl.concat([old.with_columns(deletes=False, is_final=False), winners], how="diagonal")
    last = both.sort("is_final", *names, _STEP, _AT).unique("key", keep="last")
    kept_keys = last.filter(_STEP.is_null())["key"].implode()
    dead = BitMap(range(base_rows, rows)) | as_bitmap(old.remove(_KEY.is_in(kept_keys))["at"])
    dead -= as_bitmap(last.filter(_STEP.is_not_null() & ~pl.col("deletes"))["at"])
    if not partial:
        return Merged(rows, dead, pl.DataFrame())

    # Partial rows build on each other, which is well defined only while they arrive in order.
    chain = pl.concat([old.with_columns(deletes=False), log.remove("is_final")], how="diagonal")
    has_partial = _AT.is_in(pl.Series(partial.to_array(), dtype=pl.UInt32).implode()).any().over(_KEY)
    chain = chain.filter(has_partial)
    if not chain.sort(_KEY, *names, _STEP).equals(chain.sort(_KEY, _STEP)):
        raise unsupported("partial updates that arrived out of order and await compaction", "read")
    chain = pl.concat([old, log], how="diagonal")
    return Merged(rows, dead, chain.select("at", before=_AT.shift().over(_KEY)).drop_nulls())


def _rows(blocks: Sequence[Block], schema: pa.Schema) -> pl.DataFrame:
    empty = pl.DataFrame(schema=polars_schema(schema)).with_row_index("at")
    return pl.concat(
        [empty, *(pl.DataFrame(block.read()).with_row_index("at", block.offset) for block in blocks)]
    )


def _deletes(block: LogBlock, ranks: Sequence[pa.Field]) -> pl.DataFrame:
    keys, orderings = deleted_keys(block)
    is_final = [not ranks or len(each) != len(ranks) for each in orderings]
    frame = pl.DataFrame({"key": keys, "is_final": is_final}, {"key": pl.String, "is_final": pl.Boolean})
    for number, field in enumerate(ranks):
        values = [None if final else each[number] for each, final in zip(orderings, is_final, strict=True)]
        try:
            held = (
                pa.array(values, field.type)
                if pa.types.is_temporal(field.type)
                else pa.array(values).cast(field.type)
            )
        except pa.ArrowException as error:
            raise damaged(
                block.path, f"a delete's ordering value does not fit its column: {error}"
            ) from error
        frame = frame.with_columns(pl.Series(field.name, held))
    return frame.with_columns(deletes=True)
