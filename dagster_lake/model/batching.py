"""Cut a stream into batches by size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def batched_by_size(
    items: Iterable[_Item],
    size: Callable[[_Item], float],
    limit: float,
    *,
    max_items: int | None = None,
    strict: bool = False,
) -> Iterator[list[_Item]]:
    """In order. A batch ends as soon as it reaches `limit`, so no item is read ahead.

    With `strict`, a batch ends before the item that would take it past `limit`, unless it is empty.
    """
    batch, total = list[_Item](), 0.0
    for item in items:
        if strict and batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
        if (total >= limit and not strict) or len(batch) == max_items:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
