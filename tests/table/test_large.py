"""What only large tables and frames set off, with the thresholds lowered."""

import errno
import os
import threading
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from pyroaring import BitMap

from dagster_lake import InputError, StorageError, create_table
from dagster_lake.storage import plain_reader
from dagster_lake.storage.clients import local
from dagster_lake.table.frames import external_sort
from dagster_lake.table.scan import executor, key_index, reader
from dagster_lake.table.transaction import row_deletes
from tests.checks import assert_others_agree, data_files_read, files_of, tuples

EVENTS = {"sequence_by": "seq", "delete_when": "v = 'D'"}


def keyed(numbers, v="a", seq=0):
    """Each file's keys span the whole range, so statistics skip none."""
    ids = [f"{number * 7919 % 10_007:05}" for number in numbers]
    return pl.DataFrame({"id": ids, "v": v, "seq": seq}).cast({"seq": pl.Int64})


def segments(table):
    return [path for path in files_of(table) if path.suffix == ".keys"]


@pytest.fixture
def indexed(make_table, monkeypatch):
    monkeypatch.setattr(key_index, "FEWEST_ROWS", 1)
    table = make_table(keyed(range(200)), primary_key="id", key_index=True)
    for start in (200, 400):
        table.append(keyed(range(start, start + 200)))
    return table


def test_with_a_key_index_only_the_rows_that_may_match_are_read(indexed, monkeypatch):
    monkeypatch.setattr(key_index, "FEWEST_ROWS", 100)  # Or the merge's own file is read, to be indexed.
    state = indexed._handle.head()
    keys = keyed([5, 450, 9_000]).select("id")
    found = key_index.indexed_rows(indexed._handle.store, state.metadata, list(state.slices()), keys)
    assert sum(len(each.positions) for each in found) == 2
    if indexed.format != "hudi":  # It reads a group's keys to place new rows.
        with data_files_read() as opened:
            assert indexed.merge(keyed([5], "b")).rows_updated == 1
        assert len(opened) == 1


@pytest.mark.parametrize("mishap", ["none", "missing", "cut", "stale", "compacted", "restored"])
def test_a_key_index_is_only_a_hint(indexed, mishap, monkeypatch):
    assert segments(indexed)
    version, count = indexed.version, 600
    if mishap == "missing":
        for path in segments(indexed):
            path.unlink()
    elif mishap == "cut":
        for path in segments(indexed):
            path.write_bytes(path.read_bytes()[:-9])
    elif mishap == "stale":
        monkeypatch.setattr("dagster_lake.table.transaction.commit.update_key_index", lambda *_: None)
        indexed.merge(keyed(range(550, count := 700), "c"))
    elif mishap != "none":
        indexed.merge(keyed(range(0, 600, 2), "D"), **EVENTS)
        indexed.compact()
        indexed.restore(version) if mishap == "restored" else indexed.merge(keyed(range(600)))
    result = indexed.merge(keyed(range(0, 800, 10), "b"))
    assert (result.rows_updated, result.rows_inserted) == (count // 10, 80 - count // 10)
    stored = indexed.scan().collect()
    assert stored["id"].n_unique() == stored.height == count + result.rows_inserted


def test_a_source_larger_than_memory_is_merged_as_a_small_one_is(make_table, row_updates, monkeypatch):
    random = np.random.default_rng(0)
    small, large = (
        make_table(keyed(range(500), seq=5), primary_key="id", row_updates=row_updates) for _ in range(2)
    )
    source = keyed(
        random.integers(0, 900, 2000), random.choice(list("bcD"), 2000), random.integers(0, 9, 2000)
    )
    expected = small.merge(source, **EVENTS)
    monkeypatch.setattr(external_sort, "MEMORY_BYTES", 4_000)
    with pytest.raises(InputError, match="key"):
        large.merge(source.to_arrow().to_reader(100))
    result = large.merge(source.to_arrow().to_reader(100), **EVENTS)
    assert (result.rows_updated, result.rows_deleted) == (expected.rows_updated, expected.rows_deleted)
    for table in (small, large):
        table.merge(keyed(range(900), "late", 4), **EVENTS)
    assert tuples(large.scan()) == tuples(small.scan())
    assert_others_agree(large)


def test_a_sync_that_fails_while_a_file_is_written_fails_the_write(format, tmp_path, monkeypatch):
    table = create_table(tmp_path / "table", keyed([1]).schema, format)
    monkeypatch.setattr(local, "_SYNC_BYTES", 2_000)

    def sync(file, real=os.fsync):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, "the disk failed")
        real(file)

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(StorageError, match="the disk failed"):
        table.append(keyed(range(5_000)))
    assert table.scan().collect().is_empty()


