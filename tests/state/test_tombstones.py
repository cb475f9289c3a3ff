"""A remembered delete outlasts changes of its columns, and goes with the rows that it belongs to."""

import random
import shutil
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from dagster_lake import Changes, GapError, UnsupportedError, lake_asset
from dagster_lake.table.state.state import State
from dagster_lake.table.state.tombstones import SEQUENCE
from tests.checks import tuples
from tests.state.machine import NOW, PROPERTIES

pytestmark = pytest.mark.below_dagster
CDC = {"sequence_by": "at", "delete_when": "op = 'D'"}


def events(*rows):
    schema = {"id": pl.Int32, "shop": pl.String, "at": pl.Int32, "op": pl.String}
    return pl.DataFrame(rows, schema, orient="row")


def orders(**options):
    @lake_asset(
        mode="merge",
        primary_key="id",
        ins={"events": dg.AssetIn(metadata={"partition_expr": "shop", "changes": "appends"})},
        partitions_def=dg.StaticPartitionsDefinition(["a", "b"]),
        partition_expr="shop",
        **CDC,
        **options,
    )
    def orders(events: Changes):
        return events.upserts

    return orders


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_rename_that_reorders_the_key_keeps_them(make_table, format):
    table = make_table(events(), primary_key=["id", "shop"], table_properties=PROPERTIES.get(format))
    table.merge(events((1, "a", 5, "D")), **CDC)
    table.rename_column("id", "zzz")
    table.widen_column("at", pl.Int64)
    table.merge(events((1, "a", 4, "U"), (2, "a", 4, "U")).rename({"id": "zzz"}), **CDC)
    assert tuples(table.scan(), "zzz") == [(2,)]


@pytest.mark.parametrize("format", ["hudi"])
def test_a_rename_that_would_lose_them_is_refused(make_table, format):
    table = make_table(events(), primary_key="id")
    table.merge(events((1, "a", 5, "D")), **CDC)
    with pytest.raises(UnsupportedError, match="remembers deletes"):
        table.rename_column("at", "seen")
    table.overwrite(table.scan())
    assert table.rename_column("at", "seen").committed


def test_only_the_last_delete_of_a_key_in_a_partition_is_kept(make_table):
    table = make_table(events(), primary_key="id", partition_by="shop")
    for deletes in ([(1, "a", 2), (2, "a", 2)], [(1, "a", 7)], [(1, "b", 9)], [(1, "a", 5)]):
        table.merge(events(*((*each, "D") for each in deletes)), **CDC)
    state = State.of(table._handle.store, table._handle.head())
    assert sorted(state.read(*state.files)[SEQUENCE]) == [2, 5, 7, 9]
    table.overwrite(events(), where="shop = 'b'")
    table.merge(events((1, "a", 6, "U"), (2, "a", 6, "U")), **CDC)
    assert tuples(table.scan(), "id") == [(2,)]
    assert table.merge(events((1, "a", 8, "U")), **CDC).rows_inserted == 1


def test_an_overwrite_of_a_partition_takes_only_its_own(make_table):
    table = make_table(events(), primary_key="id", partition_by="shop")
    table.merge(events((1, "a", 5, "D"), (2, "b", 5, "D"), (3, None, 5, "D")), **CDC)
    table.overwrite(events(), "shop = 'a' OR shop IS NULL")
    table.merge(events((1, "a", 4, "U"), (2, "b", 4, "U"), (3, "a", 4, "U")), **CDC)
    assert tuples(table.scan(), "id") == [(1,)]


def test_a_full_refresh_of_one_partition_keeps_the_deletes_of_another(pipeline):
    source = pipeline.source(
        "events", events((1, "a", 1, "U"), (2, "a", 1, "U"), (2, "a", 2, "D"), (1, "b", 2, "D"))
    )
    pipeline.run(orders(), partition=("a", "b"))
    source.delete("id = 2 AND op = 'D'")
    pipeline.run(orders(), partition="a", full_refresh="true")
    assert pipeline.rows("orders", "id") == [(2,)]


