"""Rows that come page by page. They wait on disk, since only the last page settles their columns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

import polars as pl
import pyarrow as pa
from polars.exceptions import PolarsError

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.schema import polars_schema
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.scan.reader import in_batches
from dagster_lake.table.transaction.constraints import typed

_RECORDS_A_PAGE = 10_000


def is_paged(result: object) -> bool:
    """A generator, or any other iterable of unknown length, such as a dlt resource."""
    return isinstance(result, Iterable) and not isinstance(result, Sized) and not _is_frame(result)


def is_page(item: object) -> bool:
    return isinstance(item, list | Mapping) or _is_frame(item)


class Pages:
    """Each is a frame, a list of records or one record. They are fetched when they are first needed."""

    def __init__(self, pages: Iterable[Any]) -> None:
        self._pages, self._file = pages, SpillFile()
        self.floats: Collection[str] = ()
        """The columns that earlier pages have made floats, though these may have only whole numbers."""

    @cached_property
    def schema(self) -> pl.Schema:
        """It is empty if no page had a column."""
        dtypes = dict[str, pl.DataType]()
        for frame in _frames(self._pages):
            dtypes |= {
                name: _joint(name, dtypes.get(name, each), each) for name, each in frame.schema.items()
            }
            if frame.height:
                self._file.write(frame)
        return pl.Schema(dtypes)

    def __iter__(self) -> Iterator[Any]:
        """For a unit test that calls an asset's function."""
        return iter(self._pages)

    def rows(self) -> Rows:
        floats = {n: pl.Float64() for n, own in self.schema.items() if n in self.floats and own.is_integer()}
        empty = pl.DataFrame(schema={**self.schema, **floats})
        schema = Rows.of(empty).schema
        return Rows(schema, in_batches(_as_wide(empty, frame) for frame in self._file))


def _is_frame(item: object) -> bool:
    return isinstance(item, pl.LazyFrame) or hasattr(item, "__arrow_c_stream__")


def _frames(pages: Iterable[Any]) -> Iterator[pl.DataFrame]:
    """Records are copied as they come, since a source may fill one dict again and again."""
    for is_record, group in groupby(pages, lambda each: isinstance(each, Mapping)):
        for page in batched_by_size(map(dict, group), lambda _: 1, _RECORDS_A_PAGE) if is_record else group:
            items = page if isinstance(page, list) else []
            if (
                odd := [page]
                if not is_page(page)
                else [each for each in items if not isinstance(each, Mapping)]
            ):
                verb = "holds" if items else "is"
                raise InputError(
                    f"a page {verb} a {type(odd[0]).__name__}. Give frames, dicts, or lists of dicts."
                )
            frame = _of_records(page) if isinstance(page, list) else page
            if isinstance(frame, pl.DataFrame):
                yield frame
            else:
                rows = Rows.of(frame)
                yield pl.DataFrame(schema=polars_schema(rows.schema))
                yield from typed(rows.batches, rows.schema)


def _of_records(records: list[Mapping[str, Any]]) -> pl.DataFrame:
    """Arrow refuses the mixed values that Polars would convert."""
    if not records:
        return pl.DataFrame()
    try:
        rows = pl.DataFrame(pa.RecordBatch.from_struct_array(pa.array(list(map(dict, records)))))
    except (pa.ArrowException, OverflowError) as error:
        raise SchemaError(f"a page has values that no column can keep ({error}). Convert them.") from error
    for name in (name for name, dtype in rows.schema.items() if dtype in (pl.Date, pl.Datetime)):
        values = filter(None, (each.get(name) for each in records))
        if len({(isinstance(each, datetime), not getattr(each, "tzinfo", None)) for each in values}) > 1:
            raise SchemaError(
                f"a page mixes dates, times and times with a zone in column {name!r}. Convert them."
            )
    # A later page may have more digits.
    return rows.cast(
        {n: pl.Decimal(38, own.scale) for n, own in rows.schema.items() if isinstance(own, pl.Decimal)}
    )


def _joint(name: str, one: pl.DataType, other: pl.DataType) -> pl.DataType:
    """Nulls take any type, whole numbers become fractions, and structs gain fields. Nothing becomes text."""
    if one == other or pl.Null in (one, other):
        return other if one == pl.Null else one
    if isinstance(one, pl.List) and isinstance(other, pl.List):
        return pl.List(_joint(name, one.inner, other.inner))  # type: ignore[arg-type]
    if isinstance(one, pl.Struct) and isinstance(other, pl.Struct):
        old, new = pl.Schema(one.to_schema()), pl.Schema(other.to_schema())
        return pl.Struct(
            old | {key: _joint(f"{name}.{key}", old.get(key, each), each) for key, each in new.items()}
        )
    if (one.is_numeric() and other.is_numeric()) or one.base_type() == other.base_type():
        with suppress(PolarsError):
            frames = [pl.DataFrame(schema={name: each}) for each in (one, other)]
            return pl.concat(frames, how="vertical_relaxed").schema[name]
    raise SchemaError(
        f"column {name!r} is {one} in one page and {other} in another. Give all pages one schema."
    )


def _as_wide(empty: pl.DataFrame, frame: pl.DataFrame) -> pl.DataFrame:
    wide = pl.concat([empty, frame], how="diagonal_relaxed")
    for values in frame:
        if _is_rounded(values, wide.get_column(values.name)):
            raise SchemaError(
                f"column {values.name!r} is a float in some pages, and has numbers in another that this "
                "would round. Give all pages one schema."
            )
    return wide


def _is_rounded(before: pl.Series, after: pl.Series) -> bool:
    if before.dtype == after.dtype:
        return False
    if isinstance(before.dtype, pl.Struct):
        return any(_is_rounded(each, after.struct.field(each.name)) for each in before.struct.unnest())
    if isinstance(before.dtype, pl.List):
        return _is_rounded(before.explode(empty_as_null=False), after.explode(empty_as_null=False))
    may_round = after.dtype.is_float() and before.dtype.is_numeric() and not before.dtype.is_float()
    return may_round and after.cast(before.dtype, strict=False).ne_missing(before).any()
