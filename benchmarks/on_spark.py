"""A merge of a tenth as many rows as the table has, by two executors."""

import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.contest import Contender, contest
from benchmarks.data import base_table, digest_at, reset, rows_for
from benchmarks.merge import ours, saved
from dagster_lake import open_table
from tests.spark.engines import local_cluster

SETTINGS = {"spark.sql.shuffle.partitions": "8", "spark.executor.extraJavaOptions": "-XX:+UseParallelGC"}
JARS = f"{Path(sys.prefix, 'jars')}/*"
DELTA = {
    "spark.driver.extraClassPath": JARS,
    "spark.executor.extraClassPath": JARS,
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.snapshotPartitions": "2",
}


@contextmanager
def started(batch, **settings):
    """With both executors up. The driver's JVM keeps its default heap of 1 GiB."""
    with TemporaryDirectory() as folder, local_cluster(folder, 3072, **SETTINGS | settings) as spark:
        (source := spark.read.parquet(batch)).repartition(2).count()
        yield spark, source


def our_executors(clock, uri, batch):
    with started(batch) as (_, source), clock:
        open_table(uri).merge(source)
    return uri


def sparks_merge(clock, uri, batch):
    with started(batch, **DELTA) as (spark, source):
        source.createOrReplaceTempView("s")
        with clock:
            spark.sql(
                f"MERGE INTO delta.`{uri}` t USING s ON t.id = s.id "
                "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
            ).collect()
    return uri


def spark(folder):
    for total in (10_000_000, 50_000_000):
        updated = np.random.default_rng(1).choice(total, total * 8 // 100, replace=False)
        rows = pl.concat(rows_for(ids, 1) for ids in (updated, np.arange(total, total * 102 // 100)))
        arguments = [uri := base_table(folder, "delta", total), saved(folder, f"tenth-{total}", rows)]
        contenders = {
            "ours on Spark": Contender(our_executors, arguments),
            "Spark's Delta MERGE": Contender(sparks_merge, arguments),
            "ours on Polars": Contender(ours, arguments),
        }
        name = f"Merge into {total // 10**6} million"
        contest(name, contenders, rounds=1, before=lambda _, uri=uri: reset(uri), check=digest_at)


CASES = [spark]
