"""Damage gives an error that names the file, never wrong rows."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

from dagster_lake import DamagedTableError, UnsupportedError, VersionNotFoundError, open_table
from tests.checks import assert_rows, tuples
from tests.formats.delta.logs import actions, commit_file, forge

ROWS = pl.DataFrame({"id": range(200)})


@pytest.fixture
def table(make_table):
    table = make_table(ROWS, primary_key="id")
    table.merge(ROWS.head(3))
    return table


def read(table):
    return open_table(table.uri).scan().collect()


def test_a_commit_file_cut_anywhere(table):
    path = commit_file(table)
    whole = path.read_bytes()
    line_ends = [index + 1 for index, byte in enumerate(whole[:-1]) if byte == ord("\n")]
    for size in [*range(0, len(whole) - 1, 97), *line_ends]:
        path.write_bytes(whole[:size])
        with pytest.raises(DamagedTableError, match=f"{table.uri}.*{path.name}"):
            read(table)


def test_another_engines_commit_that_disagrees_with_its_checksum(table):
    forge(table, {"commitInfo": {}})
    commit_file(table).with_suffix(".crc").write_text(json.dumps({"numFiles": 3}))
    with pytest.raises(DamagedTableError, match=r"0003\.json"):
        read(table)


def test_a_missing_commit_file(table):
    commit_file(table, 1).unlink()
    with pytest.raises(DamagedTableError, match=r"0001\.json is missing"):
        read(table)


@pytest.mark.parametrize("pattern", ["part-*.parquet", "deletion_vector_*.bin"])
@pytest.mark.parametrize("damage", ["delete", "truncate", "flip"])
def test_a_missing_or_damaged_file(table, pattern, damage):
    path = max(Path(table.uri).glob(pattern), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    last_value = (
        -5
        if path.suffix == ".bin"
        else 3 + pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    )
    content[last_value] ^= 1
    path.unlink()
    if damage != "delete":
        path.write_bytes(content[:-9] if damage == "truncate" else content)
    with pytest.raises(DamagedTableError, match=f"{table.uri}.*{path.name}"):
        read(table)


def test_a_damaged_checkpoint_and_a_partial_one(table):
    table.set_properties({"delta.checkpointInterval": "1"})
    [checkpoint] = Path(table.uri).glob("_delta_log/*.checkpoint.parquet")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-20])
    with pytest.raises(DamagedTableError, match=checkpoint.name):
        read(table)
    checkpoint.rename(checkpoint.with_suffix(".0000000001.0000000002.parquet"))
    assert_rows(read(table), ROWS)


def test_a_version_that_another_engine_cleaned_up(table):
    table.set_properties({"delta.checkpointInterval": "1"})
    table.append(ROWS)
    for version in (0, 1):
        commit_file(table, version).unlink()
    with pytest.raises(VersionNotFoundError, match="Versions 3 to 4 are available"):
        table.scan(version=2)


def test_a_file_outside_the_table_is_read_and_never_deleted(table, tmp_path):
    [add] = [action for action in actions(table, "add") if "deletionVector" not in action]
    outside = Path(shutil.copy(Path(table.uri, add["path"]), tmp_path / "out side.parquet"))
    forge(table, {"add": add | {"path": outside.as_uri()}}, {"add": add | {"path": "../out%20side.parquet"}})
    assert read(table).height == 206
    table.overwrite(ROWS)
    table.expire(timedelta(0), force=True)
    assert outside.exists()


def test_a_file_that_is_added_again_is_no_change(table):
    since, [add] = (
        table.version,
        [action for action in actions(table, "add") if "deletionVector" not in action],
    )
    forge(table, {"add": add | {"stats": None}})
    assert tuples(table.changes(since).frame) == []
    assert_rows(read(table), ROWS)


def test_records_of_a_later_release_are_not_guessed_at(table):
    forge(table, {"txn": {"appId": "dagster-lake/2/cursor/x", "version": 1}})
    with pytest.raises(UnsupportedError, match="Upgrade dagster-lake"):
        read(table)


def test_a_file_that_the_log_spells_in_two_ways_is_not_expired(table, tmp_path):
    [add] = [action for action in actions(table, "add") if "deletionVector" not in action]
    (tmp_path / "link").symlink_to(table.uri)
    forge(table, {"remove": {"path": add["path"]}}, {"add": add | {"path": f"{tmp_path}/link/{add['path']}"}})
    table.expire(timedelta(0), force=True)
    assert_rows(read(table), ROWS)
