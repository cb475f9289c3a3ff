from datetime import date, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

from dagster_lake import ConstraintError, InputError
from dagster_lake.table.frames.stable_hash import key_hashes
from tests.checks import assert_others_agree, data_files_read, tuples, untouched

EVENT = {"id": pl.Int64, "v": pl.String, "seq": pl.Int64}


def events(*rows):
    return pl.DataFrame(rows, schema=EVENT, orient="row")


def apply(table, *rows, **options):
    return table.merge(events(*rows), sequence_by="seq", delete_when="v = 'D'", **options)


@pytest.fixture
def table(make_table, row_updates):
    return make_table(
        events((1, "a", 5), (2, "b", 5), (3, "c", 5)), primary_key="id", row_updates=row_updates
    )


def test_rows_are_inserted_updated_and_deleted(table):
    result = apply(table, (1, "A", 6), (2, "D", 6), (4, "d", 1), (9, "D", 1))
    assert (result.rows_inserted, result.rows_updated, result.rows_deleted) == (1, 1, 1)
    assert tuples(table.scan()) == [(1, "A", 6), (3, "c", 5), (4, "d", 1)]
    assert_others_agree(table)


def test_older_events_are_ignored_and_ties_go_to_the_later(table):
    apply(table, (1, "old", 4), (2, "D", 4), (3, "first", 5), (3, "second", 5), (3, "older", 4))
    assert tuples(table.scan()) == [(1, "a", 5), (2, "b", 5), (3, "second", 5)]


def test_a_late_update_does_not_bring_a_deleted_key_back(table):
    apply(table, (1, "D", 9), (7, "D", 9))
    assert not apply(table, (1, "late", 8), (7, "late", 8), (7, "D", 9)).committed
    apply(table, (1, "new", 10))
    assert tuples(table.scan(), "id", "v") == [(1, "new"), (2, "b"), (3, "c")]


def test_deletes_are_forgotten_after_their_retention_or_an_overwrite(table):
    apply(table, (1, "D", 9), (2, "D", 9))
    assert apply(table, (1, "late", 8), tombstone_retention=timedelta(0)).rows_inserted == 1
    table.overwrite(events())
    assert apply(table, (2, "late", 8)).rows_inserted == 1


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (events((8, "x", 1), (8, "y", 2)), {}, "several rows for the keys 8 .*sequence_by"),
        (events((8, "x", None)), {"sequence_by": "seq"}, "'seq' is null or NaN for the keys 8"),
        (events((8, "x", 1)), {"on": "nope"}, "no column 'nope'"),
        (events((8, "x", 1)), {"on": []}, "needs a key"),
        (events((8, "x", 1)).with_columns(_change_type=pl.lit("upsert")), {}, "'upsert'"),
    ],
)
def test_a_source_that_cannot_be_merged_is_refused(table, rows, options, message):
    with untouched(table), pytest.raises(InputError, match=message):
        table.merge(rows, **options)


def test_null_keys_match_each_other_or_are_refused(table):
    if table.format == "hudi":
        with untouched(table), pytest.raises(ConstraintError, match="key 'id' is never null"):
            table.merge(events((None, "x", 1)))
        return
    for value in "xy":
        table.merge(events((None, value, 1)))
    assert tuples(table.scan().filter(pl.col("id").is_null())) == [(None, "y", 1)]


def test_a_key_moves_between_partitions(make_table, row_updates):
    table = make_table(
        events((1, "a", 1), (2, "a", 1)), primary_key="id", partition_by="v", row_updates=row_updates
    )
    table.merge(events((1, "b", 2)))
    assert tuples(table.scan()) == [(1, "b", 2), (2, "a", 1)]


def test_a_key_stored_twice_ends_up_once(table):
    table.append(events((1, "again", 5)))
    result = table.merge(events((1, "once", 6)))
    assert (result.rows_updated, result.rows_deleted) == (1, 1)
    assert tuples(table.scan().filter(id=1)) == [(1, "once", 6)]


