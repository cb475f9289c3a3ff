"""Partition transforms: their spelling, their values, and the source values that each value stands for."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import types

from dagster_lake.formats.iceberg.metadata.values import Raw, rounded_up, ticks_a_day
from dagster_lake.model.filters.expressions import calendar_cycles

_TIME_UNITS = ("year", "month", "day", "hour")
_CALL = re.compile(r"\s*(\w+?)s?\s*\(\s*(?:(\d+)\s*,\s*)?(.+?)(?:\s*,\s*(\d+))?\s*\)\s*")


@dataclass(frozen=True)
class Transform:
    name: str
    width: int = 0

    @classmethod
    def of(cls, spelled: str) -> Self:
        """From metadata, as in `bucket[16]`."""
        sized = re.fullmatch(r"(\w+)\[\s*(\d+)\s*\]", spelled)
        return cls(sized[1], int(sized[2])) if sized else cls(spelled)

    @classmethod
    def of_term(cls, term: str) -> tuple[Self, str]:
        """From a user's term, as in `bucket(16, id)`, with the column that it names."""
        if call := _CALL.fullmatch(term):
            return cls(call[1].lower(), int(call[2] or call[4] or 0)), call[3]
        return cls("identity"), term

    def __str__(self) -> str:
        return f"{self.name}[{self.width}]" if self.width else self.name

    def term(self, column: str) -> str:
        if self.name == "identity":
            return column
        return f"{self.name}({self.width}, {column})" if self.width else f"{self.name}({column})"

    def accepts(self, dtype: pa.DataType) -> bool:
        if (self.name in {"bucket", "truncate"}) != (0 < self.width < 2**31):
            return False
        if self.name in _TIME_UNITS:
            return types.is_timestamp(dtype) or (dtype == pa.date32() and self.name != "hour")
        is_cuttable = (
            types.is_integer(dtype) or types.is_decimal(dtype) or dtype in (pa.string(), pa.binary())
        )
        accepted = {
            "identity": True,
            "void": True,
            "truncate": is_cuttable,
            "bucket": is_cuttable or types.is_temporal(dtype),
        }
        return accepted.get(self.name, False)

    def result_type(self, dtype: pa.DataType) -> pa.DataType:
        if self.name in {"identity", "truncate"}:
            return dtype
        return pa.date32() if self.name == "day" else pa.int32()

    def apply(self, value: pl.Expr, dtype: pa.DataType) -> pl.Expr:
        match self.name:
            case "identity":
                return value
            case "year" | "month":
                cycles, near = calendar_cycles(value, pl.Series(pa.nulls(0, dtype)).dtype)
                years = near.dt.year() - 1970 + 400 * cycles
                return years if self.name == "year" else years * 12 + near.dt.month() - 1
            case "day":
                return (value.to_physical() // ticks_a_day(dtype)).cast(pl.Int32).cast(pl.Date)
            case "hour":
                return (value.to_physical() // (ticks_a_day(dtype) // 24)).cast(pl.Int32)
            case "bucket":
                return value.map_batches(
                    lambda values: self.buckets(values, dtype), pl.Int32, is_elementwise=True
                )
            case "truncate":
                return self._truncated(value, dtype)
        return pl.lit(None, pl.Int32)

    def fits(self, value: pl.Expr, dtype: pa.DataType) -> pl.Expr | None:
        """Whether a value's result lies within the result's type. None if that of every value does."""
        if self.name == "hour":
            hours = value.to_physical() // (ticks_a_day(dtype) // 24)
            return hours.is_between(-(2**31), 2**31 - 1).fill_null(True)
        if self.name != "truncate" or dtype in (pa.string(), pa.binary()):
            return None
        least = 1 - 10**dtype.precision if types.is_decimal(dtype) else -(2 ** (dtype.bit_width - 1))
        return (value.to_physical() >= pl.lit(least + -least % self.width, pl.Int128)).fill_null(True)

    def buckets(self, values: pl.Series, dtype: pa.DataType) -> pl.Series:
        from pyiceberg_core import transform  # Slow to import, and only bucketed tables need it.

        return pl.Series(transform.bucket(values.rechunk().to_arrow().cast(dtype), self.width))

    def source_range(self, low: Raw, high: Raw, dtype: pa.DataType) -> tuple[Raw, Raw]:
        """Bounds on the source values whose results lie from `low` to `high`. None is unbounded."""
        if self.name == "identity":
            return low, high
        if low is None or high is None or not self.accepts(dtype):
            return None, None
        if self.name in _TIME_UNITS:
            # Before 1970, old Java writers rounded towards zero.
            first, last = self._start(low - (low <= 0), dtype), self._start(high + 1, dtype) - 1
            return first, last
        if self.name != "truncate":
            return None, None
        if isinstance(high, int):
            # The lowest values wrap around when they are truncated.
            fits = types.is_decimal(dtype) or high + self.width < 2**31 or 2**31 <= high < 2**63 - self.width
            return (low, high + self.width - 1) if fits else (None, None)
        if len(high) < self.width:
            return low, high
        return low, rounded_up(high + high, self.width)

    def _start(self, ordinal: int, dtype: pa.DataType) -> int:
        if self.name == "hour":
            return ordinal * ticks_a_day(dtype) // 24
        unit = {"year": "Y", "month": "M", "day": "D"}[self.name]
        return int(
            np.array(ordinal, f"datetime64[{unit}]").astype("datetime64[D]").astype(int)
        ) * ticks_a_day(dtype)

    def _truncated(self, value: pl.Expr, dtype: pa.DataType) -> pl.Expr:
        if dtype == pa.string():
            return value.str.head(self.width)
        if dtype == pa.binary():
            return value.bin.head(self.width)
        if not types.is_decimal(dtype):
            return value - value % self.width

        def rescaled(unscaled: pl.Series) -> pl.Series:
            return pl.Series(unscaled.cast(pl.Decimal(dtype.precision, 0)).to_arrow().view(dtype))

        whole = value.to_physical() - value.to_physical() % self.width
        return whole.map_batches(rescaled, pl.Decimal(dtype.precision, dtype.scale), is_elementwise=True)
