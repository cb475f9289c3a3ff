"""Until it commits, a writer's files look like orphans."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from threading import Event
from unittest.mock import patch

import polars as pl
import pytest

from dagster_lake import ConflictError, open_table
from dagster_lake.storage.store import Store
from dagster_lake.table.maintenance import orphans
from dagster_lake.table.transaction import commit
from tests.checks import assert_others_agree, files_of, tuples

WRITES = {
    "append": lambda table: table.append(pl.DataFrame({"id": [3], "at": 1})),
    "update": lambda table: table.update({"at": 9}, "id = 1"),
    "compact": lambda table: table.compact(),
    "tombstone": lambda table: table.merge(
        pl.DataFrame({"id": [7], "at": 1}), sequence_by="at", delete_when="id = 7"
    ),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_whose_files_were_removed_fails_cleanly(make_table, write):
    table = make_table(pl.DataFrame({"id": [1, 5], "at": 1}), primary_key="id")
    table.append(pl.DataFrame({"id": [2], "at": 1}))
    version, rows, real = table.version, tuples(table.scan()), commit._plan

    def overtaken(*arguments):
        changes = real(*arguments)
        open_table(table.uri).remove_orphans(timedelta(0), force=True)
        for path in files_of(table):  # As another engine's clean-up would.
            if path.suffix == ".state":
                path.unlink()
        return changes

    with (
        patch.object(commit, "_plan", overtaken),
        patch.object(commit, "_LONG_SECONDS", 0),
        pytest.raises(ConflictError, match="was deleted before the write could commit"),
    ):
        WRITES[write](table)
    assert (table.version, tuples(table.scan())) == (version, rows)
    assert WRITES[write](table).committed
    assert_others_agree(table)


@pytest.mark.parametrize("format", ["delta", "iceberg"])
@pytest.mark.parametrize(("owner", "step"), [(orphans, "condemning"), (Store, "purge")])
def test_a_write_that_ends_during_the_removal_keeps_its_files_or_fails(make_table, owner, step):
    table, is_stalled, may_go_on = make_table(pl.DataFrame({"id": [1], "at": 1})), Event(), Event()
    real_plan, real_step = commit._plan, getattr(owner, step)

    def stall(*arguments):
        changes = real_plan(*arguments)
        is_stalled.set()
        may_go_on.wait(30)
        return changes

    def let_it_end(*arguments, **options):
        if not may_go_on.is_set():
            may_go_on.set()
            wait([writing])
        return real_step(*arguments, **options)

    with (
        patch.object(commit, "_plan", stall),
        patch.object(commit, "_LONG_SECONDS", 0),
        ThreadPoolExecutor() as pool,
    ):
        writing = pool.submit(WRITES["append"], open_table(table.uri))
        is_stalled.wait(30)
        with patch.object(owner, step, let_it_end):
            table.remove_orphans(timedelta(0), force=True)
    assert isinstance(writing.exception(), ConflictError if step == "purge" else type(None))
    assert tuples(table.scan()) == [(1, 1), *[(3, 1)] * (step != "purge")]
    assert_others_agree(table)
