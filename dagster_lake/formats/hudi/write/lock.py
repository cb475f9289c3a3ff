"""The table's lock, as Hudi's FileSystemBasedLockProvider has it: a file that only one can create."""

import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from itertools import count
from typing import Self

from dagster_lake.formats.hudi.metadata.config import META
from dagster_lake.model.errors import ConflictError
from dagster_lake.storage.best_effort import best_effort
from dagster_lake.storage.lease import FileLease
from dagster_lake.storage.parallel import repeating
from dagster_lake.storage.store import Store

LOCK = f"{META}/lock"
LEASE_SECONDS = 5.0
"""A writer of ours that has shown no life for this long counts as dead."""

_BEAT_SECONDS = 1.0
_TIMEOUT_SECONDS = 600
"""For one of Hudi's own writers. Those show no life, so their lock is never taken."""
_OWNER = "dagster-lake "


class TableLock(FileLease):
    def __init__(self, store: Store, owner: str) -> None:
        super().__init__(store, LOCK, _OWNER + owner)
        self._beats = count()
        self._held: ExitStack | None = None

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self) -> None:
        if not self._acquire():
            raise ConflictError(
                f"another engine has held {LOCK} for ten minutes, and nothing was committed. "
                "If that writer is dead, delete the file."
            )
        self._held = ExitStack()
        self._held.enter_context(beating(self._renew))

    def release(self) -> None:
        if self._held:
            self._held.close()
            self._held = None
            with best_effort("The lock was left to lapse."):
                self._release()

    def _content(self) -> bytes:
        return json.dumps({"lockThreadName": self._owner, "beat": next(self._beats)}).encode()

    def _lifetime(self, content: bytes) -> float:
        return LEASE_SECONDS if _OWNER.encode() in content else math.inf

    def _gives_up(self, idle_seconds: float) -> bool:
        return idle_seconds > _TIMEOUT_SECONDS


def beating(beat: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `beat` every second meanwhile."""

    def safely() -> None:
        with best_effort("A sign of life did not reach storage."):
            beat()

    return repeating(safely, _BEAT_SECONDS)
