"""Until it commits, a writer's files look like orphans."""

from datetime import timedelta
from unittest.mock import patch

import polars as pl
import pytest

from dagster_lake import ConflictError, open_table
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
