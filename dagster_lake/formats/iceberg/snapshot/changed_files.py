"""The slices that one commit added and removed."""

from dagster_lake.formats.iceberg.metadata.snapshots import commit_of
from dagster_lake.formats.iceberg.snapshot.state import IcebergState
from dagster_lake.model.commit import CommitFiles


def changed_files(before: IcebergState, after: IcebergState) -> CommitFiles:
    assert after.snapshot is not None
    commit = commit_of(after.native, after.snapshot)
    old, new = ({each["manifest_path"] for each in state.manifests} for state in (before, after))
    if all(
        each["manifest_path"] in old & new
        for each in [*before.manifests, *after.manifests]
        if each.get("content")
    ):
        # With the same delete files on both sides, the data manifests that they share hold no change.
        before, after = (
            state.with_manifests(
                [m for m in state.manifests if m.get("content") or m["manifest_path"] not in old & new]
            )
            for state in (before, after)
        )
    had, has = ({(each.path, each.mask_id): each for each in state.slices()} for state in (before, after))
    added, removed = [has[key] for key in has if key not in had], [had[key] for key in had if key not in has]
    return CommitFiles(commit, added, removed)
