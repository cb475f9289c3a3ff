"""What this process remembers of buckets: small files that never change, and where to look first."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

_KEPT_BYTES, _LARGEST_BYTES, _OVERHEAD_BYTES = 64 * 2**20, 8 * 2**20, 512
_HINT_SECONDS = 300


class Piece(NamedTuple):
    """A range of a file, or with no `start` all of it."""

    content_id: str
    start: int | None = None
    end: int | None = None


class Memory:
    """The files that were used longest ago make room."""

    def __init__(self) -> None:
        self._files = OrderedDict[Hashable, dict[Piece, bytes]]()
        self._size, self._lock = 0, Lock()
        self._fetching = WeakValueDictionary[Hashable, Any]()
        self._hints = OrderedDict[Hashable, tuple[float, Any]]()

    def read(self, file: Hashable, piece: Piece, fetch: Callable[[], bytes]) -> bytes:
        """Of several threads that want one piece, one fetches it."""
        with self._lock:
            turn = self._fetching.setdefault((file, piece), Lock())
        with turn:
            if (content := self._known(file, piece)) is None:
                self.keep(file, piece, content := fetch())
        return content

    def keep(self, file: Hashable, piece: Piece, content: bytes) -> None:
        with self._lock:
            if len(content) > _LARGEST_BYTES or piece in self._files.get(file, ()):
                return
            self._files.setdefault(file, {})[piece] = content
            self._files.move_to_end(file)
            self._size += len(content) + _OVERHEAD_BYTES
            while self._size > _KEPT_BYTES:
                self._drop(next(iter(self._files)))

    def forget(self, file: Hashable) -> None:
        with self._lock:
            self._drop(file)

    def hint(self, name: Hashable) -> Any:
        """None once it is a few minutes old, so that what it spares us is checked now and then."""
        with self._lock:
            while self._hints and next(iter(self._hints.values()))[0] < time.monotonic() - _HINT_SECONDS:
                self._hints.popitem(last=False)
            return self._hints.get(name, (0, None))[1]

    def set_hint(self, name: Hashable, value: Any) -> None:
        with self._lock:
            self._hints[name] = self._hints.get(name, (time.monotonic(),))[0], value

    def clear(self) -> None:
        with self._lock:
            self._files.clear()
            self._hints.clear()
            self._size = 0

    def _known(self, file: Hashable, piece: Piece) -> bytes | None:
        with self._lock:
            if (pieces := self._files.get(file)) is None:
                return None
            self._files.move_to_end(file)
            whole = pieces.get(Piece(piece.content_id))
            return pieces.get(piece) if whole is None else whole[piece.start : piece.end]

    def _drop(self, file: Hashable) -> None:
        self._size -= sum(len(each) + _OVERHEAD_BYTES for each in self._files.pop(file, {}).values())


MEMORY = Memory()
