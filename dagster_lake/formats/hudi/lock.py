"""The table's lock, as Hudi's FileSystemBasedLockProvider has it: a file that only one can create."""

import json
import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from threading import Event, Thread
from typing import Self

from dagster_lake.formats.hudi.config import META, checksum_path
from dagster_lake.model.errors import ConflictError, MissingFileError, StorageError
from dagster_lake.storage.store import Store

LOCK = f"{META}/lock"
LEASE_SECONDS = 5.0
"""A writer of ours that has shown no life for this long counts as dead."""

_BEAT_SECONDS = 1.0
_FOREIGN_LEASE_SECONDS = 60.0
"""Hudi's writers show no life while they hold it. This is the expiry that they use among themselves."""
_PATIENCE_SECONDS = 3600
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
            while (content := self._read()) is not None and not self._is_ours(content):
                now, sign = time.monotonic(), (content, self._store.entry(LOCK))
                seen, since = sign, since if sign == seen else now
                if now - since > (LEASE_SECONDS if _OWNER.encode() in content else _FOREIGN_LEASE_SECONDS):
                    self._store.delete([checksum_path(LOCK), LOCK])
                elif now - began > _PATIENCE_SECONDS:
                    raise ConflictError(
                        f"other writers have held {LOCK} for an hour. Nothing was committed: try again."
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
            try:
                if self._is_ours(self._read()):
                    self._store.delete([LOCK])
            except StorageError as error:
                logging.getLogger(__name__).warning("The lock was left to lapse. %s", error)

    def _renew(self) -> None:
        if self._is_ours(self._read()):
            self._store.put(LOCK, self._content())

    def _content(self) -> bytes:
        return json.dumps({"lockThreadName": self._owner, "beat": next(self._beats)}).encode()

    def _is_ours(self, content: bytes | None) -> bool:
        return self._owner.encode() in (content or b"")

    def _read(self) -> bytes | None:
        with suppress(MissingFileError):
            return self._store.read(LOCK)
        return None


@contextmanager
def beating(beat: Callable[[], None]) -> Iterator[None]:
    """Call `beat` every second meanwhile."""
    done = Event()

    def keep_beating() -> None:
        while not done.wait(_BEAT_SECONDS):
            try:
                beat()
            except StorageError as error:
                logging.getLogger(__name__).warning("A sign of life did not reach storage. %s", error)

    thread = Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