def test_a_large_frame_is_written_in_parts(make_table, monkeypatch):
    monkeypatch.setattr("dagster_lake.table.frames.source._PART_BYTES", 2_000)
    table = make_table(keyed(range(1000)))
    assert tuples(table.scan()) == tuples(keyed(range(1000)).lazy())
    assert table.history()[0].rows_inserted == 1000


@pytest.mark.parametrize(
    "where", [pl.lit(True), pl.col("id") >= 250, pl.col("part") == 1, pl.col("new").is_null()], ids=str
)
def test_both_readers_give_the_same_rows(make_table, monkeypatch, where):
    monkeypatch.setattr(row_deletes, "SMALL_FILE_ROWS", 0)
    frame = pl.DataFrame({"id": range(600)}).with_columns(
        part=pl.col("id") % 3, v=pl.col("id").cast(pl.Int32)
    )
    table = make_table(frame, primary_key="id", partition_by="part")
    table.delete("id % 7 = 0")
    table.merge(frame.slice(550).with_columns(new=pl.lit("x")), schema_mode="merge")
    expected = tuples(table.scan().collect().lazy().filter(where))
    monkeypatch.setattr(plain_reader, "FEWEST_ROWS", 0)
    assert tuples(table.scan().filter(where)) == expected != []


@pytest.fixture
def uneven(make_table, monkeypatch):
    """A large file between small ones, so that both readers take part."""
    monkeypatch.setattr(key_index, "FEWEST_ROWS", 1)
    monkeypatch.setattr(row_deletes, "SMALL_FILE_ROWS", 0)
    monkeypatch.setattr(plain_reader, "FEWEST_ROWS", 500)
    table = make_table(keyed(range(10)), primary_key="id", key_index=True)
    table.append(keyed(range(10, 1010)))
    table.append(keyed(range(1010, 1020)))
    return table


def test_a_key_index_finds_keys_in_large_and_small_files_at_once(uneven):
    for value in "bc":
        assert uneven.merge(keyed([1, 500, 1015], value)).rows_updated == 3
    expected = pl.concat([keyed(set(range(1020)) - {1, 500, 1015}), keyed([1, 500, 1015], "c")])
    assert tuples(uneven.scan()) == tuples(expected.lazy())


def test_both_readers_give_places_in_the_same_columns(uneven):
    state = uneven._handle.head()
    slices, schema = list(state.slices()), state.metadata.schema
    label = {executor.SLICE: pl.lit(0, pl.UInt32)}
    firsts = [reader.Selection(each, BitMap([0]), label) for each in slices]
    frames = [
        *executor.live_rows_among(list(map(reader.Selection, slices)), schema, None, with_positions=True),
        *executor.selected_rows(firsts, schema, with_positions=True),
    ]
    assert pl.concat(frames).height == 1020 + len(slices)


def test_small_files_of_wide_rows_are_not_all_read_at_once(make_table, monkeypatch):
    monkeypatch.setattr(reader, "_READ_TASK_BYTES", 50_000)
    frame = pl.DataFrame({"id": range(40)}).with_columns(part="id", text=pl.lit("x" * 10_000))
    state = make_table(frame, partition_by="part")._handle.head()
    read = reader.read_selections(map(reader.Selection, state.slices()), state.metadata.schema)
    heights = [frame.height for frame in read]
    assert sum(heights) == 40
    assert max(heights) <= 5


def test_a_few_rows_are_fetched_from_distant_parts_of_a_file(make_table, monkeypatch):
    monkeypatch.setattr(row_deletes, "SMALL_FILE_ROWS", 0)
    monkeypatch.setattr(plain_reader, "FEWEST_ROWS", 0)
    monkeypatch.setattr(plain_reader, "_GAP_ROWS", 50)
    frame = pl.DataFrame({"id": range(1000)}).with_columns(v=pl.col("id").cast(pl.String))
    table = make_table(frame, primary_key="id")
    version, gone = table.version, [0, 3, 50, 400, 401, 999]
    table.delete(pl.col("id").is_in(gone))
    assert sorted(table.changes(version).deletes.collect().rows()) == [(key, str(key)) for key in gone]


@pytest.mark.parametrize("change", ["erased", "switched off"])
def test_expiry_drops_a_key_index_that_is_outdated(indexed, change):
    before = segments(indexed)
    if change == "erased":
        indexed.delete("id = '00000'")
        indexed.compact(purge=True, target_size=100)
    else:
        indexed.set_layout(key_index=False)
    indexed.expire(timedelta(0), force=True)
    assert not set(before) <= set(segments(indexed))
    assert change == "erased" or not segments(indexed)
    with pytest.raises(InputError, match="True or False"):
        indexed.set_layout(key_index="id")
