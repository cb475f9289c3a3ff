"""Lets a writer that keeps losing commit next. It only makes races fair: no commit's safety rests on it."""

import secrets
import time

from dagster_lake.storage.best_effort import best_effort
from dagster_lake.storage.lease import FileLease
from dagster_lake.storage.store import Store

COMMIT_TIMEOUT = 600
"""How many seconds a writer goes on trying."""

_PATH = "_lake/turn"
_SHORTEST_SECONDS, _LONGEST_SECONDS = 3, 120
_CONSEQUENCE = "Writers could not take turns."


class CommitLease(FileLease):
    def __init__(self, store: Store) -> None:
        super().__init__(store, _PATH, secrets.token_hex(8))
        self._seconds = 0
        self._deadline: float | None = None

    def is_in_demand(self) -> bool:
        return self._store.exists(_PATH)

    def acquire(self, seconds: float, deadline: float) -> None:
        """Wait for the lease until `deadline`, or renew it. Others may break it after `seconds`."""
        with best_effort(_CONSEQUENCE):
            if self._deadline is None and not self._store.can_list():
                return  # Nor could it delete the file.
        self._seconds, self._deadline = int(min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS)), deadline
        with best_effort(_CONSEQUENCE):
            self._acquire()

    def release(self) -> None:
        if self._deadline is not None:
            self._deadline = None
            with best_effort(_CONSEQUENCE):
                self._release()

    def _content(self) -> bytes:
        return f"{self._seconds} {self._owner}{secrets.token_hex(4)}".encode()

    def _lifetime(self, content: bytes) -> float:
        text = content.partition(b" ")[0][:9]
        return min(int(text), _LONGEST_SECONDS) if text.isdigit() else 0

    def _gives_up(self, idle_seconds: float) -> bool:
        return self._deadline is None or time.monotonic() >= self._deadline
