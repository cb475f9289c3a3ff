"""One sorted run of weighted rows, as a state file from which single blocks can be read.

The file is a header, an index and the blocks. The last two are Arrow streams, since Parquet lacks some of
Polars' types. The index has a row for each block, with the bounds of its keys.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby

import polars as pl

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.errors import GapError, MissingFileError
from dagster_lake.model.schema import column, columns
from dagster_lake.model.state_paths import state_path
from dagster_lake.model.stored import FORMAT_VERSION, check_format_version
from dagster_lake.storage.parallel import fetched_property, ordered_map
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.spill import packed_frame, unpacked_frame
from dagster_lake.table.scan.spool import size_of

BLOCK_ROWS = 8192

_MAGIC = b"LAKERUNS"
_HEADER = struct.Struct("<8sIQI")
"""The magic bytes, the format version, and the index's length and checksum."""
_FIRST_READ, _SPAN_BYTES, _KEPT_BYTES = 2**16, 2 * 2**20, 128 * 2**20
_NUMBER = "_lake_block"


def encoded_run(pieces: Iterable[pl.DataFrame], keys: Sequence[str]) -> bytes:
    """Each piece is sorted by itself, and there is at least one."""
    blocks, indexes = list[bytes](), []
    for rows in (piece.sort(columns(keys)) if keys else piece for piece in pieces):
        parts = [rows.slice(start, BLOCK_ROWS) for start in range(0, rows.height or 1, BLOCK_ROWS)]
        blocks += ordered_map(packed_frame, parts)
        indexes.append(pl.DataFrame({"rows": list(map(len, parts))}).hstack(_bounds(rows, keys)))
    places = {"end": list(accumulate(map(len, blocks))), "checksum": list(map(zlib.crc32, blocks))}
    packed = packed_frame(pl.DataFrame(places).hstack(pl.concat(indexes)))
    return b"".join([_HEADER.pack(_MAGIC, FORMAT_VERSION, len(packed), zlib.crc32(packed)), packed, *blocks])


def _bounds(rows: pl.DataFrame, keys: Sequence[str]) -> list[pl.Series]:
    bounds: dict[str, pl.Expr] = {}
    for name in keys:
        value = column(name) if _has_plain_order(rows.schema[name]) else pl.repeat(None, pl.len())
        bounds |= {f"min {name}": value.min(), f"max {name}": value.max(), f"null {name}": value.has_nulls()}
    if not bounds or rows.height <= BLOCK_ROWS:
        return rows.select(**bounds).get_columns()
    number = (pl.int_range(pl.len()) // BLOCK_ROWS).alias(_NUMBER)
    return rows.group_by(number).agg(**bounds).sort(_NUMBER).drop(_NUMBER).get_columns()


def _has_plain_order(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or dtype.is_temporal() or dtype.is_decimal() or dtype in (pl.String, pl.Boolean)


class RunFile:
    """It keeps the blocks that it has read, up to a limit. Raises GapError if the file is lost."""

    def __init__(self, store: Store, number: int) -> None:
        self._store = store
        self._path = state_path(number)
        self._blocks: dict[int, pl.DataFrame] = {}
        self._kept_bytes = 0

    @fetched_property
    def index(self) -> pl.DataFrame:
        with self._unless_lost():
            magic, version, length, checksum = _HEADER.unpack_from(self._head)
            if magic != _MAGIC:
                raise self._lost()
            check_format_version(version, self._path)
            index = self._decoded(self._bytes(_HEADER.size, _HEADER.size + length), checksum)
        end = pl.col("end") + _HEADER.size + length
        return index.with_columns(end, start=end.shift(fill_value=_HEADER.size + length)).with_row_index(
            _NUMBER
        )

    @property
    def rows(self) -> int:
        return int(self.index["rows"].sum())

    @property
    def keys(self) -> list[str]:
        return [name.removeprefix("min ") for name in self.index.columns if name.startswith("min ")]

    def holding(self, wanted: pl.DataFrame) -> pl.DataFrame:
        """The index of the blocks that may have a row with the values of a row of `wanted`."""
        index = self.index
        for values in wanted:
            if index.schema.get(f"min {values.name}") == values.dtype != pl.Null:
                known, low, high = (
                    values.drop_nulls().sort(),
                    *(index[f"{end} {values.name}"] for end in ("min", "max")),
                )
                is_between = known.search_sorted(low, "left") < known.search_sorted(high, "right")
                index = index.filter(is_between | (index[f"null {values.name}"] & values.has_nulls()))
        return index

    def read(self, index: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """The blocks in a part of its index, in any order."""
        blocks = index.select(_NUMBER, "start", "end", "checksum").rows()
        unread = [block for block in blocks if block[0] not in self._blocks]
        yield from [self._blocks[number] for number, *_ in blocks if number in self._blocks]
        adjacent = groupby(enumerate(unread), lambda pair: pair[1][0] - pair[0])
        spans = (
            part
            for _, span in adjacent
            for part in batched_by_size(
                (block for _, block in span), lambda each: each[2] - each[1], _SPAN_BYTES
            )
        )
        with self._unless_lost():
            for decoded in ordered_map(self._read_span, spans, self._store.io_concurrency or None):
                if (size := self._kept_bytes + sum(map(size_of, decoded.values()))) <= _KEPT_BYTES:
                    self._blocks, self._kept_bytes = self._blocks | decoded, size
                yield from decoded.values()

    def _read_span(self, blocks: Sequence[tuple[int, ...]]) -> dict[int, pl.DataFrame]:
        first = blocks[0][1]
        content = self._bytes(first, blocks[-1][2])
        return {
            number: self._decoded(content[start - first : end - first], checksum)
            for number, start, end, checksum in blocks
        }

    @fetched_property
    def _head(self) -> bytes:
        return self._store.read_immutable(self._path, 0, _FIRST_READ)

    def _bytes(self, start: int, end: int) -> bytes:
        return (
            self._head[start:end]
            if end <= _FIRST_READ
            else self._store.read_immutable(self._path, start, end)
        )

    def _decoded(self, content: bytes, checksum: int) -> pl.DataFrame:
        if zlib.crc32(content) != checksum:
            raise self._lost()
        return unpacked_frame(content)

    @contextmanager
    def _unless_lost(self) -> Iterator[None]:
        try:
            yield
        except (MissingFileError, struct.error) as error:
            raise self._lost() from error

    def _lost(self) -> GapError:
        return GapError(f"its state file {self._path} is missing or damaged.")
