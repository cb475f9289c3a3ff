"""The lock, and writers that die or stall."""

import multiprocessing
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from threading import Event, Timer
from unittest.mock import patch

import polars as pl
import pytest

from dagster_lake import ConflictError, StorageError, open_table
from dagster_lake.formats.hudi.write import lock, publish, rollback
from dagster_lake.storage.store import Store
from tests.checks import assert_others_agree, data_files, tuples, untouched
from tests.formats.hudi.writers import die_before_completing


def row(id):
    return pl.DataFrame({"id": [id]})


def test_a_dead_writers_instant_shows_in_history_alone_until_it_is_rolled_back(make_table):
    table = make_table(row(0), primary_key="id")
    version = table.version
    die_before_completing(table, lambda: table.append(row(1)))
    dead = table.history()[0]
    assert (dead.state, table.version, tuples(table.scan())) == ("inflight", version, [(0,)])
    assert_others_agree(table)
    with untouched(table):
        assert table.remove_orphans() == []
        [orphan] = table.remove_orphans(timedelta(0), dry_run=True, force=True)
    assert str(dead.version) in orphan
    assert table.remove_orphans(timedelta(0), force=True) == [orphan]
    assert (table.history()[0].version, len(data_files(table))) == (version, 1)
    assert list(Path(table.uri, ".hoodie/timeline").glob("*_*.rollback"))
    assert_others_agree(table)


def test_the_next_commit_rolls_back_a_dead_writer_of_ours(make_table):
    table = make_table(row(0))
    die_before_completing(table, lambda: table.append(row(1)))
    table.append(row(2))
    assert ({entry.state for entry in table.history()}, len(data_files(table))) == ({"completed"}, 2)


