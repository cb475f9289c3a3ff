"""Read checkpoints of every kind, and write classic ones."""

import io
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dagster_lake.formats.delta.metadata.actions import (
    ACTION_TYPES,
    Action,
    Actions,
    damaged_log,
    file_frame,
    parse_actions,
)
from dagster_lake.formats.delta.metadata.listing import LOG
from dagster_lake.formats.delta.metadata.partitions import parse_partitions
from dagster_lake.formats.delta.metadata.protocol import Protocol
from dagster_lake.formats.delta.metadata.statistics_reader import parse_statistics
from dagster_lake.formats.delta.metadata.statistics_writer import spell_parsed_statistics
from dagster_lake.formats.delta.metadata.table import FILE_RETENTION, DeltaMetadata
from dagster_lake.formats.delta.snapshot.replay import Replay
from dagster_lake.formats.delta.snapshot.state import DeltaState
from dagster_lake.model.errors import SchemaError
from dagster_lake.model.reshape import by_name, reshape_column
from dagster_lake.model.schema import stored_name
from dagster_lake.model.types import storable
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_reader import open_parquet
from dagster_lake.storage.store import Entry, Store

SIDECARS = f"{LOG}/_sidecars"

_FILE_KINDS = ("add", "remove")
_BATCH_ROWS = 4096


def read_checkpoint(store: Store, entries: Sequence[Entry]) -> Replay:
    names, lanes = [each.name for each in entries], store.io_concurrency // 4 or None
    parts = list(ordered_map(lambda name: _Part(store, f"{LOG}/{name}"), names, lanes))
    sidecars = [name for part in parts for name in part.sidecars]
    parts += ordered_map(lambda name: _Part(store, f"{SIDECARS}/{name}"), sidecars, lanes)
    replay = Replay().after(part.actions for part in parts)
    if replay.metadata is None or replay.protocol is None:
        raise damaged_log(f"{LOG}/{names[0]}", "it has no metadata or protocol")
    metadata = DeltaMetadata(replay.metadata, Protocol(replay.protocol))
    return replace(
        replay,
        adds=pl.concat([replay.adds, *(part.adds(metadata) for part in parts)]),
        earlier_removes=partial(_read_together, [replay.removes.clone, *(part.removes() for part in parts)]),
        waiting=(),
    )


def _read_together(readers: Sequence[Callable[[], pl.DataFrame]]) -> pl.DataFrame:
    return pl.concat(read() for read in readers)


def sidecars_of(store: Store, name: str) -> list[str]:
    return _Part(store, f"{LOG}/{name}").sidecars


def write_checkpoint(state: DeltaState, *, is_newest: bool) -> tuple[str, int] | None:
    """One file under the classic name, which tables with and without `v2Checkpoint` allow.

    Gives its path and size, unless another writer was first.
    """
    replay, metadata = state.replay, state.native
    kept_for = metadata.duration(FILE_RETENTION)
    oldest = (time.time() - (timedelta(days=7) if kept_for is None else kept_for).total_seconds()) * 1000
    small = {
        "protocol": [replay.protocol],
        "metaData": [replay.metadata],
        "txn": list(replay.transactions.values()),
        "domainMetadata": list(replay.domains.values()),
    }
    if "v2Checkpoint" in metadata.protocol.features:
        small |= {"checkpointMetadata": [{"version": state.version}], "sidecar": []}
    tombstones = replay.removes.filter(pl.col("deletionTimestamp") >= oldest)
    tables = [
        pa.table({action_type: pa.array(actions, ACTION_TYPES[action_type])})
        for action_type, actions in small.items()
    ]
    tables += [_column("add", _checkpoint_adds(state)), _column("remove", tombstones)]
    table = pa.concat_tables(tables, promote_options="default")

    content = io.BytesIO()
    pq.write_table(table, content, compression="snappy", data_page_version="1.0", store_schema=False)
    path = f"{LOG}/{state.version:020}.checkpoint.parquet"
    is_ours = state.store.put_if_absent(path, content.getvalue())
    if is_newest:
        pointer = {"version": state.version, "size": table.num_rows, "numOfAddFiles": replay.adds.height}
        state.store.put(f"{LOG}/_last_checkpoint", json.dumps(pointer).encode())
    return (path, content.tell()) if is_ours else None


