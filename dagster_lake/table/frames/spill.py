"""Frames that wait in a temporary file."""

import io
import tempfile
from collections.abc import Iterator
from threading import Lock
from typing import IO, Self

import polars as pl

from dagster_lake.model.errors import StorageError


def packed_frame(rows: pl.DataFrame) -> bytes:
    content = io.BytesIO()
    # The oldest layout, since a slice of string views would take all its parent's text along.
    rows.write_ipc_stream(content, compression="lz4", compat_level=pl.CompatLevel.oldest())
    return content.getvalue()


def unpacked_frame(content: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(content)


class SpillFile:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._ends, self._lock = [0], Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    __del__ = __exit__

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(self.read, range(len(self._ends) - 1))

    def write(self, rows: pl.DataFrame) -> int:
        """Returns the page's number."""
        content = packed_frame(rows)
        with self._lock:
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.seek(self._ends[-1])
                self._file.write(content)
                self._file.flush()
            except OSError as error:
                raise StorageError(
                    f"its rows could not wait in {tempfile.gettempdir()} ({error}). "
                    "Set TMPDIR to a disk with room for them, or take fewer at once."
                ) from error
            self._ends.append(self._ends[-1] + len(content))
            return len(self._ends) - 2

    def read(self, page: int) -> pl.DataFrame:
        assert self._file is not None
        with self._lock:
            self._file.seek(self._ends[page])
            content = self._file.read(self._ends[page + 1] - self._ends[page])
        return unpacked_frame(content)
