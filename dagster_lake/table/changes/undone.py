"""Commits that a restore has undone. A consumer that has not had them never gets them."""

from collections.abc import Sequence
from dataclasses import replace

from dagster_lake.model.commit import CommitFiles, Operation
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import origin_of_rows


def with_undone_as_compactions(
    handle: TableHandle, since: int, commits: Sequence[CommitFiles], *, appends_only: bool
) -> list[CommitFiles]:
    """Together with their restore they leave the same rows, though maybe in other files."""
    result, end = list(commits), len(commits)
    places = {each.commit.version: at for at, each in enumerate(commits)}
    while end:
        start = end
        if (wanted := commits[end - 1].commit.went_back_to) is not None:
            if places.get(wanted, end) < end - 1:
                start = places[wanted] + 1
            elif wanted == since or origin_of_rows(handle, wanted) == origin_of_rows(handle, since):
                start = 0
            elif appends_only:  # It went back past `since`, and has no inverse to give for them.
                return [*map(_as_compaction, commits[: end - 1]), *result[end - 1 :]]
        result[start:end] = map(_as_compaction, commits[start:end])
        end = min(start, end - 1)
    return result


def _as_compaction(files: CommitFiles) -> CommitFiles:
    commit = replace(files.commit, operation=Operation.COMPACT, changes_rows=False, info=None)
    return replace(files, commit=commit, change_files=None)
