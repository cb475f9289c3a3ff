"""A watched table's keys that have rows, and no partition of a child to run yet."""

from collections.abc import Callable, Collection, Sequence

import dagster as dg

from dagster_lake.model.digest import digest
from dagster_lake.model.stored import StoredRecord
from dagster_lake.orchestration.compat.asset_graph import AssetGraph

_MOST_LISTED = 1000


class Waiting(StoredRecord):
    keys: tuple[str, ...] = ()
    partitions: tuple[int, str] | None = None
    """Set if too many wait to list them all: the number and the digest of the child's partitions. When those
    change, the table is asked for its keys again."""


def sort_out(
    graph: AssetGraph,
    parent: dg.AssetKey,
    child: dg.AssetKey,
    before: Waiting,
    touched: Collection[str],
    all_keys: Callable[[], set[str]],
) -> tuple[set[str], Waiting]:
    """The child's partitions that are due now, and what waits on."""
    definition, upstream = graph.partitions(child), graph.partitions(parent)
    assert definition is not None
    keys, is_alike = {*before.keys, *touched}, upstream in (None, definition)
    # Listed first, so that a partition which is added meanwhile counts as new on the next tick.
    listed = definition.get_partition_keys() if before.partitions or len(keys) > _MOST_LISTED else None
    exists = definition.has_partition_key if listed is None else set(listed).__contains__
    is_upstream = upstream.has_partition_key if upstream and not is_alike else exists

    def partitions(key: str) -> set[str]:
        if not is_upstream(key):
            return set()
        return set(map(str, graph.child_partitions(parent, key, child))) if upstream else {key}

    found = {key: partitions(key) for key in keys}
    due, waiting = set[str]().union(*found.values()), {key for key, each in found.items() if not each}
    if listed is None:
        return due, Waiting(keys=tuple(sorted(waiting)))
    materialized, has_unlisted = graph.materialized(child), before.partitions is not None
    if before.partitions and before.partitions != _mark(listed):
        count = before.partitions[0]
        was_extended = before.partitions == _mark(listed[:count])
        new = set(listed[count:]) if was_extended else set(listed) - materialized
        found = {key: partitions(key) for key in all_keys() - keys}
        for key, each in found.items():
            due |= each if is_alike and key in new else each & new
        waiting |= {key for key, each in found.items() if not each}
        has_unlisted = False
    if not has_unlisted and len(waiting) <= _MOST_LISTED:
        return due, Waiting(keys=tuple(sorted(waiting)))
    # The child's new partitions would not show these: one that ran before it was deleted, or one that waits
    # for a partition of the upstream.
    kept = (key for key in waiting if key in materialized or not (is_alike or is_upstream(key)))
    return due, Waiting(keys=tuple(sorted(kept)), partitions=_mark(listed))


def _mark(partitions: Sequence[str]) -> tuple[int, str]:
    return len(partitions), f"{digest(repr(list(partitions))):x}"
