"""Let several scans of one version share what they read, so that no row is read twice."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from threading import Lock

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.schema import polars_schema, project
from dagster_lake.model.types import decoded_width
from dagster_lake.table.scan.executor import live_rows_among
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.reader import Selection
from dagster_lake.table.scan.spool import Spool

_MOST_BYTES = 128 * 2**20


def is_worth_keeping(rows: int, schema: pa.Schema, *, is_local: bool) -> bool:
    """Reading a local file again is faster than to spill its rows and read those back."""
    return not is_local or rows * decoded_width(schema) <= _MOST_BYTES


class SharedScan:
    """It keeps nothing until it is told which columns to share."""

    def __init__(self) -> None:
        self._names: list[str] | None = None
        self._asked: list[Sequence[str]] | None = None
        self._spools: list[tuple[set[str], Spool]] = []
        self._kept: dict[str, BitMap | None] = {}
        """By path, the positions of the rows in the spools, or None for all."""
        self._lock = Lock()

    def share(self, names: Iterable[str]) -> None:
        if self._names is None:
            self._names = list(dict.fromkeys(names))

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Meanwhile scans give no rows. If there are several, their columns are shared from then on."""
        self._asked = asked = list[Sequence[str]]()
        try:
            yield
        finally:
            self._asked = None
        if len(asked) > 1:
            self.share(name for names in asked for name in names)

    def rows(
        self,
        selections: Sequence[Selection],
        schema: pa.Schema,
        names: Sequence[str],
        hint: pl.Expr | None,
        meter: ReadMeter | None,
    ) -> Iterable[pl.DataFrame]:
        """At least what `live_rows_among` gives."""
        if self._asked is not None:
            self._asked.append(names)
            return ()
        if self._names is None or not set(names) <= set(self._names):
            return live_rows_among(selections, project(schema, names), hint, meter=meter)
        paths, shared = {each.slice.path for each in selections}, project(schema, self._names)
        with self._lock:
            unread = [rest for each in selections if (rest := self._unread(each))]
            is_local = not any(each.slice.io_concurrency for each in unread)
            if unread and is_worth_keeping(sum(each.row_count for each in unread), shared, is_local=is_local):
                self._keep(unread, shared, meter)
                unread = []
            spools = [spool for known, spool in self._spools if not known.isdisjoint(paths)]
        return chain(*spools, live_rows_among(unread, project(schema, names), hint, meter=meter))

    def _unread(self, selection: Selection) -> Selection | None:
        file_slice, positions = selection.slice, selection.positions
        if file_slice.path not in self._kept:
            return selection
        if (kept := self._kept[file_slice.path]) is None:
            return None
        rest = (BitMap(range(file_slice.row_count())) if positions is None else positions) - kept
        return Selection(file_slice, rest) if rest else None

    def _keep(self, selections: Sequence[Selection], schema: pa.Schema, meter: ReadMeter | None) -> None:
        rows = Spool(polars_schema(schema), live_rows_among(selections, schema, None, meter=meter))
        self._spools.append(({each.slice.path for each in selections}, rows))
        for each in selections:
            earlier = self._kept.get(each.slice.path) or BitMap()
            self._kept[each.slice.path] = None if each.positions is None else earlier | each.positions

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SharedScan, ()
