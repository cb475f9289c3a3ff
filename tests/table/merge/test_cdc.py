"""Events in any order and any batching give the same table, and the same history."""

import tempfile
from datetime import timedelta
from itertools import pairwise

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dagster_lake import InputError, SchemaError, create_table
from tests.checks import assert_others_agree, tuples, untouched
from tests.parts import IS_THOROUGH

EVENT = {"id": pl.Int64, "seq": pl.Int64, "v": pl.String, "note": pl.Int64}
SPAN = {"valid_from": pl.Int64, "valid_to": pl.Int64}
CDC = {"sequence_by": "seq", "delete_when": "v = 'D'"}

LIMITS = settings(max_examples=8 if IS_THOROUGH else 4)


def events(*rows):
    return pl.DataFrame(rows, EVENT, orient="row")


@st.composite
def deliveries(draw):
    """Events, and batches that hold each at least once."""
    kinds = draw(
        st.lists(
            st.tuples(st.integers(0, 1), st.sampled_from(["a", "a", "b", None, "D"])), min_size=6, max_size=14
        )
    )
    stream = [(id, seq, v, 10 * seq) for seq, (id, v) in enumerate(kinds)]
    shuffled = draw(st.permutations([*stream, *draw(st.lists(st.sampled_from(stream), max_size=3))]))
    cuts = sorted(draw(st.sets(st.integers(1, len(shuffled) - 1), min_size=2, max_size=5)))
    return stream, [shuffled[start:end] for start, end in pairwise([0, *cuts, None])]


def history(stream):
    rows, current = [], {}
    for id, seq, v, info in stream:
        row = current.get(id)
        if row and row[2] == v:
            row[1], row[3] = seq, info
            continue
        if row:
            current.pop(id)[5] = seq
        if v != "D":
            rows.append(current.setdefault(id, [id, seq, v, info, seq, None]))
    return sorted(map(tuple, rows), key=repr)


def test_any_delivery_gives_the_latest_row_of_each_key(format):
    @LIMITS
    @given(deliveries())
    def check(delivery):
        stream, batches = delivery
        with tempfile.TemporaryDirectory() as folder:
            table = create_table(folder, EVENT, format, "id")
            for batch in batches:
                table.merge(events(*batch), **CDC)
            latest = {event[0]: event for event in stream}.values()
            assert tuples(table.scan()) == sorted((each for each in latest if each[2] != "D"), key=repr)

    check()


def test_any_delivery_gives_the_same_history(format):
    @LIMITS
    @given(deliveries())
    def check(delivery):
        stream, batches = delivery
        with tempfile.TemporaryDirectory() as folder:
            table = create_table(folder, EVENT | SPAN, format, ["id", "valid_from"])
            for batch in batches:
                table.merge_history(events(*batch), track_columns=["v"], **CDC)
            assert tuples(table.scan()) == history(stream)
            assert not table.merge_history(events(*stream), track_columns=["v"], **CDC).committed
            assert_others_agree(table)

    check()


def test_a_history_outlives_the_events_that_it_forgets(folder, format):
    table = create_table(str(folder), EVENT | SPAN, format, ["id", "valid_from"])
    stream = [(1, 1, "a", 0), (1, 3, "a", 0), (1, 5, "D", 0), (1, 7, "b", 0), (1, 2, "c", 0)]
    for event in stream:
        table.merge_history(events(event), tombstone_retention=timedelta(0), **CDC)
    assert tuples(table.scan()) == history(sorted(stream))
    with untouched(table), pytest.raises(SchemaError, match="'valid_to', which the history sets"):
        table.merge_history(events().with_columns(valid_to=1), **CDC)


@pytest.fixture
def table(make_table, row_updates):
    return make_table(
        events((1, 5, "a", 0), (2, 5, "b", 0), (3, 5, "c", 0)), primary_key="id", row_updates=row_updates
    )


def test_a_merge_updates_only_some_columns(table):
    table.merge(events((1, 6, "A", 9), (2, 4, "old", 9), (4, 1, "d", 9)), update_columns=["v"], **CDC)
    table.merge(pl.DataFrame({"id": [3, 5], "note": 7}), update_columns="note")
    assert tuples(table.scan()) == [
        (1, 6, "A", 0),
        (2, 5, "b", 0),
        (3, 5, "c", 7),
        (4, 1, "d", 9),
        (5, None, None, 7),
    ]
    with untouched(table), pytest.raises(SchemaError, match="lacks 'v'"):
        table.merge(pl.DataFrame({"id": [3]}), update_columns="v")


def test_insert_only_keeps_the_first_row_of_each_key(table):
    result = table.merge(
        events((1, 9, "again", 0), (4, 2, "later", 0), (4, 1, "first", 0)),
        sequence_by="seq",
        insert_only=True,
    )
    table.merge(events((5, 2, "first", 0), (5, 1, "second", 0)), insert_only=True)
    assert (result.rows_inserted, result.rows_updated) == (1, 0)
    assert tuples(table.scan(), "v") == [("a",), ("b",), ("c",), ("first",), ("first",)]
    with pytest.raises(InputError, match="never changes a stored row"):
        table.merge(events(), insert_only=True, delete_missing=True)


def test_a_snapshot_deletes_what_it_lacks(table):
    since, snapshot = table.version, events((1, 5, "a", 0), (2, 6, "B", 0), (4, 1, "d", 0))
    result = table.merge(snapshot, delete_missing=True, skip_unchanged=True)
    assert (result.rows_inserted, result.rows_updated, result.rows_deleted) == (1, 1, 1)
    assert (tuples(table.scan()), tuples(table.changes(since).deletes, "id")) == (snapshot.rows(), [(3,)])
    assert_others_agree(table)
