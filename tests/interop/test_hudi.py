"""Spark with Hudi's own bundle reads our tables and writes to them, and we read what it writes."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

from dagster_lake import (
    ConflictError,
    UnsupportedError,
    VersionNotFoundError,
    build_mirror_asset,
    create_table,
    open_table,
)
from tests.checks import assert_rows, data_files, tuples
from tests.formats.hudi.writers import die_before_completing
from tests.table.samples import EVERY_TYPE

pytestmark = [pytest.mark.part("interop"), pytest.mark.xdist_group("hudi-spark")]

NOW = {"older_than": timedelta(0), "force": True}
PARTS = ["a b", "a/b", "é+=%", None]


@pytest.fixture
def spark(hudi_spark):
    return hudi_spark


def rows(ids, v):
    return pl.DataFrame(
        {"id": ids, "v": v, "part": [PARTS[id % 4] for id in ids]},
        {"id": pl.Int64, "v": pl.Int32, "part": pl.String},
    )


def visible(frame):
    return frame.drop(pl.selectors.starts_with("_hoodie_"))


def agree(spark, table):
    assert_rows(visible(spark.read(table.uri)), table.scan())


def test_spark_and_we_take_turns(spark, tmp_path, row_updates):
    properties = {"hoodie.keep.min.commits": "2", "hoodie.keep.max.commits": "3"}
    schema = rows([], 0).schema
    table = create_table(
        tmp_path, schema, "hudi", "id", "part", row_updates=row_updates, table_properties=properties
    )
    first = table.append(rows(range(40), 0)).version
    table.merge(pl.concat([rows([1, 2, 3, 40], 1), rows([4], 1).with_columns(part=pl.lit("moved"))]))
    table.delete("id IN (5, 6)")
    table.merge(rows([6], 2))
    agree(spark, table)
    assert_rows(visible(spark.read(tmp_path, as__of__instant=first)), rows(range(40), 0))
    optimized = spark.read(tmp_path, hoodie__datasource__query__type="read_optimized")
    assert_rows(optimized, table.snapshot(read_optimized=True, meta_columns=True).scan())

    since = table.version
    spark.write(tmp_path, rows([1, 6, 7, 41], 3))
    spark.write(tmp_path, rows([2], 0), "delete")
    assert tuples(
        table.changes(since).frame.filter(pl.col("_change_type") != "update_preimage"), "id", "_change_type"
    ) == [
        (1, "update_postimage"),
        (2, "delete"),
        (41, "insert"),
        (6, "update_postimage"),
        (7, "update_postimage"),
    ]
    table.merge(rows([1, 2, 41], 4))
    agree(spark, table)
    table.compact()
    table.overwrite(rows([0, 8], 5), where="part = 'a b'")
    table.append(
        rows([50], 6).with_columns(pl.col("v").cast(pl.Int64), extra=pl.lit("x")), schema_mode="merge"
    )
    die_before_completing(table, lambda: table.update({"v": 9}, "id < 20"))
    agree(spark, table)
    assert table.remove_orphans(**NOW)
    table.expire(keep_last=2, **NOW)
    assert list(Path(tmp_path, ".hoodie/timeline/history").glob("*.parquet"))
    spark.write(tmp_path, rows([3, 50], 7).with_columns(pl.col("v").cast(pl.Int64), extra=pl.lit("y")))
    assert tuples(table.scan().filter(extra="y"), "id") == [(3,), (50,)]
    assert table.scan().select(pl.col("id").is_unique().all()).collect().item()
    agree(spark, open_table(tmp_path))


def test_every_type_passes_through_spark(spark, tmp_path, row_updates):
    every = EVERY_TYPE.with_row_index("id").cast({"id": pl.Int64, "int8": pl.Int32})
    every = every.rename(
        {"list": "items"}
    )  # Hudi's Avro reader mistakes a list of that name for its wrapper.
    every = every.with_columns(money=pl.lit(Decimal("1.50"), pl.Decimal(5, 2)))
    table = create_table(tmp_path, every.schema, "hudi", "id", row_updates=row_updates)
    table.append(every)
    table.merge(every.head(3))
    assert_rows(visible(spark.read(tmp_path)), every)
    spark.write(tmp_path, every.slice(2, 3))
    assert_rows(table.scan(), every)
    table.compact()
    assert_rows(visible(spark.read(tmp_path)), every)


def test_spark_finds_our_keys_of_every_type(spark, tmp_path):
    key = {
        "s": "a:b,c",
        "b": True,
        "d": date(2024, 2, 29),
        "t": datetime(2024, 1, 1, 1, 2, 3, 4, UTC),
        "n": Decimal("1.50"),
    }
    row = pl.DataFrame([key | {"v": 0}])
    table = create_table(tmp_path, row.schema, "hudi", list(key), ["d", "b"], row_updates="copy_on_write")
    table.append(row)
    spark.write(tmp_path, row.with_columns(pl.col("v") + 1))
    assert tuples(table.scan(), "v") == [(1,)]
    assert table.merge(row).rows_updated == 1


def test_spark_sql_edits_a_keyless_table_of_ours(spark, tmp_path):
    table = create_table(tmp_path / "keyless", rows([], 0).schema, "hudi", row_updates="merge_on_read")
    table.append(rows(range(200), 0))
    table.update({"v": 1}, "id < 3")
    since = table.delete("id = 3").version
    spark.sql(f"CREATE TABLE keyless USING hudi LOCATION '{table.uri}'")
    spark.sql("UPDATE keyless SET v = 2 WHERE id IN (2, 4)")
    assert tuples(table.changes(since).upserts, "id", "v") == [(2, 2), (4, 2)]
    table.overwrite(rows([7], 7))
    table.restore(since)
    agree(spark, table)


def test_an_incremental_query_in_spark_skips_the_rows_that_we_only_copied(spark, tmp_path):
    table = create_table(tmp_path, rows([], 0).schema, "hudi", "id", row_updates="copy_on_write")
    table.append(rows(range(5), 0))
    table.merge(rows([1, 9], 1))
    begin = f"{table.history()[0].timestamp:%Y%m%d%H%M%S%f}"[:17]
    options = {
        "hoodie__datasource__query__type": "incremental",
        "hoodie__datasource__read__begin__instanttime": int(begin) - 1,
    }
    assert_rows(visible(spark.read(tmp_path, **options)), rows([1, 9], 1))


def test_partial_updates_and_event_time_in_a_table_of_spark(spark, tmp_path):
    spark.sql(
        f"CREATE TABLE events (id BIGINT, ts BIGINT, a STRING, b STRING) USING hudi LOCATION '{tmp_path}' "
        "TBLPROPERTIES (type = 'mor', primaryKey = 'id', orderingFields = 'ts', 'hoodie.metadata.enable' "
        "= 'false')"
    )
    spark.sql("INSERT INTO events SELECT id, 5L, 'a', 'b' FROM range(200)")
    for name, ts in (("a", 6), ("b", 7)):
        spark.sql(
            f"MERGE INTO events USING (SELECT id, {ts}L AS ts, 'new' AS x FROM range(2)) s ON events.id = "
            "s.id "
            f"WHEN MATCHED THEN UPDATE SET {name} = s.x, ts = s.ts"
        )
    off = {"hoodie__metadata__enable": "false"}
    late = pl.DataFrame({"id": [2, 3], "ts": [4, 9], "a": "late", "b": "late"})
    spark.write(tmp_path, late, **off)
    spark.write(tmp_path, late.with_columns(pl.col("id") + 2), "delete", **off)
    table = open_table(tmp_path)
    assert tuples(table.scan().filter(pl.col("id") < 2)) == [(0, 7, "new", "new"), (1, 7, "new", "new")]
    agree(spark, table)
    table.merge(pl.DataFrame({"id": [6], "ts": 6, "a": "ours", "b": None}))
    agree(spark, table)
    table.merge(pl.DataFrame({"id": [7, 5], "ts": 1, "a": "older", "b": None}))
    assert tuples(table.scan().filter(a="older"), "id") == [(5,), (7,)]
    agree(spark, table)


@pytest.mark.parametrize("version", [6, 9])
def test_a_table_that_spark_has_cleaned_and_archived(spark, tmp_path, version):
    options = {
        "hoodie__table__name": "archived",
        "hoodie__write__table__version": version,
        "hoodie__write__auto__upgrade": "false",
        "hoodie__datasource__write__table__type": "MERGE_ON_READ",
        "hoodie__datasource__write__recordkey__field": "id",
        "hoodie__datasource__write__partitionpath__field": "part",
        "hoodie__metadata__enable": "false",
        "hoodie__compact__inline": "true",
        "hoodie__compact__inline__max__delta__commits": 3,
        "hoodie__clean__commits__retained": 1,
        "hoodie__keep__min__commits": 2,
        "hoodie__keep__max__commits": 3,
    }
    spark.write(tmp_path, rows([0, 4, 1], 0), **options)
    first = open_table(tmp_path).version
    for step in range(1, 7):
        spark.write(tmp_path, rows([0], step), **options)
    table = open_table(tmp_path)
    assert not list(Path(tmp_path, ".hoodie").rglob(f"{first}.*"))
    assert tuples(table.scan(), "id", "v") == [(0, 6), (1, 0), (4, 0)]
    assert table.history()[-1].version == first
    assert tuples(table.scan(table.history()[1].version), "id", "v") == [(0, 5), (1, 0), (4, 0)]
    with pytest.raises(VersionNotFoundError, match="cleaned"):
        table.scan(first)


def test_our_records_outlast_sparks_maintenance(spark, tmp_path):
    table = create_table(tmp_path, rows([], 0).schema, "hudi", "id")
    table.append(rows(range(200), 5))
    table.merge(rows([0], 6), sequence_by="v", delete_when="v = 6")
    maintenance = {
        "hoodie__compact__inline": "true",
        "hoodie__compact__inline__max__delta__commits": 1,
        "hoodie__clean__commits__retained": 1,
        "hoodie__keep__min__commits": 2,
        "hoodie__keep__max__commits": 3,
    }
    for step in range(3):
        spark.write(tmp_path, rows([1], step), **maintenance)
    assert list(Path(tmp_path, ".hoodie/timeline/history").glob("*.parquet"))
    assert not open_table(tmp_path).merge(rows([0], 5), sequence_by="v").committed


def test_spark_goes_on_after_our_clustering_and_a_trimmed_archive(spark, tmp_path):
    few = {"hoodie.keep.min.commits": "2", "hoodie.keep.max.commits": "3"}
    table = create_table(tmp_path, rows([], 0).schema, "hudi", "id", cluster_by="v", table_properties=few)
    table.append(rows(range(200), 0))
    for step in range(1, 8):
        table.merge(rows([step], step))
        table.append(rows([200 + step], step))
        table.compact(purge=True)
        table.expire(timedelta(0), force=True)
    agree(spark, table)
    spark.write(tmp_path, rows([1, 300], 9))
    assert tuples(table.scan().filter(v=9), "id") == [(1,), (300,)]
    assert table.scan().collect().height == 208
    agree(spark, table)


def test_plans_of_spark_and_dead_writers_of_ours(spark, tmp_path):
    table = create_table(tmp_path / "planned", rows([], 0).schema, "hudi", "id")
    table.append(rows(range(200), 0))
    table.merge(rows([1], 1))
    spark.sql(f"CREATE TABLE planned USING hudi LOCATION '{table.uri}'")
    spark.sql(
        "CALL run_compaction(op => 'schedule', table => 'planned', options => "
        "'hoodie.compact.inline.max.delta.commits=1')"
    )
    assert (table.history()[0].operation, table.history()[0].state) == ("compact", "requested")
    since = table.merge(rows([2], 2)).version
    with pytest.raises(ConflictError, match="planned the compaction"):
        table.compact()
    spark.sql("CALL run_compaction(op => 'run', table => 'planned')")
    assert table.changes(since).is_empty
    assert tuples(table.scan().filter(pl.col("v") > 0), "id") == [(1,), (2,)]

    files = len(data_files(table))
    die_before_completing(table, lambda: table.merge(rows([3], 3)))
    spark.write(table.uri, rows([4], 4))
    assert {entry.state for entry in table.history()} == {"completed"}
    assert len(data_files(table)) == files + 1
    table.merge(rows([5], 5))
    assert tuples(table.scan().filter(pl.col("v") > 0), "id") == [(1,), (2,), (4,), (5,)]
    agree(spark, table)


def test_we_drop_the_metadata_table_that_spark_builds_by_default(spark, tmp_path):
    keys = {"hoodie__datasource__write__recordkey__field": "id", "hoodie__table__name": "theirs"}
    spark.write(tmp_path, rows([0, 1], 0), **keys)
    assert Path(tmp_path, ".hoodie/metadata/files").exists()
    table = open_table(tmp_path)
    table.set_properties({"hoodie.metadata.enable": "false"})
    table.merge(rows([1, 2], 1))
    agree(spark, table)
    spark.write(tmp_path, rows([2, 3], 2), **keys)
    assert not Path(tmp_path, ".hoodie/metadata").exists()
    table.delete("id = 0")
    config = Path(tmp_path, ".hoodie/hoodie.properties")
    config.write_text(config.read_text().replace("hoodie.metadata.enable=false\n", ""))
    spark.write(tmp_path, rows([4], 3), **keys)
    assert Path(tmp_path, ".hoodie/metadata/files").exists()
    assert_rows(visible(spark.read(tmp_path, hoodie__metadata__enable="true")), table.scan())
    assert tuples(table.scan(), "id", "v") == [(1, 1), (2, 2), (3, 2), (4, 3)]


@pytest.mark.parametrize("format", ["delta"])
def test_spark_reads_a_mirror(spark, pipeline, format):
    source = pipeline.source("orders", rows(range(8), 0), primary_key="id")
    for change in (lambda: None, lambda: source.merge(rows([1, 9], 1)), lambda: source.delete("id = 2")):
        change()
        pipeline.run(build_mirror_asset("orders", "hudi"))
    assert_rows(visible(spark.read(pipeline.lake.table("orders_hudi").uri)), source.scan())


def test_a_metadata_table_locks_us_out_until_spark_drops_it(spark, tmp_path):
    table = create_table(tmp_path, rows([], 0).schema, "hudi", "id")
    table.append(rows([0], 0))
    config = Path(tmp_path, ".hoodie/hoodie.properties")
    config.write_text(config.read_text().replace("hoodie.metadata.enable=false\n", ""))
    spark.write(tmp_path, rows([1], 1))
    with pytest.raises(UnsupportedError, match=r"hoodie\.metadata\.enable=false"):
        table.append(rows([2], 2))
    spark.write(tmp_path, rows([1], 1), hoodie__metadata__enable="false")
    table.append(rows([2], 2))
    agree(spark, table)
