"""Read chosen rows of slices as Polars frames, a block at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source
from pyroaring import BitMap

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.errors import DamagedTableError, error_context
from dagster_lake.model.file_slice import Block, FileSlice
from dagster_lake.model.schema import columns, polars_schema
from dagster_lake.model.workers import Workers
from dagster_lake.storage.bitmaps import as_numbers
from dagster_lake.storage.parallel import ordered_map, started
from dagster_lake.storage.parquet_reader import TINY_BYTES, TINY_ROWS
from dagster_lake.storage.plain_reader import POSITION
from dagster_lake.table.scan.meter import ReadMeter

_READ_TASK_ROWS, _READ_TASK_BLOCKS, _READ_TASK_BYTES = 100_000, 150, 8 * 2**20
_LIGHT_VALUES = 1000
"""Reading fewer from a local file is mostly Python's work, which more threads would only slow down."""


@dataclass(frozen=True)
class Selection:
    slice: FileSlice
    positions: BitMap | None = None
    """None for the slice's live rows."""
    labels: Mapping[str, pl.Expr] = field(default_factory=dict)
    """Constant columns to add. Selections that are read together have the same names."""

    @property
    def row_count(self) -> int:
        """At most."""
        return (self.slice.rows or self.slice.size) if self.positions is None else len(self.positions)


class _BlockRead(NamedTuple):
    block: Block
    positions: BitMap
    selection: Selection


def read_selections(
    selections: Iterable[Selection],
    schema: pa.Schema,
    *,
    with_positions: bool = False,
    meter: ReadMeter | None = None,
) -> Iterator[pl.DataFrame]:
    """In the order of the selections, and of positions in each. A frame may span several."""

    def whole(file_slice: FileSlice) -> pa.Table:
        return pa.concat_tables(block.read() for block in _counted_blocks(file_slice, schema))

    def plan(selection: Selection) -> tuple[Selection, Sequence[Block]]:
        file_slice = selection.slice
        is_tiny = file_slice.size <= TINY_BYTES and (file_slice.rows or 0) <= TINY_ROWS
        if (
            is_tiny
            and file_slice.rows
            and selection.positions is None
            and schema.names
            and not file_slice.io_concurrency
        ):
            # Opening it is much of the work, so that too is left to the thread that reads it.
            return selection, [Block(0, file_slice.rows, partial(whole, file_slice))]
        masks = [file_slice] if selection.positions is None else []
        fetched = started(partial(fetch_masks, masks), file_slice.io_concurrency if file_slice.mask_id else 0)
        blocks = _counted_blocks(file_slice, schema)
        fetched()
        return selection, blocks

    selections = [each for each in selections if each.positions is None or each.positions]
    io_concurrency = selections[0].slice.io_concurrency if selections else 0
    planned = ordered_map(plan, selections, io_concurrency)
    is_light = all((each.slice.rows or each.slice.size) * len(schema) < _LIGHT_VALUES for each in selections)
    frames = read_blocks(
        planned,
        schema,
        with_positions=with_positions,
        meter=meter,
        io_concurrency=io_concurrency // 4,
        is_light=is_light,
    )
    yield from meter.timed(frames) if meter else frames


def fetch_masks(slices: Iterable[FileSlice]) -> None:
    """Those in a bucket, side by side. The slices keep them."""
    if masked := [each for each in slices if each.mask_id and each.io_concurrency]:
        deque(ordered_map(lambda each: each.dead_positions(), masked, masked[0].io_concurrency), 0)


def _counted_blocks(file_slice: FileSlice, schema: pa.Schema) -> list[Block]:
    blocks = file_slice.blocks(schema)
    if file_slice.rows not in (None, rows := sum(block.rows for block in blocks)):
        raise DamagedTableError(
            f"{file_slice.path} has {rows} rows, and the table's metadata says {file_slice.rows}. "
            "Restore the file from a backup."
        )
    return blocks


