"""The orders that a compaction can give rows, and how a file's name tells that it has one."""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self
from uuid import UUID, uuid4

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa

from dagster_lake.model.digest import digest
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import SortKey, WriteContext
from dagster_lake.model.schema import FieldPath, fields_along, identity, leaf, leaves_by_name, project
from dagster_lake.table.metadata.file_options import cluster_paths
from dagster_lake.table.scan.reader import Selection, read_selections

_SAMPLE_ROWS = 100_000
_MARK = re.compile(r"c([0-9a-f]{7})-([0-9a-f]{4}-8[0-9a-f]{3})-[0-9a-f]{4}-[0-9a-f]{12}")


class Cube(NamedTuple):
    """Files whose rows were ordered together. It is written into the UUID in their names, as version 8.

    So it lasts just as long as the file does, whichever engine keeps up the table, and needs no state.
    """

    order: str
    batch: str

    @classmethod
    def of(cls, file_slice: FileSlice) -> Self | None:
        found = _MARK.search(file_slice.path.rpartition("/")[2])
        return cls(*found.groups()) if found else None

    def new_name(self) -> UUID:
        return UUID(f"c{self.order}-{self.batch}{str(uuid4())[18:]}")


@dataclass(frozen=True)
class RowOrder:
    meaning: object
    """Equal for the same order, even after a column is renamed."""
    paths: Sequence[FieldPath]
    keys: Callable[[Sequence[FileSlice]], Sequence[SortKey]]
    """For the rows of these slices."""

    @classmethod
    def curve(cls, context: WriteContext, names: Sequence[str]) -> Self:
        schema, paths = context.metadata.schema, cluster_paths(context, names)
        if len(paths) == 1:
            return cls.sort(context, names)
        return cls(_identities(schema, paths), paths, partial(_curve_keys, schema, paths))

    @classmethod
    def sort(cls, context: WriteContext, terms: Sequence[str]) -> Self:
        schema = context.metadata.schema
        if tuple(terms) == context.metadata.sort_by:
            return cls(list(terms), (), lambda _: context.sort_keys)
        known = leaves_by_name(schema)
        names = [term if term in known else re.sub(r"(?i)\s+(asc|desc)$", "", term) for term in terms]
        descends = [
            term[len(name) :].lower().endswith("desc") for term, name in zip(terms, names, strict=True)
        ]
        paths = cluster_paths(context, names)
        keys = [SortKey(leaf(path), down, down) for path, down in zip(paths, descends, strict=True)]
        return cls([_identities(schema, paths), descends], paths, lambda _: keys)

    @cached_property
    def id(self) -> str:
        return f"{digest(repr(self.meaning)) % 16**7:07x}"

    def new_cube(self) -> Cube:
        return Cube(self.id, f"{secrets.token_hex(2)}-8{secrets.token_hex(2)[1:]}")


def _identities(schema: pa.Schema, paths: Sequence[FieldPath]) -> list[list[str]]:
    return [list(map(identity, fields_along(schema, path))) for path in paths]


def _curve_keys(schema: pa.Schema, paths: Sequence[FieldPath], slices: Sequence[FileSlice]) -> list[SortKey]:
    values = [leaf(path).alias(str(at)) for at, path in enumerate(paths)]
    share = _SAMPLE_ROWS / max(1, sum(each.row_count() - each.dead_rows for each in slices))
    random = np.random.default_rng(0)
    frames = read_selections(map(Selection, slices), project(schema, (path[0] for path in paths)))
    parts = [frame.select(values).filter(random.random(frame.height) < share) for frame in frames]
    samples = [_comparable(each).drop_nulls().sort() for each in (pl.concat(parts) if parts else ())]
    return [SortKey(pl.struct(values).map_batches(partial(_along_curve, samples), pl.UInt64), False, False)]


def _comparable(values: pl.Series) -> pl.Series:
    return values.cast(pl.Int8) if values.dtype in (pl.Boolean, pl.Null) else values.to_physical()


def _along_curve(samples: Sequence[pl.Series], rows: pl.Series) -> pl.Series:
    """By rank and not by value, so that skewed columns and long texts get an equal share."""
    bits, axes = min(16, 64 // len(samples)), []
    for sample, values in zip(samples, rows.struct.unnest(), strict=True):
        ranks = sample.search_sorted(_comparable(values), "left").cast(pl.UInt64)
        axes.append(
            (ranks * 2**bits // (len(sample) + 1) * values.is_not_null()).to_numpy().astype(np.uint16)
        )
    return pl.Series(_hilbert_index(axes, bits))


def _hilbert_index(axes: list[npt.NDArray[np.uint16]], bits: int) -> npt.NDArray[np.uint64]:
    """Z-order whose cells are turned so that the curve never jumps, and no file spans a jump.

    The method is from J. Skilling, "Programming the Hilbert curve" (2004).
    """
    for bit in range(bits - 1, 0, -1):
        below = np.uint16(2**bit - 1)
        for axis in axes:
            inverted = (axis >> bit & 1) * below
            swapped = (axes[0] ^ axis) & (below ^ inverted)
            axes[0] ^= inverted ^ swapped
            axis ^= swapped
    index = np.zeros(len(axes[0]), np.uint64)
    for bit in range(bits - 1, -1, -1):
        for axis in axes:
            index <<= 1
            index |= axis >> bit & 1
    for shift in (1, 2, 4, 8, 16, 32):  # From Gray code.
        index ^= index >> shift
    return index
