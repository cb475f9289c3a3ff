"""A change that is worked out in pieces, on disk, is the same change."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from dagster_lake.table.scan import spool

id, v = pl.col("id"), pl.col("v")
ROWS = pl.select(id=pl.int_range(120)).with_columns(v=id % 7, text=pl.format("row {}", id % 50))


@pytest.mark.parametrize("key", ["id", None])
def test_a_feed_in_pieces_equals_the_whole_and_keeps_its_order(make_table, row_updates, key, monkeypatch):
    table = make_table(ROWS, primary_key=key, row_updates=row_updates)
    since = table.version
    table.update({"v": v + 10}, id % 3 == 0)
    table.append(ROWS.head(20).with_columns(id + 200))
    table.compact()
    table.delete(id % 4 == 0)
    table.update({"v": v - 10}, id % 6 == 3)

    def read():
        feeds = table.changes(since), table.changes(since, net=False)
        return [each.collect() for feed in feeds for each in (feed.frame, feed.upserts, feed.deletes)]

    whole = read()
    monkeypatch.setattr(spool, "PIECE_BYTES", 2000)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    for expected, actual in zip(whole, pieces := read(), strict=True):
        assert expected.height
        assert_frame_equal(actual, expected, check_row_order=False)
    for at in (0, 3):
        assert pieces[at]["_commit_version"].to_list() == whole[at]["_commit_version"].to_list()
