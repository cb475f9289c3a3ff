"""Spark, with Iceberg's own runtime and its Hadoop catalog, takes turns with us on one table."""

import os
import time
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest

from dagster_lake import Changes, GapError, create_table, lake_asset, lake_view
from tests.checks import assert_rows, tuples
from tests.formats.iceberg.test_partitioning import ROWS, TERMS
from tests.interop.frames import fetched
from tests.table.samples import EVERY_TYPE

pytestmark = [pytest.mark.part("interop"), pytest.mark.xdist_group("spark")]


@pytest.fixture
def format():
    return "iceberg"


class InSpark:
    """Its statements say `$` for the namespace that is the lake's root."""

    def __init__(self, spark, lake):
        self.spark, self.lake, self.catalog = spark, lake, f"c{uuid.uuid4().hex}"
        settings = {".type": "hadoop", ".warehouse": str(Path(lake.root).parent), ".cache-enabled": "false"}
        for key, value in {"": "org.apache.iceberg.spark.SparkCatalog", **settings}.items():
            spark.conf.set(f"spark.sql.catalog.{self.catalog}{key}", value)

    def sql(self, statement):
        result = self.spark.sql(statement.replace("$", f"{self.catalog}.lake."))
        return fetched(result) if statement.startswith("SELECT") else None

    def call(self, procedure, name, *arguments):
        listed = ", ".join([f"table => 'lake.{name}'", *arguments])
        self.sql(f"CALL {self.catalog}.system.{procedure}({listed})")

    def agrees(self, name):
        assert_rows(self.sql(f"SELECT * FROM ${name}"), self.lake.table(name).scan())


@pytest.fixture
def theirs(spark, pipeline):
    return InSpark(spark, pipeline.lake)


def rows(ids, v):
    return pl.DataFrame({"id": ids}).with_columns(part=pl.col("id") % 2, v=pl.lit(v))


@pytest.mark.parametrize("version", ["2", "3"])
def test_turns_on_a_pipelines_tables(theirs, pipeline, version):
    options = {"primary_key": "id", "partition_by": "part", "table_properties": {"format-version": version}}

    @lake_asset(mode="merge", sequence_by="v", delete_when="v = 'z'", **options)
    def silver(source: Changes):
        return source.frame

    @lake_view(incremental="require")
    def gold(silver):
        return silver.group_by("v").len()

    def tick():
        told = pipeline.run(silver, gold)
        assert pipeline.rows("silver") == tuples(source.scan().filter(pl.col("v") != "z"))
        assert pipeline.rows("gold") == tuples(pipeline.lake.table("silver").scan().group_by("v").len())
        return [each["refresh"] for each in told.values()]

    source = pipeline.source("source", rows(range(600), "a"), **options)
    source.merge(pl.concat([rows([1, 2, 700], "b"), rows([9], "z")]))
    tick()
    theirs.agrees("source")

    before = source.version
    theirs.sql(
        "MERGE INTO $source t USING (SELECT * FROM VALUES (2L, 0L, 'c'), (3L, 1L, 'gone'), (800L, 0L, "
        "'c') r(id, part, v)) s "
        "ON t.id = s.id WHEN MATCHED AND s.v = 'gone' THEN DELETE WHEN MATCHED THEN UPDATE SET * WHEN NOT "
        "MATCHED THEN INSERT *"
    )
    source.delete("id = 10")
    theirs.call("rewrite_data_files", "source", "options => map('rewrite-all', 'true')")
    theirs.sql("DELETE FROM $source WHERE id = 800")
    assert tuples(source.changes(before).frame, "_change_type", "id", "v") == [
        ("delete", 10, "a"),
        ("delete", 3, "a"),
        ("update_postimage", 2, "c"),
        ("update_preimage", 2, "b"),
    ]
    assert tick() == ["incremental", "incremental"]
    theirs.agrees("silver")

    # Spark's maintenance, down to none of our snapshots being left.
    silvers = pipeline.lake.table("silver")
    now = f"older_than => TIMESTAMP '{datetime.now(UTC) + timedelta(days=1):%Y-%m-%d}'"
    theirs.call("rewrite_data_files", "silver", "options => map('rewrite-all', 'true')")
    theirs.call("rewrite_manifests", "silver")
    assert tick() == ["unchanged", "unchanged"]
    theirs.call("expire_snapshots", "silver", now)
    assert [entry.rows_inserted for entry in silvers.history()] == [None]
    orphan, ours = Path(silvers.uri, "data", "orphan.parquet"), list(Path(silvers.uri, "_lake").rglob("*.*"))
    orphan.touch()
    for path in Path(silvers.uri).rglob("*"):
        os.utime(path, (time.time() - 10**6,) * 2)
    theirs.call("remove_orphan_files", "silver")
    assert (orphan.exists(), len(ours) >= 2, all(path.exists() for path in ours)) == (False, True, True)
    source.merge(rows([4, 900], "d"))
    assert tick() == ["incremental", "incremental"]
    theirs.agrees("gold")

    good_source, good_silver = source.version, silvers.version
    source.merge(rows([5], "e"))
    tick()
    theirs.call("rollback_to_snapshot", "silver", f"snapshot_id => {good_silver}")
    assert tick() == ["incremental", "full"]
    theirs.call("rollback_to_snapshot", "source", f"snapshot_id => {good_source}")
    with pytest.raises(GapError, match="rolled back"):
        tick()

    silvers.restore(good_silver)
    silvers.compact()
    silvers.expire(timedelta(0), force=True)
    theirs.sql("UPDATE $silver SET v = 'f' WHERE id = 6")
    theirs.agrees("silver")