def test_skip_unchanged_sees_a_value_over_a_null(make_table):
    table = make_table(events((1, None, 1), (2, None, 1)), primary_key="id")
    assert table.merge(events((1, "7", 1), (2, None, 1)), skip_unchanged=True).rows_updated == 1
    assert tuples(table.scan()) == [(1, "7", 1), (2, None, 1)]


def test_a_delete_flag_needs_no_column_in_the_table(table):
    table.merge(
        events((1, "a", 5), (4, "d", 5)).with_columns(gone=pl.col("id") == 1), delete_when=pl.col("gone")
    )
    assert tuples(table.scan(), "id") == [(2,), (3,), (4,)]


def test_a_retraction_removes_its_key_unless_the_frame_asserts_it(table):
    kinds = ["update_postimage", "update_preimage", "update_preimage", "delete", "insert"]
    rows = events((1, "A", 6), (1, "a", 5), (2, "b", 5), (3, "c", 5), (3, "C", 6))
    table.merge(rows.with_columns(_change_type=pl.Series(kinds)))
    assert tuples(table.scan()) == [(1, "A", 6), (3, "C", 6)]


@pytest.mark.parametrize("net", [True, False])
def test_merging_a_tables_changes_makes_a_copy_of_it(table, make_table, net):
    copy, since = make_table(table.scan().collect(), primary_key="id"), table.version
    apply(table, (1, "A", 6), (4, "d", 1), (5, "e", 1))
    apply(table, (1, "AA", 7), (2, "B", 6), (4, "D", 2))
    apply(table, (2, "D", 7))
    copy.merge(table.changes(since, net=net).frame)
    assert tuples(copy.scan()) == tuples(table.scan()) == [(1, "AA", 7), (3, "c", 5), (5, "e", 1)]


def test_a_merge_masks_rows_and_reads_only_files_that_may_hold_its_keys(make_table):
    rows = pl.DataFrame({"id": range(3000), "v": 0})
    table = make_table(rows.clear(), primary_key="id")
    for part in rows.iter_slices(1000):
        table.append(part)
    before = table.snapshot().files()["path"]
    with data_files_read() as read:
        table.merge(rows.clear())
        assert not read
        table.merge(pl.DataFrame({"id": [5, 2500], "v": 1}))
    assert read == {before[0], before[2]}
    new_file = [] if table.format == "hudi" else [0]  # Hudi logs updated rows beside the old ones.
    assert table.snapshot().files()["dead_rows"].to_list() == [1, 0, 1, *new_file]
    assert_others_agree(table)


def test_a_mostly_dead_file_is_rewritten(make_table):
    table = make_table(pl.DataFrame({"id": range(1000)}), primary_key="id")
    table.delete("id < 600")
    assert table.snapshot().files().select("rows", "dead_rows").rows() == [(400, 0)]


def test_key_hashes_never_change_since_tables_store_them():
    keys = pl.DataFrame({"id": [1, None], "name": ["é", ""]})
    assert key_hashes(keys).rows() == [
        (4763103822659088347, 8739200778398657696),
        (6710138699935370786, 17336334104208012525),
    ]


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (pl.Series([10], dtype=pl.Int8), pl.Series([10], dtype=pl.Int64)),
        (pl.Series([10], dtype=pl.Int32), pl.Series([10.0])),
        (pl.Series([10], dtype=pl.Int32), pl.Series([Decimal("10.00")])),
        (pl.Series([0.1], dtype=pl.Float32), pl.Series([0.1], dtype=pl.Float32).cast(pl.Float64)),
        (pl.Series([date(2024, 1, 1)]), pl.Series([datetime(2024, 1, 1)])),
    ],
)
def test_key_hashes_survive_widening(narrow, wide):
    assert key_hashes(narrow.to_frame("k")).equals(key_hashes(wide.to_frame("k")))


def test_key_hashes_tell_similar_keys_apart():
    keys = pl.DataFrame({"a": ["ab", "a", "ba", None, "-", ""], "b": ["", "b", "", "", "", None]})
    assert key_hashes(keys).n_unique() == keys.height
