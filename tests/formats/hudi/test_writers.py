"""The lock, and writers that die or stall."""

import multiprocessing
import os
import signal
from datetime import timedelta
from pathlib import Path
from threading import Timer
from unittest.mock import patch

import polars as pl
import pytest

from dagster_lake import ConflictError, open_table
from dagster_lake.formats.hudi.write import lock, publish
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


@pytest.mark.parametrize(("module", "step"), [(publish, "complete_write")])
def test_a_writer_that_stalls_past_its_lease_still_commits_in_turn(make_table, module, step):
    table, real = make_table(pl.DataFrame({"id": [0], "n": [0]}), primary_key="id"), getattr(module, step)
    others = [lambda: open_table(table.uri).update({"n": pl.col("n") + 1}, "id = 0")]

    def stall(*arguments):
        while others:
            others.pop()()
        return real(*arguments)

    with patch.object(module, step, stall), patch.object(lock, "LEASE_SECONDS", 0):
        table.update({"n": pl.col("n") + 10}, "id = 0")
    assert tuples(table.scan()) == [(0, 11)]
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
