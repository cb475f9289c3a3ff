"""A lease that is held by a file, which only one writer can create."""

import random
import time
from abc import ABC, abstractmethod

from dagster_lake.storage.store import Store


class FileLease(ABC):
    """A holder is timed by the waiter's own clock, so clocks need not agree."""

    def __init__(self, store: Store, path: str, owner: str) -> None:
        self._store, self._path, self._owner = store, path, owner

    @abstractmethod
    def _content(self) -> bytes:
        """Names the owner, and differs at each call, so that waiters see a renewal."""

    @abstractmethod
    def _lifetime(self, content: bytes) -> float:
        """After this many seconds without a renewal, a waiter may break the lease."""

    @abstractmethod
    def _gives_up(self, idle_seconds: float) -> bool:
        """Whether to stop waiting for a holder that has not renewed for so long."""

    def _acquire(self) -> bool:
        """Wait for the lease, or renew it. False if the wait was given up."""
        began = since = time.monotonic()
        seen = None
        while not self._store.put_if_absent(self._path, self._content()):
            while True:
                content, now = self._store.read_if_any(self._path), time.monotonic()
                seen, since = content, since if content == seen else now
                if self._is_ours(content):  # We hold it, or storage lost the reply to an earlier try.
                    self._store.put(self._path, self._content())
                    return True
                if content is not None and now - since > self._lifetime(content):
                    self._store.delete([self._path])
                    break
                if self._gives_up(now - since):
                    return False
                time.sleep(random.uniform(0.005, 0.02 + min(0.2, (now - began) / 10)))
                if content is None:
                    break
        return True

    def _renew(self) -> None:
        if self._is_ours(self._store.read_if_any(self._path)):
            self._store.put(self._path, self._content())

    def _release(self) -> None:
        if self._is_ours(self._store.read_if_any(self._path)):
            self._store.delete([self._path])

    def _is_ours(self, content: bytes | None) -> bool:
        return self._owner.encode() in (content or b"")
