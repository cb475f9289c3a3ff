"""Accept a user's frame, whether it is in this process or on Spark."""

from dagster_lake.table.frames.source import Frame, Rows, is_spark_frame
from dagster_lake.table.spark.write import SparkRows


def rows_of(frame: Frame) -> Rows:
    return SparkRows.of_spark(frame) if is_spark_frame(type(frame)) else Rows.of(frame)
