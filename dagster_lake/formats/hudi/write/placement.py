"""Move staged rows into file groups. A key stays in its group, where other writers look for it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import methodcaller

import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.formats.hudi.metadata.config import KEY_FIELDS
from dagster_lake.formats.hudi.metadata.file_groups import FileGroup
from dagster_lake.formats.hudi.metadata.log_blocks import BlockType, deleted_keys
from dagster_lake.formats.hudi.metadata.partitions import partition_path
from dagster_lake.formats.hudi.metadata.schemas import COMMIT_TIME, META_FIELDS, RECORD_KEY, SEQUENCE_NUMBER
from dagster_lake.formats.hudi.snapshot.slices import HudiSlice, hudi_slice, rows_at
from dagster_lake.formats.hudi.write.context import HudiWriteContext
from dagster_lake.formats.hudi.write.file_writer import FileWriter, Written
from dagster_lake.model.commit import NewFile
from dagster_lake.model.errors import UnsupportedError
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.schema import polars_schema, project
from dagster_lake.model.workers import Workers
from dagster_lake.storage.bitmaps import as_bitmap
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_reader import parquet_blocks
from dagster_lake.storage.plain_reader import POSITION, is_sparse, picked_rows
from dagster_lake.storage.store import Store

_KEY, _GROUP = pl.col(RECORD_KEY), "_lake_group"
_PACKED_BYTES = 32 * 2**20
"""Up to this size, new rows join a file that is being rewritten anyway."""


@dataclass
class Change:
    """What one commit does to one file group."""

    slice: HudiSlice
    dead: BitMap
    may_log: bool
    seen: pl.DataFrame | None = None
    """Some columns of rows that are deleted now, if the write has read them."""
    killed: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The keys and ordering values of the rows that are deleted now."""
    returning: pl.Series = field(default_factory=lambda: pl.Series(RECORD_KEY, [], pl.String))
    """Keys that were deleted by a log file, and that an index of the base file would still find."""
    rows: list[pl.DataFrame] = field(default_factory=list)


Job = Callable[["Placement"], list[Written | None]]


def placing_jobs(
    context: HudiWriteContext,
    workers: Workers,
    staged_files: Sequence[NewFile],
    changes: Sequence[Change],
    others: Sequence[HudiSlice],
) -> Iterator[Job]:
    """One for each partition, since a row must meet the keys that were deleted there. Several if none did."""
    partitions: dict[str, tuple[list[NewFile], list[Change], list[HudiSlice]]] = defaultdict(
        lambda: ([], [], [])
    )
    for staged in staged_files:
        partitions[partition_path(context.config, staged.partition)][0].append(staged)
    for change in changes:
        partitions[change.slice.group.partition][1].append(change)
    for file_slice in others:
        if file_slice.group.partition in partitions:
            partitions[file_slice.group.partition][2].append(file_slice)
    for partition, (new, changed, staying) in partitions.items():
        has_homes = (
            changed
            or context.small_file_limit
            or any(log.has_deletes for each in staying for log in each.group.logs)
        )
        for split in [new] if has_homes else workers.splits(new, lambda staged: staged.size):
            yield methodcaller(
                "place", partition, list(split), changed, staying if has_homes else staying[:1]
            )


