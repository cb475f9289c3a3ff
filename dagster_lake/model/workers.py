"""Who does the work on files: this process, or a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers(ABC):
    is_remote: bool
    """Then work and its results are pickled, work may be done twice, and only one try's result counts."""

    @abstractmethod
    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]: ...

    @abstractmethod
    def splits(self, items: Sequence[Item], size: Callable[[Item], int]) -> list[Sequence[Item]]:
        """The items in order, cut into what one task should take. `size` is in bytes of storage."""

    def writing_to(self, store: Any) -> AbstractContextManager[None]:
        """Meanwhile, a worker that does not see the table's own folder fails."""
        return nullcontext()
