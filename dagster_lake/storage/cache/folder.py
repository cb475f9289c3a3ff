"""The cache's folder. Processes share it with no lock. Entries are renamed into place, and never change."""

import hashlib
import mmap
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock

from dagster_lake.storage.best_effort import warn
from dagster_lake.storage.cache.entry import CheckedArray, DamagedEntryError, Integers, decoded, encoded

_FOLDER = "dagster-lake-1"
"""With the version of the entries' format. Nothing outside it is ever deleted."""
_RECENT_SECONDS = 600
"""What was used since then makes no room for others, or a cache that is too small would only be refilled."""
_RECOUNT_SHARE = 1 / 32


class Cache:
    """An entry belongs to a file of a table, and has a name that tells all that decides its content."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = Path(folder).expanduser().absolute() / _FOLDER, limit
        self._room, self._refused, self._lock = 0, limit + 1, Lock()
        self.problem: str | None = None
        """Why it takes no more entries."""

    def get(self, url: str, name: str) -> list[CheckedArray] | None:
        path, seed = self._place(url, name)
        # Mapping an empty file is a ValueError.
        with suppress(OSError, ValueError, DamagedEntryError), open(path, "rb") as file:
            arrays = decoded(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), seed)
            os.utime(path)
            return arrays
        return None

    def get_bytes(self, url: str, name: str) -> bytes | None:
        with suppress(DamagedEntryError):
            return arrays[0].whole().tobytes() if (arrays := self.get(url, name)) else None
        return None

    def has_room(self, size: int) -> bool:
        """It evicts what has gone unused for longest."""
        with self._lock:
            if not self.problem and self._room < size < self._refused:
                self._room = min(self._evict(size), max(size, int(self._limit * _RECOUNT_SHARE)))
                self._refused = size if self._room < size else self._refused
            return not self.problem and size <= self._room

    def put(self, url: str, name: str, arrays: Sequence[Integers]) -> None:
        """If there is room."""
        size = sum(each.nbytes + 64 for each in arrays) * 17 // 16 + 68
        if not self.has_room(size):
            return
        with self._lock:
            self._room -= size
        path, seed = self._place(url, name)
        temporary = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            with open(temporary, "wb") as file:
                file.writelines(encoded(arrays, seed))
            os.replace(temporary, path)
        except FileNotFoundError:
            pass  # Another process has just cleared the folder.
        except OSError as error:
            place = self._folder.parent
            self.problem = f"The cache in {place} cannot be written ({error.strerror}). Correct `cache_dir`."
            warn(self.problem)
            with suppress(OSError):
                os.remove(temporary)

    def drop(self, url: str, name: str) -> None:
        with suppress(OSError):
            os.remove(self._place(url, name)[0])

    def forget(self, url: str) -> None:
        """All that it has of a file."""
        shutil.rmtree(self._folder / _digest(url), ignore_errors=True)

    def _place(self, url: str, name: str) -> tuple[Path, int]:
        own = _digest(f"{url} {name}")
        return self._folder / _digest(url) / own, int(own[:15], 16)

    def _evict(self, wanted: int) -> int:
        """Gives the room that there then is. Files that a killed writer left go like any others."""
        entries = []
        for folder, _, names in os.walk(self._folder):
            for path in (os.path.join(folder, name) for name in names):
                with suppress(OSError):
                    status = os.stat(path)
                    entries.append((status.st_mtime, status.st_size, path))
        room, recent = self._limit - sum(size for _, size, _ in entries), time.time() - _RECENT_SECONDS
        for used, size, path in sorted(entries):
            if room >= (wanted if used < recent else 0):
                break
            with suppress(OSError):
                os.remove(path)
                room += size
                os.rmdir(os.path.dirname(path))
        return room

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Spark's executors do without."""
        return type(None), ()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
