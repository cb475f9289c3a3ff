"""Work whose failure must not hide how the write itself ended."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from polars.exceptions import PanicException

from dagster_lake.model.errors import LakeError, StorageError

LEFT_BEHIND = "Unused files were left behind."
_collected: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


def warn(text: str) -> None:
    if (collected := _collected.get()) is None:
        logging.getLogger(__name__).warning("%s", text)
    else:
        collected.append(text)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Those of this thread, for a caller that has a better place for them than Python's log."""
    token = _collected.set(collected := list[str]())
    try:
        yield collected
    finally:
        _collected.reset(token)


@contextmanager
def best_effort(consequence: str) -> Iterator[None]:
    """A failure of storage becomes a warning that starts with `consequence`."""
    try:
        yield
    except StorageError as error:
        warn(f"{consequence} {error}")


@contextmanager
def after_commit(consequence: str) -> Iterator[None]:
    """Any failure becomes a warning, since an error would invite the caller to write the rows again."""
    try:
        yield
    except (Exception, PanicException) as error:
        cause = error if isinstance(error, LakeError) else f"{type(error).__name__}: {error}"
        warn(f"The write is committed, but {consequence}. {cause}")
