"""The entries of a large manifest. Their metrics, which are most of it, stay columns until asked for."""

from typing import Any

import polars as pl

from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.values import Raw

_METRICS = (
    *("column_sizes", "value_counts", "null_value_counts", "nan_value_counts"),
    *("lower_bounds", "upper_bounds"),
)


class EntryColumns:
    def __init__(self, entries: pl.DataFrame) -> None:
        files = entries["data_file"].struct.unnest()
        self._metrics = files.select(name for name in _METRICS if name in files.columns)
        self._rest = entries.with_columns(data_file=files.drop(self._metrics.columns).to_struct())
        self._values: dict[tuple[str, int], list[Raw]] = {}

    def records(self) -> list[Any]:
        """Without their metrics."""
        return self._rest.to_dicts()

    def metric(self, row: int, name: str, field_id: int) -> Raw:
        if (name, field_id) not in self._values:
            self._values[name, field_id] = self._of_field(name, field_id)
        return self._values[name, field_id][row]

    def metrics(self, row: int) -> Json:
        return self._metrics.row(row, named=True) if self._metrics.width else {}

    def _of_field(self, name: str, field_id: int) -> list[Raw]:
        if name not in self._metrics.columns:
            return [None] * self._rest.height
        pair = pl.element().struct
        own = self._metrics[name].list.eval(pair["value"].filter(pair["key"] == field_id))
        return own.list.first().to_list()
