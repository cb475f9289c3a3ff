"""An index of where each key is, for keys that statistics cannot tell apart.

It is only a hint. It describes data files, which never change, so it needs no commit and is right for every
version. A file that it lacks is searched in full, and each row that it names is read and compared.
"""

import logging
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.digest import digest
from dagster_lake.model.errors import DamagedTableError, MissingFileError, NoListingError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import columns, identity, project
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.workers import Workers
from dagster_lake.storage.bitmaps import as_bitmap
from dagster_lake.storage.key_segment import Numbers, Segment, write_segment
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Entry, Names, Store
from dagster_lake.table.metadata.file_options import indexed_columns
from dagster_lake.table.scan.reader import Selection, read_selections

FEWEST_ROWS = 250_000
"""So few are searched about as fast without an index."""
_SEGMENT_ROWS = 16_000_000
_FOLDER = "_lake/keys"


def indexed_rows(
    store: Store, table: TableMetadata, slices: Sequence[FileSlice], keys: pl.DataFrame
) -> list[Selection]:
    """For each slice, the rows that may have one of the keys."""
    indexed = indexed_columns(table)
    if not indexed or not set(keys.columns) >= set(indexed) or _are_few_and_remote(store, slices):
        return [Selection(each) for each in slices]
    hashes, paths = _hashes(keys.select(columns(indexed))), {each.path for each in slices}
    found: dict[str, tuple[int, Numbers]] = {}

    def search(segment: Segment) -> None:
        with _unless_spoilt():
            found.update({path: (segment.rows[path], each) for path, each in segment.find(hashes).items()})

    list(
        ordered_map(
            search,
            (each for each in _segments(store, table) if not paths.isdisjoint(each.rows)),
            store.io_concurrency or None,
        )
    )

    def narrowed(file_slice: FileSlice) -> Selection:
        if file_slice.path not in found:
            return Selection(file_slice)
        known, hits = found[file_slice.path]
        rows, positions = file_slice.row_count(), as_bitmap(pl.Series(hits))
        positions.add_range(min(known, rows), rows)  # Rows that were logged since.
        positions.remove_range(rows, max(known, rows))
        return Selection(file_slice, positions)

    return list(ordered_map(narrowed, slices, store.io_concurrency))


def update_key_index(store: Store, state: TableState, workers: Workers) -> None:
    """Index new files together with those of small or outdated segments, so that there are few."""
    table, slices = state.metadata, {each.path: each for each in state.slices()}

    def live_rows(segment: Segment) -> int:
        return sum(rows for path, rows in segment.rows.items() if path in slices)

    def due_rows() -> int:
        return sum(
            slices[path].row_count() for path in slices.keys() - {p for each in kept for p in each.rows}
        )

    if _are_few_and_remote(store, slices.values()):
        return
    try:
        names = store.names(_FOLDER)
    except NoListingError:
        return  # No merge could find its segments.
    segments = sorted(_segments(store, table), key=live_rows, reverse=True)
    kept = [each for each in segments if 2 * live_rows(each) > sum(each.rows.values())]
    if due_rows() >= FEWEST_ROWS:
        while kept and live_rows(kept[-1]) <= min(due := due_rows(), _SEGMENT_ROWS - due):
            kept.pop()
        known = {path for each in kept for path in each.rows}
        fresh = (each for path, each in slices.items() if path not in known)
        batches = list(batched_by_size(fresh, lambda each: each.row_count(), _SEGMENT_ROWS, strict=True))
        workers.map(
            partial(_write, store, _prefix(table), project(table.schema, indexed_columns(table))), batches
        )
    store.delete(_all_but(kept, names))


def outdated_segments(store: Store, state: TableState) -> list[str]:
    """Those that know of a file that has left the table, and so may hold the hash of an erased key."""
    if not (names := store.names(_FOLDER)):
        return []
    live = {each.path for each in state.slices()}
    segments = _segments(store, state.metadata) if indexed_columns(state.metadata) else []
    return _all_but([each for each in segments if live.issuperset(each.rows)], names)


def _are_few_and_remote(store: Store, slices: Iterable[FileSlice]) -> bool:
    """Then the requests for an index take longer than it could save."""
    return not store.is_local and sum(each.rows or each.size for each in slices) < FEWEST_ROWS


def _all_but(kept: Sequence[Segment], names: Sequence[str]) -> list[str]:
    """Damaged ones too, and those of another key or hash."""
    paths = {f"{_FOLDER}/{name}" for name in names if not name.startswith(".")}
    return sorted(paths - {each.path for each in kept})


def _write(store: Store, prefix: str, key: pa.Schema, slices: Sequence[FileSlice]) -> None:
    # Dead rows too, since a restore can bring them back.
    frames = read_selections((Selection(each, BitMap(range(each.row_count()))) for each in slices), key)
    rows = {each.path: each.row_count() for each in slices}
    write_segment(store, f"{_FOLDER}/{prefix}{uuid.uuid4().hex}.keys", rows, list(map(_hashes, frames)))


def _segments(store: Store, table: TableMetadata) -> list[Segment]:
    def opened(entry: Entry) -> list[Segment]:
        with _unless_spoilt():
            return [Segment(store, f"{_FOLDER}/{entry.name}", entry.size)]
        return []

    try:
        entries = store.list(_FOLDER, Names(_prefix(table)))
    except NoListingError:
        return []
    return [each for found in ordered_map(opened, entries, store.io_concurrency) for each in found]


@contextmanager
def _unless_spoilt() -> Iterator[None]:
    try:
        yield
    except MissingFileError:
        pass  # Another writer has just replaced it.
    except DamagedTableError as error:
        logging.getLogger(__name__).warning("The merge does without part of its index, since %s", error)


def _hashes(keys: pl.DataFrame) -> Numbers:
    return keys.hash_rows().to_numpy()


@cache
def hash_identity() -> tuple[str, list[int]]:
    """Polars' hashes are fast, and may differ in another release or on another processor."""
    return pl.__version__, _hashes(pl.DataFrame({"number": [1], "text": ["a text of some length"]})).tolist()


def _prefix(table: TableMetadata) -> str:
    fields = [(identity(field), str(field.type)) for field in project(table.schema, indexed_columns(table))]
    return f"{digest(repr([fields, *hash_identity()])):016x}-"
