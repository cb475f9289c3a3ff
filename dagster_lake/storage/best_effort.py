"""Storage work whose failure must not hide how the write itself ended."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from dagster_lake.model.errors import StorageError

LEFT_BEHIND = "Unused files were left behind."


@contextmanager
def best_effort(consequence: str) -> Iterator[None]:
    """A failure becomes a warning that starts with `consequence`."""
    try:
        yield
    except StorageError as error:
        logging.getLogger(__name__).warning("%s %s", consequence, error)
