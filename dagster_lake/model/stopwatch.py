"""Where the time of a step goes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import Literal, get_args

Phase = Literal["planning", "reading", "committing"]

_running: ContextVar["Stopwatch | None"] = ContextVar("stopwatch", default=None)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._open, self._since, self._lock = Counter[Phase](), dict[Phase, float](), Lock()

    @contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        """Time in which several threads are in one phase counts once."""
        with self._lock:
            if not self._open[name]:
                self._since[name] = time.perf_counter()
            self._open[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._open[name] -= 1
                if not self._open[name]:
                    self.seconds[name] += time.perf_counter() - self._since[name]

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)


def phase(name: Phase) -> AbstractContextManager[None]:
    """On the stopwatch that is running in this thread, if one is."""
    return (_running.get() or Stopwatch()).phase(name)
