from datetime import timedelta
from itertools import count, takewhile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

from dagster_lake import InputError, StorageError, VersionNotFoundError, create_table, open_table
from dagster_lake.formats.hudi.snapshot.checkpoints import _NEWEST
from dagster_lake.formats.registry import METADATA_FOLDERS
from dagster_lake.storage.store import Store
from dagster_lake.table.maintenance import expire
from dagster_lake.table.metadata.holds import place_hold
from tests.checks import (
    assert_others_agree,
    assert_rows,
    before_publish,
    data_files,
    files_of,
    path_in,
    tuples,
    untouched,
)

NOW = {"older_than": timedelta(0), "force": True}


def numbered(number):
    return pl.DataFrame({"id": [number], "part": [number % 2]})


def overwritten(make_table, times):
    table = make_table(numbered(0))
    return table, [table.version, *(table.overwrite(numbered(n)).version for n in range(1, times))]


def hold(table, version, max_age=None):
    place_hold(table._handle, "consumer", table._handle.format.state(version), max_age)


def test_compaction_packs_each_partition_once(make_table):
    table = make_table(numbered(0), partition_by="part")
    for number in range(1, 6):
        table.append(numbered(number))
    before = table.scan().collect()
    assert table.compact(where="part = 0").files_removed == 3
    result = table.compact()
    assert (result.files_removed, result.files_added) == (3, 1)
    assert not table.compact().committed
    assert not table.history()[0].changes_rows
    assert_rows(table.scan(), before)
    assert_others_agree(table)


def test_compaction_aims_at_the_target_size(make_table):
    rows = pl.DataFrame({"x": np.random.default_rng(0).random(100_000)})
    table = make_table(rows.clear())
    for part in rows.iter_slices(5_000):
        table.append(part)
    table.compact(target_size=200_000)
    sizes = table.snapshot().files()["size"].sort(descending=True)
    assert len(sizes) >= 4
    assert sizes.head(-1).is_between(200_000, 230_000).all()
    assert not table.compact(target_size=200_000).committed
    assert table.scan().collect().equals(rows)


def test_compaction_drops_dead_rows_when_they_are_many_or_on_request(make_table):
    table = make_table(pl.DataFrame({"id": range(1000)}), primary_key="id")
    table.delete("id = 1")
    # Hudi's log files are always folded, since readers of the base files alone lag until then.
    assert table.compact().committed == (table.format == "hudi")
    table.delete("id = 2")
    assert table.compact(purge=True).committed
    table.delete("id < 200")
    table.compact()
    assert table.snapshot().files().select("rows", "dead_rows").rows() == [(800, 0)]


def test_compaction_drops_the_groups_that_a_writer_touched(make_table):
    table = make_table(numbered(0), partition_by="part")
    for number in range(1, 4):
        table.append(numbered(number))
    with before_publish(table, lambda: open_table(table.uri).delete("id = 0")):
        assert table.compact().files_removed == 2
    assert tuples(table.scan(), "id") == [(1,), (2,), (3,)]
    table.expire(**NOW)
    assert len(data_files(table)) == 2


def test_expiry_keeps_every_version_it_says_it_keeps(make_table):
    table, versions = overwritten(make_table, 12)
    with untouched(table):
        planned = table.expire(keep_last=7, dry_run=True, **NOW)
    assert table.expire(keep_last=7, **NOW) == planned
    assert len(planned.files_deleted) == 5
    assert not any(path_in(table, path).exists() for path in planned.files_deleted)
    fresh = open_table(table.uri)
    assert [entry.version for entry in fresh.history()] == versions[:4:-1]
    for number in range(5, 12):
        assert_rows(fresh.scan(version=versions[number]), numbered(number))
    with pytest.raises(VersionNotFoundError, match=f"{versions[5]} to {versions[-1]} are available"):
        fresh.scan(version=versions[4])
    assert_others_agree(table)