def read_blocks(
    planned: Iterable[tuple[Selection, Sequence[Block]]],
    schema: pa.Schema,
    *,
    with_positions: bool,
    meter: ReadMeter | None,
    io_concurrency: int = 0,
    is_light: bool = False,
) -> Iterator[pl.DataFrame]:
    def tasks() -> Iterator[_BlockRead]:
        for selection, blocks in planned:
            dead = selection.slice.dead_positions() if selection.positions is None else BitMap()
            for block in blocks:
                span = BitMap(range(block.offset, block.offset + block.rows))
                if positions := span - dead if selection.positions is None else span & selection.positions:
                    yield _BlockRead(block, positions, selection)

    def weight(task: _BlockRead) -> float:
        """Handing a small local block to a thread costs more than reading it, so several go together."""
        return 1 if io_concurrency or not most_rows else task.block.rows / most_rows

    most_rows = 0  # Until a frame has shown how wide the rows are: a file's size does not tell.
    read_tasks = batched_by_size(tasks(), weight, 1, max_items=_READ_TASK_BLOCKS)
    for frame in ordered_map(
        partial(_read, schema, with_positions, meter), read_tasks, io_concurrency or (0 if is_light else None)
    ):
        most_rows = min(_READ_TASK_ROWS, _READ_TASK_BYTES * frame.height // (int(frame.estimated_size()) + 1))
        yield frame


def _read(
    schema: pa.Schema, with_positions: bool, meter: ReadMeter | None, tasks: Sequence[_BlockRead]
) -> pl.DataFrame:
    """As one frame, since each has a fixed cost, here and in all that follows."""
    starts = np.cumsum([0, *(task.block.rows for task in tasks)])
    counts = [len(task.positions) for task in tasks]
    positions = cache(lambda: np.concatenate([as_numbers(task.positions) for task in tasks]))
    frame = pl.DataFrame(height=sum(counts))
    if schema.names:
        alike = groupby((task.block.read() for task in tasks), lambda table: table.schema)
        frame = pl.concat(pl.DataFrame(pa.concat_tables(tables).combine_chunks()) for _, tables in alike)
    if frame.height > sum(counts):
        at = positions() + np.repeat(starts[:-1] - [task.block.offset for task in tasks], counts)
        if len(at) * 2 < frame.height:
            frame = frame[at]
        else:
            keep = np.zeros(frame.height, np.bool_)
            keep[at] = True
            frame = frame.filter(pl.Series(keep))
    if with_positions:  # Where Polars' own reader puts it, since the frames of both are joined.
        frame = frame.with_columns(pl.Series(POSITION, positions()))
    for name in tasks[0].selection.labels:
        values = pl.select(pl.concat(task.selection.labels[name] for task in tasks)).to_series()
        frame = frame.with_columns(values.gather(np.repeat(np.arange(len(tasks)), counts)).alias(name))
    if meter:
        meter.add(frame.height, sum(map(_stored_bytes, tasks)), (task.selection.slice.path for task in tasks))
    return frame


def _stored_bytes(task: _BlockRead) -> int:
    block, file_slice = task.block, task.selection.slice
    return block.size() if block.size else file_slice.size * block.rows // (file_slice.rows or block.rows)


def splits_of(workers: Workers, selections: Sequence[Selection]) -> list[Sequence[Selection]]:
    return workers.splits(selections, lambda each: each.slice.size)


def in_batches(frames: Iterable[pl.DataFrame], size: int = 32 * 2**20) -> Iterator[pl.DataFrame]:
    """Joined until they have that many bytes, since each step on a frame has a fixed cost."""
    return map(pl.concat, batched_by_size(filter(len, frames), pl.DataFrame.estimated_size, size))


def collect(frames: Iterable[pl.DataFrame], schema: pa.Schema, **extra: pl.DataType) -> pl.DataFrame:
    """All frames as one, which has the right columns even when there are none."""
    empty = pl.DataFrame(schema={**polars_schema(schema), **extra})
    return pl.concat([empty, *(frame.select(columns(empty.columns)) for frame in frames)])


Producer = Callable[[list[str], pl.Expr | None], Iterable[pl.DataFrame]]
"""Yields at least the columns asked for. It may use the predicate to leave rows out."""


@dataclass(frozen=True)
class _NamedSource:
    name: str
    read: Callable[..., Iterator[pl.DataFrame]]

    def __call__(self, *arguments: object) -> Iterator[pl.DataFrame]:
        return self.read(*arguments)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (self.name,)


def lazy_frame(
    uri: str, schema: Mapping[str, pl.DataType], produce: Producer, input_name: str | None = None
) -> pl.LazyFrame:
    """A frame that reads when collected, and then only the columns and files that the query needs.

    With `input_name`, a serialized plan holds that name in place of the table.
    """

    def source(
        names: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        names = list(schema) if names is None else names
        needed = list(
            dict.fromkeys([*names, *(predicate.meta.root_names() if predicate is not None else ())])
        )
        with error_context(uri):
            # Polars' limit counts rows before the filter.
            for frame in produce(needed, predicate if limit is None else None):
                if limit is not None:
                    frame = frame.head(limit)
                    limit -= frame.height
                frame = frame if predicate is None else frame.filter(predicate)
                if frame.columns != names:
                    frame = frame.select(columns(names)) if names else pl.DataFrame(height=frame.height)
                yield frame
                if limit == 0:
                    return

    return register_io_source(
        source if input_name is None else _NamedSource(input_name, source),
        schema=dict(schema),
        is_pure=True,
        explain_name="lake",
        explain_detail=input_name,
    )
