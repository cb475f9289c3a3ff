from datetime import timedelta

import polars as pl
import pytest

from dagster_lake import Changes, GapError
from tests.checks import data_files_read, path_in, tuples

ROWS = pl.DataFrame({"id": [1, 2, 3, 4, 5, 6], "v": list("abcdef"), "n": 0})


def row(id, v, n=0):
    return pl.DataFrame([(id, v, n)], schema=ROWS.schema, orient="row")


@pytest.fixture
def table(make_table, row_updates):
    return make_table(ROWS, primary_key="id", row_updates=row_updates)


def test_net_changes_pair_updates_and_carry_the_last_commit(table):
    since = table.version
    table.merge(pl.concat([row(1, "x"), row(2, "x")]))
    updated = table.merge(row(1, "y")).version
    deleted = table.delete("id = 2").version
    inserted = table.append(row(7, "g")).version
    changes = table.changes(since)
    told = {
        entry[:3]: entry[3] for entry in tuples(changes.frame, "_change_type", "id", "v", "_commit_version")
    }
    assert list(told) == [
        ("delete", 2, "b"),
        ("insert", 7, "g"),
        ("update_postimage", 1, "y"),
        ("update_preimage", 1, "a"),
    ]
    assert (told["delete", 2, "b"], told["insert", 7, "g"]) == (deleted, inserted)
    assert told["update_postimage", 1, "y"] == told["update_preimage", 1, "a"] == updated
    assert tuples(changes.deletes) == [(2, "b", 0)]
    assert {(1, "y", 0), (7, "g", 0)} <= set(tuples(changes.upserts)) <= set(tuples(table.scan()))
    assert not changes.is_full
    assert not changes.is_empty
    stamps = {entry.version: entry.timestamp for entry in table.history()}
    assert set(tuples(changes.frame, "_commit_version", "_commit_timestamp")) <= set(stamps.items())


def test_a_row_that_a_later_commit_only_copied_keeps_its_own_commit(make_table):
    table = make_table(ROWS, row_updates="copy_on_write")
    since = table.version
    appended = table.append(pl.concat([row(7, "g"), row(8, "h")])).version
    first, second = table.delete("id IN (1, 8)").version, table.delete("id = 2").version
    told = tuples(table.changes(since).frame, "id", "_commit_version")
    assert told == [(1, first), (2, second), (7, appended)]


def test_each_commit_can_be_had_apart(table):
    since = table.version
    first, second = table.merge(row(1, "x")).version, table.delete("id = 1").version
    frame = table.changes(since, net=False).frame.select("_commit_version", "_change_type", "v").collect()
    assert frame.rows() == [
        (first, "update_preimage", "a"),
        (first, "update_postimage", "x"),
        (second, "delete", "x"),
    ]


def test_from_the_beginning_all_rows_are_inserts(table):
    table.delete("id > 1")
    changes = table.changes()
    assert changes.is_full
    assert tuples(changes.frame, "_change_type", "id") == [("insert", 1)]
    assert tuples(changes.deletes) == []


@pytest.mark.parametrize("compacts", [False, True])
def test_a_row_that_came_and_went_is_no_change(table, compacts):
    since = table.version
    table.append(row(7, "g"))
    if compacts:
        assert table.compact().committed
    table.delete("id = 7")
    changes = table.changes(since)
    assert changes.is_empty
    assert tuples(changes.frame) == tuples(changes.deletes) == tuples(changes.upserts) == []


def test_compaction_is_no_change_and_costs_no_read(table):
    since = table.append(row(7, "g")).version
    assert table.compact().committed
    with data_files_read() as read:
        changes = table.changes(since)
        assert changes.is_empty
        assert tuples(changes.frame) == tuples(table.changes(since, net=False).frame) == []
    assert not read


def test_upserts_read_only_added_files(table):
    since, old = table.version, set(table.snapshot().files()["path"])
    table.merge(row(1, "x"))
    with data_files_read() as read:
        assert (1, "x", 0) in tuples(table.changes(since).upserts)
    assert not read & old


def test_changes_to_other_columns_cancel(table):
    since = table.version
    table.update({"n": 1}, "id < 3")
    assert table.changes(since, columns=["id", "v"]).is_empty
    assert (
        tuples(table.changes(since, columns=["n"]).frame, "_change_type", "n")
        == [("delete", 0)] * 2 + [("insert", 1)] * 2
    )


def test_equal_rows_count_one_by_one(make_table):
    table = make_table(pl.concat([row(1, "a")] * 3))
    since = table.version
    table.overwrite(row(1, "a"))
    assert tuples(table.changes(since).frame, "_change_type") == [("delete",)] * 2


def test_expired_or_vacuumed_history_is_a_gap(table):
    since, [old] = table.version, table.snapshot().files()["path"]
    table.overwrite(row(7, "g"))
    path_in(table, old).unlink()
    with pytest.raises(GapError, match=old):
        table.changes(since)
    table.expire(timedelta(0), force=True)
    with pytest.raises(GapError, match=f"Versions {table.version} to {table.version} are available"):
        table.changes(since)


def test_changes_for_a_unit_test():
    changes = Changes.of(inserts=row(1, "a"), deletes=row(2, "b").to_arrow())
    assert (tuples(changes.upserts), tuples(changes.deletes)) == ([(1, "a", 0)], [(2, "b", 0)])
    assert changes.frame.collect().columns == [
        "id",
        "v",
        "n",
        "_change_type",
        "_commit_version",
        "_commit_timestamp",
    ]
    assert not changes.is_empty
    assert Changes.of(inserts=ROWS.clear()).is_empty