def test_young_versions_stay_and_a_short_age_needs_force(make_table):
    table, _ = overwritten(make_table, 3)
    with untouched(table):
        assert table.expire().versions_expired == 0
        with pytest.raises(InputError, match="force=True"):
            table.expire(timedelta(minutes=1))


def test_expiry_through_a_stale_handle_deletes_nothing_live(make_table):
    table = make_table(numbered(0))
    open_table(table.uri).append(numbered(1))
    assert table.expire(**NOW).files_deleted == []
    assert tuples(table.scan(), "id") == [(0,), (1,)]


def test_expiry_keeps_files_that_a_restore_brought_back(make_table):
    table, versions = overwritten(make_table, 3)
    table.restore(versions[0])
    table.expire(keep_last=2, **NOW)
    assert len(data_files(table)) == 2
    assert_rows(table.scan(version=versions[2]), numbered(2))
    assert_rows(table.scan(), numbered(0))


def test_a_hold_beats_force_until_it_is_released(make_table):
    table, versions = overwritten(make_table, 4)
    hold(table, versions[1])
    result = table.expire(**NOW)
    assert (result.oldest_version, result.held_by) == (versions[1], ["consumer"])
    assert tuples(table.changes(versions[1]).frame, "_change_type", "id") == [("delete", 1), ("insert", 3)]
    table.release_hold(table.holds()[0].holder)
    assert table.expire(**NOW).oldest_version == versions[3]


def test_a_lapsed_hold_holds_nothing(make_table):
    table, versions = overwritten(make_table, 2)
    hold(table, versions[0], timedelta(0))
    assert table.expire(**NOW).oldest_version == versions[1]


def test_a_hold_placed_just_before_the_floor_is_honoured(make_table):
    table, versions = overwritten(make_table, 4)
    real, racers = expire.publish_min_retained, [lambda: hold(table, versions[1])]

    def publish_min_retained(*arguments):
        while racers:
            racers.pop()()
        real(*arguments)

    with patch.object(expire, "publish_min_retained", publish_min_retained):
        assert table.expire(**NOW).oldest_version == versions[1]
    assert_rows(table.scan(version=versions[1]), numbered(1))


def test_a_hold_placed_just_after_the_floor_is_refused(make_table):
    table, versions = overwritten(make_table, 4)
    real = expire.publish_min_retained

    def publish_min_retained(*arguments):
        real(*arguments)
        with pytest.raises(VersionNotFoundError, match="expired"):
            hold(table, versions[1])

    with patch.object(expire, "publish_min_retained", publish_min_retained):
        assert table.expire(**NOW).oldest_version == versions[3]


def test_expiry_deletes_superseded_state_and_keeps_the_current(make_table):
    table = make_table(numbered(0).clear(), primary_key="id")
    for number in range(3):
        table.merge(numbered(number).with_columns(part=5), sequence_by="part", delete_when="part = 5")
    table.append(numbered(9))
    table.expire(**NOW)
    assert sum("state" in path.parts for path in files_of(table)) == 1
    assert not table.merge(numbered(0), sequence_by="part").committed


def test_a_slow_holder_does_not_undo_its_own_newer_hold(make_table):
    table, versions = overwritten(make_table, 4)
    slow = table._handle.format.state(versions[0])
    hold(table, versions[2])
    table.expire(**NOW)
    with pytest.raises(VersionNotFoundError):
        place_hold(table._handle, "consumer", slow, None)
    assert [each.version for each in table.holds()] == [versions[2]]


