"""Let a writer that keeps losing have its turn. It is only courtesy: no commit's safety rests on it."""

import random
import secrets
import time

from dagster_lake.storage.best_effort import best_effort
from dagster_lake.storage.store import Store

PATIENCE_SECONDS = 600
"""How long a writer goes on trying."""

_TURN = "_lake/turn"
_SHORTEST_SECONDS, _LONGEST_SECONDS = 3, 120
_CONSEQUENCE = "Writers could not take turns."


class Turn:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._mark: bytes | None = None

    def is_in_demand(self) -> bool:
        return self._store.exists(_TURN)

    def take(self, seconds: float, deadline: float) -> None:
        """Wait for it, or renew it. Others pass over a holder once its `seconds` are up by their clocks."""
        length = int(min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS))
        mark = f"{length} {secrets.token_hex(8)}".encode()
        earlier, self._mark = self._mark, mark
        seen, since = None, 0.0
        with best_effort(_CONSEQUENCE):
            while (now := time.monotonic()) < deadline and (held := self._store.read_if_any(_TURN)) != mark:
                seen, since = held, since if held == seen else now
                if held is None:
                    if self._store.put_if_absent(_TURN, mark):
                        return
                elif held == earlier:
                    self._store.put(_TURN, mark)
                    return
                elif now - since > _length(held):
                    self._store.delete([_TURN])
                else:
                    time.sleep(random.uniform(0.01, 0.25 if self._store.lanes else 0.05))

    def release(self) -> None:
        mark, self._mark = self._mark, None
        with best_effort(_CONSEQUENCE):
            if mark and self._store.read_if_any(_TURN) == mark:
                self._store.delete([_TURN])


def _length(mark: bytes) -> int:
    text = mark.partition(b" ")[0][:9]
    return min(int(text), _LONGEST_SECONDS) if text.isdigit() else 0
