"""Spark, with each format's own JARs, reads mirrors and converted folders."""

import polars as pl
import pytest

from dagster_lake import convert_table, open_table
from tests.checks import assert_rows
from tests.interop.frames import fetched
from tests.orchestration.assets.test_mirrors import (
    PAIRS,
    Mirrored,
    changes_its_columns,
    each_pair,
    goes_through_a_tables_life,
    orders,
)

pytestmark = [pytest.mark.part("interop"), pytest.mark.xdist_group("spark")]


@pytest.fixture
def spark_agrees(spark):
    spark.conf.set("spark.sql.catalog.default_iceberg", "org.apache.iceberg.spark.SparkCatalog")
    spark.conf.set("spark.sql.catalog.default_iceberg.type", "hadoop")
    spark.conf.set("spark.sql.catalog.default_iceberg.warehouse", spark.conf.get("spark.sql.warehouse.dir"))
    spark.conf.set("spark.sql.catalog.default_iceberg.cache-enabled", "false")
    return lambda table: assert_rows(fetched(spark.read.format(table.format).load(table.uri)), table.scan())


@each_pair
def test_spark_reads_a_mirror(pipeline, spark_agrees, format, target):
    goes_through_a_tables_life(
        Mirrored(pipeline, target, orders(range(400)), partition_by="region"), spark_agrees
    )


@pytest.mark.parametrize(("format", "target"), PAIRS[:2])
def test_spark_reads_a_mirror_whose_columns_changed(pipeline, spark_agrees, format, target):
    changes_its_columns(pipeline, target, spark_agrees)


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_folder_that_spark_wrote_is_read_and_converted(spark, spark_agrees, tmp_path, format):
    rows, setting = (
        orders(range(5)).with_columns(day=pl.date(2025, 1, 1)),
        "spark.sql.parquet.outputTimestampType",
    )
    rows.write_parquet(tmp_path / "rows.parquet")
    spark.conf.set(setting, "INT96")  # Its default.
    try:
        spark.read.parquet(f"{tmp_path}/rows.parquet").write.partitionBy("region", "day").parquet(
            f"{tmp_path}/t"
        )
    finally:
        spark.conf.set(setting, "TIMESTAMP_MICROS")
    assert_rows(open_table(tmp_path / "t").scan(), rows)
    table = convert_table(tmp_path / "t", format)
    assert_rows(table.scan(), rows)
    spark_agrees(table)
