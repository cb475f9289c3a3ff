"""A pandas frame as Arrow columns, with no value changed on the way."""

from collections.abc import Iterator
from datetime import datetime, time, timedelta
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import SchemaError
from dagster_lake.model.types import is_list

_KINDS: dict[str, Any] = {
    "bool": bool | np.bool_,
    "timedelta": timedelta | np.timedelta64,
    "datetime": datetime | np.datetime64,
    "number": Number,
    "bytes": bytes | bytearray | memoryview,
}
"""Classes whose objects can share a column. The first that fits counts."""


def arrow_table(frame: Any) -> pa.Table:
    columns = [(_name(label), values) for label, values in frame.items()]
    for name, level in _index_columns(frame):
        if (held := dict(columns).get(name)) is None:
            columns.append((name, level))
        elif not held.astype(object).reset_index(drop=True).equals(level.astype(object)):
            raise SchemaError(
                f"the pandas frame has an index {name!r}, and a column or another index of that name with "
                "other values. Rename one, or drop the index."
            )
    return pa.table([_arrow_column(*each) for each in columns], names=[name for name, _ in columns])


def _name(label: object) -> str:
    """As Arrow spells a label that is not text."""
    if isinstance(label, tuple):
        return str(tuple(map(_name, label)))
    return label.decode() if isinstance(label, bytes) else str(label)


def _index_columns(frame: Any) -> Iterator[tuple[str, Any]]:
    """A level with a name is data. One without may only number the rows."""
    labels = [None if isinstance(each, str) and not each else each for each in frame.index.names]
    may_number = len(labels) == 1 or any(each is not None for each in labels)
    for number, label in enumerate(labels):
        level = frame.index.get_level_values(number)
        if label is not None:
            yield _name(label), level.to_series().reset_index(drop=True)
        elif len(frame) and not (may_number and level.dtype.kind in "iu"):
            raise SchemaError(
                "the pandas frame has values in an index with no name. Name it with `rename_axis`, "
                "or drop it with `reset_index(drop=True)`."
            )


def _arrow_column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if hasattr(values, "sparse"):
        values = values.sparse.to_dense()
    try:
        converted = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise SchemaError(
            f"column {name!r} of the pandas frame is {values.dtype}, and has no Arrow form ({error}). "
            "Give it one plain type, as with `astype('string')`."
        ) from error
    if values.dtype == object:
        _check_objects(values.to_numpy(), converted.type, name)
    elif values.dtype == "category" and values.cat.categories.dtype == object:
        _check_objects(values.cat.categories.to_numpy(), converted.type.value_type, name)
    return converted


def _check_objects(objects: Any, dtype: pa.DataType, path: str) -> None:
    """Arrow picks one type for a column's objects, and forces some of the others into it."""
    from pandas import notna  # It is optional.

    if types.is_string(dtype) or types.is_null(dtype):
        return
    objects = objects[notna(objects)]
    if types.is_struct(dtype):
        for field in dtype:
            members = np.frompyfunc(dict.get, 2, 1)(objects, field.name)
            _check_objects(members, field.type, f"{path}.{field.name}")
    elif is_list(dtype):
        # A NumPy array of numbers has one type already.
        loose = (each for each in objects if getattr(each, "dtype", object) == np.dtype(object))
        _check_objects(np.fromiter(chain.from_iterable(loose), object), dtype.value_type, f"{path}.element")
    elif loss := _loss(objects, dtype):
        raise SchemaError(
            f"column {path!r} of the pandas frame holds {loss}, which {dtype} cannot keep. "
            "Convert its objects to one plain type, or to text."
        )


def _loss(objects: Any, dtype: pa.DataType) -> str | None:
    classes = set(map(type, objects))
    kinds = {next((k for k, fits in _KINDS.items() if issubclass(c, fits)), c.__name__) for c in classes}
    if len(kinds) > 1:
        return f"a mix of {' and '.join(sorted(kinds))}"
    if not any(issubclass(each, datetime | time | timedelta) for each in classes):
        return None
    attribute = np.frompyfunc(getattr, 3, 1)
    is_zoned = np.not_equal(attribute(objects, "tzinfo", None), np.array(None))
    if is_zoned.any() and types.is_time(dtype):
        return "times of day with a time zone"
    if is_zoned.any() and not is_zoned.all():
        return "times both with and without a time zone"
    return "nanoseconds" if attribute(objects, "nanosecond", 0).any() else None
