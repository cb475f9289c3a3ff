from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest

from dagster_lake import Changes, GapError, InputError, SchemaError, UnsupportedError, lake_asset, lake_view
from tests.checks import assert_others_agree, assert_rows, data_files_read, tuples, untouched

ROWS = pl.DataFrame({"id": [1, 2], "v": ["a", "b"], "items": [[{"a": 1}], []]})

EVOLVING = {"delta": {"delta.columnMapping.mode": "name"}, "iceberg": {}, "hudi": {}}
WIDENING = {"delta": {"delta.enableTypeWidening": "true"}, "iceberg": {}, "hudi": {}}

renames_columns = pytest.mark.parametrize("format", ["delta", "iceberg"])


@pytest.fixture
def table(make_table, format, row_updates):
    return make_table(ROWS, primary_key="id", row_updates=row_updates, table_properties=EVOLVING[format])


def test_column_order_never_matters(make_table):
    table = make_table(pl.DataFrame({"a": [1], "b": [2], "s": [{"x": 3, "y": 4}]}))
    table.append(pl.DataFrame({"s": [{"y": 4, "x": 3}], "b": [2], "a": [1]}))
    assert tuples(table.scan()) == [(1, 2, {"x": 3, "y": 4})] * 2


def test_merge_mode_adds_columns_at_any_depth(table):
    since = table.version
    table.append(
        pl.DataFrame({"id": [3], "items": [[{"b": "x", "a": 3}]], "extra": 1.5}), schema_mode="merge"
    )
    assert tuples(table.scan()) == [
        (1, "a", [{"a": 1, "b": None}], None),
        (2, "b", [], None),
        (3, None, [{"a": 3, "b": "x"}], 1.5),
    ]
    assert_rows(table.scan(version=since), ROWS)
    table.delete("id = 1")
    assert tuples(table.changes(since).deletes) == [(1, "a", [{"a": 1, "b": None}], None)]
    assert_others_agree(table)


def test_a_merge_that_lacks_columns_keeps_their_values(table):
    table.merge(pl.DataFrame({"id": [1, 3], "extra": 7}), schema_mode="merge")
    assert tuples(table.scan(), "id", "v", "extra") == [(1, "a", 7), (2, "b", None), (3, None, 7)]


def test_overwrite_mode_replaces_the_schema(table):
    since, other = table.version, pl.DataFrame({"v": [1.5], "id": [9]})
    table.overwrite(other, schema_mode="overwrite")
    assert table.scan().collect().equals(other)
    assert_rows(table.scan(version=since), ROWS)
    assert_others_agree(table)
    table.restore(since)
    assert table.scan().collect().equals(ROWS)
    assert_others_agree(table)
    with pytest.raises(InputError, match="whole overwrite"):
        table.append(other, schema_mode="overwrite")
    with pytest.raises(SchemaError, match="primary key needs the column 'id'"):
        table.overwrite(other.drop("id"), schema_mode="overwrite")


@renames_columns
def test_columns_are_added_renamed_and_dropped_without_touching_data(table):
    since = table.version
    with data_files_read() as read:
        table.rename_column("id", "key")
        table.rename_column("items.element.a", "n")
        table.add_columns({"m": pl.String}, inside=["items", "element"])
        table.drop_column("v")
        table.add_columns(pa.schema({"v": pa.string()}))
        assert table.changes(since).is_empty
    assert not read
    assert tuples(table.scan()) == [(1, [{"n": 1, "m": None}], None), (2, [], None)]
    assert table.scan().filter(pl.col("v") == "a").collect().is_empty()
    assert_rows(table.scan(version=since), ROWS)
    assert table.merge(pl.DataFrame({"key": [2], "items": None, "v": "new"})).rows_updated == 1
    assert tuples(table.changes(since).frame, "key", "v") == [(2, "new"), (2, None)]
    assert_others_agree(table)