def test_row_lineage_is_kept_through_our_writes(theirs, pipeline):
    theirs.sql(
        "CREATE TABLE $t (id BIGINT, part BIGINT, v STRING) USING iceberg TBLPROPERTIES ('format-version' "
        "= '3')"
    )
    theirs.sql("INSERT INTO $t SELECT id, id % 2, 'a' FROM range(400)")
    table, lineage = (
        pipeline.lake.table("t"),
        "SELECT id, _row_id, _last_updated_sequence_number AS updated FROM $t",
    )
    before = theirs.sql(lineage)
    table.merge(rows([1, 500], "b"), on="id")
    table.delete("id = 2")
    for index in range(8):
        table.append(rows([600 + index], "c"))
    middle = theirs.sql(lineage)
    table.compact()
    after = theirs.sql(lineage)
    assert_rows(after, middle)
    assert after["_row_id"].n_unique() == after["_row_id"].count() == 408
    both = before.join(after, on="id")
    assert both["_row_id"].equals(both["_row_id_right"])
    assert both.filter(pl.col("updated") != pl.col("updated_right")).select("id", "updated_right").rows() == [
        (1, 2)
    ]


def test_spark_puts_rows_in_the_partitions_that_we_do(theirs, pipeline):
    terms = ["hour(at)", "month(day)", *(term for term in TERMS if term.startswith(("bucket", "truncate")))]
    table = pipeline.source("t", ROWS, partition_by=terms, sort_by="n desc")
    theirs.sql("INSERT INTO $t SELECT * FROM $t")
    assert theirs.sql("SELECT file_count FROM $t.partitions")["file_count"].to_list() == [2] * 4
    assert table.compact().files_added == 4
    theirs.agrees("t")


@pytest.mark.smoke
def test_every_type_and_schema_changes_both_ways(theirs, pipeline):
    table = create_table(f"{pipeline.lake.root}/t", EVERY_TYPE.schema, format="iceberg")
    for part in EVERY_TYPE.iter_slices(2):
        table.append(part)
    table.rename_column("struct.x", "my x")
    table.widen_column("int32", pl.Int64)
    table.drop_column("string")
    table.add_columns({"string": pl.String})
    theirs.agrees("t")
    assert (
        theirs.sql("SELECT count(*) FROM $t WHERE int32 = 2147483647 OR decimal < 0 OR isnan(float64)").item()
        == 1
    )
    theirs.sql("ALTER TABLE $t RENAME COLUMN int64 TO big")
    theirs.sql("ALTER TABLE $t ALTER COLUMN float32 TYPE double")
    theirs.sql("INSERT INTO $t SELECT * FROM $t")
    table.delete("big = 0")
    theirs.agrees("t")
