"""Runs in a process of its own, on the Spark that Hudi's bundle is built for. A line in, a line out."""

import json
import os
import sys

from pyspark.sql import SparkSession

replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # The JVM prints too.
spark = SparkSession.builder.master("local[2]").config(map=json.loads(sys.argv[1])).getOrCreate()


def sql(query):
    spark.sql(query).collect()


def read(uri, options, into):
    spark.read.format("hudi").options(**options).load(uri).coalesce(1).write.mode("overwrite").parquet(into)


def write(uri, options, source):
    spark.read.parquet(source).coalesce(1).write.format("hudi").options(**options).mode("append").save(uri)


for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        {"sql": sql, "read": read, "write": write}[name](*arguments)
        print("null", file=replies)
    except Exception as error:
        print(json.dumps(str(error)), file=replies)
spark.stop()