def test_a_delete_that_names_no_partition_goes_with_its_run(pipeline):
    batches = [events((1, None, 2, "D")), events((1, "a", 1, "U"))]
    source = pipeline.source("events", events((0, "a", 0, "U")))
    partitions = {"partitions_def": dg.StaticPartitionsDefinition(["a"]), "partition_expr": "shop"}

    @lake_asset(mode="merge", primary_key="id", **partitions, **CDC)
    def orders(events: Changes):
        return batches.pop(0)

    pipeline.run(orders, partition="a")
    source.append(events((0, "a", 0, "U")))
    pipeline.run(orders, partition="a", full_refresh="true")
    assert pipeline.rows("orders", "id") == [(1,)]


@pytest.mark.parametrize("way", ["tag", "on_gap", "overwrite"])
def test_each_way_past_a_lost_file_works(pipeline, way):
    source = pipeline.source("events", events((1, "a", 2, "D"), (2, "a", 1, "U")))
    pipeline.run(orders(), partition="a")
    shutil.rmtree(Path((table := pipeline.lake.table("orders")).uri, "_lake/state"))
    source.append(events((1, "a", 1, "U")))
    with pytest.raises(GapError, match=r"lake/full_refresh.*table.overwrite\(table.scan\(\)\)"):
        pipeline.run(orders(), partition="a")
    if way == "overwrite":
        table.overwrite(table.scan())
        table.merge(events((1, "a", 2, "D")), **CDC)
    elif way == "tag":
        assert (
            "was lost" in pipeline.run(orders(), partition="a", full_refresh="orders")["orders"]["warnings"]
        )
    else:
        assert pipeline.run(orders(on_gap="rebuild"), partition="a")["orders"]["refresh"] == "full"
    assert pipeline.rows("orders", "id") == [(2,)]


@pytest.mark.parametrize("format", ["delta"])
def test_they_order_nothing_once_another_engine_has_replaced_their_column(make_table, format):
    table = make_table(events(), primary_key="id", row_updates="copy_on_write")
    table.merge(events((1, "a", 5, "D")), **CDC)
    dated = events((2, "a", 1, "U")).cast({"at": pl.Date})
    write_deltalake(table.uri, dated.to_arrow(), mode="overwrite", schema_mode="overwrite")
    table.merge(dated.with_columns(id=pl.lit(1, pl.Int32)), on="id", **CDC)
    assert tuples(table.scan(), "id") == [(1,), (2,)]


@pytest.mark.parametrize("format", ["delta"])
@pytest.mark.parametrize("then", ["nothing", "expire", "restore"])
def test_they_go_back_with_another_engines_restore(make_table, format, then):
    table = make_table(events((0, "a", 1, "U")))
    version = table.merge(events((1, "a", 5, "D")), on="id", **CDC).version
    table.merge(events((2, "a", 5, "D"), (3, "a", 5, "U")), on="id", **CDC)
    DeltaTable(table.uri).restore(version)
    write_deltalake(table.uri, events((4, "a", 1, "U")), mode="append")
    version = table.version
    if then == "expire":
        table.expire(**NOW)
    elif then == "restore":
        table.append(events((5, "a", 1, "U")))
        table.restore(version)
    table.merge(events((1, "a", 4, "U"), (2, "a", 4, "U")), on="id", **CDC)
    assert tuples(table.scan(), "id") == [(0,), (2,), (4,)]


@pytest.mark.parametrize("seed", range(2))
def test_a_sequence_of_several_columns_orders_as_tuples_do(make_table, seed):
    dice, table = random.Random(seed), make_table(events(), primary_key="id")
    places = dice.sample([(shop, at) for shop in "abcd" for at in range(10)], 40)
    given = [(dice.randrange(5), *place, dice.choice("UD")) for place in places]
    for start in range(0, 40, 5):
        table.merge(events(*given[start : start + 5]), sequence_by=["shop", "at"], delete_when="op = 'D'")
        last = {each[0]: each for each in sorted(given[: start + 5])}
        assert tuples(table.scan()) == [each for each in last.values() if each[3] == "U"]
