"""Column statistics of files, as frames with one row a file."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import polars as pl

from dagster_lake.model.schema import FieldPath

Measure = Literal["min", "max", "nulls", "nans", "may_be_null", "may_be_present", "may_be_nan", "value"]
"""A new file has the exact `min` and `max` (NaN aside), and the counts `nulls` and `nans`.

For pruning, a format gives a `min` and a `max` that may be wide or null for unknown, and the three `may_be_`
flags. For a column that is constant in each file it also gives the `value`.
"""


@dataclass(frozen=True)
class Bounds:
    frame: pl.DataFrame
    hashed: Mapping[FieldPath, Sequence[Callable[[pl.Series], pl.Expr]]] = field(default_factory=dict)
    """For a field that is partitioned by its hash: given values, which rows of `frame` may hold one."""


@lru_cache(maxsize=4096)
def statistic(measure: Measure, path: FieldPath) -> str:
    return f"{measure} {json.dumps(path)}"


def constant_bounds(values: pl.Series) -> list[pl.Series]:
    """For a column that has one value in each file."""
    number = values.fill_nan(None) if values.dtype.is_float() else values
    found: dict[Measure, pl.Series] = {
        "value": values,
        "min": number,
        "max": number,
        "may_be_null": values.is_null(),
        "may_be_present": values.is_not_null(),
        "may_be_nan": values.is_not_null() & number.is_null(),
    }
    return [each.alias(statistic(measure, (values.name,))) for measure, each in found.items()]
