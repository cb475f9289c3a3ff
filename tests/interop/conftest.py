import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest


def local_settings(folder):
    return {
        "spark.driver.extraJavaOptions": f"-XX:TieredStopAtLevel=1 -Dderby.system.home={folder}",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.sql.warehouse.dir": str(folder),
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.codegen.wholeStage": "false",
    }


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    folder = tmp_path_factory.mktemp("spark")
    settings = local_settings(folder) | {
        "spark.driver.extraClassPath": f"{Path(sys.prefix, 'jars')}/*",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension,"
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.databricks.delta.retentionDurationCheck.enabled": "false",
        "spark.sql.sources.parallelPartitionDiscovery.parallelism": "1",
    }
    session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    yield session
    session.stop()


class HudiSpark:
    def __init__(self, process, folder):
        self._process, self._folder = process, folder

    def sql(self, query):
        self._call("sql", query)

    def read(self, uri, **options):
        self._call("read", str(uri), _dotted(options), str(self._folder / "read"))
        return pl.read_parquet(self._folder / "read" / "*.parquet")

    def write(self, uri, rows, operation="upsert", **options):
        rows.write_parquet(self._folder / "source.parquet")
        options = {"hoodie.datasource.write.operation": operation, **_dotted(options)}
        self._call("write", str(uri), options, str(self._folder / "source.parquet"))

    def _call(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if error := json.loads(self._process.stdout.readline()):
            causes = [line[:400] for line in error.splitlines() if not line.startswith("\t")]
            raise RuntimeError("\n".join(causes))


def _dotted(options):
    return {name.replace("__", "."): str(value) for name, value in options.items()}


@pytest.fixture(scope="session")
def hudi_spark(tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("spark"), Path(sys.prefix, "spark-hudi")
    settings = local_settings(folder) | {
        "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
        "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
        "spark.sql.parquet.datetimeRebaseModeInRead": "CORRECTED",
        "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
        "spark.hadoop.parquet.avro.write-old-list-structure": "false",  # Or Hudi cannot write a null element.
        "spark.hoodie.embed.timeline.server": "false",
    }
    own = {"PYTHONPATH": str(home), "SPARK_HOME": str(home / "pyspark"), "SPARK_LOCAL_IP": "127.0.0.1"}
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("hudi_driver.py"), json.dumps(settings)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | own,
        cwd=folder,
        text=True,
    ) as process:
        yield HudiSpark(process, folder)
