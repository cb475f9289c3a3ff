"""Accept a user's frame, whether it is in this process or on Spark, or comes in pages."""

from dagster_lake.table.frames.source import Frame, Rows, is_spark_frame
from dagster_lake.table.spark.write import SparkRows
from dagster_lake.table.write.pages import Pages, is_paged


def rows_of(frame: Frame) -> Rows:
    if is_spark_frame(type(frame)):
        return SparkRows.of_spark(frame)
    if is_paged(frame):
        return (frame if isinstance(frame, Pages) else Pages(frame)).rows()
    return Rows.of(frame)