def _checkpoint_adds(state: DeltaState) -> pl.DataFrame:
    adds, table = state.files, state.metadata
    as_json = state.native.flag("delta.checkpoint.writeStatsAsJson", True)
    # One form or the other is needed: a file with a deletion vector must have its row count.
    if state.native.flag("delta.checkpoint.writeStatsAsStruct", not as_json):
        measured = pa.schema([f for f in table.schema if f.name not in table.partition_by])
        adds = adds.with_columns(stats_parsed=parse_statistics(adds["stats"], measured))
        if table.partition_by:
            stored = {name: stored_name(table.schema.field(name)) for name in table.partition_by}
            values = parse_partitions(adds, table).rename(stored)
            adds = adds.with_columns(partitionValues_parsed=values.to_struct())
        # The log that the checkpoint replaces may hold the only copy of statistics that we cannot parse.
        count = pl.col("stats_parsed").struct["numRecords"]
        as_json |= adds.select((pl.col("stats").is_not_null() & count.is_null()).any()).item()
    return adds if as_json else adds.drop("stats")


def _column(action_type: str, files: pl.DataFrame) -> pa.Table:
    rows = files.drop("file", "mask_id").with_columns(dataChange=False).to_arrow()
    return pa.table({action_type: rows.to_struct_array().cast(storable(pa.struct(rows.schema)))})


class _Part:
    """One file of a checkpoint."""

    def __init__(self, store: Store, path: str) -> None:
        self._path = path
        self._columns: dict[str, pa.ChunkedArray] = {}
        self.actions: Actions
        if path.endswith(".json"):
            self.actions = parse_actions(store.read_immutable(path), path)
        else:
            with open_parquet(store, path, None if store.is_local else store.read_immutable(path)) as file:
                self._columns = _without_nulls(file)
            self.actions = {
                action_type: actions
                for action_type in ACTION_TYPES
                if action_type not in _FILE_KINDS and (actions := self._few(action_type))
            }
        self.sidecars = [unquote(each["path"]).rpartition("/")[2] for each in self.actions.get("sidecar", ())]

    def removes(self) -> Callable[[], pl.DataFrame]:
        """For later, without keeping the rest of the file in memory."""
        return partial(_files, self._path, "remove", self._present("remove"))

    def adds(self, metadata: DeltaMetadata) -> pl.DataFrame:
        adds = _files(self._path, "add", held := self._present("add"))
        if adds["stats"].has_nulls() and "stats_parsed" in held.type.names:
            parsed = pl.Series(pc.struct_field(held, "stats_parsed"))
            spelled = spell_parsed_statistics(parsed, metadata.table_metadata.schema)
            return adds.with_columns(pl.col("stats").fill_null(spelled))
        return adds

    def _few(self, action_type: str) -> list[Action]:
        try:
            actions = pa.array(self._present(action_type).to_pylist(), ACTION_TYPES[action_type])
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise damaged_log(self._path, error) from error
        return actions.to_pylist(maps_as_pydicts="lossy")

    def _present(self, action_type: str) -> pa.ChunkedArray:
        return self._columns.get(action_type, pa.chunked_array([], pa.null()))


def _without_nulls(file: pq.ParquetFile) -> dict[str, pa.ChunkedArray]:
    """A batch at a time, since each row takes room in the columns of every other action too."""
    parts: dict[str, list[pa.Array]] = {name: [] for name in file.schema_arrow.names if name in ACTION_TYPES}
    for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
        for name, own in parts.items():
            if batch[name].null_count < batch.num_rows:
                own.append(batch[name].drop_null())
    return {name: pa.chunked_array(own) for name, own in parts.items() if own}


def _files(path: str, action_type: str, present: pa.ChunkedArray) -> pl.DataFrame:
    if not len(present):
        return file_frame(action_type, [])
    try:
        return file_frame(
            action_type, reshape_column(present, pa.field(action_type, ACTION_TYPES[action_type]), by_name)
        )
    except SchemaError as error:
        raise damaged_log(path, error.message) from error
