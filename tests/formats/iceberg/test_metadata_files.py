"""A folder's metadata files stay few and small, and deleting them forks no table."""

import json
import uuid
from datetime import date, timedelta
from unittest.mock import patch

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, UnsupportedError, create_table, lake_asset, open_table
from dagster_lake.formats.iceberg.metadata import pointers
from dagster_lake.storage.store import Store
from tests.checks import assert_others_agree, before_publish, path_in, tuples
from tests.formats.iceberg.test_tables import NOW, foreign_snapshot, forge

DELETES, MOST = "write.metadata.delete-after-commit.enabled", "write.metadata.previous-versions-max"


def row(id):
    return pl.DataFrame({"id": [id]})


def numbers(table):
    files = path_in(table, "metadata").glob("v*.metadata.json")
    return sorted(int(path.name[1:].partition(".")[0]) for path in files)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.part("stores"))])
def table(request, place):
    table = create_table(f"{place(request.param)}/table", row(0).schema, "iceberg")
    table.append(row(0))
    return table


def test_a_new_table_keeps_twenty_earlier_files_and_all_its_versions(make_table):
    table = make_table(row(0))
    first = table.version
    for id in range(1, 25):
        table.append(row(id))
    assert numbers(table) == list(range(6, 27))
    assert tuples(table.scan(version=first)) == [(0,)]
    assert not table.properties.keys() & {DELETES, MOST}
    assert_others_agree(table)


def test_a_bound_that_comes_late_leaves_no_gap(table):
    table.set_properties({DELETES: "false", MOST: "2"})
    for id in range(1, 6):
        table.append(row(id))
    assert numbers(table) == list(range(1, 9))
    table.set_properties({DELETES: "true"})
    table.append(row(6))
    assert numbers(table) == [8, 9, 10]
    assert_others_agree(table)


@pytest.mark.parametrize("hint", ["1", "9", "10", "99", "junk"])
def test_a_crowded_folder_is_searched_from_any_hint(table, hint, monkeypatch):
    monkeypatch.setattr(pointers, "_FEW_FILES", 4)
    for id in range(1, 11):
        open_table(table.uri).append(row(id))
    path_in(table, "metadata", "version-hint.text").write_text(hint)
    open_table(table.uri).append(row(11))
    assert (numbers(table)[-1], open_table(table.uri).scan().collect().height) == (13, 12)


def test_a_folder_that_a_catalog_has_taken_over_is_not_written(table):
    def take_over():
        content = path_in(table, "metadata", "v2.metadata.json").read_bytes()
        path_in(table, "metadata", f"00001-{uuid.uuid4()}.metadata.json").write_bytes(content)

    if "://" in table.uri:
        with before_publish(table, take_over), pytest.raises(UnsupportedError, match="catalog"):
            table.append(row(1))
    else:
        take_over()
    with pytest.raises(UnsupportedError, match="catalog"):
        open_table(table.uri).append(row(1))
    assert numbers(table) == [1, 2]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_a_put_that_stalls_while_others_commit_and_clean_up_counts_once(table, when, codec):
    table.set_properties({MOST: "1"})
    real, pending, other = Store.claim, [True], open_table(table.uri)

    def pass_by():
        other.set_properties({"write.metadata.compression-codec": codec})
        for id in (2, 3, 4):
            other.append(row(id))
        other.expire(timedelta(0), 4, force=True)

    def claim(store, path, data):
        is_stalled = path.endswith("metadata.json") and pending and pending.pop()
        is_stalled and when == "before" and pass_by()
        result = real(store, path, data)
        is_stalled and when == "after" and pass_by()
        return result

    with patch.object(Store, "claim", claim):
        table.append(row(1))
    assert not pending
    assert tuples(open_table(table.uri).scan()) == [(id,) for id in range(5)]


def test_a_commit_that_changes_the_codec_forks_nothing(table):
    other = open_table(table.uri)
    with before_publish(table, lambda: other.append(row(1))):
        table.set_properties({"write.metadata.compression-codec": "gzip"})
    with before_publish(table, lambda: other.set_properties({"write.metadata.compression-codec": "none"})):
        table.append(row(2))
    assert tuples(open_table(table.uri).scan()) == [(0,), (1,), (2,)]


@pytest.mark.below_dagster
def test_a_commit_adds_little_however_many_partitions_have_cursors(pipeline):
    days = [str(date(2025, 1, 1) + timedelta(at)) for at in range(365)]

    @lake_asset(
        mode="append",
        partitions_def=dg.StaticPartitionsDefinition(days),
        partition_expr="day",
        backfill_policy=dg.BackfillPolicy.single_run(),
        ins={"source": dg.AssetIn(metadata={"partition_expr": "day"})},
    )
    def target(source: Changes):
        return source.upserts

    def tick(id):
        source.append(pl.DataFrame({"id": id, "day": [days[7]]}))
        assert pipeline.run(target, partition=days[7])["target"]["refresh"] == "incremental"
        return len(json.dumps(table._handle.head().native.json))

    source = pipeline.source("source", pl.DataFrame({"id": 0, "day": [days[7]]}))
    pipeline.run(target, partition=(days[0], days[-1]))
    table = pipeline.lake.table("target")
    before, version = tick(1), table.version
    assert 0 < tick(2) - before < 5000
    table.restore(version)
    tick(3)
    foreign_snapshot(table)
    forge(table, lambda metadata: metadata.update(snapshots=metadata["snapshots"][-2:]))
    tick(4)
    table.expire(**NOW)
    tick(5)
    assert pipeline.rows("target", "id") == [(id,) for id in range(6)]
    assert_others_agree(table)
