import tempfile

import polars as pl


def fetched(frame):
    """By way of Parquet, since Spark's own export to Arrow garbles nested nulls."""
    with tempfile.TemporaryDirectory() as folder:
        frame.coalesce(1).write.mode("overwrite").parquet(folder)
        return pl.read_parquet(f"{folder}/*.parquet")
