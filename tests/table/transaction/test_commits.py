import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import polars as pl
import pytest

from dagster_lake import (
    CommitUnknownError,
    DamagedTableError,
    SchemaError,
    StorageError,
    TableExistsError,
    create_table,
    open_table,
)
from dagster_lake.storage.commit_lease import CommitLease
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.transaction.commit import CommitOptions, commit
from dagster_lake.table.transaction.idempotency import WriteIdentity
from dagster_lake.table.write.append import Append
from tests.checks import assert_others_agree, before_publish, data_files, files_of, tuples


def row(id, v):
    return pl.DataFrame({"id": [id], "v": [v]})


def test_put_if_absent_has_one_winner(folder):
    store = Store(str(folder))
    rounds = 3 if store.io_concurrency else 50  # SeaweedFS makes each loser wait about a second.
    with ThreadPoolExecutor(8) as pool:
        for name in map(str, range(rounds)):
            won = list(pool.map(store.put_if_absent, [name] * 8, [bytes([n]) * 10_000 for n in range(8)]))
            assert won.count(True) == 1
            assert store.read(name) == bytes([won.index(True)]) * 10_000
    assert len(store.list("")) == rounds


def test_two_merges_of_one_new_key_leave_one_row(make_table, row_updates):
    table = make_table(row(1, 0), primary_key="id", row_updates=row_updates)
    with before_publish(table, lambda: open_table(table.uri).merge(row(2, 1))):
        assert table.merge(row(2, 2)).rows_updated == 1
    assert tuples(table.scan()) == [(1, 0), (2, 2)]


def test_a_delete_sees_rows_that_came_first(make_table, row_updates):
    table = make_table(row(1, 0), row_updates=row_updates)
    with before_publish(table, lambda: open_table(table.uri).append(row(2, 0))):
        assert table.delete("v = 0").rows_deleted == 2


@pytest.mark.parametrize("write", ["append", "overwrite", "merge"])
def test_the_source_is_evaluated_once_and_losing_leaves_no_files(make_table, write):
    table, calls = make_table(row(1, 0), primary_key="id"), []
    source = pl.defer(lambda: calls.append(1) or row(2, 0), schema=row(2, 0).schema)
    with before_publish(table, lambda: open_table(table.uri).append(row(3, 0))):
        getattr(table, write)(source)
    assert calls == [1]
    assert (2, 0) in tuples(table.scan())
    table.expire(timedelta(0), force=True)
    assert len(data_files(table)) == table.snapshot().files().height


def test_an_append_is_checked_against_a_schema_that_changed_under_it(make_table):
    table = make_table(row(1, 0))
    other = open_table(table.uri)
    with before_publish(table, lambda: other.append(row(2, 0).with_columns(a=1), schema_mode="merge")):
        table.append(row(3, 0).with_columns(b=2), schema_mode="merge")
    assert tuples(table.scan()) == [(1, 0, None, None), (2, 0, 1, None), (3, 0, None, 2)]
    retyped = before_publish(table, lambda: other.overwrite(row(1, "x"), schema_mode="overwrite"))
    with retyped, pytest.raises(SchemaError, match="'v' is string"):
        table.append(row(4, 0), schema_mode="merge")


def test_a_slow_writer_does_not_fill_a_version_that_has_expired(make_table):
    table = make_table(row(1, 0))

    def race_ahead():
        other = open_table(table.uri)
        for number in (2, 3, 4):
            other.append(row(number, 0))
        other.expire(timedelta(0), force=True)

    with before_publish(table, race_ahead):
        table.append(row(5, 0))
    assert tuples(open_table(table.uri).scan(), "id") == [(1,), (2,), (3,), (4,), (5,)]


def test_a_handle_notices_that_its_table_was_made_anew(make_table, format):
    table = make_table(row(1, 0))
    table.scan()
    for path in files_of(table):
        path.unlink()
    create_table(table.uri, row(1, 0).schema, format=format).append(row(2, 0))
    assert tuples(table.scan()) == [(2, 0)]