def kill_under_the_lock(uri):
    with patch.object(publish, "complete_write", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        open_table(uri).append(row(1))


@pytest.mark.part("processes")
def test_a_killed_writer_does_not_block_the_others(make_table):
    table = make_table(row(0))
    process = multiprocessing.get_context("spawn").Process(target=kill_under_the_lock, args=[table.uri])
    process.start()
    process.join()
    assert Path(table.uri, lock.LOCK).exists()
    table.append(row(2))
    assert tuples(table.scan()) == [(0,), (2,)]
    assert {entry.state for entry in table.history()} == {"completed"}


def test_a_lock_of_hudis_own_is_waited_for(make_table):
    table, seen = make_table(row(0)), []
    held = Path(table.uri, lock.LOCK)
    held.touch()
    Timer(0.3, lambda: (seen.extend(tuples(open_table(table.uri).scan())), held.unlink())).start()
    with patch.object(lock, "LEASE_SECONDS", 0):
        table.append(row(1))
    assert (seen, tuples(table.scan())) == ([(0,)], [(0,), (1,)])


CLAIMING, COMPLETING = "_lake/claims/", r"timeline/\d+_\d+\.\w*commit"


class Killed(BaseException):
    pass


@contextmanager
def around_the_put(pattern, before=None, after=None):
    """Of the next file whose path matches."""
    real, pending = Store.put_if_absent, [True]

    def put(store, path, data):
        if not (re.search(pattern, path) and pending and pending.pop()):
            return real(store, path, data)
        before and before()
        result = real(store, path, data)
        after and after()
        return result

    with patch.object(Store, "put_if_absent", put), patch.object(lock, "LEASE_SECONDS", 0):
        yield
    assert not pending


def kill():
    raise Killed


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("pattern", [CLAIMING, COMPLETING])
def test_a_writer_that_stalls_past_its_lease_still_commits_in_turn(make_table, pattern, when):
    table = make_table(pl.DataFrame({"id": [0], "n": [0]}), primary_key="id")
    with around_the_put(
        pattern, **{when: lambda: open_table(table.uri).update({"n": pl.col("n") + 1}, "id = 0")}
    ):
        table.update({"n": pl.col("n") + 10}, "id = 0")
    assert tuples(table.scan()) == [(0, 11)]
    assert [entry.state for entry in table.history()] == ["completed"] * 4
    assert_others_agree(table)


@pytest.mark.parametrize("then", ["append", "compact", "expire"])
@pytest.mark.parametrize("write", ["append", "overwrite"])
def test_rows_that_were_absent_after_a_kill_never_arrive(make_table, write, then):
    table = make_table(row(0))
    table.append(row(0))
    with around_the_put(COMPLETING, before=kill), pytest.raises(Killed):
        getattr(table, write)(row(1))
    assert tuples(table.scan()) == [(0,), (0,)]
    assert_others_agree(table)
    getattr(table, then)(
        *{"append": [row(1).clear()], "expire": [timedelta(0), 1, False, True]}.get(then, [])
    )
    table.append(row(1))
    assert tuples(table.scan()) == [(0,), (0,), (1,)]
    assert {entry.state for entry in table.history()} == {"completed"}
    assert not list(Path(table.uri, "_lake/claims").iterdir())
    assert_others_agree(table)


def test_a_writer_that_completes_too_late_and_dies_changes_nothing(make_table):
    table = make_table(row(0))
    with (
        around_the_put(COMPLETING, before=lambda: open_table(table.uri).append(row(2)), after=kill),
        pytest.raises(Killed),
    ):
        table.overwrite(row(1))
    assert (tuples(open_table(table.uri).scan()), len(table.history())) == ([(0,), (2,)], 3)
    table.append(row(3))
    assert tuples(table.scan()) == [(0,), (2,), (3,)]
    assert_others_agree(table)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_writer_that_completes_while_it_is_judged_commits_once(make_table, when):
    """The next writer has looked at the timeline, and found the instant unfinished."""
    table, is_stalled, may_go_on = make_table(row(0)), Event(), Event()

    def let_it_finish():
        may_go_on.set()
        wait([stalled], timeout=1)  # If it has lost, it needs our lock for its second try.

    with (
        ThreadPoolExecutor() as pool,
        around_the_put(COMPLETING, before=lambda: (is_stalled.set(), may_go_on.wait(30))),
    ):
        stalled = pool.submit(open_table(table.uri).append, row(1))
        is_stalled.wait(30)
        with around_the_put(r"verdicts/\d+$", **{when: let_it_finish}):
            table.append(row(2))
        stalled.result()
    assert tuples(table.scan()) == [(0,), (1,), (2,)]
    assert_others_agree(table)


@pytest.mark.parametrize("pattern", [CLAIMING, COMPLETING])
@pytest.mark.parametrize("loses_reply", [False, True])
@pytest.mark.parametrize("other", ["remove_orphans", "append"])
def test_a_writer_that_wakes_during_its_rollback_commits_once(make_table, pattern, loses_reply, other):
    table, is_stalled, may_go_on, real = make_table(row(0)), Event(), Event(), rollback.list_files

    def lose_reply():
        if loses_reply:
            raise StorageError("the reply was lost.")

    def listing(store):
        may_go_on.set()
        wait([stalled], timeout=0.5)
        return real(store)

    with (
        ThreadPoolExecutor() as pool,
        around_the_put(pattern, before=lambda: (is_stalled.set(), may_go_on.wait(30)), after=lose_reply),
    ):
        stalled = pool.submit(open_table(table.uri).append, row(1))
        is_stalled.wait(30)
        with patch.object(rollback, "list_files", listing):
            table.append(row(2)) if other == "append" else table.remove_orphans(timedelta(0), force=True)
        has_committed = not isinstance(stalled.exception(), ConflictError) and stalled.result().committed
    assert tuples(table.scan()) == [(0,), *[(1,)] * has_committed, *[(2,)] * (other == "append")]
    assert_others_agree(table)


def test_a_large_write_lets_others_pass_once(make_table):
    table, real, locked = make_table(row(0)), publish.Publication._write, []

    def write(*arguments):
        locked.append(Path(table.uri, lock.LOCK).exists())
        if len(locked) == 1:
            with patch.object(publish.Publication, "_write", real):
                open_table(table.uri).append(row(1))
        return real(*arguments)

    with patch.object(publish, "_QUICK_BYTES", 0), patch.object(publish.Publication, "_write", write):
        table.append(row(2))
    assert (locked, tuples(table.scan()), len(data_files(table))) == ([False, True], [(0,), (1,), (2,)], 3)


def test_a_plan_of_ours_that_a_write_overtakes_is_rolled_back_at_once(make_table):
    table = make_table(row(0), primary_key="id")
    table.append(row(1))
    die_before_completing(table, table.compact)
    with patch.object(lock, "LEASE_SECONDS", 7200):  # As if it were still running.
        table.delete("id = 0")
    assert {entry.state for entry in table.history()} == {"completed"}


def test_a_lock_of_hudis_own_is_never_taken(make_table):
    table = make_table(row(0))
    Path(table.uri, lock.LOCK).touch()
    with (
        untouched(table),
        patch.object(lock, "_TIMEOUT_SECONDS", 0),
        pytest.raises(ConflictError, match="delete the file"),
    ):
        table.append(row(1))
