"""What a write does to some keys, as rows and then as files. Any worker can go from one to the other."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

import polars as pl
from pyroaring import BitMap

from dagster_lake.model.commit import Edit, NewFile, Operation, RowPlacement
from dagster_lake.model.file_slice import Slice
from dagster_lake.model.format import Layout
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.multiset import without
from dagster_lake.table.metadata.state_store import state_path, write_state
from dagster_lake.table.scan.lookup import PLACE, Places, places_of
from dagster_lake.table.transaction.commit import Attempt
from dagster_lake.table.transaction.constraints import completed
from dagster_lake.table.transaction.file_writer import discard, stage
from dagster_lake.table.transaction.row_deletes import as_changes, feed_stored_rows, remove_rows

Positions = dict[str, BitMap]
"""By the slice's path."""


@dataclass
class RowChanges:
    inserts: pl.DataFrame
    updates: pl.DataFrame
    deleted: Places
    replaced: Places
    """One for each update."""
    named: Places = field(default_factory=dict)
    """The stored rows whose keys the source has."""
    news: pl.DataFrame | None = None
    """For the write's state."""
    swaps: int = 0
    """How many of the inserts and deletes share a key, and so count as updates."""
    seen: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    """As in an `Edit`."""

    @classmethod
    def swapping(
        cls, layout: Layout, slices: Sequence[Slice], doomed: pl.DataFrame, new: pl.DataFrame
    ) -> Self:
        """`doomed` has whole rows with their places."""
        key, [new] = layout.definition.primary_key, completed([new], layout)
        swaps = new.height - without(new, doomed.drop(*PLACE), key).height if key else 0
        return cls(new, new.clear(), places_of(doomed, slices), {}, swaps=swaps)


@dataclass
class WrittenChanges:
    added: list[NewFile] = field(default_factory=list)
    feed: list[NewFile] = field(default_factory=list)
    deleted: Positions = field(default_factory=dict)
    replaced: Positions = field(default_factory=dict)
    named: Positions = field(default_factory=dict)
    slices: dict[str, Slice] = field(default_factory=dict)
    inserts: int = 0
    updates: int = 0
    swaps: int = 0
    states: list[int] = field(default_factory=list)
    """The files that hold the `news`."""
    seen: Mapping[str, pl.DataFrame] = field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        return [*(file.path for file in (*self.added, *self.feed)), *map(state_path, self.states)]


def write_changes(
    store: Store, layout: Layout, changes: Iterable[RowChanges], *, only_inserts_feed: bool = False
) -> WrittenChanges:
    """A commit of inserts alone needs no change files, unless other parts of it may do more."""
    written = WrittenChanges()

    def new_rows() -> Iterator[pl.DataFrame]:
        for part in changes:
            written.inserts += part.inserts.height
            written.updates += part.updates.height
            written.swaps += part.swaps
            for name in ("deleted", "replaced", "named"):
                places: Places = getattr(part, name)
                written.slices |= {piece.path: piece for piece in places}
                _add(getattr(written, name), {piece.path: each for piece, each in places.items()})
            if part.news is not None and part.news.height:
                written.states.append(write_state(store, part.news))
            if layout.features.wants_feed and (only_inserts_feed or part.deleted or part.replaced):
                rows = chain(
                    as_changes("update_postimage", [part.updates]), as_changes("insert", [part.inserts])
                )
                written.feed += stage(store, layout, rows, feed=True)
            yield pl.concat([part.updates, part.inserts], how="diagonal")

    try:
        written.added = stage(store, layout, new_rows())
    except BaseException:
        discard(store, written.paths)
        raise
    return written


def as_edit(attempt: Attempt, parts: Sequence[WrittenChanges], cleared: Places | None = None) -> Edit:
    """`cleared` are more rows to delete. The parts' files must be the attempt's already."""
    slices = {piece.path: piece for piece in cleared or {}} | {
        k: v for part in parts for k, v in part.slices.items()
    }
    deleted = joined_positions(
        [*(part.deleted for part in parts), {k.path: v for k, v in (cleared or {}).items()}]
    )
    replaced, swaps = joined_positions(part.replaced for part in parts), sum(part.swaps for part in parts)
    edit = Edit(
        Operation.MERGE,
        added=[file for part in parts for file in part.added],
        feed=[file for part in parts for file in part.feed],
        inserted=sum(part.inserts for part in parts) - swaps,
        updated=sum(part.updates for part in parts) + swaps,
        deleted=sum(map(len, deleted.values())) - swaps,
        placement=RowPlacement(seen={path: rows for part in parts for path, rows in part.seen.items()}),
    )
    remove_rows(
        attempt, edit, {slices[path]: each for path, each in joined_positions([deleted, replaced]).items()}
    )
    for kind, positions in (("delete", deleted), ("update_preimage", replaced)):
        feed_stored_rows(attempt, edit, kind, {slices[path]: each for path, each in positions.items()})
    return edit


def joined_positions(parts: Iterable[Positions]) -> Positions:
    joined: Positions = {}
    for part in parts:
        _add(joined, part)
    return joined


def _add(positions: Positions, more: Positions) -> None:
    for path, each in more.items():
        positions.setdefault(path, BitMap()).update(each)