@pytest.mark.on_disk
def test_orphans_go_and_all_else_stays(make_table, format, tmp_path):
    table, versions = overwritten(make_table, 2)
    with (
        patch.object(Store, "put_if_absent", side_effect=KeyboardInterrupt),
        patch.object(Store, "delete"),
        pytest.raises(KeyboardInterrupt),
    ):
        table.append(numbered(9))
    nested = create_table(Path(table.uri, "data", "nested"), numbered(0).schema, format)
    nested.append(numbered(5))
    Path(table.uri, "notes.txt").touch()
    outside = make_table(numbered(6))
    Path(table.uri, "data", "link").symlink_to(Path(outside.uri, data_files(outside)[0]).parent)
    with untouched(table):
        assert table.remove_orphans() == []
        planned = table.remove_orphans(dry_run=True, **NOW)
        with pytest.raises(InputError, match="force=True"):
            table.remove_orphans(timedelta(0))
    before = files_of(table)
    assert table.remove_orphans(**NOW) == planned
    assert before.keys() - files_of(table).keys() == {Path(table.uri, path) for path in planned} != set()
    assert len(data_files(table)) == 3
    for each, version, number in (
        (table, versions[0], 0),
        (table, None, 1),
        (nested, None, 5),
        (outside, None, 6),
    ):
        assert_rows(each.scan(version), numbered(number))


def test_any_request_that_fails_stops_the_removal_of_orphans(make_table):
    table, _ = overwritten(make_table, 2)
    real = Store.attempt
    own = table._handle.format

    def is_spare(path):
        """In a bucket the other formats are looked for at once, and their answers may never be needed."""
        is_for_hudi = path == _NEWEST and own.name != "hudi"
        return not own.store.is_local and (
            is_for_hudi or path.split("/")[0] in METADATA_FOLDERS.keys() - {own.folder}
        )

    def is_stopped_by(failing):
        """False if it made fewer requests. Their number varies, since a server may drop empty folders."""
        numbers = count(1)

        def attempt(store, action, path):
            if not is_spare(path) and next(numbers) == failing:
                raise StorageError("down")
            return real(store, action, path)

        with patch.object(Store, "attempt", attempt):
            try:
                open_table(table.uri).remove_orphans(**NOW)
            except StorageError as error:
                if "down" not in str(error):
                    raise
                return True
        assert next(numbers) <= failing, "The failure was swallowed."
        return False

    with untouched(table):
        assert len(list(takewhile(is_stopped_by, count(1)))) > 5


def test_a_state_file_under_its_former_name_is_read_and_kept(make_table):
    table = make_table(numbered(0).clear(), primary_key="id")
    table.merge(numbered(1), sequence_by="part", delete_when="part = 1")
    [state] = path_in(table, "_lake/state").iterdir()
    state.with_suffix(".parquet").write_bytes(state.read_bytes())
    state.unlink()
    table.append(numbered(2))
    table.expire(**NOW)
    assert not table.merge(numbered(1).with_columns(part=0), sequence_by="part").committed


def test_records_outlast_an_expiry_that_is_repeated(make_table, format):
    few = {"hoodie.keep.min.commits": "2", "hoodie.keep.max.commits": "3"} if format == "hudi" else {"a": "b"}
    rows = pl.DataFrame({"id": [0], "at": 1})
    table = make_table(rows, primary_key="id", table_properties=few)
    table.merge(rows.with_columns(at=5), sequence_by="at", delete_when="id = 0")
    for number in range(1, 21):
        table.append(rows.with_columns(id=number))
        if number % 4 == 0:
            table.expire(timedelta(0), keep_last=2, force=True)
    open_table(table.uri).expire(timedelta(0), keep_last=2, force=True)
    assert open_table(table.uri).properties == few
    assert not open_table(table.uri).merge(rows, sequence_by="at").committed


def test_a_compaction_that_many_appends_overtake_doubles_no_row(make_table):
    table = make_table(pl.DataFrame({"id": [0]}))
    table.append(pl.DataFrame({"id": [1]}))

    def append_many():  # Enough for Iceberg to merge the manifests that the compaction read.
        for id in range(2, 10):
            open_table(table.uri).append(pl.DataFrame({"id": [id]}))

    with before_publish(table, append_many):
        assert table.compact().files_removed == 2
    assert table.scan().collect()["id"].sort().to_list() == list(range(10))