@renames_columns
def test_a_renamed_partition_column_still_prunes(make_table, format):
    table = make_table(ROWS, partition_by="v", table_properties=EVOLVING[format])
    table.rename_column("v", "w")
    with data_files_read() as read:
        assert tuples(table.scan().filter(w="b"), "id", "w") == [(2, "b")]
    assert len(read) == 1


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (pl.Series([7], dtype=pl.Int32), pl.Series([2**40])),
        (pl.Series([0.1], dtype=pl.Float32), pl.Series([1e300])),
        (
            pl.Series([Decimal("1.5")], dtype=pl.Decimal(3, 1)),
            pl.Series([Decimal("12345.5")], dtype=pl.Decimal(20, 1)),
        ),
        (pl.Series([[7]], dtype=pl.List(pl.Int32)), pl.Series([[2**40]])),
    ],
)
def test_types_widen_without_a_rewrite(make_table, format, narrow, wide):
    table = make_table(narrow.to_frame("x"), table_properties=WIDENING[format])
    since, files = table.version, set(table.snapshot().files()["path"])
    with untouched(table), pytest.raises(SchemaError, match='widen the table with schema_mode="merge"'):
        table.append(wide.to_frame("x"))
    if format == "hudi" and wide.dtype not in (pl.Int64, pl.List(pl.Int64)):
        with untouched(table), pytest.raises(UnsupportedError, match="only int32 widens"):
            table.append(wide.to_frame("x"), schema_mode="merge")
        return
    table.append(wide.to_frame("x"), schema_mode="merge")
    assert files < set(table.snapshot().files()["path"])
    assert table.scan().collect()["x"].to_list() == [*narrow.cast(wide.dtype).to_list(), *wide.to_list()]
    assert table.scan(version=since).collect_schema()["x"] == narrow.dtype
    assert table.merge(narrow.to_frame("x"), on="x", schema_mode="merge").rows_updated == 1
    assert table.scan().collect_schema()["x"] == wide.dtype


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.widen_column("id", pl.Int32), "'id' is int64, which does not widen to int32"),
        (
            lambda table: table.widen_column("id", pa.float64()),
            "'id' is int64, which does not widen to float64",
        ),
        (lambda table: table.append(ROWS.with_columns(v=1), schema_mode="merge"), "'v' is string.*int32"),
        (lambda table: table.drop_column("id"), "primary key"),
        (lambda table: table.drop_column("items.element.a"), "last column"),
        (lambda table: table.drop_column("items.element"), "part of a list"),
        (lambda table: table.rename_column("nope", "x"), "no column 'nope'"),
        (lambda table: table.rename_column("v", "ID"), "'id', 'ID'"),
        (lambda table: table.add_columns({"v": pl.Int8}), "'v' already"),
        (lambda table: table.add_columns({"x": pl.Int8}, inside="v"), "inside a struct"),
        (lambda table: table.set_properties({"n": 1}), "not text"),
        (lambda table: table.drop_constraint("nope"), "no constraint 'nope'"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(make_table, format, change, message):
    table = make_table(ROWS, primary_key="id", table_properties=EVOLVING[format])
    with untouched(table), pytest.raises(InputError, match=message):
        change(table)


def test_properties_are_set_and_removed(make_table):
    table = make_table(ROWS, table_properties={"owner": "us"})
    table.set_properties({"team": "data", "owner": None})
    assert table.properties == {"team": "data"}
    assert not table.set_properties({"team": "data"}).committed


@renames_columns
@pytest.mark.below_dagster
def test_consumers_go_on_past_added_columns_and_stop_at_a_replaced_one(pipeline, format):
    @lake_asset(mode="append", schema_mode="merge")
    def copy(source: Changes):
        return source.upserts

    view = lake_view(name="view")(lambda source: source.group_by("v").len())
    source = pipeline.source("source", ROWS.drop("items"), table_properties=EVOLVING[format])
    pipeline.run(copy, view)
    source.append(pl.DataFrame({"id": [3], "v": "a", "extra": 1}), schema_mode="merge")
    assert {told["refresh"] for told in pipeline.run(copy, view).values()} == {"incremental"}
    assert pipeline.rows("copy") == tuples(source.scan())
    source.drop_column("v")
    source.add_columns({"v": pl.String})
    with pytest.raises(GapError, match="'v' was replaced"):
        pipeline.run(copy)
    pipeline.run(view)
    assert pipeline.rows("view") == [(None, 3)]