def is_commit_file(path):
    return path.endswith((".json", "commit"))


@pytest.mark.parametrize("at_commit", [True, False])
@pytest.mark.parametrize("acts", [True, False])
def test_a_lost_reply_is_settled_from_history(make_table, acts, at_commit):
    table, real, failures = make_table(row(1, 0)), Store.put_if_absent, [StorageError("timed out")]

    def put_if_absent(store, path, data):
        if not failures or (at_commit and not is_commit_file(path)):
            return real(store, path, data)
        if acts:
            real(store, path, data)
        raise failures.pop()

    with patch.object(Store, "put_if_absent", put_if_absent):
        assert table.append(row(2, 0)).version == table.version
    assert tuples(table.scan()) == [(1, 0), (2, 0)]


def test_an_unknown_outcome_deletes_nothing(make_table):
    table, in_flight = make_table(row(1, 0)), []

    real = Store.put_if_absent

    def put_if_absent(store, path, data):
        if not is_commit_file(path):
            return real(store, path, data)
        in_flight.append((store, path, data))
        raise StorageError("timed out")

    with (
        patch.object(Store, "put_if_absent", put_if_absent),
        pytest.raises(CommitUnknownError, match="history"),
    ):
        table.append(row(2, 0))
    assert Store.put_if_absent(*in_flight[0])
    # A Hudi writer can withdraw a commit that is on its way.
    assert tuples(table.scan()) == [(1, 0), *[(2, 0)] * (table.format != "hudi")]


def increment(uri, worker):
    table = open_table(uri)
    for step in range(5):
        table.update({"v": pl.col("v") + 1}, "id = 0")
        table.merge(row(1 + step, worker))


def test_processes_end_as_if_they_had_taken_turns(make_table):
    table = make_table(row(0, 0), primary_key="id")
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(increment, [table.uri] * 3, range(3)))
    assert tuples(table.scan().filter(id=0)) == [(0, 15)]
    assert tuples(table.scan(), "id") == [(id,) for id in range(6)]
    assert_others_agree(table)


@pytest.mark.parametrize("write", ["append", "overwrite"])
def test_a_source_that_fails_during_a_race_is_not_taken_for_an_empty_one(make_table, write):
    table, source = make_table(row(1, 0)), make_table(row(2, 0))
    expired = source.scan()
    source.overwrite(row(3, 0))
    source.expire(timedelta(0), force=True)
    racing = pl.defer(
        lambda: open_table(table.uri).append(row(4, 0)) and expired.collect(), schema=row(1, 0).schema
    )
    with pytest.raises(DamagedTableError, match=source.uri):
        getattr(table, write)(racing)
    assert tuples(table.scan(), "id") == [(1,), (4,)]


@pytest.mark.parametrize("others", [0, 1])
def test_two_attempts_at_one_write_commit_once(make_table, others):
    table, identity = make_table(row(1, 0)), WriteIdentity("the write", datetime.now(UTC))

    def attempt(table, identity=identity):
        return commit(table._handle, Append(Rows.of(row(2, 0)), "strict"), CommitOptions(identity=identity))

    with before_publish(table, lambda: attempt(open_table(table.uri))):
        first = attempt(table)
    for _ in range(others):
        attempt(table, WriteIdentity("another", datetime.now(UTC)))
    assert attempt(table) == first
    assert table.scan().collect().height == 2 + others


