"""The table's lock, as Hudi's FileSystemBasedLockProvider has it: a file that only one can create."""

import json
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from itertools import count
from typing import Self

from dagster_lake.formats.hudi.metadata.config import META
from dagster_lake.model.errors import ConflictError
from dagster_lake.storage.best_effort import best_effort
from dagster_lake.storage.parallel import repeating
from dagster_lake.storage.store import Store

LOCK = f"{META}/lock"
LEASE_SECONDS = 5.0
"""A writer of ours that has shown no life for this long counts as dead."""

_BEAT_SECONDS = 1.0
_PATIENCE_SECONDS = 600
"""For one of Hudi's own writers. Those show no life, so their lock is never taken."""
_OWNER = "dagster-lake "


class TableLock:
    def __init__(self, store: Store, owner: str) -> None:
        self._store = store
        self._owner = _OWNER + owner
        self._beats = count()
        self._held: ExitStack | None = None

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self) -> None:
        """A holder is timed by our own clock, so that clocks need not agree."""
        began = since = time.monotonic()
        seen = None
        while not self._store.put_if_absent(LOCK, self._content()):
            while (content := self._store.read_if_any(LOCK)) is not None and not self._is_ours(content):
                now = time.monotonic()
                seen, since = content, since if content == seen else now
                if _OWNER.encode() in content and now - since > LEASE_SECONDS:
                    self._store.delete([LOCK])
                elif now - since > _PATIENCE_SECONDS:
                    raise ConflictError(
                        f"another engine has held {LOCK} for ten minutes, and nothing was committed. "
                        "If that writer is dead, delete the file."
                    )
                else:
                    time.sleep(random.uniform(0.005, 0.02 + min(0.2, (now - began) / 10)))
            if content is not None:
                break  # Storage lost the reply to an earlier try.
        self._held = ExitStack()
        self._held.enter_context(beating(self._renew))

    def release(self) -> None:
        if self._held:
            self._held.close()
            self._held = None
            with best_effort("The lock was left to lapse."):
                if self._is_ours(self._store.read_if_any(LOCK)):
                    self._store.delete([LOCK])

    def _renew(self) -> None:
        if self._is_ours(self._store.read_if_any(LOCK)):
            self._store.put(LOCK, self._content())

    def _content(self) -> bytes:
        return json.dumps({"lockThreadName": self._owner, "beat": next(self._beats)}).encode()

    def _is_ours(self, content: bytes | None) -> bool:
        return self._owner.encode() in (content or b"")


def beating(beat: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `beat` every second meanwhile."""

    def safely() -> None:
        with best_effort("A sign of life did not reach storage."):
            beat()

    return repeating(safely, _BEAT_SECONDS)
