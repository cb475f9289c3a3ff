"""Which partitions a range of commits touched. Statistics tell wherever a file lies in one partition."""

from collections.abc import Callable, Iterable, Sequence

import polars as pl

from dagster_lake.model.errors import GapError, MissingFileError, VersionNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import columns, project
from dagster_lake.model.statistics import statistic
from dagster_lake.table.changes.commit_range import CommitRange
from dagster_lake.table.changes.position_delta import fold
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.scan.reader import Selection, read_selections

KeysOf = Callable[[pl.DataFrame], pl.Series]
"""Each row's key. Two rows with one key must have only rows of that key between them."""


def touched_keys(
    handle: TableHandle, since: int | None, until: TableState, names: Sequence[str], keys_of: KeysOf
) -> set[str]:
    """With no `since`, the keys of all rows. Raises GapError."""
    schema, commits = project(until.metadata.schema, names), None
    known = _keys_by_path(until, names, keys_of)
    if since is None:
        selections = [Selection(each) for each in until.slices()]
    else:
        commits = CommitRange(handle, since, until)
        try:
            position_delta = fold(commits.files)
            known |= (
                _keys_by_path(handle.format.state(since), names, keys_of) if position_delta.removed else {}
            )
        except (VersionNotFoundError, MissingFileError) as error:
            raise GapError(error.message) from error
        selections = [
            Selection(each.slice, each.positions) for each in (*position_delta.added, *position_delta.removed)
        ]
    keys = {known[each.slice.path] for each in selections if each.slice.path in known}
    if unknown := [each for each in selections if each.slice.path not in known]:
        if commits and commits.rewrites_files:  # Rows that were only copied must not count.
            frames = commits.feed("net").labelled().select(columns(names)).unique().collect_batches()
            return _keys_in(frames, keys_of)
        keys |= _keys_in(read_selections(unknown, schema), keys_of)
    return keys


def _keys_in(frames: Iterable[pl.DataFrame], keys_of: KeysOf) -> set[str]:
    return {key for frame in frames for key in keys_of(frame).drop_nulls().unique()}


def _keys_by_path(state: TableState, names: Sequence[str], keys_of: KeysOf) -> dict[str, str]:
    if not set(names) <= set(state.metadata.schema.names) or not (
        paths := [each.path for each in state.slices()]
    ):
        return {}
    bounds = state.bounds([(name,) for name in names]).frame
    if not all(statistic(end, (name,)) in bounds.columns for name in names for end in ("min", "max")):
        return {}
    low, high = (
        keys_of(bounds.select(pl.col(statistic(end, (name,))).alias(name) for name in names))
        for end in ("min", "max")
    )
    return dict(pl.DataFrame({"path": paths, "key": low}).filter(low == high).iter_rows())