@pytest.mark.parametrize("format", ["delta", "iceberg"])  # Hudi's lock keeps the others out meanwhile.
@pytest.mark.parametrize("has_landed", [False, True])
def test_a_commit_that_stalls_past_an_expiry_neither_forks_the_table_nor_lands_twice(make_table, has_landed):
    table, real, stalled = make_table(row(0, 0)), Store.put_if_absent, []

    def put_if_absent(store, path, content):
        if stalled or not path.endswith(".json") or path.startswith("_lake"):
            return real(store, path, content)
        stalled.append(path)
        if has_landed:
            real(store, path, content)
        for id in (2, 3, 4):
            open_table(table.uri).append(row(id, 0))
            time.sleep(0.01 if "://" not in table.uri else 1)  # Files' times decide what an expiry takes.
        open_table(table.uri).append(row(5, 0))
        open_table(table.uri).expire(timedelta(0), force=True)
        if has_landed:
            raise StorageError("the reply was lost.")
        return real(store, path, content)

    with patch.object(Store, "put_if_absent", put_if_absent), pytest.raises(CommitUnknownError):
        table.append(row(1, 0))
    expected = [(id, 0) for id in range(6) if id != 1 or has_landed]
    assert tuples(table.scan()) == tuples(open_table(table.uri).scan()) == expected
    assert_others_agree(table)


def test_a_lease_that_can_be_neither_taken_nor_read_is_given_up(tmp_path):
    (tmp_path / "_lake").mkdir()
    (tmp_path / "_lake/turn").symlink_to(tmp_path / "nowhere")
    lease = CommitLease(Store(str(tmp_path)))
    lease.acquire(3, time.monotonic() + 0.05)
    assert not lease.is_in_demand()


def test_a_writer_that_loses_again_renews_its_lease_or_takes_it_back(tmp_path):
    store, deadline = Store(str(tmp_path)), time.monotonic() + 60
    lease = CommitLease(store)
    lease.acquire(3, deadline)
    lease.acquire(50, deadline)
    assert store.read("_lake/turn").startswith(b"50 ")
    store.delete(["_lake/turn"])  # As one does who has waited long enough.
    lease.acquire(3, deadline)
    assert lease.is_in_demand()
    lease.release()
    assert not lease.is_in_demand()


@pytest.mark.parametrize("format", ["iceberg"])  # Only its expiry swaps the metadata.
def test_an_expiry_is_not_starved_by_writers_who_let_others_have_their_turn(make_table, format):
    table = make_table(row(0, 0))
    table.append(row(1, 0))
    rival, real = open_table(table.uri), Store.claim

    def claim(store, path, content):
        if store is table._handle.store and not CommitLease(store).is_in_demand():
            rival.append(row(2, 0))
        return real(store, path, content)

    with patch.object(Store, "claim", claim):
        assert table.expire(timedelta(0), force=True).versions_expired
    assert not CommitLease(table._handle.store).is_in_demand()
    assert_others_agree(table)


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_creation_that_stalls_past_an_expiry_replaces_no_table(folder, format):
    uri, real, rivals = f"{folder}/table", Store.claim, []

    def claim(store, path, content):
        with patch.object(Store, "claim", real):
            if not rivals:
                rivals.append(create_table(uri, row(0, 0).schema, format))
                for id in range(4):
                    rivals[0].append(row(id, 0))
                rivals[0].expire(timedelta(0), force=True)
        return real(store, path, content)

    with patch.object(Store, "claim", claim), pytest.raises(TableExistsError):
        create_table(uri, row(0, 0).schema, format)
    assert tuples(open_table(uri).scan()) == [(id, 0) for id in range(4)]
    assert_others_agree(open_table(uri))


@pytest.mark.parametrize("format", ["iceberg"])
def test_a_hint_that_stalls_past_an_expiry_is_mended(make_table, format):
    table, real, pending = make_table(row(0, 0)), Store.put, [2, 3, 4]

    def put(store, path, content):
        if store is table._handle.store and path.endswith("version-hint.text") and pending:
            while pending:
                open_table(table.uri).append(row(pending.pop(), 0))
            open_table(table.uri).expire(timedelta(0), force=True)
        real(store, path, content)

    with patch.object(Store, "put", put):
        table.append(row(1, 0))
    assert open_table(table.uri).scan().collect().height == 5
    assert_others_agree(open_table(table.uri))
