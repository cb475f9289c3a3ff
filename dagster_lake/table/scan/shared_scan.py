"""Let several scans of one version share what they read, so that no file slice is read twice."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock

import polars as pl
import pyarrow as pa

from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.schema import project
from dagster_lake.table.scan.executor import live_rows
from dagster_lake.table.scan.reader import RowMeter
from dagster_lake.table.scan.spool import Spool


class SharedScan:
    """It does nothing until it is told which columns to share."""

    def __init__(self) -> None:
        self._names: list[str] | None = None
        self._asked: list[Sequence[str]] | None = None
        self._read: list[tuple[set[str], Spool]] = []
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
        self, slices: Sequence[FileSlice], schema: pa.Schema, names: Sequence[str], meter: RowMeter | None
    ) -> Iterator[pl.DataFrame] | None:
        """At least the rows of these slices. None if those columns are not shared."""
        if self._asked is not None:
            self._asked.append(names)
            return iter(())
        if self._names is None or not set(names) <= set(self._names):
            return None
        paths = {each.path for each in slices}
        with self._lock:
            unread = paths.difference(*(known for known, _ in self._read))
            if unread:
                own = [each for each in slices if each.path in unread]
                rows = live_rows(own, project(schema, self._names), None, meter=meter)
                self._read.append((unread, Spool(rows)))
            spools = [spool for known, spool in self._read if not known.isdisjoint(paths)]
        return (frame for spool in spools for frame in spool)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SharedScan, ()