class Placement:
    def __init__(
        self, store: Store, context: HudiWriteContext, writer: FileWriter, *, keeps_commit_times: bool
    ) -> None:
        self._store = store
        self._context = context
        self._writer = writer
        self._kept = [RECORD_KEY, COMMIT_TIME, SEQUENCE_NUMBER] if keeps_commit_times else [RECORD_KEY]
        self._ordering = list(context.config.ordering_fields)
        self._empty = pl.DataFrame(schema=polars_schema(writer.schema))

    def repack(
        self, slices: Sequence[FileSlice], staged_files: Sequence[NewFile], *, in_place: bool
    ) -> list[Written | None]:
        group = hudi_slice(slices[0]).group
        parts: list[tuple[FileGroup | NewFile, Sequence[NewFile]]] = (
            [(group, staged_files)] if in_place else [(staged, [staged]) for staged in staged_files]
        )
        return [
            self._writer.base_file(group.partition, home, chain(*map(self._staged_rows, part)))
            for home, part in parts
        ]

    def place(
        self, partition: str, staged_files: list[NewFile], changes: list[Change], others: list[HudiSlice]
    ) -> list[Written | None]:
        """`others` are the partition's slices that stay, and that the write did not touch."""
        if not changes and not others:
            self._writer.mark_partition(partition)
        lanes = self._store.io_concurrency // 4 or None
        list(ordered_map(self._find_killed, changes, lanes))
        size = sum(staged.size for staged in staged_files)
        if staged_files and self._context.key is not None:
            may_log = self._context.metadata.merge_on_read
            with_deletes = [each for each in others if any(log.has_deletes for log in each.group.logs)]
            changes += [Change(each, each.dead_positions(), may_log) for each in with_deletes]
            list(ordered_map(self._find_returning, changes, lanes))
        homes = pl.concat(
            [
                pl.DataFrame(schema={RECORD_KEY: pl.String, _GROUP: pl.Int32}),
                *(
                    keys.to_frame().with_columns(pl.lit(number, pl.Int32).alias(_GROUP))
                    for number, change in enumerate(changes)
                    for keys in (change.killed.get_column(RECORD_KEY, default=None), change.returning)
                    if keys is not None
                ),
            ]
        ).unique(RECORD_KEY, keep="first")

        def new_rows(staged: NewFile) -> Iterator[pl.DataFrame]:
            for frame in self._staged_rows(staged):
                if homes.is_empty():
                    yield frame
                    continue
                routed = frame.join(homes, RECORD_KEY, "left", maintain_order="left")
                for (number,), rows in routed.partition_by(_GROUP, as_dict=True, include_key=False).items():
                    if number is None:
                        yield rows
                    else:
                        changes[number].rows.append(rows)

        host = self._host(changes, others, size) if staged_files else None
        if host is None:
            written = list(
                ordered_map(
                    lambda staged: self._writer.base_file(partition, staged, new_rows(staged)), staged_files
                )
            )
        else:
            written, inserts = [], [rows for staged in staged_files for rows in new_rows(staged)]
            host.rows += inserts
            changes += [] if any(host is each for each in changes) else [host]
        return [*written, *ordered_map(self._apply, changes, lanes)]

    def _host(self, changes: Sequence[Change], others: Sequence[HudiSlice], size: int) -> Change | None:
        """The small file that takes the new rows."""
        for change in changes:
            if not change.may_log and change.killed.height and change.slice.size + size <= _PACKED_BYTES:
                return change
        plain = [
            each
            for each in others
            if not each.has_logs and each.size + size <= self._context.small_file_limit
        ]
        return Change(min(plain, key=lambda each: each.size), BitMap(), may_log=False) if plain else None

    def _apply(self, change: Change) -> Written | None:
        file_slice, rows = change.slice, pl.concat([self._empty, *change.rows], how="diagonal")
        if rows.is_empty() and change.killed.is_empty():
            return None
        killed = change.killed.get_column(RECORD_KEY, default=self._empty[RECORD_KEY])
        deleted = killed.filter(~killed.is_in(rows[RECORD_KEY].implode()))
        if change.may_log and self._can_log(change, rows):
            return self._writer.log_file(file_slice, rows, deleted, change.dead)
        survivors = rows_at(
            file_slice.blocks(self._writer.schema),
            change.dead.flip(0, file_slice.row_count()),
            file_slice.io_concurrency,
        )
        updated = min(len(killed) - len(deleted), rows.height)
        counts = {
            "numUpdateWrites": updated,
            "numDeletes": len(killed) - updated,
            "numInserts": rows.height - updated,
        }
        frames = chain(map(pl.DataFrame, survivors), [rows])
        return self._writer.base_file(file_slice.group.partition, file_slice.group, frames, **counts)

    def _can_log(self, change: Change, rows: pl.DataFrame) -> bool:
        """Whether every reader, merging by key, would end up with just the rows that the write leaves."""
        if rows[RECORD_KEY].is_duplicated().any():
            return False
        if self._ordering and rows.height:
            # A logged row loses to a stored one with a greater ordering value.
            if change.killed.is_empty():
                return False
            pairs = rows.join(change.killed, RECORD_KEY, "left", suffix="_old")
            is_later = pl.all_horizontal(pl.col(name) >= pl.col(f"{name}_old") for name in self._ordering)
            return pairs.select(is_later.fill_null(False).all()).item()
        return True

    def _find_killed(self, change: Change) -> None:
        file_slice, key = change.slice, self._context.key
        positions, base = change.dead - file_slice.dead_positions(), file_slice.group.base
        # Only for our own files do we know that the columns spell the key, and that no key repeats.
        is_known = file_slice.group.is_ours and bool(base and base.facts and base.facts.has_unique_keys)
        names = [*self._context.config.names(KEY_FIELDS), *self._ordering]
        names += [] if is_known and key is not None else [RECORD_KEY]
        rows = change.seen
        if rows is None or not set(names) <= set(rows.columns) or as_bitmap(rows[POSITION]) != positions:
            rows = self._read(file_slice, names, positions)
        if key is not None:
            spelled = rows.select(key).to_series().alias(RECORD_KEY)
            if not is_known and (odd := rows.filter(_KEY.ne_missing(spelled))).height:
                raise UnsupportedError(
                    f"it has the record key {odd[RECORD_KEY][0]!r}, which is not how Hudi's default settings "
                    "spell that row's key. Write it with the engine that made it, or copy its rows to a "
                    "new table."
                )
            rows = rows.with_columns(spelled)
        change.killed = rows.select(RECORD_KEY, *self._ordering)
        if change.may_log and not is_known:
            # Readers differ over which of a base file's rows with one key a log record replaces.
            everything = BitMap(range(file_slice.row_count()))
            stored = self._read(file_slice.without_logs(), [RECORD_KEY], everything) if base else self._empty
            change.may_log = (
                not stored.filter(_KEY.is_in(rows[RECORD_KEY].implode()))[RECORD_KEY].is_duplicated().any()
            )

    def _find_returning(self, change: Change) -> None:
        logs = [log for log in change.slice.group.logs if log.has_deletes]
        blocks = [block for block in change.slice.log_blocks(logs) if block.type == BlockType.DELETE]
        if not (keys := [key for block in blocks for key in deleted_keys(block)[0]]):
            return
        deleted = pl.Series(RECORD_KEY, keys, pl.String)
        # One that has come back since is live, and a second row with its key must not override it.
        file_slice, live = change.slice, change.slice.live_positions()
        if (base := file_slice.group.base) and base.facts and not self._ordering:
            live.remove_range(0, base.facts.rows)
        change.returning = deleted.filter(
            ~deleted.is_in(self._read(file_slice, [RECORD_KEY], live)[RECORD_KEY].implode())
        )

    def _read(self, file_slice: HudiSlice, names: Sequence[str], positions: BitMap) -> pl.DataFrame:
        schema = project(self._writer.schema, names)
        if is_sparse(file_slice, len(positions)) and (few := picked_rows(file_slice, schema, positions)):
            return pl.concat(few[0]).drop(POSITION)
        parts = rows_at(file_slice.blocks(schema), positions, file_slice.io_concurrency) if positions else ()
        return pl.concat([self._empty.select(schema.names), *map(pl.DataFrame, parts)])

    def _staged_rows(self, staged: NewFile) -> Iterator[pl.DataFrame]:
        schema = pa.schema(
            [*(each for each in META_FIELDS if each.name in self._kept), *self._context.metadata.schema]
        )
        key = self._context.key
        for block in parquet_blocks(self._store, staged.path, schema, {}, size=staged.size):
            rows = pl.DataFrame(block.read())
            yield rows if key is None else rows.with_columns(_KEY.fill_null(key))
