"""Where rows go: the size and order of files, and how compaction changes them."""

from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

from dagster_lake import InputError, SchemaError, UnsupportedError, open_table
from dagster_lake.model.format import SortKey
from dagster_lake.storage import parquet_writer
from dagster_lake.table.frames import external_sort
from tests.checks import assert_others_agree, assert_rows, before_publish, data_files_read, untouched
from tests.table.samples import EDGES, EVERY_TYPE


def points(count, start=0):
    random = np.random.default_rng(start)
    x, y = random.integers(0, 10**6, count), random.pareto(1, count)
    return pl.DataFrame({"id": range(start, start + count), "x": x, "y": y})


def paths(table):
    return set(table.snapshot().files()["path"])


def share_read(table, column):
    """Of the files, by a point filter, on average."""
    shares = []
    for value in table.scan().select(column).collect().to_series().sample(8, seed=0):
        with data_files_read() as opened:
            assert table.scan().filter(pl.col(column) == value).collect().height
        shares.append(len(opened) / len(paths(table)))
    return np.mean(shares)


def test_writes_aim_at_the_target_size(make_table):
    table = make_table(points(60_000), target_size=200_000)
    sizes = table.snapshot().files()["size"].sort(descending=True)
    assert len(sizes) >= 3
    assert sizes.head(-1).is_between(150_000, 320_000).all()
    assert not table.compact().committed


def test_zorder_lets_a_filter_on_either_column_skip_most_files(make_table):
    rows = points(40_000)
    table = make_table(rows, primary_key="id", target_size=16_000)
    version = table.version
    assert share_read(table, "x") > 0.9
    table.compact(zorder_by=["x", "y"])
    assert len(paths(table)) > 25
    assert max(share_read(table, "x"), share_read(table, "y")) < 0.3
    assert not open_table(table.uri).compact(zorder_by=["x", "y"]).committed
    assert table.changes(version).is_empty
    assert table.scan().sort("id").collect().equals(rows)
    assert_others_agree(table)
    assert table.merge(points(10)).rows_updated == 10


def test_every_plain_type_can_be_clustered(make_table):
    names = [name for name in EDGES if name not in ("local", "instant")]
    table = make_table(EVERY_TYPE.select(*EDGES))
    before = table.scan().collect()
    for columns in (names[:8], [*names[8:], "local", "instant"]):
        assert table.compact(zorder_by=columns).committed
        assert_rows(table.scan(), before)


def test_sorting_gives_files_that_do_not_overlap(make_table, monkeypatch):
    monkeypatch.setattr(external_sort, "MEMORY_BYTES", 50_000)
    rows = points(9_000)
    table = make_table(rows.clear())
    for part in rows.iter_slices(3_000):
        table.append(part)
    table.compact(40_000, sort_by="x desc")
    assert share_read(table, "x") == 1 / len(paths(table)) < 0.5
    assert not table.compact(40_000, sort_by="x desc").committed
    assert table.compact(sort_by="x").files_added == 1
    assert table.scan().collect()["x"].is_sorted()
    assert table.scan().sort("id").collect().equals(rows)


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_through_the_disk_equals_one_in_memory(monkeypatch, descending):
    monkeypatch.setattr(external_sort, "MEMORY_BYTES", 20_000)
    rows = points(10_000).with_columns(
        text=pl.when(pl.col("x") % 9 > 0).then(pl.format("text {}", pl.col("x") % 50))
    )
    frames = external_sort.sorted_frames(
        rows.iter_slices(700), [SortKey(pl.col("text"), descending, descending)]
    )
    expected = rows.sort("text", descending=descending, nulls_last=descending, maintain_order=True)
    assert pl.concat(frames).equals(expected)


def test_clustering_takes_only_new_files_and_its_columns_can_change(make_table):
    table = make_table(points(20_000), cluster_by=["x", "y"], target_size=20_000)
    table.compact()
    placed = paths(table)
    assert share_read(table, "y") < 0.5
    assert not table.compact().committed

    table.append(points(3_000, 20_000))
    assert table.compact().committed
    assert placed < (placed := paths(table))

    table.set_layout(cluster_by="id")
    assert (table.cluster_by, table.compact().committed) == (["id"], False)
    table.append(points(3_000, 23_000))
    assert table.compact().committed
    assert placed < paths(table)
    assert table.scan().collect()["id"].sort().to_list() == list(range(26_000))
    assert_others_agree(table)


