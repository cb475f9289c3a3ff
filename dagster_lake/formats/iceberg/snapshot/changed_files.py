"""The slices that one commit added and removed."""

from collections.abc import Sequence
from itertools import pairwise

from dagster_lake.formats.iceberg.metadata.snapshots import commit_of
from dagster_lake.formats.iceberg.snapshot.state import IcebergState
from dagster_lake.model.commit import CommitFiles
from dagster_lake.storage.parallel import ordered_map


def changed_files(states: Sequence[IcebergState]) -> list[CommitFiles]:
    """For each state but the first. Their manifests are fetched side by side."""
    if len(states) < 2:
        return []
    reader = states[-1].reader
    list(ordered_map(lambda each: each.manifests, states, reader.files.store.io_concurrency))
    pairs = [_without_shared(*pair) for pair in pairwise(states)]
    needed = {each["manifest_path"]: each for pair in pairs for state in pair for each in state.manifests}
    if reader.files.store.io_concurrency:
        reader.entries(list(needed.values()), states[-1].native)
    return [_difference(*pair) for pair in pairs]


def _without_shared(before: IcebergState, after: IcebergState) -> tuple[IcebergState, IcebergState]:
    """With the same delete files on both sides, the data manifests that they share hold no change."""
    old, new = ({each["manifest_path"] for each in state.manifests} for state in (before, after))
    shared = old & new
    if any(
        each.get("content") and each["manifest_path"] not in shared
        for each in [*before.manifests, *after.manifests]
    ):
        return before, after
    before, after = (
        state.with_manifests(
            [m for m in state.manifests if m.get("content") or m["manifest_path"] not in shared]
        )
        for state in (before, after)
    )
    return before, after


def _difference(before: IcebergState, after: IcebergState) -> CommitFiles:
    assert after.snapshot is not None
    commit = commit_of(after.reader, after.native, after.snapshot)
    had, has = ({(each.path, each.mask_id): each for each in state.slices()} for state in (before, after))
    added, removed = [has[key] for key in has if key not in had], [had[key] for key in had if key not in has]
    return CommitFiles(commit, added, removed)