def test_clustering_takes_a_file_again_once_it_is_partly_dead(make_table):
    table = make_table(points(5_000), primary_key="id", cluster_by=["x", "y"])
    table.compact()
    table.merge(points(1_000))
    table.compact()
    assert table.snapshot().files().select("rows", "dead_rows").rows() == [(5_000, 0)]


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_file_options_follow_their_columns(make_table, format):
    mapping = {"delta.columnMapping.mode": "name"} if format == "delta" else {}
    table = make_table(points(2_000), cluster_by=["x", "y"], target_size=9_000, table_properties=mapping)
    table.compact()
    table.rename_column("x", "east")
    assert (table.cluster_by, table.compact().committed) == (["east", "y"], False)
    table.drop_column("y")
    assert table.cluster_by == ["east"]


def test_an_order_that_cannot_be_had_is_refused(make_table):
    table = make_table(points(10).with_columns(part=1), partition_by="part")
    with untouched(table):
        with pytest.raises(SchemaError, match="no plain column 'z'"):
            table.compact(zorder_by=["x", "z"])
        with pytest.raises(InputError, match="partitioned by 'part'"):
            table.set_layout(cluster_by="part")
        with pytest.raises(InputError, match="only one order"):
            table.compact(zorder_by="x", sort_by="y")
        with pytest.raises(InputError, match="max_bytes"):
            table.compact(max_bytes=0)


def test_bloom_filters_are_refused_where_arrow_cannot_write_them(make_table, monkeypatch):
    monkeypatch.setattr(parquet_writer, "WRITES_BLOOM_FILTERS", False)
    table = make_table(points(10))
    table.set_layout(bloom_filters="x")
    with untouched(table), pytest.raises(UnsupportedError, match="Upgrade pyarrow to 24"):
        table.append(points(10))


@pytest.mark.skipif(not parquet_writer.WRITES_BLOOM_FILTERS, reason="they need pyarrow 24 (make test)")
@pytest.mark.on_disk
def test_bloom_filters_let_another_engine_skip_row_groups(make_table):
    table = make_table(points(5_000).with_columns(x=pl.col("id") * 2), bloom_filters="x")
    [path] = paths(table)

    def excluded(column, value):
        query = f"SELECT bloom_filter_excludes FROM parquet_bloom_probe(?, '{column}', {value})"
        return duckdb.execute(query, [str(Path(table.uri, path))]).fetchone()[0]

    assert not any(excluded("x", value) for value in range(0, 40, 2))
    assert sum(excluded("x", value) for value in range(1, 40, 2)) >= 18
    assert not excluded("id", -1)


def test_a_byte_budget_spreads_the_work_over_runs(make_table):
    table = make_table(points(1_000))
    for number in range(1, 8):
        table.append(points(1_000, 1_000 * number))
    budget = int(table.snapshot().files()["size"].max() * 4.5)
    first = table.compact(max_bytes=budget)
    assert (first.files_removed, first.files_left) == (4, 4)
    assert first.bytes_removed <= budget
    assert table.compact(max_bytes=budget).files_removed == 4
    assert table.scan().collect().height == 8_000


def test_a_minor_compaction_packs_no_files(make_table):
    table = make_table(points(1_000), primary_key="id")
    table.append(points(1_000, 1_000))
    for number in range(3):
        table.delete(f"id in ({number}, {1_000 + number})")
    before = table.scan().collect()
    assert table.compact(minor=True).committed == (table.format == "hudi")
    assert len(paths(table)) == 2
    assert not table.compact(minor=True).committed
    assert_rows(table.snapshot(read_optimized=True).scan(), before)


def test_a_writer_goes_on_when_a_compaction_comes_first(make_table, row_updates):
    table = make_table(points(200), primary_key="id", row_updates=row_updates)
    table.append(points(200, 200))
    with before_publish(table, lambda: open_table(table.uri).compact(zorder_by=["x", "y"])):
        assert table.merge(points(20, 190).with_columns(x=-1)).rows_updated == 20
    assert table.scan().select(pl.len(), (pl.col("x") == -1).sum()).collect().row(0) == (400, 20)
    assert_others_agree(table)
